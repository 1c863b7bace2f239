"""Matmul of bfloat16 operands, with float32 accumulators.

A bfloat16 is the upper half of a float32. Two elements that are adjacent along the depth are packed
into 32 bits, and one instruction accumulates the products of both. A packed matmul is thus an
ordinary one of half the depth, with the same tiles and the same skipping of zeros.
"""

from dataclasses import dataclass

import numpy as np

from ..compiler.graph import DType, Node
from .accumulators import MultiplyAdd, multiply_add
from .context import ColumnRange, MatrixView, StageContext
from .ir import BFLOAT16, INT32, UINT32, Index, Pointer, Value
from .layout import make_panel_layout, make_row_major_layout
from .operands import Operands
from .rounding import round_up
from .target import BLOCK_ROWS

FLOAT32, UINT16 = np.dtype("float32"), np.dtype("uint16")
UPPER_HALF, SIGN_AND_EXPONENT = 0xFFFF0000, 0xFF800000

# Below these sizes, packing costs more than it saves.
MIN_OUTPUT_SIDE, MIN_DEPTH = 64, 32


def should_pack_operands(ctx: StageContext, anchor: Node) -> bool:
    is_large = min(anchor.shape) >= MIN_OUTPUT_SIDE and ctx.stage.depth >= MIN_DEPTH
    return ctx.codegen.target.bfloat16 and anchor.dtype == FLOAT32 and is_large


class PackedOperands(Operands):
    """Each thread packs its left rows once, and the right operand one column block at a time."""

    packing_factor = 2

    def __init__(self, ctx: StageContext, anchor: Node, max_depth: int, block_width: int) -> None:
        super().__init__(ctx, anchor, max_depth, block_width)
        lanes, row_count = ctx.tiling.lanes, min(anchor.shape[0], BLOCK_ROWS)
        if self._transposed.left:  # the thread's rows may start and end within a vector
            layout = make_panel_layout((max_depth, row_count + 2 * lanes), lanes)
        else:  # an odd number of vectors keeps a tile's rows in different cache sets
            width = round_up(max_depth, 2 * lanes) + lanes
            layout = make_row_major_layout((row_count, width), ctx.tiling)
        self._packed_left = ctx.allocate_matrix(UINT32, layout)

    def prepare_left(self, depth_start: Index, depth: Index) -> MatrixView:
        ctx, code, lanes = self._ctx, self._code, self._ctx.tiling.lanes
        if self._transposed.left:
            first_panel = ctx.first_row // lanes
            packed = self._packed_left.span(ColumnRange(0 - first_panel, lanes))
            for row in code.loop(first_panel * lanes, ctx.end_row, lanes):
                source, destination = self._left.from_column(row), packed.from_column(row)
                for k in code.loop(0, depth):
                    destination.row(k).start.store(self._pack_row_pair(source, depth_start + k))
            return packed
        packed = self._packed_left.row(0 - ctx.first_row)
        for k in code.loop(0, depth, lanes):
            term = 2 * (depth_start + k)
            source, remaining_depth = self._left.from_column(term), ctx.depth - term
            for row in code.loop(ctx.first_row, ctx.end_row):
                vector = self._load_vector(source.row(row).start, remaining_depth)
                packed.row(row).column(k).store(vector)
        return packed

    def prepare_right(
        self, block: ColumnRange, width: Index, depth_start: Index, depth: Index
    ) -> MatrixView:
        if self._transposed.right:
            return super().prepare_right(block, width, depth_start, depth)
        for column in self._code.loop(0, width, self._ctx.tiling.lanes):
            source = self._right.span(block).from_column(column)
            destination = self._packed_right.from_column(column)
            for k in self._code.loop(0, depth):
                destination.row(k).start.store(self._pack_row_pair(source, depth_start + k))
        return self._packed_right

    def get_multiply_add(self) -> MultiplyAdd:
        target = self._ctx.codegen.target
        if target.has_bfloat16 and target.is_x86:
            return _DotProduct(f"llvm.x86.avx512bf16.dpbf16ps.{8 * target.vector_bytes}")
        if target.has_bfloat16 and target.vector_bytes == 16:
            return _DotProduct("llvm.aarch64.neon.bfdot.v4f32.v8bf16")
        return _emulate_dot_product

    @property
    def _dtype(self) -> DType:
        return UINT32

    def _load_vector(self, start: Pointer, remaining_depth: Index) -> Value:
        code, lanes = start.address.code, self._ctx.tiling.lanes
        terms = start.load(2 * lanes)
        lane_indices = code.constant(range(2 * lanes), INT32)
        is_valid = lane_indices < code.as_value(remaining_depth).convert(INT32)
        halves = _round_to_bfloat16(code.select(is_valid, terms, 0)).reinterpret(UINT16, 4 * lanes)
        return halves.shuffle(range(1, 4 * lanes, 2)).reinterpret(UINT32, lanes)

    def _pack_row_pair(self, matrix: MatrixView, k: Index) -> Value:
        """Pack one vector from each of the rows 2k and 2k + 1 of `matrix`."""
        code, lanes, depth = self._code, self._ctx.tiling.lanes, self._ctx.depth
        lower, upper = (matrix.row(2 * k + i).start.load(lanes) for i in (0, 1))
        if isinstance(depth, Value) or depth % 2:
            upper = code.select(code.emit_binary("<", 2 * k + 1, depth), upper, 0)
        return _round_to_bfloat16(lower) >> 16 | _round_to_bfloat16(upper) & UPPER_HALF


@dataclass(frozen=True)
class _DotProduct:
    intrinsic: str

    def __call__(self, left: Value, right: Value, total: Value) -> Value:
        pairs = [operand.reinterpret(BFLOAT16, 2 * total.lanes) for operand in (right, left)]
        return total.code.call_value(self.intrinsic, [total, *pairs], FLOAT32, total.lanes)


def _emulate_dot_product(left: Value, right: Value, total: Value) -> Value:
    """This is slow, but lets any processor run the tests."""
    for a, b in ((left & UPPER_HALF, right & UPPER_HALF), (left << 16, right << 16)):
        total = multiply_add(a.reinterpret(FLOAT32), b.reinterpret(FLOAT32), total)
    return total


def _round_to_bfloat16(x: Value) -> Value:
    """Return bits whose upper half is the bfloat16 nearest to `x`, preserving inf and NaN."""
    power = (x.reinterpret(UINT32) & SIGN_AND_EXPONENT).reinterpret(FLOAT32)
    # Adding 0 turns -0.0 into 0.0, because zeros are detected by their bits.
    normalized = x + x.code.constant(0, FLOAT32)
    return (power * 2.0**-8 + normalized).reinterpret(UINT32)  # adds half an ulp
