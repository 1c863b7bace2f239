"""Divide the work of a chain among threads. No division changes the order of a sum."""

from collections.abc import Iterator

from ..compiler.fusion import Stage
from ..compiler.plan import Chain
from .context import StageContext
from .ir import INT64, FunctionBuilder, Index, Pointer, Value, Variable
from .rounding import round_up
from .split_k import SplitKPart
from .target import BLOCK_ROWS, TILE_ROWS

# With fewer rows than this, a thread would spend much of its time loading or packing the right
# operand of a matmul, so the threads divide that operand instead.
MIN_ROWS_PER_THREAD = 48
MIN_SPLIT_OPERAND_SIZE = 2**17  # a smaller one stays in each core's cache
MIN_COLUMNS_PER_ROW = 4  # each thread then reads the whole left operand


def partition_rows(chain: Chain, row_count: Index, index: Value, thread_count: Value) -> Pointer:
    """Return the address of a worker's first row, end row and block size.

    They are in whole tiles or split-K parts. `index` is taken modulo `thread_count`.
    """
    code, unit, max_units = index.code, TILE_ROWS, BLOCK_ROWS // TILE_ROWS
    if isinstance(last := chain.stages[-1], SplitKPart):
        unit, max_units = last.block_rows, 1
    results = code.alloca(INT64, 3)
    arguments = (results.address, row_count, unit, max_units, index, thread_count)
    code.call_shared(_emit_partition, *arguments)
    return results


def _emit_partition(code: FunctionBuilder) -> None:
    results, row_count, unit, max_units, index, thread_count = code.arguments
    unit_count = (row_count + unit - 1) // unit
    first = index % thread_count * unit_count // thread_count
    end = (index % thread_count + 1) * unit_count // thread_count
    block_count = code.clamp_min((end - first + max_units - 1) // max_units, 1)
    units_per_block = (end - first + block_count - 1) // block_count
    values = (first * unit, code.clamp_max(end * unit, row_count), units_per_block * unit)
    for i, value in enumerate(values):
        (Pointer(results, INT64) + i).store(value)


def can_split_columns(stage: Stage) -> bool:
    """Return whether the threads may share all the rows of `stage`, and divide its columns."""
    (height, width), depth = stage.shape, stage.depth
    is_wide = height <= BLOCK_ROWS and width >= MIN_COLUMNS_PER_ROW * height
    return is_wide and depth * width > MIN_SPLIT_OPERAND_SIZE and type(stage) is Stage


def iter_column_share(ctx: StageContext, block_count: int) -> Iterator[tuple[Index, Index, Index]]:
    """Loop over the column blocks of this call, and yield each with its first and end row.

    The threads take equal runs of the tiles, which are ordered by block and then by row.
    """
    code = ctx.code
    if not can_split_columns(ctx.stage):
        for block in code.loop(0, block_count):
            yield block, ctx.first_row, ctx.end_row
        return
    index, thread_count = ctx.column_share
    height = (ctx.end_row - ctx.first_row + (TILE_ROWS - 1)) // TILE_ROWS
    first, end = (height * block_count * (index + i) // thread_count for i in (0, 1))
    for block in code.loop(0, block_count):
        start, stop = (
            code.clamp_max(
                ctx.first_row + code.clamp_min(tile - block * height, 0) * TILE_ROWS, ctx.end_row
            )
            for tile in (first, end)
        )
        with code.emit_if(start < stop):
            yield block, start, stop


def count_unpadded_rows(weights: Pointer, row_count: int) -> Value:
    """Return the row count without the trailing zeros of `weights`, in whole tiles, at least 1."""
    code = weights.address.code
    count = Variable(code.as_value(row_count))
    with code.emit_while(
        lambda: (count.get() > 1) & (weights + (count.get() - 1)).load().equals(0)
    ):
        count.set(count.get() - 1)
    return code.clamp_max(round_up(count.get(), TILE_ROWS), row_count)
