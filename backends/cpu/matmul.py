"""Code generation for a stage whose anchor is a dense matmul.

It loops over passes of the depth, blocks of columns, and macro tiles of rows. `tiles.py` computes
each macro tile, and the elementwise epilogue runs while the results are in the cache.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace

from ..compiler.graph import Node
from .accumulators import multiply_add
from .bfloat16 import PackedOperands, should_pack_operands
from .context import ColumnRange, MatrixView, StageContext
from .expressions import Scope
from .ir import Index, Value
from .layout import MAX_CACHED_BYTES, make_row_major_layout
from .nonzeros import (
    MAX_CHUNK_BYTES,
    MAX_CHUNK_DEPTH,
    WORD_BITS,
    NonzeroMasks,
    estimate_break_even_density,
)
from .operands import Operands
from .partition import iter_column_share
from .rounding import ceil_div, round_up
from .target import BLOCK_ROWS, BLOCK_VECTORS, TILE_ROWS
from .tiles import Product, TileFormat

MACRO_TILE_ROWS = 8 * TILE_ROWS  # rows that are accumulated before each epilogue
STREAMING_MACRO_TILE_ROWS = 2 * TILE_ROWS  # fewer, so that arithmetic overlaps memory traffic
SPARSE_MACRO_TILE_ROWS = 22 * TILE_ROWS  # more, to amortize loading each chunk
MAX_DEPTH_BYTES = 2048  # keeps a column block of the right operand in the L2 cache
MAX_PADDING_FRACTION = 0.04  # below this, padding costs less than compiling a shorter tile
MAX_UNTILED_DEPTH = 4  # up to this depth, no register tile is used


def _choose_pass_depth(ctx: StageContext, anchor: Node, depth: int) -> int:
    right = ctx.matrices[ctx.stage.loads[anchor.inputs[1]]].layout
    right_bytes = depth * right.row_stride * anchor.dtype.itemsize
    if not right.padded and anchor.shape[0] > 1 and right_bytes > MAX_CHUNK_BYTES:
        # A tile reads one cache line from each row, and such lines compete for the same cache sets.
        return min(depth, WORD_BITS)
    pass_count = ceil_div(depth * anchor.dtype.itemsize, MAX_DEPTH_BYTES)
    return round_up(ceil_div(depth, pass_count), MAX_CHUNK_DEPTH) if pass_count > 1 else depth


class Matmul:
    def __init__(self, ctx: StageContext, anchor: Node) -> None:
        self._ctx, self._code, self._dtype = ctx, ctx.code, anchor.dtype
        self._row_count, self._column_count = anchor.shape
        self._is_left_transposed = anchor.attribute.left
        lanes, panel = ctx.tiling.lanes, ctx.tiling.panel
        self._block_count = ceil_div(self._column_count, BLOCK_VECTORS * lanes)
        self._block_width = round_up(ceil_div(self._column_count, self._block_count), panel)
        self._block_panels = self._block_width // panel

        operands_type = PackedOperands if should_pack_operands(ctx, anchor) else Operands
        self._depth = depth = ceil_div(ctx.stage.depth, operands_type.packing_factor)
        self._pass_depth = _choose_pass_depth(ctx, anchor, depth)
        self._is_multipass = self._pass_depth < depth
        self._operands = operands_type(ctx, anchor, self._pass_depth, self._block_width)
        operation = self._operands.get_multiply_add()
        self._format = TileFormat(anchor.dtype, lanes, self._is_left_transposed, operation)

        # Several passes need the partial sums of all rows. One needs only a macro tile's.
        height = BLOCK_ROWS if self._is_multipass else SPARSE_MACRO_TILE_ROWS
        self._sums_height = min(height, round_up(self._row_count, TILE_ROWS))
        layout = make_row_major_layout((self._sums_height, self._block_width), ctx.tiling)
        if self._is_multipass:
            layout = replace(layout, size=layout.size * self._block_count)
        self._sums = ctx.allocate_matrix(anchor.dtype, layout)

    def emit(self) -> None:
        ctx, code = self._ctx, self._code
        scope = Scope.for_stage(ctx)
        if self._depth <= MAX_UNTILED_DEPTH:
            self._emit_without_tiles(scope)
            return
        break_even = estimate_break_even_density(
            ctx, self._pass_depth, self._block_width, self._operands.right_layout
        )
        packing_factor = self._operands.packing_factor
        total_depth = (ctx.depth + (packing_factor - 1)) // packing_factor
        output_bytes = self._row_count * self._column_count * self._dtype.itemsize
        is_streaming = self._depth <= MAX_CHUNK_DEPTH and output_bytes > MAX_CACHED_BYTES
        end = total_depth if self._is_multipass else 1
        for depth_start in code.loop(0, end, self._pass_depth):
            depth = total_depth
            if self._is_multipass:
                depth = code.clamp_max(total_depth - depth_start, self._pass_depth)
            left = self._operands.prepare_left(depth_start, depth)
            height: Index = STREAMING_MACRO_TILE_ROWS if is_streaming else MACRO_TILE_ROWS
            if break_even:
                masks = NonzeroMasks(ctx, self._pass_depth, self._block_width)
                is_sparse = masks.build(left, self._is_left_transposed, depth, break_even)
                if self._depth > MAX_CHUNK_DEPTH:
                    height = code.select(is_sparse, SPARSE_MACRO_TILE_ROWS, height)
            for block, product in self._iter_macro_tiles(left, depth_start, depth, height):
                for width in self._iter_width_cases(block):
                    if break_even:
                        with code.emit_if(is_sparse):
                            self._format.multiply_sparse(ctx, product, masks, width)
                    with code.emit_if(is_sparse ^ True) if break_even else nullcontext():
                        self._multiply_dense(product, width)
                with code.emit_if(code.emit_binary("==", depth_start + depth, total_depth)):
                    self._emit_epilogue(scope, block, product)

    def _emit_epilogue(self, scope: Scope, block: Index, product: Product) -> None:
        if self._column_count == 1:
            scope.emit_rows(product.first_row, product.end_row, ColumnRange(0, 1), product.sums)
            return
        for row in self._code.loop(product.first_row, product.end_row):
            row_scope, sums = scope.at_row(row), product.sums.row(row)
            for strip, offset in self._iter_strips(block):
                row_scope.emit_span_stores(strip, sums.span(offset))

    def _emit_without_tiles(self, scope: Scope) -> None:
        """Keep each row's few left factors in registers. A tile would only add stores."""
        code, lanes = self._code, self._ctx.tiling.lanes
        left = self._operands.prepare_left(0, self._depth)

        def load_factor(row: Index, k: int) -> Value:
            i, j = (k, row) if self._is_left_transposed else (row, k)
            return left.row(i).column(j).load().splat(lanes)

        for block, product in self._iter_macro_tiles(left, 0, self._depth, BLOCK_ROWS):
            for row in code.loop(product.first_row, product.end_row):
                factors = [load_factor(row, k) for k in range(self._depth)]
                row_scope = scope.at_row(row)
                for strip, offset in self._iter_strips(block):
                    right = product.right.span(offset)
                    for inner, vector in row_scope.iter_vectors(strip):
                        total = code.constant(0, self._dtype)
                        for k in range(self._depth):
                            terms = right.row(k).read(vector.offset, lanes, vector.valid_lanes)
                            total = multiply_add(factors[k], terms, total)
                        inner.emit_stores(total if self._column_count > 1 else total.shuffle([0]))

    def _iter_macro_tiles(
        self, left: MatrixView, depth_start: Index, depth: Index, height: Index
    ) -> Iterator[tuple[Index, Product]]:
        """Yield the index of each one's column block, and its product."""
        ctx, code = self._ctx, self._code
        is_continued = code.emit_binary("<", 0, depth_start)
        for block, first, end in iter_column_share(ctx, self._block_count):
            columns = ColumnRange(block * self._block_panels, self._block_width)
            width = code.clamp_max(self._column_count - block * columns.width, columns.width)
            right = self._operands.prepare_right(columns, width, depth_start, depth)
            for start in code.loop(first, end, height):
                sums = self._sums.row(0 - start)
                if self._is_multipass:
                    sums = self._sums.row(block * self._sums_height - ctx.first_row)
                stop = code.clamp_max(start + height, end)
                yield block, Product(start, stop, depth, is_continued, left, right, sums)

    def _iter_width_cases(self, block: Index) -> Iterator[int]:
        """Branch on the width of `block`, since the last one may be narrower."""
        code, last_block = self._code, self._block_count - 1
        last_width = self._column_count - last_block * self._block_width
        if not last_block or last_width == self._block_width:
            yield last_width
            return
        for symbol, width in (("<", self._block_width), ("==", last_width)):
            with code.emit_if(code.emit_binary(symbol, block, last_block)):
                yield width

    def _iter_strips(self, block: Index) -> Iterator[tuple[ColumnRange, ColumnRange]]:
        """Loop over the panels of `block`. Yield each, and its position in the block."""
        code, panel = self._code, self._ctx.tiling.panel
        panel_count, remainder = divmod(self._column_count, panel)
        first = block * self._block_panels
        end: Index = panel_count
        if self._block_count > 1:
            end = code.clamp_max(first + self._block_panels, panel_count)
        for index in code.loop(first, end):
            yield ColumnRange(index, panel), ColumnRange(index - first, panel)
        if remainder:
            with code.emit_if(code.emit_binary("==", block, self._block_count - 1)):
                yield (
                    ColumnRange(panel_count, remainder),
                    ColumnRange(panel_count - first, remainder),
                )

    def _multiply_dense(self, product: Product, block_width: int) -> None:
        ctx, code, remainder = self._ctx, self._code, self._row_count % TILE_ROWS
        if TILE_ROWS - remainder <= MAX_PADDING_FRACTION * self._row_count:
            remainder = 0  # the results of rows past the end are unused
        full_rows = self._row_count - remainder
        # A tile of fewer rows is wider, to keep enough accumulators.
        width = max(TILE_ROWS // self._row_count, 1) * ctx.tiling.panel
        tile_count, last_width = divmod(block_width, width)
        last = ColumnRange(tile_count * width // ctx.tiling.panel, last_width)
        for span, count in ((ColumnRange(0, width), tile_count), (last, int(last_width > 0))):
            strip = replace(product, right=product.right.span(span), sums=product.sums.span(span))
            if count and full_rows:
                tiles = replace(strip, end_row=code.clamp_max(product.end_row, full_rows))
                self._format.multiply_dense(ctx, tiles, TILE_ROWS, span.width, count)
            if count and remainder:
                tiles = replace(strip, first_row=full_rows)
                self._format.multiply_dense(ctx, tiles, remainder, span.width, count)
