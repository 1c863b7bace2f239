"""Code generation for the stages that read or update only the indexed rows of a table."""

from collections.abc import Iterator

from ..compiler.graph import Node
from .accumulators import Accumulators, multiply_add
from .context import ColumnRange, MatrixView, StageContext
from .expressions import Scope
from .ir import INT64, Index, Value
from .layout import make_row_major_layout
from .sparse_matmul import iter_column_blocks


def emit_gather_sum(ctx: StageContext, anchor: Node) -> None:
    table, _, weights = (_get_matrix(ctx, operand) for operand in anchor.inputs)
    width, scope = anchor.shape[1], Scope.for_stage(ctx)
    sums = ctx.allocate_matrix(anchor.dtype, make_row_major_layout((1, width), ctx.tiling))
    for row in ctx.code.loop(ctx.first_row, ctx.end_row):
        for block in iter_column_blocks(ctx, width):
            totals = Accumulators.zeros(ctx, anchor.dtype, 1, len(ctx.get_vectors(block)))
            for entry, index in _iter_entries(ctx, anchor, row):
                factor = weights.row(row).column(entry)
                totals.add([factor], table.row(index).span(block), block.width)
            totals.store(sums.span(block))
        scope.at_row(row).emit_span_stores(ColumnRange(0, width), sums)


def emit_scatter_add(ctx: StageContext, anchor: Node) -> None:
    """Scan all the entries in order, and apply those whose table row is in this call's shards."""
    table, _, weights, updates = (_get_matrix(ctx, operand) for operand in anchor.inputs)
    code, (shard_count, width) = ctx.code, ctx.stage.shape
    lanes = ctx.tiling.lanes if width > 1 else 1
    for row in code.loop(0, anchor.inputs[1].shape[0]):
        for entry, index in _iter_entries(ctx, anchor, row):
            shard = index % shard_count
            with code.emit_if((shard >= ctx.first_row) & (shard < ctx.end_row)):
                weight = weights.row(row).column(entry).load().splat(lanes)
                for column in code.loop(0, width, lanes):  # rows are padded to whole vectors
                    total = table.row(index).column(column)
                    update = updates.row(row).column(column).load(lanes)
                    total.store(multiply_add(weight, update, total.load(lanes)))


def _get_matrix(ctx: StageContext, operand: Node) -> MatrixView:
    return ctx.matrices[ctx.stage.loads[operand]]


def _iter_entries(ctx: StageContext, anchor: Node, row: Index) -> Iterator[tuple[Index, Value]]:
    """Loop over the entries of `row` with a nonzero weight. Yield each with its clamped index."""
    code, (table, indices, weights) = ctx.code, anchor.inputs[:3]
    for entry in code.loop(0, indices.shape[1]):
        with code.emit_if(_get_matrix(ctx, weights).row(row).column(entry).load().not_equals(0)):
            index = _get_matrix(ctx, indices).row(row).column(entry).load().convert(INT64)
            yield entry, code.clamp_max(code.clamp_min(index, 0), table.shape[0] - 1)
