"""Symbolic arrays that record the operations on them as graph nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from .graph import (
    COMPARISONS,
    DTYPES,
    INDEX_DTYPE,
    DType,
    Node,
    Op,
    Role,
    Shape,
    Slot,
    Transposed,
    broadcast_node_shapes,
    make_constant,
    make_literal,
)

FLOAT_OPS = {Op.DIVIDE, Op.FLOOR, Op.SQRT, Op.EXP, Op.LOG, Op.TANH, Op.SIN, Op.COS}
BITWISE_OPS = {Op.AND, Op.OR, Op.XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT}
BOOL_OPS = {Op.AND, Op.OR, Op.XOR, Op.EQUAL, Op.NOT_EQUAL, Op.WHERE}


class TraceError(TypeError):
    """The step uses an operation that cannot be compiled. The message gives an alternative."""


def get_matrix_shape(shape: tuple[int, ...]) -> Shape:
    """Return `shape` as 2-D. As in broadcasting, a scalar is (1, 1) and a vector is one row."""
    if len(shape) > 2 or 0 in shape:
        raise TraceError(f"The shape {shape} cannot be compiled: use 0 to 2 non-empty axes.")
    *_, row_count, column_count = (1, 1, *shape)
    return row_count, column_count


def _make_operator(op: Op, swapped: bool = False) -> Callable[["Tracer", Any], "Tracer"]:
    return lambda self, other: (
        apply_elementwise(op, other, self) if swapped else apply_elementwise(op, self, other)
    )


@dataclass(frozen=True, eq=False)
class Tracer:
    node: Node  # its shape broadcasts to `shape`
    shape: tuple[int, ...]

    __array_ufunc__ = None  # makes NumPy scalars defer to the tracer's operators

    __add__, __radd__ = _make_operator(Op.ADD), _make_operator(Op.ADD, True)
    __sub__, __rsub__ = _make_operator(Op.SUBTRACT), _make_operator(Op.SUBTRACT, True)
    __mul__, __rmul__ = _make_operator(Op.MULTIPLY), _make_operator(Op.MULTIPLY, True)
    __truediv__, __rtruediv__ = _make_operator(Op.DIVIDE), _make_operator(Op.DIVIDE, True)
    __and__, __rand__ = _make_operator(Op.AND), _make_operator(Op.AND, True)
    __or__, __ror__ = _make_operator(Op.OR), _make_operator(Op.OR, True)
    __xor__, __rxor__ = _make_operator(Op.XOR), _make_operator(Op.XOR, True)
    __lshift__, __rshift__ = _make_operator(Op.SHIFT_LEFT), _make_operator(Op.SHIFT_RIGHT)
    __lt__, __gt__ = _make_operator(Op.LESS), _make_operator(Op.LESS, True)
    __le__, __ge__ = _make_operator(Op.LESS_EQUAL), _make_operator(Op.LESS_EQUAL, True)
    __eq__, __ne__ = _make_operator(Op.EQUAL), _make_operator(Op.NOT_EQUAL)  # type: ignore[assignment]

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def mT(self) -> "Tracer":
        if self.ndim != 2:
            raise TraceError(f"mT requires a 2-D array, got the shape {self.shape}.")
        return Tracer(transpose(self.node), self.shape[::-1])

    T = mT

    def get_node(self) -> Node:
        """Return the node, broadcast to the tracer's shape."""
        shape = get_matrix_shape(self.shape)
        if self.node.shape == shape:
            return self.node
        return Node(Op.COPY, (self.node,), shape, self.dtype)

    def __neg__(self) -> "Tracer":
        return apply_elementwise(Op.NEGATIVE, self)

    def __abs__(self) -> "Tracer":
        return apply_elementwise(Op.ABS, self)

    def __invert__(self) -> "Tracer":
        return apply_elementwise(Op.XOR, self, ~np.zeros((), self.dtype))

    def __pow__(self, exponent: Any) -> "Tracer":
        if isinstance(exponent, Tracer) or exponent != int(exponent):
            if not isinstance(exponent, Tracer) and exponent == 0.5:
                return apply_elementwise(Op.SQRT, self)
            logarithm = apply_elementwise(Op.LOG, self)  # the base must not be negative
            return apply_elementwise(Op.EXP, exponent * logarithm)
        if exponent < 0:
            return apply_elementwise(Op.DIVIDE, 1, self**-exponent)
        if exponent < 2:
            return self if exponent else Tracer(make_constant(1, self.dtype), self.shape)
        half = self ** (exponent // 2)
        square = apply_elementwise(Op.MULTIPLY, half, half)
        return apply_elementwise(Op.MULTIPLY, square, self) if exponent % 2 else square

    def __rpow__(self, base: float) -> "Tracer":
        return as_tracer(base, self.dtype) ** self

    def __matmul__(self, other: Any) -> "Tracer":
        other = as_tracer(other)
        dtype = np.result_type(self.dtype, other.dtype)
        if (self.ndim, other.ndim, dtype.kind) != (2, 2, "f") or self.shape[1] != other.shape[0]:
            raise TraceError(f"Cannot multiply {self!r} by {other!r}: use matching float matrices.")
        operands = (as_tracer(self, dtype).get_node(), as_tracer(other, dtype).get_node())
        shape = (self.shape[0], other.shape[1])
        return Tracer(Node(Op.MATMUL, operands, shape, dtype, Transposed()), shape)

    def __getitem__(self, index: Any) -> "Tracer":
        """Support only indices that add or remove an axis of length 1, such as x[:, None]."""
        entries = index if isinstance(index, tuple) else (index,)
        if all(entry is None or entry is ... or type(entry) in (int, slice) for entry in entries):
            view = np.broadcast_to(0, self.shape)[index]
            has_no_stride = all(entry.step is None for entry in entries if isinstance(entry, slice))
            if view.size == self.size and has_no_stride:
                return reshape(self, view.shape)
        raise TraceError(f"The index {index!r} cannot be compiled: use xp.take.")

    def _raise_no_value(self, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(f"{self!r} has no value until the step runs; choose with xp.where(...).")

    __bool__ = __float__ = __int__ = __index__ = __array__ = _raise_no_value

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"


def as_tracer(value: Any, dtype: Any = None) -> Tracer:
    """Convert a tracer, number or concrete array to a tracer, of `dtype` if it is given."""
    if not isinstance(value, Tracer):
        array = np.asarray(value, dtype)
        matrix = array.reshape(get_matrix_shape(array.shape))
        node = make_constant(matrix[0, 0], array.dtype) if array.size == 1 else make_literal(matrix)
        value = Tracer(node, array.shape)
    dtype = value.dtype if dtype is None else np.dtype(dtype)
    if dtype not in DTYPES:
        raise TraceError(f"{dtype} cannot be compiled: use {', '.join(map(str, DTYPES))}.")
    node = value.node
    if dtype != node.dtype:
        node = Node(Op.COPY, (node,), node.shape, dtype)
    return Tracer(node, value.shape)


def apply_elementwise(op: Op, *operands: Any) -> Tracer:
    """Trace the elementwise `op`, with NumPy's broadcasting and type promotion."""
    conditions = [as_tracer(operands[0], bool)] if op is Op.WHERE else []
    values = operands[len(conditions) :]
    dtype = np.result_type(*(getattr(value, "dtype", value) for value in values))
    kinds = "f" if op in FLOAT_OPS else "iu" if op in BITWISE_OPS else "fiu"
    if dtype.kind not in kinds + ("b" if op in BOOL_OPS else ""):
        raise TraceError(f"{op.name.lower()} does not take {dtype}: convert with xp.astype.")
    tracers = conditions + [as_tracer(value, dtype) for value in values]
    nodes = tuple(tracer.node for tracer in tracers)
    result_dtype = np.dtype(bool) if op in COMPARISONS else dtype
    node = Node(op, nodes, broadcast_node_shapes(nodes), result_dtype)
    return Tracer(node, np.broadcast_shapes(*(tracer.shape for tracer in tracers)))


def trace_sparse_matmul(indptr: Tracer, indices: Tracer, values: Tracer, dense: Any) -> Tracer:
    """Trace the matmul of a CSR matrix and the matrix `dense`."""
    dense = as_tracer(dense)
    dtype = np.result_type(values.dtype, dense.dtype)
    ndims = (indptr.ndim, indices.ndim, dense.ndim)
    if ndims != (1, 1, 2) or indices.shape != values.shape or dtype.kind != "f":
        raise TraceError(f"Cannot multiply the sparse {(indptr, indices, values)} by {dense!r}.")
    operands = [as_tracer(array, INDEX_DTYPE).get_node() for array in (indptr, indices)]
    operands += [as_tracer(array, dtype).get_node() for array in (values, dense)]
    shape = get_matrix_shape((indptr.size - 1, dense.shape[1]))
    return Tracer(Node(Op.SPARSE_MATMUL, tuple(operands), shape, dtype), shape)


def trace_gather_sum(table: Any, indices: Tracer, weights: Tracer) -> Tracer:
    """Trace the sums of `weights[i, j] * table[indices[i, j]]` over j."""
    operands = _get_indexed_row_operands(as_tracer(table), indices, weights)
    shape = (indices.shape[0], operands[0].shape[1])
    return Tracer(Node(Op.GATHER_SUM, operands, shape, operands[0].dtype), shape)


def trace_scatter_add(table: Tracer, indices: Tracer, weights: Tracer, updates: Tracer) -> Tracer:
    """Trace `table[indices[i, j]] += weights[i, j] * updates[i]`, in the order of i and j."""
    operands = _get_indexed_row_operands(table, indices, weights)
    if updates.shape != (expected := (indices.shape[0], table.shape[1])):
        raise TraceError(f"updates has the shape {updates.shape}; expected {expected}.")
    operands += (as_tracer(updates, table.dtype).get_node(),)
    return Tracer(Node(Op.SCATTER_ADD, operands, operands[0].shape, table.dtype), table.shape)


def _get_indexed_row_operands(table: Tracer, indices: Tracer, weights: Tracer) -> tuple[Node, ...]:
    has_valid_dtypes = table.dtype.kind == "f" and indices.dtype.kind in "iu"
    if not (
        has_valid_dtypes and table.ndim == indices.ndim == 2 and indices.shape == weights.shape
    ):
        raise TraceError(
            f"Cannot index {table!r} by {indices!r} with the weights {weights!r}: use a float "
            "matrix, and integer indices of the weights' 2-D shape."
        )
    operands = (table, as_tracer(indices, INDEX_DTYPE), as_tracer(weights, table.dtype))
    return tuple(operand.get_node() for operand in operands)


def trace_all_reduce(arrays: Sequence[Any], collective: object) -> list[Tracer]:
    tracers = [as_tracer(array) for array in arrays]
    if any(tracer.dtype.kind == "b" for tracer in tracers):
        raise TraceError("Booleans cannot be summed over ranks: convert with xp.astype.")
    # Trace all the copies before any sum, so that one all-reduce call covers them.
    copies = [
        Node(Op.COPY, (x.node,), get_matrix_shape(x.shape), x.dtype, Slot(Role.ALL_REDUCE, i))
        for i, x in enumerate(tracers)
    ]
    return [
        Tracer(Node(Op.ALL_REDUCE_SUM, (copy,), copy.shape, copy.dtype, collective), tracer.shape)
        for copy, tracer in zip(copies, tracers, strict=True)
    ]


def transpose(node: Node) -> Node:
    return Node(Op.TRANSPOSE, (node,), (node.shape[1], node.shape[0]), node.dtype)


def reshape(x: Tracer, shape: tuple[int, ...]) -> Tracer:
    shape = np.broadcast_to(0, x.shape).reshape(shape).shape  # validates `shape` and resolves -1
    old_shape, new_shape = get_matrix_shape(x.shape), get_matrix_shape(shape)
    if old_shape == new_shape:
        return Tracer(x.node, shape)
    if 1 in old_shape and 1 in new_shape:
        return Tracer(transpose(x.node), shape)
    raise TraceError(f"{x!r} cannot be reshaped to {shape}: only axes of length 1 can change.")
