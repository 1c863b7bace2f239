"""Code generation for a stage whose anchor is a CSR-by-dense matmul.

Each entry of a sparse row scales one row of the dense matrix, which is accumulated in registers.
"""

from collections.abc import Iterator

from ..compiler.graph import Node
from .accumulators import Accumulators
from .context import ColumnRange, MatrixView, StageContext
from .expressions import Scope
from .ir import INT64, UINT32, Index, Value
from .layout import ALIGNMENT, MAX_CACHED_BYTES, make_row_major_layout
from .rounding import ceil_div, round_up

PREFETCH_DISTANCE = 6  # in entries; the hardware cannot predict their dense rows


def iter_column_blocks(ctx: StageContext, width: int) -> Iterator[ColumnRange]:
    """Split into the fewest blocks that fit in the registers, of about equal width."""
    max_width = (ctx.codegen.target.register_count - 2) * ctx.tiling.lanes
    block_count = ceil_div(width, max_width // ctx.tiling.panel * ctx.tiling.panel)
    block_width = round_up(ceil_div(width, block_count), ctx.tiling.panel)
    return ctx.split_span(ColumnRange(0, width), block_width)


class SparseMatmul:
    def __init__(self, ctx: StageContext, anchor: Node) -> None:
        self._ctx, self._code, self._anchor = ctx, ctx.code, anchor
        matrices = [ctx.matrices[ctx.stage.loads[operand]] for operand in anchor.inputs]
        self._indptr, self._indices, self._values, self._right = matrices
        self._capacity, self._depth = anchor.inputs[1].shape[1], anchor.inputs[3].shape[0]

    def emit(self) -> None:
        ctx, width = self._ctx, self._anchor.shape[1]
        layout = make_row_major_layout((1, width), ctx.tiling)
        sums = ctx.allocate_matrix(self._anchor.dtype, layout)
        scope = Scope.for_stage(ctx)
        for row in self._code.loop(ctx.first_row, ctx.end_row):
            first, end = (self._load_index(self._indptr, row + i, self._capacity) for i in (0, 1))
            for block in iter_column_blocks(ctx, width):
                self._multiply(first, end, block, sums)
            scope.at_row(row).emit_span_stores(ColumnRange(0, width), sums)

    def _multiply(self, first: Value, end: Value, block: ColumnRange, sums: MatrixView) -> None:
        code, lanes, dtype = self._code, self._ctx.tiling.lanes, self._anchor.dtype
        vectors = self._ctx.get_vectors(block)
        totals = Accumulators.zeros(self._ctx, dtype, 1, len(vectors))
        for entry in code.loop(first, end):
            if self._right.layout.size * dtype.itemsize > MAX_CACHED_BYTES:
                next_entry = code.clamp_max(entry + PREFETCH_DISTANCE, self._capacity - 1)
                next_row = self._get_dense_row(next_entry)
                for vector in vectors[:: ALIGNMENT // (lanes * dtype.itemsize) or 1]:
                    next_row.vector(vector).prefetch()
            factor = self._values.column(entry)
            totals.add([factor], self._get_dense_row(entry).span(block), block.width)
        totals.store(sums.span(block))

    def _get_dense_row(self, entry: Index) -> MatrixView:
        return self._right.row(self._load_index(self._indices, entry, self._depth - 1))

    def _load_index(self, indices: MatrixView, offset: Index, max_index: int) -> Value:
        """Load and clamp an index. As it is read unsigned, a negative one is too large."""
        index = indices.column(offset).load().convert(UINT32).convert(INT64)
        return self._code.clamp_max(index, max_index)
