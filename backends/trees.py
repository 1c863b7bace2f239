"""Trees: arrays, nested in tuples, named tuples and lists."""

from collections.abc import Callable, Iterable
from typing import Any

type Tree = Any
CONTAINER_TYPES = (tuple, list)


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to the corresponding leaves of trees with the same structure."""
    if not isinstance(tree, CONTAINER_TYPES):
        return function(tree, *others)
    if others:
        children = [tree_map(function, *subtrees) for subtrees in zip(tree, *others, strict=True)]
    else:  # the usual case, and several times as fast
        children = [
            tree_map(function, child) if isinstance(child, CONTAINER_TYPES) else function(child)
            for child in tree
        ]
    cls: Any = type(tree)
    return (
        children
        if cls is list
        else tuple.__new__(cls, children)
        if isinstance(tree, tuple)
        else cls(children)
    )


def tree_leaves(tree: Tree) -> list[Any]:
    if not isinstance(tree, CONTAINER_TYPES):
        return [tree]
    leaves = []
    for child in tree:
        if isinstance(child, CONTAINER_TYPES):
            leaves += tree_leaves(child)
        else:
            leaves.append(child)
    return leaves


def tree_unflatten(tree: Tree, values: Iterable[Any]) -> Tree:
    """Return a tree with the structure of `tree` and the leaves `values`."""
    remaining = iter(values)
    return tree_map(lambda _: next(remaining), tree)
