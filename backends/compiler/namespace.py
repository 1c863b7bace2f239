"""The `xp` namespace of a traced step: the subset of the Array API that compiles."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .graph import (
    INDEX_DTYPE,
    Node,
    Op,
    make_column_indices,
    make_constant,
    make_gather,
    make_row_indices,
)
from .tracer import (
    TraceError,
    Tracer,
    apply_elementwise,
    as_tracer,
    reshape,
    trace_gather_sum,
    trace_scatter_add,
)


class TracingNamespace:
    """The elementwise primitives, and the functions that are composed from them."""

    bool, uint8, uint32 = np.dtype("bool"), np.dtype("uint8"), np.dtype("uint32")
    int32, int64 = np.dtype("int32"), np.dtype("int64")
    float32, float64 = np.dtype("float32"), np.dtype("float64")
    pi, e, inf, nan, newaxis = math.pi, math.e, math.inf, math.nan, None
    finfo, iinfo, isdtype = np.finfo, np.iinfo, staticmethod(np.isdtype)
    # Extensions of the Array API. Their indices are clamped to the table.
    gather_sum, scatter_add = staticmethod(trace_gather_sum), staticmethod(trace_scatter_add)

    def __init__(self) -> None:
        api_names = {"AND": "bitwise_and", "OR": "bitwise_or", "XOR": "bitwise_xor"}
        api_names |= {"SHIFT_LEFT": "bitwise_left_shift", "SHIFT_RIGHT": "bitwise_right_shift"}
        for op in Op:
            if Op.ADD.value <= op.value <= Op.WHERE.value:
                name = api_names.get(op.name, op.name.lower())
                setattr(self, name, partial(apply_elementwise, op))
        self.logical_and = partial(apply_elementwise, Op.AND)
        self.logical_or = partial(apply_elementwise, Op.OR)
        self.reshape = reshape

    def __getattr__(self, name: str) -> Callable[..., Tracer]:
        if name.startswith("__"):
            raise AttributeError(name)
        supported = ", ".join(member for member in dir(self) if not member.startswith("_"))
        raise TraceError(f"xp.{name} cannot be compiled. The supported names are: {supported}.")

    # Array creation

    def asarray(self, x: Any, dtype: Any = None) -> Tracer:
        return as_tracer(x, dtype)

    def astype(self, x: Tracer, dtype: Any, copy: Any = True) -> Tracer:
        return as_tracer(x, dtype)

    def full(self, shape: int | tuple[int, ...], fill_value: Any, dtype: Any = None) -> Tracer:
        return self.broadcast_to(as_tracer(fill_value, dtype), np.broadcast_shapes(shape))

    def zeros(self, shape: int | tuple[int, ...], dtype: Any = None) -> Tracer:
        return self.full(shape, 0.0, dtype)

    def ones(self, shape: int | tuple[int, ...], dtype: Any = None) -> Tracer:
        return self.full(shape, 1.0, dtype)

    def full_like(self, x: Tracer, fill_value: Any, dtype: Any = None) -> Tracer:
        return self.full(x.shape, fill_value, x.dtype if dtype is None else dtype)

    def zeros_like(self, x: Tracer, dtype: Any = None) -> Tracer:
        return self.full_like(x, 0, dtype)

    def ones_like(self, x: Tracer, dtype: Any = None) -> Tracer:
        return self.full_like(x, 1, dtype)

    def arange(self, start: int, stop: int | None = None, dtype: Any = np.int64) -> Tracer:
        start, stop = (0, start) if stop is None else (start, stop)
        return as_tracer(Tracer(make_column_indices(stop - start), (stop - start,)), dtype) + start

    # Shapes and indices

    def broadcast_to(self, x: Tracer, shape: tuple[int, ...]) -> Tracer:
        return Tracer(x.node, np.broadcast_to(np.broadcast_to(0, x.shape), shape).shape)

    def expand_dims(self, x: Tracer, axis: int = 0) -> Tracer:
        return reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), axis).shape)

    def matrix_transpose(self, x: Tracer) -> Tracer:
        return x.mT

    def take(self, x: Tracer, indices: Tracer, axis: int = 0) -> Tracer:
        """Gather along `axis`. An index that is computed in the step is clamped to `x`."""
        if indices.ndim != 1:
            raise TraceError("xp.take requires 1-D indices. Use xp.take_along_axis.")
        if x.ndim == 1:
            node = make_gather(x.get_node(), make_constant(0, INDEX_DTYPE), _to_index_node(indices))
            return Tracer(node, indices.shape)
        is_axis_0 = axis % 2 == 0
        return self.take_along_axis(x, reshape(indices, (-1, 1) if is_axis_0 else (1, -1)), axis)

    def take_along_axis(self, x: Tracer, indices: Tracer, axis: int = -1) -> Tracer:
        if (x.ndim, indices.ndim) != (2, 2):
            raise TraceError("xp.take_along_axis requires 2-D x and indices.")
        other_axis = 1 - axis % 2
        np.broadcast_shapes(x.shape[other_axis], indices.shape[other_axis])
        table, index = x.get_node(), _to_index_node(indices)
        if other_axis:
            node = make_gather(table, index, make_column_indices(x.shape[1]))
        else:
            node = make_gather(table, make_row_indices(x.shape[0]), index)
        return Tracer(node, node.shape)

    # Matmul and reductions

    def matmul(self, left: Tracer, right: Tracer) -> Tracer:
        return left @ right

    def sum(self, x: Tracer, axis: int | None = None, keepdims: Any = False) -> Tracer:
        x = x if x.dtype.kind == "f" else as_tracer(x, "int64")
        return self._reduce(Op.ROW_SUM, x, axis, keepdims)

    def max(self, x: Tracer, axis: int | None = None, keepdims: Any = False) -> Tracer:
        return self._reduce(Op.ROW_MAX, x, axis, keepdims)

    def min(self, x: Tracer, axis: int | None = None, keepdims: Any = False) -> Tracer:
        reverse = operator.neg if x.dtype.kind == "f" else operator.invert
        return reverse(self.max(reverse(x), axis, keepdims))

    def mean(self, x: Tracer, axis: int | None = None, keepdims: Any = False) -> Tracer:
        total = self.sum(x, axis, keepdims)
        return total / (x.size // total.size)

    def _reduce(self, op: Op, x: Tracer, axis: int | None, keepdims: Any) -> Tracer:
        def reduce_rows(matrix: Tracer) -> Tracer:
            shape = (matrix.shape[0], 1)
            return Tracer(Node(op, (matrix.get_node(),), shape, matrix.dtype), shape)

        if x.dtype.kind == "b":
            raise TraceError("A reduction of bool cannot be compiled: convert with xp.astype.")
        shape = np.empty([min(n, 1) for n in x.shape]).sum(axis=axis, keepdims=keepdims).shape
        result = x if x.ndim == 2 else reshape(x, (1, -1))
        reduces_axis_0 = axis is None or (x.ndim == 2 and axis % 2 == 0)
        if (axis is None or not reduces_axis_0) and result.shape[1] > 1:
            result = reduce_rows(result)
        if reduces_axis_0 and (row_count := result.shape[0]) > 1:
            if op is Op.ROW_SUM and x.dtype.kind == "f":  # as a matmul, it needs no new kernel
                result = as_tracer(np.ones((1, row_count), x.dtype)) @ result
            else:
                result = reduce_rows(result.mT).mT
        return result if len(shape) == 2 else reshape(result, (-1,) * len(shape))

    # Elementwise functions

    def greater(self, x: Any, y: Any) -> Tracer:
        return apply_elementwise(Op.LESS, y, x)

    def greater_equal(self, x: Any, y: Any) -> Tracer:
        return apply_elementwise(Op.LESS_EQUAL, y, x)

    def logical_not(self, x: Tracer) -> Tracer:
        return ~x

    def isnan(self, x: Tracer) -> Tracer:
        return apply_elementwise(Op.NOT_EQUAL, x, x)

    def isfinite(self, x: Tracer) -> Tracer:
        return abs(x) < math.inf

    def pow(self, x: Tracer, exponent: Any) -> Tracer:
        return x.__pow__(exponent)

    def square(self, x: Tracer) -> Tracer:
        return x * x

    def reciprocal(self, x: Tracer) -> Tracer:
        return 1 / x

    def ceil(self, x: Tracer) -> Tracer:
        return -apply_elementwise(Op.FLOOR, -x)

    def sign(self, x: Tracer) -> Tracer:
        return self.where(x > 0, 1, self.where(x < 0, -1, x))

    def clip(self, x: Tracer, min: Any = None, max: Any = None) -> Tracer:
        x = x if min is None else apply_elementwise(Op.MAXIMUM, x, min)
        return x if max is None else apply_elementwise(Op.MINIMUM, x, max)

    def log1p(self, x: Tracer) -> Tracer:
        # The factor x / rounded cancels the rounding error of 1 + x.
        rounded = (1 + x) - 1
        is_exact = self.equal(rounded, 0) | self.equal(x, math.inf)
        return self.where(is_exact, x, self.log(1 + x) * (x / rounded))

    def expm1(self, x: Tracer) -> Tracer:
        half = self.tanh(x / 2)
        return self.where(abs(x) < 1, 2 * half / (1 - half), self.exp(x) - 1)

    def logaddexp(self, x: Any, y: Any) -> Tracer:
        distance = self.where(self.equal(x, y), 0, abs(self.subtract(x, y)))
        return self.maximum(x, y) + self.log1p(self.exp(-distance))

    def sinh(self, x: Tracer) -> Tracer:
        return (self.expm1(x) - self.expm1(-x)) / 2

    def cosh(self, x: Tracer) -> Tracer:
        return (self.exp(x) + self.exp(-x)) / 2


def _to_index_node(indices: Tracer) -> Node:
    if indices.dtype.kind not in "iu":
        raise TraceError(f"Indices must be integers, not {indices.dtype}.")
    return as_tracer(indices, INDEX_DTYPE).get_node()
