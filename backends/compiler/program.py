"""A traced step, and the validation of the arrays that are passed to its generated code."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

import numpy as np

from ..contract import Collective, Step
from ..trees import Tree, tree_leaves, tree_map, tree_unflatten
from .graph import DTYPES, DYNAMIC_ROWS, DType, Graph, Node, Op, Role, Slot
from .namespace import TracingNamespace
from .passes import find_source_feed, simplify_graph
from .plan import Plan, make_plan
from .tracer import TraceError, Tracer, as_tracer, get_matrix_shape


@dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of an array. For a feed or result, the shape is that of one step."""

    shape: tuple[int, ...]
    dtype: DType

    @classmethod
    def from_array(cls, array: Any, skip_axes: int = 0) -> "ArraySpec":
        return cls(tuple(array.shape[skip_axes:]), np.dtype(array.dtype))


@dataclass(frozen=True)
class CallSignature:
    """A step, and the trees of `ArraySpec` of its arguments."""

    step: Step
    state: Tree
    shared: Tree
    feed: Tree

    def __hash__(self) -> int:
        return hash((self.step, *tree_leaves([self.state, self.shared, self.feed])))


class Program:
    """Programs are equal if they compile to the same code, so they can key a code cache.

    Equal programs may differ in `signature`, `result_specs` and `all_reduce`.
    """

    def __init__(self, signature: CallSignature, graph: Graph, result_specs: Tree) -> None:
        self.signature = signature
        self.graph = graph
        self.result_specs = result_specs
        self.all_reduce = _find_collective(graph)
        self.fingerprint = graph.compute_fingerprint()
        self._hash = hash(self.fingerprint)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.fingerprint == other.fingerprint

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.graph)

    def check_feeds(self, feeds: Sequence[Tree]) -> int:
        """Validate shapes and row indices, which generated code does not. Return the step count."""
        step_count: int = tree_leaves(feeds[0])[0].shape[0]
        expected = [((step_count, *spec.shape), spec.dtype) for spec in self._feed_specs]
        for arrays in map(tree_leaves, feeds):
            if (actual := [(array.shape, array.dtype) for array in arrays]) != expected:
                raise ValueError(f"A feed has the shapes and dtypes {actual}; expected {expected}.")
            for feed, table in self.feed_table_pairs if step_count else ():
                row_count = self._shared_specs[table].shape[0]
                low, high = arrays[feed].min(), arrays[feed].max()
                if low < 0 or high >= row_count:
                    raise IndexError(f"Indices {low} to {high} exceed a table of {row_count} rows.")
        return step_count

    @cached_property
    def _feed_specs(self) -> list[ArraySpec]:
        return tree_leaves(self.signature.feed)

    @cached_property
    def _shared_specs(self) -> list[ArraySpec]:
        return tree_leaves(self.signature.shared)

    @cached_property
    def feed_table_pairs(self) -> list[tuple[int, int]]:
        """The leaf index of each feed of row indices, and of the shared table that it indexes."""
        return [
            (feed.attribute.leaf_index, node.inputs[0].attribute.leaf_index)
            for node in self.graph.nodes
            if node.op is Op.GATHER and node.inputs[0].shape[0] == DYNAMIC_ROWS
            if (feed := find_source_feed(node.inputs[1]))
        ]


def trace_step(step: Step, state: Tree, shared: Tree, feed: Tree) -> Program:
    """Trace `step`. `state` holds arrays or specs, and the first axis of `feed` is the step."""
    state_specs, shared_specs = tree_map(ArraySpec.from_array, (state, shared))
    feed_specs = tree_map(lambda array: ArraySpec.from_array(array, skip_axes=1), feed)
    return _trace(CallSignature(step, state_specs, shared_specs, feed_specs))


def check_states(states: Sequence[Tree], spec: Tree, member_count: int) -> None:
    get_type = attrgetter("shape", "dtype")
    expected = [*map(get_type, tree_leaves(spec))]
    if [[*map(get_type, tree_leaves(state))] for state in states] != [expected] * member_count:
        raise ValueError(f"Expected {member_count} states with the arrays {spec}.")


@lru_cache(maxsize=128)
def _trace(signature: CallSignature) -> Program:
    arguments = {
        Role.STATE: signature.state,
        Role.SHARED: signature.shared,
        Role.FEED: signature.feed,
    }
    inputs = [_make_input_tracers(role, tree) for role, tree in arguments.items()]
    state, results = tree_map(as_tracer, signature.step(TracingNamespace(), *inputs))
    if tree_leaves(tree_map(ArraySpec.from_array, state)) != tree_leaves(signature.state):
        raise TraceError(f"The step must preserve the state's types: {inputs[0]} became {state}.")
    outputs = (tuple(map(Tracer.get_node, tree_leaves(tree))) for tree in (state, results))
    graph = simplify_graph(Graph(*outputs))
    _check_scatters(graph)
    return Program(signature, graph, tree_map(ArraySpec.from_array, results))


def _check_scatters(graph: Graph) -> None:
    """Raise TraceError unless every SCATTER_ADD can update its table in place."""
    in_place, tables = set(), set()
    for leaf_index, node in enumerate(graph.states):
        sequence = []
        while node.op is Op.SCATTER_ADD:
            sequence.append(node)
            node = node.inputs[0]
        if sequence and node.op is Op.INPUT and node.attribute == Slot(Role.STATE, leaf_index):
            in_place.update(sequence)
            tables.add(node)
    is_valid = in_place.isdisjoint(graph.results)
    is_valid &= sum(node.op is Op.SCATTER_ADD for node in graph.states) == len(tables)
    for node in graph.nodes:
        is_scatter = node.op is Op.SCATTER_ADD
        operands = node.inputs[is_scatter:]
        is_valid &= is_scatter == (node in in_place) and in_place.isdisjoint(operands)
        if is_scatter or node.op is Op.MATMUL:  # CUDA may keep a copy of a matmul's operand
            is_valid &= tables.isdisjoint(operands)
    if not is_valid:
        raise TraceError(
            "xp.scatter_add works in place: pass a leaf of the state that is not an operand of a "
            "matmul, and use the result only as that leaf's new value, or in another scatter_add."
        )


def _find_collective(graph: Graph) -> Collective | None:
    sums = [node for node in graph.nodes if node.op is Op.ALL_REDUCE_SUM]
    if any(node.inputs[0].trace_index > sums[0].trace_index for node in sums):
        raise TraceError("A step can sum over the ranks only once: put all the arrays in one tree.")
    return sums[0].attribute if sums else None


def _make_input_tracers(role: Role, specs: Tree) -> Tree:
    tracers = []
    for leaf_index, spec in enumerate(tree_leaves(specs)):
        if spec.dtype not in DTYPES:
            raise TraceError(f"An input of {spec.dtype} cannot be compiled.")
        node = Node(Op.INPUT, (), get_matrix_shape(spec.shape), spec.dtype, Slot(role, leaf_index))
        tracers.append(Tracer(node, spec.shape))
    return tree_unflatten(specs, tracers)
