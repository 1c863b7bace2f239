"""Memory layouts of matrices.

A wide matrix is split into panels of the register tile's width, stored consecutively. A matmul then
reads its right operand sequentially, without packing it.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..compiler.fusion import Buffer
from ..compiler.graph import DYNAMIC_ROWS, MATMUL_OPS, Op, Role, Shape
from ..compiler.plan import Plan
from .ir import Index
from .rounding import ceil_div, round_up
from .split_k import SplitKPart
from .target import BLOCK_ROWS, TILE_ROWS, CpuTarget

MAX_ROW_MAJOR_BYTES = 224  # panels do not speed up rows this short
MAX_CACHED_BYTES = 2**18  # a smaller matrix stays in the L2 cache
ALIGNMENT = 64  # bytes: a cache line, and the widest vector


@dataclass(frozen=True)
class Tiling:
    lanes: int  # elements in a vector
    panel: int  # columns in a register tile


@dataclass(frozen=True)
class MemoryLayout:
    """Strides and size in elements. `panel_stride == panel` is a plain row-major layout."""

    panel: int
    row_stride: int
    panel_stride: int
    size: int
    padded: bool = True  # whether a whole vector can be read at the end of a row

    @property
    def is_row_major(self) -> bool:
        return self.panel_stride == self.panel

    def get_column_offset(self, column: Index) -> Index:
        if self.is_row_major:
            return column
        return column // self.panel * self.panel_stride + column % self.panel

    def make_views(self, memory: NDArray[Any], shape: Shape) -> list[tuple[NDArray[Any], slice]]:
        """Return (..., rows, panels, width) views of (..., size) `memory`, and their columns."""
        (row_count, column_count), leading_shape = shape, memory.shape[:-1]
        if self.is_row_major:
            grid = memory.reshape(*leading_shape, row_count, 1, self.row_stride)
            return [(grid[..., :column_count], slice(None))]
        panel_count, remainder = divmod(column_count, self.panel)
        panels = (self.size // self.panel_stride, self.panel_stride // self.panel, self.panel)
        grid = memory.reshape(*leading_shape, *panels)[..., :row_count, :].swapaxes(-3, -2)
        edge = panel_count * self.panel
        return [
            (grid[..., :panel_count, :], slice(edge)),
            (grid[..., -1:, :remainder], slice(edge, None)),
        ]


def choose_tiling(plan: Plan, target: CpuTarget) -> Tiling:
    """Choose one vector width for the whole step, from the dtype of its matmuls."""
    anchors = [stage.anchor for stage in plan.stages if stage.anchor]
    itemsize = min((a.dtype.itemsize for a in anchors if a.op in MATMUL_OPS), default=4)
    lanes = target.vector_bytes // itemsize
    return Tiling(lanes, target.tile_vectors * lanes)


def choose_layouts(plan: Plan, tiling: Tiling) -> dict[Buffer, MemoryLayout]:
    """Choose each buffer's layout. That of a chain-local buffer covers one block of rows."""
    row_major = {
        stage.loads[node.inputs[0]]
        for stage in plan.stages
        for node in stage.get_computed_nodes()
        if node.op is Op.GATHER
    }
    for stage in plan.stages:
        # It accesses whole rows.
        if stage.anchor and stage.anchor.op in MATMUL_OPS - {Op.MATMUL}:
            row_major.update(stage.loads.values(), stage.stores)
        elif isinstance(stage, SplitKPart):
            row_major.update(stage.stores)
    local_buffers = {
        b: replace(b, shape=(BLOCK_ROWS, b.shape[1])) for b in find_chain_local_buffers(plan)
    }
    return {
        b: _choose_layout(local_buffers.get(b, b), tiling, b in row_major) for b in plan.buffers
    }


def find_chain_local_buffers(plan: Plan) -> list[Buffer]:
    """Return the temporaries of a single chain, of which a thread needs only one block."""
    chain_counts = Counter(buffer for chain in plan.chains for buffer in chain.buffers)
    return [
        buffer
        for chain in plan.chains
        for buffer in chain.buffers
        if buffer.slot.role is Role.TEMPORARY and chain_counts[buffer] == 1
        if buffer.shape[0] == chain.row_count > BLOCK_ROWS and buffer.shape[1] > 1
    ]


def _choose_layout(buffer: Buffer, tiling: Tiling, row_major: bool) -> MemoryLayout:
    (row_count, column_count), panel = buffer.shape, tiling.panel
    if row_count == DYNAMIC_ROWS:  # the caller's array, read in place
        return MemoryLayout(panel, column_count, panel, 0, padded=False)
    if column_count == 1:
        return make_column_layout(row_count, tiling)
    if row_count == 1 or row_major or column_count * buffer.dtype.itemsize <= MAX_ROW_MAJOR_BYTES:
        return make_row_major_layout(buffer.shape, tiling)
    return make_panel_layout(buffer.shape, panel)


def make_column_layout(row_count: int, tiling: Tiling) -> MemoryLayout:
    return MemoryLayout(tiling.panel, 1, tiling.panel, row_count)


def make_row_major_layout(shape: Shape, tiling: Tiling) -> MemoryLayout:
    """Return a layout whose rows are padded to whole vectors."""
    stride = round_up(shape[1], tiling.lanes)
    return MemoryLayout(tiling.panel, stride, tiling.panel, shape[0] * stride)


def make_panel_layout(shape: Shape, width: int) -> MemoryLayout:
    # An odd number of rows keeps the panels from falling into the same cache sets.
    stride = (shape[0] | 1) * width
    return MemoryLayout(width, width, stride, ceil_div(shape[1], width) * stride)


def get_overread_size(layout: MemoryLayout, tiling: Tiling) -> int:
    """Return how many elements the last tile may read past the end. Their values are unused."""
    return max(tiling.lanes, TILE_ROWS) * layout.row_stride + tiling.panel


def allocate_aligned(size: int) -> NDArray[np.uint8]:
    block = np.zeros(size + ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % ALIGNMENT :][:size]
