"""Matmuls with so few columns that a vector across them would be mostly padding.

Vectors run along the left operand's contiguous axis: its depth or its rows. They also run along the
depth if there are too few rows to amortize transposing the right operand.
"""

from ..compiler.graph import Node, Transposed
from .accumulators import Accumulators, FactorLoader
from .context import ColumnRange, MatrixView, StageContext
from .expressions import Scope
from .ir import INT32, Index, Value
from .layout import MemoryLayout, make_panel_layout, make_row_major_layout
from .partition import can_split_columns
from .rounding import round_up
from .target import BLOCK_ROWS, TILE_ROWS
from .transpose import transpose_square

MIN_DEPTH = 24  # amortizes the transpose of the results
MAX_ROWWISE_ROWS = 4
MAX_CACHED_ELEMENTS = 2**17  # a larger right operand is read from memory faster by a transpose


def is_narrow(ctx: StageContext, anchor: Node) -> bool:
    (height, width), lanes = anchor.shape, ctx.tiling.lanes
    if not ctx.matrices[ctx.stage.loads[anchor.inputs[1]]].layout.padded:
        return False  # the transpose reads whole squares
    if can_split_columns(ctx.stage):
        return False
    if _has_few_rows(ctx, anchor):
        return True
    is_supported = not anchor.attribute.left or (height >= lanes and not anchor.attribute.right)
    return is_supported and width <= min(lanes // 2, TILE_ROWS) and ctx.stage.depth >= MIN_DEPTH


def _has_few_rows(ctx: StageContext, anchor: Node) -> bool:
    (height, width), depth = anchor.shape, ctx.stage.depth
    is_suitable = depth >= MIN_DEPTH * height and TILE_ROWS < width <= MAX_CACHED_ELEMENTS // depth
    return height <= MAX_ROWWISE_ROWS and is_suitable and anchor.attribute == Transposed(right=True)


class NarrowMatmul:
    def __init__(self, ctx: StageContext, anchor: Node) -> None:
        self._ctx, self._code, self._anchor = ctx, ctx.code, anchor
        self._height, self._width = anchor.shape
        self._lanes, self._dtype = ctx.tiling.lanes, anchor.dtype
        self._left, self._right = (ctx.matrices[ctx.stage.loads[n]] for n in anchor.inputs)

    def emit(self) -> None:
        ctx, scope = self._ctx, Scope.for_stage(self._ctx)
        if _has_few_rows(ctx, self._anchor):
            sums = self._multiply_rowwise()
        elif self._anchor.attribute.left:
            sums = self._multiply_along_rows()
        else:
            sums = self._multiply_along_depth()
        scope.emit_rows(ctx.first_row, ctx.end_row, ColumnRange(0, self._width), sums)

    def _multiply_along_rows(self) -> MatrixView:
        """Compute the transposed result one panel of rows at a time, and transpose it back."""
        ctx, code, lanes, panel = self._ctx, self._code, self._lanes, self._ctx.tiling.panel
        vector_count = min(panel, round_up(self._height, lanes)) // lanes
        aligned = ctx.first_row // panel * panel
        transposed = ctx.allocate_matrix(self._dtype, make_panel_layout((lanes, panel), panel))
        layout = make_panel_layout((BLOCK_ROWS + 2 * panel, lanes), panel)
        result = ctx.allocate_matrix(self._dtype, layout).row(0 - aligned)
        for first_row in code.loop(aligned, ctx.end_row, panel):
            ctx.emit_prefetch()
            sums = Accumulators.zeros(ctx, self._dtype, self._width, vector_count)
            for k in code.loop(0, ctx.depth):
                left, right = self._left.from_column(first_row).row(k), self._right.row(k)
                sums.add([right.column(i) for i in range(self._width)], left, self._height)
            sums.store(transposed)
            for i in range(0, vector_count * lanes, lanes):
                transpose_square(ctx, transposed.from_column(i), result.row(first_row + i))
        return result

    def _multiply_along_depth(self) -> MatrixView:
        ctx, code, lanes, width = self._ctx, self._code, self._lanes, self._width
        fits_in_tile = width <= ctx.codegen.target.tile_vectors
        height = min(self._height, TILE_ROWS if fits_in_tile else TILE_ROWS // 2)
        layout = MemoryLayout(ctx.tiling.panel, width, ctx.tiling.panel, BLOCK_ROWS * width)
        result = ctx.allocate_matrix(self._dtype, layout).row(0 - ctx.first_row)
        right = self._transpose_right()
        for first_row in code.loop(ctx.first_row, ctx.end_row, height):
            totals = self._compute_dot_products(self._left.row(first_row), height, right, width)
            for i in range(0, len(totals), lanes):
                (result.row(first_row).start + i).store(_sum_lanes(totals[i : i + lanes]))
        return result

    def _multiply_rowwise(self) -> MatrixView:
        ctx, code, lanes = self._ctx, self._code, self._lanes
        layout = make_row_major_layout(self._anchor.shape, ctx.tiling)
        result = ctx.allocate_matrix(self._dtype, layout)
        for column in code.loop(0, self._width, lanes):
            for row in code.loop(ctx.first_row, ctx.end_row):
                left, right = self._left.row(row), self._right.row(column)
                totals = self._compute_dot_products(left, 1, right, lanes)
                result.row(row).column(column).store(_sum_lanes(totals))
        return result

    def _compute_dot_products(
        self, left: MatrixView, height: int, right: MatrixView, width: int
    ) -> list[Value]:
        """Return per-lane partial dot products of each row of `left` with each of `right`."""
        ctx, code, lanes = self._ctx, self._code, self._lanes
        make_loader = self._make_loader
        ctx.emit_prefetch()
        sums = Accumulators.zeros(ctx, self._dtype, height, width)
        aligned_depth = ctx.depth // lanes * lanes
        for k in code.loop(0, aligned_depth, lanes):
            sums.add_outer_product(make_loader(left, k, lanes), make_loader(right, k, lanes))
        for k in code.loop(aligned_depth, ctx.depth, lanes):
            remainder = ctx.depth - aligned_depth
            sums.add_outer_product(
                make_loader(left, k, remainder), make_loader(right, k, remainder)
            )
        return sums.get_values()

    def _transpose_right(self) -> MatrixView:
        ctx, shape = self._ctx, (self._lanes, self._ctx.stage.depth)
        if self._anchor.attribute.right:
            return self._right
        if self._width == 1:  # a single column is contiguous, like a row
            return MatrixView(self._right.start, make_row_major_layout(shape, ctx.tiling))
        transposed = ctx.allocate_matrix(self._dtype, make_panel_layout(shape, ctx.tiling.panel))
        for k in self._code.loop(0, ctx.depth, self._lanes):
            transpose_square(ctx, self._right.row(k), transposed.from_column(k))
        return transposed

    def _make_loader(self, matrix: MatrixView, k: Index, lane_count: Index) -> FactorLoader:
        """Return a loader of a row's vector at depth `k`, zeroed after `lane_count` lanes."""
        code, terms = self._code, matrix.from_column(k)
        is_valid = code.constant(range(self._lanes), INT32) < code.as_value(lane_count).convert(
            INT32
        )
        return lambda row: code.select(is_valid, terms.row(row).start.load(self._lanes), 0)


def _sum_lanes(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the horizontal sum of `vectors[i]`."""
    lanes = vectors[0].lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors[0]
