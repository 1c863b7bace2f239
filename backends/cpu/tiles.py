"""The inner loops of a dense matmul, as functions that all the stages of a step share.

Each keeps a tile of accumulators in registers over the depth loop, where an iteration multiplies
vectors of the right operand by broadcast elements of the left. Each accumulator adds its terms in
order, so the result does not depend on tiling, thread count or skipped zeros.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..compiler.graph import DType
from .accumulators import Accumulators, MultiplyAdd
from .context import MatrixView, StageContext, emit_prefetch_call
from .ir import FunctionBuilder, Index, Pointer, Value
from .layout import MemoryLayout
from .nonzeros import NonzeroMasks, choose_chunk_depth, iter_set_bits, load_mask
from .rounding import round_up

PREFETCH_TILES = 3


@dataclass(frozen=True)
class Product:
    """`sums = left @ right` over `depth`, in some rows. `left` and `sums` start at row 0."""

    first_row: Index
    end_row: Index
    depth: Index
    is_continued: Value  # whether to add to `sums`
    left: MatrixView
    right: MatrixView
    sums: MatrixView


@dataclass(frozen=True)
class TileFormat:
    """What the inner loops need to know about a matmul, apart from its `Product`."""

    dtype: DType
    lanes: int
    is_left_transposed: bool
    multiply_add: MultiplyAdd

    def multiply_dense(
        self, ctx: StageContext, product: Product, height: int, width: int, tile_count: int
    ) -> None:
        """Compute `tile_count` adjacent tiles for every `height` rows. The last may overrun."""
        kernel = _DenseKernel(self, *self._describe_operands(product, width), height)
        tile_stride = product.right.layout.get_column_offset(round_up(width, ctx.tiling.panel))
        arguments = (ctx.thread_local.address, tile_count, tile_stride, *_get_arguments(product))
        ctx.code.call_shared(kernel, *arguments)

    def multiply_sparse(
        self, ctx: StageContext, product: Product, masks: NonzeroMasks, width: int
    ) -> None:
        """Compute the first `width` columns, from the terms that `masks` marks."""
        operands = self._describe_operands(product, width)
        kernel = _SparseKernel(self, *operands, masks.height, choose_chunk_depth(ctx, width))
        addresses = (ctx.thread_local.address, masks.start.address)
        ctx.code.call_shared(kernel, *addresses, *_get_arguments(product))

    def _describe_operands(
        self, product: Product, width: int
    ) -> tuple[DType, MemoryLayout, MemoryLayout, int]:
        """Omit what a kernel receives at run time, so that more stages share it."""
        right = replace(product.right.layout, row_stride=0, size=0)
        if width <= right.panel:
            right = replace(right, panel_stride=right.panel)
        width = round_up(width, self.lanes) if right.padded else width
        left = replace(product.left.layout, panel_stride=0, size=0)
        if not self.is_left_transposed:  # otherwise, a tile would run out of address registers
            left = replace(left, row_stride=0)
        return product.right.start.dtype, left, right, width


def _get_arguments(product: Product) -> list[Index]:
    matrices = (product.left, product.right, product.sums)
    return [
        *(product.first_row, product.end_row, product.depth, product.is_continued),
        *(matrix.start.address for matrix in matrices),
        *(matrix.layout.row_stride for matrix in matrices),
        product.left.layout.panel_stride,
    ]


@dataclass(frozen=True)
class _Kernel:
    format: TileFormat
    operand_dtype: DType
    left_layout: MemoryLayout
    right_layout: MemoryLayout
    width: int
    height: int

    def _bind_product(self, arguments: list[Any]) -> Product:
        """Invert `_get_arguments`. The strides of the layouts become run-time values."""
        first_row, end_row, depth, is_continued, left, right, sums, *strides = arguments
        left_stride, right_stride, sums_stride, panel_stride = strides
        left_stride = self.left_layout.row_stride or left_stride
        left_layout = replace(self.left_layout, row_stride=left_stride, panel_stride=panel_stride)
        right_layout = replace(self.right_layout, row_stride=right_stride)
        return Product(
            first_row,
            end_row,
            depth,
            is_continued,
            MatrixView(Pointer(left, self.operand_dtype), left_layout),
            MatrixView(Pointer(right, self.operand_dtype), right_layout),
            MatrixView(Pointer(sums, self.format.dtype), MemoryLayout(1, sums_stride, 1, 0)),
        )

    def _load_sums(self, corner: MatrixView, is_continued: Value) -> Accumulators:
        code, lanes = is_continued.code, self.format.lanes
        zeros = code.constant(0, self.format.dtype).splat(lanes)
        sums = Accumulators([[zeros] * len(range(0, self.width, lanes))] * self.height)
        with code.emit_if(is_continued):
            sums.load(corner)
        return sums

    def _locate_left_rows(self, product: Product, first_row: Index) -> list[Pointer]:
        code = product.is_continued.code
        rows = [first_row + i for i in range(self.height)]
        if not self.format.is_left_transposed:
            return [product.left.row(row).start for row in rows]
        last_row = product.end_row - 1  # the next panel may not exist
        return [product.left.column(code.clamp_max(row, last_row)) for row in rows]

    def _add_term(
        self, sums: Accumulators, left_rows: list[Pointer], offset: Index, right: MatrixView
    ) -> None:
        factors = [row + offset for row in left_rows]
        sums.add(factors, right, self.width, self.format.multiply_add)


@dataclass(frozen=True)
class _DenseKernel(_Kernel):
    def __call__(self, code: FunctionBuilder) -> None:
        thread_local, tile_count, tile_stride, *arguments = code.arguments
        product = self._bind_product(arguments)
        stride = self.left_layout.row_stride if self.format.is_left_transposed else 1
        for first_row in code.loop(product.first_row, product.end_row, self.height):
            left_rows = self._locate_left_rows(product, first_row)
            for index in code.loop(0, tile_count):
                emit_prefetch_call(thread_local)
                right = replace(product.right, start=product.right.start + tile_stride * index)
                corner = product.sums.row(first_row).from_column(index * self.width)
                sums = self._load_sums(corner, product.is_continued)
                for rows, start, depth in self._iter_runs(product, left_rows):
                    for k in code.loop(0, depth):
                        self._add_term(sums, rows, k * stride, right.row(start + k))
                        if not right.layout.padded:  # the caller's array, which has no panels
                            right.row(start + k).column(PREFETCH_TILES * self.width).prefetch()
                sums.store(corner)

    def _iter_runs(
        self, product: Product, left_rows: list[Pointer]
    ) -> Iterator[tuple[list[Pointer], Index, Index]]:
        """Loop over the runs of the depth in which the left operand has a constant stride.

        Yield the rows of each, its start and its length.
        """
        code, layout = product.is_continued.code, product.left.layout
        if self.format.is_left_transposed:
            yield left_rows, 0, product.depth
            return
        for start in code.loop(0, product.depth, layout.panel):
            offset = layout.get_column_offset(start)
            rows = [row + offset for row in left_rows]
            # The hardware does not prefetch the next tile's rows: they span too many panels.
            next_rows = rows[0] + layout.row_stride * self.height
            for i in range(self.height):
                (next_rows + layout.row_stride * i).prefetch(level=2)
            yield rows, start, code.clamp_max(product.depth - start, layout.panel)


@dataclass(frozen=True)
class _SparseKernel(_Kernel):
    """A tile is one row, or a few narrow ones, so nearly every multiply-add needs a load.

    All the rows therefore pass over a chunk of the right operand while it is in the L1 cache.
    """

    chunk_depth: int

    def __call__(self, code: FunctionBuilder) -> None:
        thread_local, masks, *arguments = code.arguments
        product = self._bind_product(arguments)
        left, layout, is_transposed = (
            product.left,
            product.left.layout,
            self.format.is_left_transposed,
        )
        for start in code.loop(0, product.depth, self.chunk_depth):
            chunk = replace(
                product,
                is_continued=product.is_continued | code.emit_binary("<", 0, start),
                left=left.row(start) if is_transposed else left.from_column(start),
                right=product.right.row(start),
            )
            for row in code.loop(product.first_row, product.end_row, self.height):
                with code.emit_if(code.emit_binary("==", start, 0)):  # as often as dense tiles do
                    emit_prefetch_call(thread_local)
                left_rows, corner = self._locate_left_rows(chunk, row), product.sums.row(row)
                sums = self._load_sums(corner, chunk.is_continued)
                for k in iter_set_bits(load_mask(masks, row, start, self.chunk_depth)):
                    offset = k * layout.row_stride if is_transposed else layout.get_column_offset(k)
                    self._add_term(sums, left_rows, offset, chunk.right.row(k))
                sums.store(corner)
