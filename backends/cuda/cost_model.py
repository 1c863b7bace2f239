"""Estimates of the seconds that a stage takes on a card, for each way of running it."""

import numpy as np

from ..compiler.fusion import Stage
from ..compiler.graph import ROW_REDUCTIONS, Op, Role
from .operands import TF32_TERM_COUNT, count_planes, is_column_major
from .target import CudaTarget, MatmulMethod
from .tiles import (
    PATCH_SIZE,
    THREAD_COUNT,
    WARP_SIZE,
    Tile,
    ceil_div,
    count_lanes,
    get_matmul,
    round_up,
    split_matmul,
)

SECTOR_BYTES = 32  # the least that memory transfers
LAUNCH_SECONDS = 1.5e-6  # between two nodes of a graph
CUBLAS_CALL_SECONDS = 4e-6  # the shortest cuBLAS kernel
STAGE_CYCLES = 150  # a barrier, and a round trip through shared memory
LOAD_LATENCY_CYCLES = 300  # from the L2 cache
L2_BYTES_PER_CYCLE = 32  # per SM
# These three are per warp.
L1_CYCLES_PER_LOAD = 3.0
CYCLES_PER_NODE = 0.4
CYCLES_PER_SLICE = 1.0
ROUNDS_IN_FLIGHT = 3  # of a matmul's loop
KERNEL_EFFICIENCY, CUBLAS_EFFICIENCY = 0.55, 0.72  # fractions of the rated FMA rate
CUBLAS_TILE, CUBLAS_SPLIT_DEPTH = Tile(64, 128), 256


def estimate_stage_seconds(
    stage: Stage, tile: Tile, target: CudaTarget, sm_count: int, split_count: int = 1
) -> float:
    """Estimate a generated stage on `sm_count` SMs, without its launch."""
    row_count, column_count = stage.shape
    tile_count = ceil_div(row_count, tile.row_count) * ceil_div(column_count, tile.column_count)
    blocks_per_sm = ceil_div(tile_count * split_count * target.member_count, sm_count)
    busy_cycles, wait_cycles = _estimate_elementwise_cycles(stage, tile)
    if get_matmul(stage):
        busy, wait = _estimate_matmul_cycles(stage, tile, split_count, target)
        busy_cycles, wait_cycles = busy_cycles + busy, wait_cycles + wait
    # Two blocks share an SM, and one works while the other waits.
    cycles = blocks_per_sm * busy_cycles + ceil_div(blocks_per_sm, 2) * wait_cycles
    return cycles / target.card.clock_hz


def estimate_cublas_seconds(stage: Stage, method: MatmulMethod, target: CudaTarget) -> float:
    """Estimate the call, with the operand copies that it needs."""
    assert stage.anchor is not None
    card, (row_count, column_count), depth = target.card, stage.shape, stage.depth
    item_bytes, term_count = stage.anchor.dtype.itemsize, 1
    fma_rate = card.fma_rates.float32 if item_bytes == 4 else card.fma_rates.float64
    operand_bytes = item_bytes
    if method is MatmulMethod.SPLIT_TF32:
        fma_rate, term_count = card.fma_rates.tf32, TF32_TERM_COUNT
    elif method is MatmulMethod.BFLOAT16:
        fma_rate, operand_bytes = card.fma_rates.bfloat16, 2
    batch_count = term_count * target.member_count

    output_size = round_up(row_count, WARP_SIZE) * round_up(column_count, WARP_SIZE) * batch_count
    # With too few tiles for the SMs, cuBLAS divides a large depth between blocks.
    busy_sm_count = min(
        card.sm_count, output_size / CUBLAS_TILE.size * ceil_div(depth, CUBLAS_SPLIT_DEPTH)
    )
    compute_cycles = output_size * depth / (busy_sm_count * fma_rate * CUBLAS_EFFICIENCY)
    input_bytes = batch_count * (row_count + column_count) * depth * operand_bytes
    read_seconds = input_bytes / card.memory_bytes_per_second
    output_bytes = batch_count * row_count * column_count * item_bytes
    copy_seconds = 0 if method is MatmulMethod.CUBLAS else read_seconds
    return (
        CUBLAS_CALL_SECONDS
        + max(compute_cycles / card.clock_hz, read_seconds)
        + output_bytes / card.memory_bytes_per_second
        + copy_seconds
    )


