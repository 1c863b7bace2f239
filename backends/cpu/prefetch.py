"""Software prefetch of the next block of input rows, during the matmuls of the current one.

The hardware prefetcher cannot predict shuffled rows. A thread therefore collects their addresses
one block early, and each register tile prefetches a few of their cache lines.
"""

from ..compiler.fusion import Stage
from ..compiler.graph import DYNAMIC_ROWS, Node, Op
from ..compiler.plan import Plan
from .context import PREFETCH_FUNCTION, CodegenContext, StageContext, StageFunction
from .expressions import Scope
from .ir import BYTE, INT64, POINTER, Pointer
from .layout import ALIGNMENT
from .rounding import ceil_div
from .target import BLOCK_ROWS, TILE_ROWS

MAX_CACHE_LINES = 24  # per call: about the limit of a core's outstanding misses


def emit_prefetch(codegen: CodegenContext, plan: Plan) -> dict[Stage, StageFunction]:
    """Emit both prefetch functions for the gather with the widest rows.

    Map its stage to the function that must follow it, with the next step and rows as arguments.
    """
    gathers = {
        node: stage
        for stage in plan.stages
        for node in stage.get_computed_nodes()
        if _is_row_gather(node)
    }
    tile_count = sum(
        ceil_div(stage.shape[0], TILE_ROWS) * ceil_div(stage.shape[1], codegen.tiling.panel)
        for stage in plan.stages
        if stage.depth
    )
    if not gathers or not tile_count:
        return {}
    gather = max(gathers, key=_count_cache_lines)
    stage, line_count = gathers[gather], _count_cache_lines(gather)
    lines_per_call = min(ceil_div(stage.shape[0] * line_count, tile_count), MAX_CACHE_LINES)
    calls_per_row = ceil_div(line_count, lines_per_call)
    offset = codegen.reserve_thread_local((2 + BLOCK_ROWS) * INT64.itemsize)
    ctx = StageContext(codegen, stage, "collect_row_addresses")
    _emit_collect_rows(ctx, gather, offset, calls_per_row)
    _emit_prefetch_rows(codegen, offset, calls_per_row, ceil_div(line_count, calls_per_row))
    return {stage: ctx.finish()}


def _is_row_gather(node: Node) -> bool:
    if node.op is not Op.GATHER:
        return False
    table, index, _ = node.inputs
    return table.shape[0] == DYNAMIC_ROWS and index.shape[1] == 1 and node.shape[1] > 1


def _count_cache_lines(gather: Node) -> int:
    """Return the maximum number of cache lines that an unaligned row spans."""
    return ceil_div(gather.inputs[0].shape[1] * gather.dtype.itemsize, ALIGNMENT) + 1


def _get_state_pointers(thread_local: Pointer) -> tuple[Pointer, Pointer, Pointer]:
    """Return pointers to the next call's index, the call count, and the row addresses."""
    counts = Pointer(thread_local.address, INT64)
    return counts, counts + 1, Pointer((counts + 2).address, POINTER)


def _emit_collect_rows(ctx: StageContext, gather: Node, offset: int, calls_per_row: int) -> None:
    table, index, _ = gather.inputs
    cursor, end, addresses = _get_state_pointers(ctx.thread_local + offset)
    cursor.store(ctx.code.as_value(0))
    end.store((ctx.end_row - ctx.first_row) * calls_per_row)
    for row in ctx.code.loop(ctx.first_row, ctx.end_row):
        row_index = Scope(ctx, row).evaluate(index).convert(INT64)
        start = ctx.matrices[ctx.stage.loads[table]].row(row_index).start
        (addresses + (row - ctx.first_row)).store(start.address)


def _emit_prefetch_rows(
    codegen: CodegenContext, offset: int, calls_per_row: int, line_count: int
) -> None:
    code = codegen.module.define_function(PREFETCH_FUNCTION, [POINTER])
    cursor, end, addresses = _get_state_pointers(Pointer(code.arguments[0], BYTE) + offset)
    with code.emit_if((call_index := cursor.load()) < end.load()):
        cursor.store(call_index + 1)
        start = Pointer((addresses + call_index // calls_per_row).load(), BYTE)
        start += call_index % calls_per_row * (line_count * ALIGNMENT)
        for line in range(line_count):
            (start + line * ALIGNMENT).prefetch(level=2)
