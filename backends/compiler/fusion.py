"""Fuse the graph's nodes into stages, each of which becomes one loop nest or kernel."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from .graph import (
    MATMUL_OPS,
    ROW_REDUCTIONS,
    STORED_LEAVES,
    DType,
    Graph,
    Node,
    Op,
    Role,
    Shape,
    Slot,
)

TRANSCENDENTAL_OPS = frozenset({Op.EXP, Op.LOG, Op.TANH, Op.SIN, Op.COS})
# Row i of a SCATTER_ADD stage updates the table rows that are congruent to i modulo this, so that
# one worker applies all the updates of an element, in a fixed order.
SCATTER_SHARD_COUNT = 64


@dataclass(frozen=True)
class Buffer:
    """A matrix in memory. The back end chooses its layout."""

    slot: Slot
    shape: Shape
    dtype: DType


@dataclass(eq=False)
class Stage:
    """For each element of `shape`, compute the anchor, if any, and then the stored expressions.

    A node's value is the anchor's result, a load if it is in `loads`, or else computed from its
    inputs. Matmul operands and gather tables are always in `loads`; a row reduction's operand is an
    expression. An element's loads must precede its stores, since a stage may update in place.
    """

    shape: Shape
    anchor: Node | None = None  # a matmul or a row reduction
    loads: dict[Node, Buffer] = field(default_factory=dict)
    stores: dict[Buffer, Node] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        """The inner dimension of the stage's dense matmul, or 0 if it has none."""
        if self.anchor is None or self.anchor.op is not Op.MATMUL:
            return 0
        return self.anchor.inputs[0].shape[0 if self.anchor.attribute.left else 1]

    @property
    def is_scatter(self) -> bool:
        """Whether the stage updates its anchor's table in place. It then has no epilogue."""
        return self.anchor is not None and self.anchor.op is Op.SCATTER_ADD

    @property
    def multiply_add_count(self) -> int:
        return self.shape[0] * self.shape[1] * self.depth

    def get_computed_nodes(self) -> list[Node]:
        """Return the nodes that the stage computes and does not load, in topological order."""
        seen, pending = set(), list(self.stores.values()) + [self.anchor] * bool(self.anchor)
        while pending:
            if (node := pending.pop()) and node not in seen and node not in self.loads:
                seen.add(node)
                pending += node.inputs
        return sorted(seen, key=lambda node: node.trace_index)


def get_indexed_operands(node: Node) -> tuple[Node, ...]:
    """Return the operands that `node` reads at other indices, which must be in memory."""
    if node.op in MATMUL_OPS or node.op is Op.ALL_REDUCE_SUM:
        return node.inputs
    return node.inputs[:1] if node.op is Op.GATHER else ()


def fuse_stages(graph: Graph) -> list[Stage]:
    """Return the stages of `graph` in topological order."""
    outputs = dict(_iter_outputs(graph))
    nodes = Graph((), tuple(outputs.values())).nodes
    in_memory = {operand for node in nodes for operand in get_indexed_operands(node)}
    in_memory |= _find_shared_transcendentals(nodes)
    owners = _assign_owners(nodes, in_memory | set(outputs.values()))
    for buffer, node in outputs.items():
        owners[node].stores[buffer] = node
    stages = list(dict.fromkeys(owners.values()))
    _add_loads_and_stores(stages, owners, in_memory)
    for stage in stages:
        if stage.anchor and stage.anchor.op is Op.ALL_REDUCE_SUM:  # the sum is already in memory
            stage.loads[stage.anchor] = stage.loads.pop(stage.anchor.inputs[0])
            stage.anchor = None
    return stages


def _iter_outputs(graph: Graph) -> Iterator[tuple[Buffer, Node]]:
    for role, nodes in ((Role.STATE, graph.states), (Role.RESULT, graph.results)):
        for leaf_index, node in enumerate(nodes):
            slot = Slot(role, leaf_index)
            if node.op is Op.INPUT and node.attribute == slot:
                continue  # unchanged state
            if node.op in STORED_LEAVES:
                node = Node(Op.COPY, (node,), node.shape, node.dtype)
            yield Buffer(slot, node.shape, node.dtype), node


def _find_shared_transcendentals(nodes: list[Node]) -> set[Node]:
    """Return the costly reduction operands with other uses, which would be recomputed."""
    uses = Counter(operand for node in nodes for operand in node.inputs)
    reduced = (node.inputs[0] for node in nodes if node.op in ROW_REDUCTIONS)
    return {node for node in reduced if node.op in TRANSCENDENTAL_OPS and uses[node] > 1}


def _assign_owners(nodes: list[Node], must_store: set[Node]) -> dict[Node, Stage]:
    """Map nodes to the earliest stage that can compute them.

    A node joins the last stage that it depends on if it has that stage's shape and reads it
    elementwise. A node without an owner is computed by each stage that uses it.
    """
    stages: list[Stage] = []
    owners: dict[Node, Stage] = {}
    ready_after: dict[Node, int] = {}
    for node in nodes:
        last = max((ready_after[operand] for operand in node.inputs), default=-1)
        is_anchor = node.op in MATMUL_OPS | ROW_REDUCTIONS | {Op.ALL_REDUCE_SUM}
        can_join = not is_anchor and last >= 0 and stages[last].shape == node.shape
        if can_join and all(
            owners.get(operand) is stages[last] and operand not in get_indexed_operands(node)
            for operand in node.inputs
            if ready_after[operand] == last
        ):
            owners[node] = stages[last]
        elif is_anchor or (node in must_store and node.op not in STORED_LEAVES):
            row_count = SCATTER_SHARD_COUNT if node.op is Op.SCATTER_ADD else node.shape[0]
            stages.append(Stage((row_count, node.shape[1]), node if is_anchor else None))
            owners[node], last = stages[-1], len(stages) - 1
        ready_after[node] = last
    return owners


def _add_loads_and_stores(
    stages: list[Stage], owners: dict[Node, Stage], in_memory: set[Node]
) -> None:
    """Add the loads, and a store for each value that a later stage would otherwise recompute."""
    producers: dict[Node, Stage] = {}
    buffers: dict[Node, Buffer] = {}

    def get_buffer(node: Node) -> Buffer:
        if node.op is Op.INPUT:
            return Buffer(node.attribute, node.shape, node.dtype)
        if node.op is Op.SCATTER_ADD:
            producers[node].stores[table := get_buffer(node.inputs[0])] = node
            return table
        if node not in buffers:
            role = Role.LITERAL if node.op is Op.LITERAL else Role.TEMPORARY
            slot = node.attribute if isinstance(node.attribute, Slot) else Slot(role, len(buffers))
            buffers[node] = Buffer(slot, node.shape, node.dtype)
            if role is Role.TEMPORARY:
                producers[node].stores[buffers[node]] = node
        return buffers[node]

    roots: dict[Stage, list[Node]] = {stage: list(stage.stores.values()) for stage in stages}
    for node, stage in owners.items():
        if node in in_memory or node is stage.anchor:
            roots[stage].append(node)

    for stage in stages:
        seen: set[Node] = set()
        pending = roots[stage]
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if node.op in STORED_LEAVES or producers.get(node, stage) is not stage:
                stage.loads[node] = get_buffer(node)
                continue
            # A row or column without an owner is cheaper to recompute than to synchronize on.
            is_matrix = node not in owners and node.shape == stage.shape and 1 not in node.shape
            if owners.get(node) is stage or is_matrix:
                producers[node] = stage
            pending += node.inputs
