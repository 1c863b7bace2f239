"""The traced computation graph. Every value is a matrix, possibly of one row or column."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from itertools import count
from typing import Any, NamedTuple

import numpy as np

type Shape = tuple[int, int]
type DType = np.dtype[Any]

DTYPES = list(map(np.dtype, ["bool", "uint8", "int32", "uint32", "int64", "float32", "float64"]))
INDEX_DTYPE = np.dtype("int32")
DYNAMIC_ROWS = 0  # the row count of a table whose length is not compiled in


class Op(Enum):
    # Leaves
    INPUT = auto()  # attribute: its Slot
    LITERAL = auto()  # attribute: its bytes, row by row
    CONSTANT = auto()  # (1, 1); attribute: its value
    ROW_INDEX = auto()  # (rows, 1): each row's index
    COLUMN_INDEX = auto()  # (1, columns): each column's index

    # Elementwise. Operands broadcast, and share one dtype, except for WHERE's condition.
    COPY = auto()  # also converts to the node's dtype, and broadcasts to its shape
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    NEGATIVE = auto()
    ABS = auto()
    MAXIMUM = auto()  # propagates NaN, as in NumPy
    MINIMUM = auto()
    FLOOR = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    TANH = auto()
    SIN = auto()
    COS = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    WHERE = auto()

    # These read their operands at other indices.
    GATHER = auto()  # (table, row, column) -> table[row, column]; the two indices are elementwise
    TRANSPOSE = auto()  # eliminated by the passes
    MATMUL = auto()  # attribute: its Transposed
    ROW_SUM = auto()  # (rows, columns) -> (rows, 1)
    ROW_MAX = auto()
    SPARSE_MATMUL = auto()  # (indptr, indices, values, right); the first three are one row each
    # With X the sparse matrix whose row i has `weights[i]` in the columns `indices[i]`:
    GATHER_SUM = auto()  # (table, indices, weights) -> X @ table
    SCATTER_ADD = auto()  # (table, indices, weights, updates) -> table + X.mT @ updates, in place

    # Sums in place its operand: a COPY whose attribute is an ALL_REDUCE Slot.
    ALL_REDUCE_SUM = auto()  # attribute: the AllReduceSum


STORED_LEAVES = frozenset({Op.INPUT, Op.LITERAL})
COMPARISONS = frozenset({Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL})
ROW_REDUCTIONS = frozenset({Op.ROW_SUM, Op.ROW_MAX})
MATMUL_OPS = frozenset({Op.MATMUL, Op.SPARSE_MATMUL, Op.GATHER_SUM, Op.SCATTER_ADD})
ELEMENTWISE = frozenset(op for op in Op if Op.COPY.value <= op.value <= Op.WHERE.value)


class Role(IntEnum):
    STATE = auto()  # carried from step to step; each member has its own
    SHARED = auto()  # read by every step and member
    FEED = auto()  # one for each step and member
    RESULT = auto()  # one for each step and member
    TEMPORARY = auto()  # lives within a step; each member has its own
    LITERAL = auto()  # fixed when the step is compiled
    ALL_REDUCE = auto()  # a temporary that is summed over the ranks, between two phases


class Slot(NamedTuple):
    role: Role
    leaf_index: int  # its index among the leaves of that role's tree


class Transposed(NamedTuple):
    left: bool = False
    right: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: DType
    attribute: Any = None
    trace_index: int = field(default_factory=count().__next__, init=False)  # a topological order

    def __repr__(self) -> str:
        inputs = ", ".join(f"%{node.trace_index}" for node in self.inputs)
        attribute = "" if self.attribute is None or self.op is Op.LITERAL else f" {self.attribute}"
        array_type = f"{self.dtype}{list(self.shape)}"
        return f"%{self.trace_index} = {self.op.name}({inputs}){attribute} {array_type}"


@dataclass(frozen=True)
class Graph:
    states: tuple[Node, ...]  # the new value of each leaf of the state
    results: tuple[Node, ...]

    @property
    def nodes(self) -> list[Node]:
        """All the nodes that the outputs depend on, in trace order."""
        return find_ancestors([*self.states, *self.results])

    def rewrite(self, rule: Callable[[Node], Node]) -> "Graph":
        """Apply `rule` to a copy of each node, whose inputs have already been rewritten."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            inputs = tuple(new[operand] for operand in node.inputs)
            new[node] = rule(Node(node.op, inputs, node.shape, node.dtype, node.attribute))
        return Graph(tuple(new[n] for n in self.states), tuple(new[n] for n in self.results))

    def compute_fingerprint(self) -> tuple[Any, ...]:
        """Return a key that is equal for graphs that compile to the same code."""
        indices = {node: i for i, node in enumerate(self.nodes)}

        def get_indices(nodes: Iterable[Node]) -> tuple[int, ...]:
            return tuple(indices[node] for node in nodes)

        signatures = tuple(get_node_signature(node, get_indices(node.inputs)) for node in indices)
        return signatures, get_indices(self.states), get_indices(self.results)


def get_node_signature(node: Node, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if node.op is Op.ALL_REDUCE_SUM:  # the code is the same for any ranks
        return node.op, inputs
    # As text, 0.0 and -0.0 differ and NaN equals itself.
    attribute = repr(node.attribute) if node.op is Op.CONSTANT else node.attribute
    return node.op, inputs, node.shape, node.dtype, attribute


def find_ancestors(roots: Iterable[Node]) -> list[Node]:
    """Return `roots` and all their transitive inputs, in trace order."""
    seen, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.inputs
    return sorted(seen, key=lambda node: node.trace_index)


def make_constant(value: Any, dtype: DType) -> Node:
    return Node(Op.CONSTANT, (), (1, 1), dtype, np.asarray(value, dtype).item())


def make_literal(matrix: np.ndarray[Any, Any]) -> Node:
    return Node(Op.LITERAL, (), (matrix.shape[0], matrix.shape[1]), matrix.dtype, matrix.tobytes())


def make_row_indices(row_count: int) -> Node:
    return Node(Op.ROW_INDEX, (), (row_count, 1), INDEX_DTYPE)


def make_column_indices(column_count: int) -> Node:
    return Node(Op.COLUMN_INDEX, (), (1, column_count), INDEX_DTYPE)


def broadcast_node_shapes(nodes: Iterable[Node]) -> Shape:
    row_counts, column_counts = zip(*(node.shape for node in nodes), strict=True)
    return max(row_counts), max(column_counts)


def make_gather(table: Node, row: Node, column: Node) -> Node:
    return Node(Op.GATHER, (table, row, column), broadcast_node_shapes([row, column]), table.dtype)