def _estimate_elementwise_cycles(stage: Stage, tile: Tile) -> tuple[float, float]:
    """Return a block's cycles of work, and of waiting for loads."""
    shape, nodes = stage.shape, stage.get_computed_nodes()
    width = min(tile.column_count, shape[1])
    if stage.anchor and stage.anchor.op in ROW_REDUCTIONS:
        shape = stage.anchor.inputs[0].shape
        width = round_up(shape[1], WARP_SIZE)
    size = min(tile.row_count, shape[0]) * width
    element_bytes = sum(
        max(buffer.dtype.itemsize, is_column_major(buffer) * SECTOR_BYTES / tile.row_count)
        * count_planes(buffer)
        for buffer in (*stage.loads.values(), *stage.stores)
        if buffer.shape == shape or (buffer.slot.role is Role.SHARED and buffer.shape[1] > 1)
    )
    node_count = sum(node.shape != (1, 1) for node in nodes) + len(stage.loads) + len(stage.stores)
    load_count = ceil_div(size, THREAD_COUNT * count_lanes(stage, size))
    if stage.anchor and stage.anchor.op is Op.SPARSE_MATMUL:
        entry_count = ceil_div(stage.anchor.inputs[1].shape[1], shape[0])
        element_bytes += entry_count * stage.anchor.dtype.itemsize
        load_count *= 1 + ceil_div(entry_count, 4)
    elif stage.anchor and stage.anchor.op in (Op.GATHER_SUM, Op.SCATTER_ADD):
        row_count, entry_count = stage.anchor.inputs[1].shape
        node_count += entry_count * (row_count if stage.is_scatter else 1)
        access_count = ceil_div(row_count * entry_count, shape[0])
        element_bytes += access_count * stage.anchor.dtype.itemsize
        load_count *= 1 + (access_count if stage.is_scatter else ceil_div(access_count, 4))
    issue_cycles = ceil_div(size, WARP_SIZE) * node_count * CYCLES_PER_NODE
    busy_cycles = max(issue_cycles, size * element_bytes / L2_BYTES_PER_CYCLE)
    return busy_cycles, STAGE_CYCLES + load_count * LOAD_LATENCY_CYCLES


def _estimate_matmul_cycles(
    stage: Stage, tile: Tile, split_count: int, target: CudaTarget
) -> tuple[float, float]:
    assert stage.anchor is not None
    split, dtype = split_matmul(stage, tile, split_count), stage.anchor.dtype
    column_count = min(tile.column_count, stage.shape[1])
    strip_count = ceil_div(column_count, split.strip.column_count)
    warp_rounds = strip_count * split.round_count * ceil_div(split.thread_count, WARP_SIZE)
    rates = target.card.fma_rates
    fma_rate = rates.float32 if dtype == np.float32 else rates.float64
    fma_cycles = split.patch.size * PATCH_SIZE * WARP_SIZE / (fma_rate * KERNEL_EFFICIENCY)
    load_cycles = (split.patch.row_count + PATCH_SIZE) * dtype.itemsize / 4 * L1_CYCLES_PER_LOAD
    line_bytes = sum(
        max(SECTOR_BYTES, count * dtype.itemsize) for count in (tile.row_count, column_count)
    )
    l2_cycles = line_bytes * stage.depth / split_count / L2_BYTES_PER_CYCLE
    sum_cycles = strip_count * ceil_div(split.strip.size, WARP_SIZE) * split.slice_count
    busy_cycles = max(warp_rounds * max(fma_cycles, load_cycles), l2_cycles)
    load_count = strip_count * ceil_div(split.round_count, ROUNDS_IN_FLIGHT)
    return (
        busy_cycles + sum_cycles * CYCLES_PER_SLICE,
        strip_count * STAGE_CYCLES + load_count * LOAD_LATENCY_CYCLES,
    )
