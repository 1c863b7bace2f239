"""Find the work that a step can skip in the last rows of a batch, if their weights are zero.

A column of the feed that multiplies a matrix is a weight for each row. A row of weight zero stays
zero through products, so it adds nothing to a sum over the rows. A chain whose results reach only
such sums need not compute that row. Like any skipping of zeros, this ignores that 0 * inf is NaN.
"""

from dataclasses import dataclass

from .fusion import Buffer, Stage
from .graph import Node, Op, Role, find_ancestors
from .plan import Chain, Plan


@dataclass(frozen=True)
class Padding:
    """The rows after the last nonzero of `weights` are padding."""

    weights: Buffer
    stages: frozenset[Stage]  # they need not compute those rows
    sums: frozenset[Node]  # matmuls that must then end their depth before those rows


def find_padding(plan: Plan) -> Padding | None:
    roots = [node for stage in plan.stages for node in (stage.anchor, *stage.stores.values())]
    nodes = find_ancestors(filter(None, roots))
    for weights in filter(_is_feed_column, nodes):
        weighted = _find_weighted_nodes(nodes, weights)
        sums = frozenset(
            node
            for node in nodes
            if node.op is Op.MATMUL and not node.attribute.right and node.inputs[1] in weighted
        )
        stages = frozenset(
            stage
            for chain in plan.chains
            if chain.row_count == weights.shape[0] and _is_read_only_by_sums(plan, chain, sums)
            for stage in chain.stages
        )
        if stages:
            return Padding(Buffer(weights.attribute, weights.shape, weights.dtype), stages, sums)
    return None


def _is_feed_column(node: Node) -> bool:
    is_column = node.shape[0] > node.shape[1] == 1
    return node.op is Op.INPUT and node.attribute.role is Role.FEED and is_column


def _find_weighted_nodes(nodes: list[Node], weights: Node) -> set[Node]:
    """Return the nodes whose row i is zero if row i of `weights` is."""
    weighted = {weights}
    for node in nodes:
        is_product = node.op is Op.MULTIPLY and not weighted.isdisjoint(node.inputs)
        is_matmul = node.op is Op.MATMUL and not node.attribute.left and node.inputs[0] in weighted
        if is_product or is_matmul:
            weighted.add(node)
    return weighted


def _is_read_only_by_sums(plan: Plan, chain: Chain, sums: frozenset[Node]) -> bool:
    written = {buffer for stage in chain.stages for buffer in stage.stores}
    readers = [stage for stage in plan.stages if stage not in chain.stages]
    return all(buffer.slot.role is Role.TEMPORARY for buffer in written) and all(
        written.isdisjoint(_find_fully_read_buffers(stage, sums)) for stage in readers
    )


def _find_fully_read_buffers(stage: Stage, sums: frozenset[Node]) -> set[Buffer]:
    if stage.anchor not in sums:
        return set(stage.loads.values())
    read = set(stage.stores.values())
    for node in stage.get_computed_nodes():
        if node is not stage.anchor:
            read.update(node.inputs)
        elif not node.attribute.left:  # its rows are not the depth
            read.add(node.inputs[0])
    return {stage.loads[node] for node in read if node in stage.loads}
