"""Code generation for the elementwise expressions of a stage."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ..compiler.fusion import TRANSCENDENTAL_OPS
from ..compiler.graph import DYNAMIC_ROWS, INDEX_DTYPE, DType, Node, Op, Role
from . import vector_math
from .context import ColumnRange, MatrixView, StageContext, Vector
from .ir import INT64, FunctionBuilder, Index, Pointer, Value
from .layout import ALIGNMENT, MAX_CACHED_BYTES

MIN_VECTORIZED_ROWS = 3
PREFETCH_ROWS = 4


def emit_maximum(a: Value, b: Value) -> Value:
    return _propagate_nan(b, a.code.clamp_min(a, b))


def emit_minimum(a: Value, b: Value) -> Value:
    return _propagate_nan(b, a.code.clamp_max(a, b))


def _propagate_nan(x: Value, otherwise: Value) -> Value:
    return x.code.select(x.not_equals(x), x, otherwise)  # this folds away for a constant


def emit_negative(x: Value) -> Value:
    return x.code.emit(f"fneg {x}", x.dtype, x.lanes) if x.dtype.kind == "f" else 0 - x


def emit_abs(x: Value) -> Value:
    return (
        x.code.call_intrinsic("fabs", x) if x.dtype.kind == "f" else x.code.select(x < 0, 0 - x, x)
    )


def _make_shift(operation: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def shift(x: Value, bit_count: Value) -> Value:
        # In LLVM, a shift by the bit width or more is undefined. NumPy shifts all bits out.
        max_shift = 8 * x.dtype.itemsize - 1
        is_in_range = (bit_count >= 0) & (bit_count <= max_shift)
        shifted = operation(x, bit_count)
        almost_all = operation(x, x.code.as_value(max_shift, x.dtype))
        return x.code.select(
            is_in_range, shifted, operation(almost_all, x.code.as_value(1, x.dtype))
        )

    return shift


ELEMENTWISE: dict[Op, Callable[..., Value]] = {
    Op.COPY: lambda x: x,
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.truediv,
    Op.NEGATIVE: emit_negative,
    Op.ABS: emit_abs,
    Op.MAXIMUM: emit_maximum,
    Op.MINIMUM: emit_minimum,
    Op.FLOOR: lambda x: x.code.call_intrinsic("floor", x),
    Op.SQRT: lambda x: x.code.call_intrinsic("sqrt", x),
    Op.EXP: vector_math.exp,
    Op.LOG: vector_math.log,
    Op.TANH: vector_math.tanh,
    Op.SIN: vector_math.sin,
    Op.COS: vector_math.cos,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.EQUAL: Value.equals,
    Op.NOT_EQUAL: Value.not_equals,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.SHIFT_LEFT: _make_shift(operator.lshift),
    Op.SHIFT_RIGHT: _make_shift(operator.rshift),
    Op.WHERE: lambda condition, a, b: condition.code.select(condition, a, b),
}


@dataclass(frozen=True)
class _ScalarFunction:
    """Out of line, because many stages repeat the same scalars, such as a step size."""

    op: Op
    dtype: DType

    def __call__(self, code: FunctionBuilder) -> None:
        result, x = code.arguments
        Pointer(result, self.dtype).store(ELEMENTWISE[self.op](x))


def _can_vectorize_rows(ctx: StageContext) -> bool:
    (height, width), stage = ctx.stage.shape, ctx.stage
    columns = [*stage.stores, *(b for node, b in stage.loads.items() if node.shape == stage.shape)]
    layouts = [ctx.matrices[buffer].layout for buffer in columns]
    is_contiguous = all(layout.padded and layout.row_stride == 1 for layout in layouts)
    return width == 1 and height >= MIN_VECTORIZED_ROWS and is_contiguous


@dataclass(frozen=True)
class Scope:
    """A level of a stage's loop nest, with the values that are already computed there.

    Values that are invariant over the stage or over a row are hoisted out of the inner loops. A
    node with one column is a scalar, and any other node is a vector. In a stage of one column,
    vectors run across the rows instead.
    """

    ctx: StageContext
    row: Index = 0
    vector: Vector | None = None
    values: dict[Node, Value] = field(default_factory=dict)
    splats: dict[Node, Value] = field(default_factory=dict)  # scalar values, broadcast to vectors
    row_mask: Value | None = None  # if vectors run across the rows: which lanes exist

    @classmethod
    def for_stage(cls, ctx: StageContext) -> "Scope":
        return cls(ctx)._hoist(lambda node: node.shape == (1, 1))

    def at_row(self, row: Index) -> "Scope":
        scope = Scope(self.ctx, row, None, dict(self.values), dict(self.splats))
        return scope._hoist(lambda node: node.shape[1] == 1)

    def at_vector(self, vector: Vector) -> "Scope":
        return Scope(self.ctx, self.row, vector, dict(self.values), dict(self.splats))

    def emit_stores(self, anchor: Value | None) -> None:
        """Compute and store the stage's outputs in this scope, given the value of `anchor`."""
        stage = self.ctx.stage
        if stage.anchor and anchor:
            self.values[stage.anchor] = anchor
        values = {buffer: self.evaluate(node) for buffer, node in stage.stores.items()}
        for buffer, value in values.items():
            matrix = self.ctx.matrices[buffer].row(self.row)
            if self.row_mask:
                matrix.start.store_masked(value.splat(self.row_mask.lanes), self.row_mask)
            elif self.vector and stage.shape[1] > 1:
                matrix.vector(self.vector).store(value.splat(self.ctx.tiling.lanes))
            else:
                matrix.start.store(value)

    def emit_rows(
        self, first: Index, end: Index, span: ColumnRange, sums: MatrixView | None
    ) -> None:
        """Store the outputs for `span` of some rows. `sums` has any anchor's values, from row 0."""
        ctx, code, lanes = self.ctx, self.ctx.code, self.ctx.tiling.lanes
        if not _can_vectorize_rows(ctx):
            for row in code.loop(first, end):
                self.at_row(row).emit_span_stores(span, sums and sums.row(row))
            return
        lane_indices = code.constant(range(lanes), INDEX_DTYPE)
        for row in code.loop(first, end, lanes):
            row_mask = lane_indices < code.as_value(end - row).convert(INDEX_DTYPE)
            scope = Scope(ctx, row, None, dict(self.values), {}, row_mask)
            scope.emit_stores(scope._load_column(sums) if sums else None)

    def emit_column_stores(self, first: Index, end: Index) -> None:
        """Store the outputs for this scope's vector in some rows."""
        assert self.vector
        self._hoist(lambda node: node.shape[0] == 1)
        for row in self.ctx.code.loop(first, end):
            self.at_row(row).at_vector(self.vector).emit_stores(None)

    def emit_span_stores(self, span: ColumnRange, sums: MatrixView | None) -> None:
        """Store the outputs for `span` of the row. `sums` starts at any anchor's values."""
        lanes = self.ctx.tiling.lanes if self.ctx.stage.shape[1] > 1 else 1
        for scope, offset in self.iter_vectors(span):
            scope.emit_stores(sums.vector(offset).load(lanes) if sums else None)

    def iter_vectors(self, span: ColumnRange) -> Iterator[tuple["Scope", Vector]]:
        """Yield each vector's scope, and its position relative to the start of `span`."""
        ctx = self.ctx
        for panel in ctx.split_span(ColumnRange(0, span.width), ctx.tiling.panel):
            columns = ColumnRange(span.panel + panel.panel, panel.width)
            for vector in ctx.get_vectors(panel):
                yield self.at_vector(replace(vector, span=columns)), vector

    def evaluate(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = self._compute(node)
        return self.values[node]

    def _hoist(self, is_invariant: Callable[[Node], bool]) -> "Scope":
        stage = self.ctx.stage
        computed = stage.get_computed_nodes()
        dependents = {stage.anchor}
        dependents.update(node for node in computed if dependents.intersection(node.inputs))
        elementwise = [node for node in computed if node.op in ELEMENTWISE]
        candidates = [*stage.stores.values(), *(n for node in elementwise for n in node.inputs)]
        candidates += [
            index for node in computed if node.op is Op.GATHER for index in node.inputs[1:]
        ]
        for node in candidates:
            if is_invariant(node) and node not in dependents:
                self.evaluate(node)
        for node in elementwise:
            for operand in node.inputs if node.shape[1] > 1 else ():
                if operand in self.values and operand not in self.splats:
                    self.splats[operand] = self.values[operand].splat(self.ctx.tiling.lanes)
        return self

    def _compute(self, node: Node) -> Value:
        ctx, code = self.ctx, self.ctx.code
        if node in ctx.stage.loads:
            matrix = ctx.matrices[ctx.stage.loads[node]]
            if self.row_mask and node.shape[0] > 1:
                return self._load_column(matrix)
            self._prefetch_state(node)
            return self._load_row(matrix.row(self.row if node.shape[0] > 1 else 0), node.shape[1])
        if node.op is Op.CONSTANT:
            return code.constant(node.attribute, node.dtype)
        if node.op is Op.ROW_INDEX:
            first = code.as_value(self.row).convert(INDEX_DTYPE)
            lane_indices = code.constant(range(ctx.tiling.lanes), INDEX_DTYPE)
            return first + lane_indices if self.row_mask else first
        if node.op is Op.COLUMN_INDEX:
            assert self.vector
            first = code.as_value(self.vector.span.panel * ctx.tiling.panel + self.vector.offset)
            return first.convert(INDEX_DTYPE) + code.constant(range(ctx.tiling.lanes), INDEX_DTYPE)
        if node.op is Op.GATHER:
            return self._gather(node)
        splats = self.splats if node.shape[1] > 1 else {}
        operands = [splats.get(operand) or self.evaluate(operand) for operand in node.inputs]
        if node.op in TRANSCENDENTAL_OPS and node.shape == (1, 1):
            result = code.alloca(node.dtype, 1)
            code.call_shared(_ScalarFunction(node.op, node.dtype), result.address, *operands)
            return result.load()
        return ELEMENTWISE[node.op](*operands).convert(node.dtype)

    def _prefetch_state(self, node: Node) -> None:
        """An update reads more panels at once than the hardware prefetcher follows."""
        buffer, vector = self.ctx.stage.loads[node], self.vector
        matrix, itemsize = self.ctx.matrices[buffer], buffer.dtype.itemsize
        is_large = matrix.layout.size * itemsize > MAX_CACHED_BYTES and node.shape[0] > 1
        starts_line = vector and vector.offset * itemsize % ALIGNMENT == 0
        if vector and starts_line and is_large and buffer.slot.role is Role.STATE:
            matrix.row(self.row + PREFETCH_ROWS).vector(vector).prefetch()

    def _load_column(self, matrix: MatrixView) -> Value:
        lanes, stride = self.ctx.tiling.lanes, matrix.layout.row_stride
        start = matrix.row(self.row).start
        if stride == 1:
            return start.load(lanes)
        return start.gather(self.ctx.code.constant(range(0, lanes * stride, stride), INT64), False)

    def _load_row(self, matrix: MatrixView, column_count: int) -> Value:
        if column_count == 1:
            return matrix.start.load()
        assert self.vector
        vector, lanes = self.vector, self.ctx.tiling.lanes
        return matrix.span(vector.span).read(vector.offset, lanes, vector.valid_lanes)

    def _gather(self, node: Node) -> Value:
        table, row, column = node.inputs
        matrix = self.ctx.matrices[self.ctx.stage.loads[table]]
        rows = self._evaluate_index(row, table.shape[0])
        if rows.lanes == 1 and column.op is Op.COLUMN_INDEX and column.shape[1] == table.shape[1]:
            return self._load_row(matrix.row(rows.convert(INT64)), table.shape[1])
        columns = self._evaluate_index(column, table.shape[1])
        if rows.lanes == 1:
            start, offsets = matrix.row(rows.convert(INT64)).start, columns
        else:
            start = matrix.start
            offsets = rows.convert(INT64) * matrix.layout.row_stride + columns.convert(INT64)
        return start.gather(offsets, self.ctx.codegen.target.has_fast_gather)

    def _evaluate_index(self, index: Node, length: int) -> Value:
        """Clamp `index`, since padding lanes are arbitrary. The host checks dynamic tables."""
        code, value = self.ctx.code, self.evaluate(index)
        if length != DYNAMIC_ROWS:
            return code.clamp_max(code.clamp_min(value, 0), length - 1)
        if value.lanes > 1 and self.row_mask:
            return code.select(self.row_mask, value, value.shuffle([0]))
        if value.lanes > 1 and self.vector:
            return value.shuffle([lane % self.vector.valid_lanes for lane in range(value.lanes)])
        return value
