"""Bit masks of the nonzeros of a matmul's left operand, for skipping zeros.

Skipping a zero does not change a sum, so the choice affects only the speed. It is made at run time,
from the density of the current rows.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ..compiler.graph import DType
from .context import MatrixView, StageContext
from .ir import BOOL, INT64, UINT32, FunctionBuilder, Index, Pointer, Value, Variable
from .layout import MemoryLayout
from .rounding import ceil_div, round_up
from .target import BLOCK_ROWS, BLOCK_VECTORS, TILE_ROWS

WORD_BITS = 32  # word w of row r has the index w * WORD_STRIDE + r
WORD_STRIDE = BLOCK_ROWS + 40  # the rows may start and end within a vector
MAX_CHUNK_DEPTH = 2 * WORD_BITS
MAX_CHUNK_BYTES = 24 * 1024  # of the right operand: three quarters of a small L1 cache
MIN_GROUP_SIZE = 8  # a group of columns fills whole bytes of a mask
RETRY_INTERVAL = 31  # calls until an operand that was too dense is measured again

# Costs, in units of one vector multiply-add of the dense matmul.
LOAD_COST = 1.15  # of a multiply-add that needs its own load
UNCACHED_LOAD_COST = 2.5
MIN_TERM_COST = 9  # the latency of a multiply-add
LOOP_COST = 30  # the loop exit is mispredicted
MASK_COST = 3  # per vector of the left operand

# For a smaller matmul, the sparse variant is not worth its compile time.
MIN_MULTIPLY_ADDS = 100_000
MIN_STEP_FRACTION = 0.04  # of the whole step's multiply-adds


def estimate_break_even_density(
    ctx: StageContext, depth: int, block_width: int, right: MemoryLayout
) -> float:
    """Return the density below which skipping is faster, or 0 to compile no sparse variant."""
    if ctx.tiling.panel < MIN_GROUP_SIZE:  # a group would not be contiguous
        return 0
    (height, width), lanes = ctx.stage.shape, ctx.tiling.lanes
    vector_count, block_count = ceil_div(width, lanes), ceil_div(width, block_width)
    tile_rows = _choose_tile_rows(ctx, block_width)
    # Long rows that are not in panels compete for the same cache sets.
    load_cost = UNCACHED_LOAD_COST if right.row_stride > block_width and height > 1 else LOAD_COST
    term_cost = max(vector_count * load_cost + block_count, block_count * MIN_TERM_COST / tile_rows)
    chunk_count = ceil_div(depth, choose_chunk_depth(ctx, block_width))
    overhead = chunk_count * block_count * LOOP_COST / tile_rows + depth / lanes * MASK_COST
    overhead += (chunk_count - 1) * 2 * vector_count  # to store and reload the accumulators
    density = (depth * vector_count - overhead) / (depth * term_cost)
    # With few rows, loading the right operand dominates, and costs as much as for a whole tile.
    tile_fraction = min(height / TILE_ROWS, 1)
    step_threshold = MIN_STEP_FRACTION * ctx.codegen.multiply_add_count
    threshold = max(MIN_MULTIPLY_ADDS * tile_fraction, step_threshold)
    return density if density > 0.25 and ctx.stage.multiply_add_count > threshold else 0


def _choose_tile_rows(ctx: StageContext, block_width: int) -> int:
    """Return the height of a sparse tile. Its rows skip only the columns where all are zero."""
    vector_count = ceil_div(min(ctx.stage.shape[1], block_width), ctx.tiling.lanes)
    return min(BLOCK_VECTORS // vector_count, TILE_ROWS // 2, ctx.stage.shape[0])


def choose_chunk_depth(ctx: StageContext, width: int) -> int:
    """Return how many rows of `width` columns of the right operand the L1 cache holds."""
    row_bytes = ceil_div(width, ctx.tiling.lanes) * ctx.codegen.target.vector_bytes
    return MAX_CHUNK_DEPTH if MAX_CHUNK_DEPTH * row_bytes <= MAX_CHUNK_BYTES else WORD_BITS


class NonzeroMasks:
    """A mask for each tile of `height` rows. `start` is indexed by the tile's first row."""

    def __init__(self, ctx: StageContext, max_depth: int, block_width: int) -> None:
        self._ctx, self.height = ctx, _choose_tile_rows(ctx, block_width)
        word_count = round_up(max_depth, MAX_CHUNK_DEPTH) // WORD_BITS
        words = ctx.allocate_scratch(UINT32, word_count * WORD_STRIDE)
        self.start = words + (0 - ctx.first_row // ctx.tiling.lanes * ctx.tiling.lanes)
        self._countdown = ctx.allocate_counter()

    def build(self, left: MatrixView, transposed: bool, depth: Index, break_even: float) -> Value:
        """Mark the current rows up to `depth`. The result is true if they are sparse enough."""
        ctx, code = self._ctx, self._ctx.code
        panel, lanes = left.layout.panel, ctx.tiling.lanes
        tile_count = (ctx.end_row - ctx.first_row + (self.height - 1)) // self.height
        code.call_shared(
            _MaskKernel(left.start.dtype, panel, transposed, lanes, self.height),
            *(self._countdown.address, self.start.address, left.start.address),
            *(left.layout.row_stride, left.layout.panel_stride, ctx.first_row, ctx.end_row, depth),
            tile_count * depth * int(1024 * break_even) // 1024,
        )
        return self._countdown.load().equals(0)


def load_mask(masks: Value, row: Index, depth_start: Index, bit_count: int) -> Value:
    words = Pointer(masks, UINT32) + (row + depth_start // WORD_BITS * WORD_STRIDE)
    mask = words.load().convert(INT64)
    if bit_count > WORD_BITS:
        mask |= (words + WORD_STRIDE).load().convert(INT64) << WORD_BITS
    return mask


def iter_set_bits(mask: Value) -> Iterator[Value]:
    """Loop over the indices of the set bits, from the lowest."""
    code, remaining = mask.code, Variable(mask)
    with code.emit_while(lambda: remaining.get().not_equals(0)):
        bits = remaining.get()
        remaining.set(bits & (bits - 1))
        yield code.call_value("llvm.cttz.i64", [bits, code.constant(True, BOOL)], INT64)


@dataclass(frozen=True)
class _MaskKernel:
    """Builds the masks unless the countdown is running. It ends as 0 if they are sparse."""

    dtype: DType
    panel: int
    is_transposed: bool
    lanes: int
    height: int

    def __call__(self, code: FunctionBuilder) -> None:
        arguments: list[Any] = code.arguments
        counter, masks, start, row_stride, panel_stride, *bounds = arguments
        first_row, end_row, depth, max_count = bounds
        countdown, words = Pointer(counter, INT64), Pointer(masks, UINT32)
        layout = MemoryLayout(self.panel, row_stride, panel_stride, 0)
        left = MatrixView(Pointer(start, self.dtype), layout)
        remaining_calls = countdown.load()
        countdown.store(remaining_calls - 1)
        with code.emit_if(remaining_calls <= 1):
            count = Variable(code.as_value(0))
            for k in code.loop(0, round_up(depth, MAX_CHUNK_DEPTH), WORD_BITS):
                row_words = words + k // WORD_BITS * WORD_STRIDE
                mark_rows = self._mark_transposed_rows if self.is_transposed else self._mark_rows
                mark_rows(left, row_words, first_row, end_row, k, depth)
                for i in range(self.height - 1):  # the last tile may overrun
                    (row_words + end_row + i).store(code.constant(0, UINT32))
                for row in code.loop(first_row, end_row, self.height):
                    tile = row_words + row
                    bits = reduce(operator.or_, ((tile + i).load() for i in range(self.height)))
                    tile.store(bits)
                    count.set(count.get() + code.call_intrinsic("ctpop", bits).convert(INT64))
            countdown.store(code.select(count.get() < max_count, 0, RETRY_INTERVAL))

    def _mark_rows(
        self, left: MatrixView, words: Pointer, first: Value, end: Value, k: Index, depth: Value
    ) -> None:
        code, group_size = depth.code, max(self.lanes, MIN_GROUP_SIZE)
        valid_count = code.clamp_max(code.clamp_min(depth - k, 0), WORD_BITS)
        valid_bits = (code.emit_binary("<<", 1, valid_count) - 1).convert(UINT32)
        last_group = (depth - 1) // group_size * group_size
        offsets = range(0, WORD_BITS, group_size)
        groups = [left.from_column(code.clamp_max(k + i, last_group)) for i in offsets]
        for row in code.loop(first, end):
            bits = code.constant(0, UINT32)
            for offset, group in zip(offsets, groups, strict=True):
                is_nonzero = group.row(row).start.load(group_size).not_equals(0)
                group_bits = is_nonzero.reinterpret(np.dtype(f"uint{group_size}"), 1)
                bits |= group_bits.convert(UINT32) << offset
            (words + row).store(bits & valid_bits)

    def _mark_transposed_rows(
        self, left: MatrixView, words: Pointer, first: Value, end: Value, k: Index, depth: Value
    ) -> None:
        """Collect each row's bits in one vector lane."""
        code, lanes = depth.code, self.lanes
        stop = code.clamp_max(k + WORD_BITS, depth)
        for row in code.loop(first // lanes * lanes, end, lanes):
            strip, bits = left.from_column(row), Variable(code.constant(0, UINT32).splat(lanes))
            for i in code.loop(0, stop - k):
                is_nonzero = strip.row(stop - 1 - i).start.load(lanes).not_equals(0)
                bits.set((bits.get() << 1) + is_nonzero.convert(UINT32))
            (words + row).store(bits.get())
