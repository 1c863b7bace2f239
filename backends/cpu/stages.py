"""Code generation for stages without a matmul: maps, split-K reductions and row reductions."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..compiler.graph import DType, Node, Op
from .context import ColumnRange, StageContext
from .expressions import Scope, emit_maximum
from .ir import BOOL, FunctionBuilder, Pointer, Value, Variable
from .layout import make_column_layout, make_row_major_layout
from .target import BLOCK_ROWS, TILE_ROWS
from .transpose import swap_quarters

GATHER_ROWS = 32


def emit_map(ctx: StageContext) -> None:
    scope, columns = Scope.for_stage(ctx), ColumnRange(0, ctx.stage.shape[1])
    if any(map(_selects_columns, ctx.stage.get_computed_nodes())):
        # Decode each vector of indices once for many rows, which stay in the L1 cache.
        for first in ctx.code.loop(ctx.first_row, ctx.end_row, GATHER_ROWS):
            end = ctx.code.clamp_max(first + GATHER_ROWS, ctx.end_row)
            for vector_scope, _ in scope.iter_vectors(columns):
                vector_scope.emit_column_stores(first, end)
        return
    if all(matrix.layout.is_row_major for matrix in ctx.matrices.values()):
        scope.emit_rows(ctx.first_row, ctx.end_row, columns, None)
        return
    # Copying between the two layouts, take a few rows at a time, so that both are accessed in runs.
    height = BLOCK_ROWS if _is_panel_major(ctx) else TILE_ROWS
    for first in ctx.code.loop(ctx.first_row, ctx.end_row, height):
        end = ctx.code.clamp_max(first + height, ctx.end_row)
        for strip in ctx.split_span(columns, ctx.tiling.panel):
            scope.emit_rows(first, end, strip, None)


def _selects_columns(node: Node) -> bool:
    """Return whether `node` gathers the same columns from each of several rows."""
    if node.op is not Op.GATHER or node.inputs[2].op is Op.COLUMN_INDEX:
        return False
    return node.shape[0] > node.inputs[2].shape[0] == 1 < node.inputs[2].shape[1]


def _is_panel_major(ctx: StageContext) -> bool:
    """Return whether the stage accesses only panel layouts and scalars."""
    return all(
        buffer.shape == (1, 1) or not matrix.layout.is_row_major
        for buffer, matrix in ctx.matrices.items()
    )


def emit_split_k_reduction(ctx: StageContext, anchor: Node, part_depth: int) -> None:
    code, buffer = ctx.code, ctx.stage.loads[anchor]
    (row_count, width), lanes = anchor.shape, ctx.tiling.lanes if anchor.shape[1] > 1 else 1
    scope, part_count = Scope.for_stage(ctx), buffer.shape[0] // row_count
    unpadded_part_count = (ctx.depth + (part_depth - 1)) // part_depth
    for row in code.loop(ctx.first_row, ctx.end_row):
        first = ctx.matrices[buffer].row(row * part_count)
        for part in code.loop(1, unpadded_part_count):
            for column in code.loop(0, width, lanes):
                total = first.column(column)
                total.store(total.load(lanes) + first.row(part).column(column).load(lanes))
        scope.at_row(row).emit_span_stores(ColumnRange(0, width), first)


def emit_row_reduction(ctx: StageContext, anchor: Node) -> None:
    code, lanes, [operand] = ctx.code, ctx.tiling.lanes, anchor.inputs
    combine = operator.add if anchor.op is Op.ROW_SUM else emit_maximum
    lowest = -math.inf if anchor.dtype.kind == "f" else np.iinfo(anchor.dtype).min
    identity = code.constant(0 if anchor.op is Op.ROW_SUM else lowest, anchor.dtype).splat(lanes)
    width = operand.shape[1]
    scope, height = Scope.for_stage(ctx), min(anchor.shape[0], lanes)
    partials = ctx.allocate_matrix(anchor.dtype, make_row_major_layout((BLOCK_ROWS, 1), ctx.tiling))
    totals = ctx.allocate_matrix(anchor.dtype, make_column_layout(BLOCK_ROWS, ctx.tiling))
    partials, totals = (matrix.row(0 - ctx.first_row) for matrix in (partials, totals))
    for row in code.loop(ctx.first_row, ctx.end_row):
        row_scope = scope.at_row(row)
        accumulator = Variable(identity)
        for panel in ctx.split_span(ColumnRange(0, width), ctx.tiling.panel):
            values = []
            for vector in ctx.get_vectors(panel):
                is_valid = code.constant([lane < vector.valid_lanes for lane in range(lanes)], BOOL)
                value = row_scope.at_vector(vector).evaluate(operand)
                values.append(code.select(is_valid, value, identity))
            total = reduce(combine, values)
            is_wide = width > ctx.tiling.panel
            accumulator.set(combine(accumulator.get(), total) if is_wide else total)
        partials.row(row).start.store(accumulator.get())
    reduction = _LaneReduction(combine, anchor.dtype, lanes, height)
    code.call_shared(
        reduction, partials.start.address, totals.start.address, ctx.first_row, ctx.end_row
    )
    scope.emit_rows(ctx.first_row, ctx.end_row, ColumnRange(0, 1), totals)


@dataclass(frozen=True)
class _LaneReduction:
    """Reduces one vector per row to one element, for `height` rows at once."""

    combine: Callable[[Value, Value], Value]
    dtype: DType
    lanes: int
    height: int

    def __call__(self, code: FunctionBuilder) -> None:
        partials, totals = (Pointer(address, self.dtype) for address in code.arguments[:2])
        first_row, end_row, lanes = code.arguments[2], code.arguments[3], self.lanes
        for row in code.loop(first_row, end_row, lanes):
            vectors = [(partials + (row + i) * lanes).load(lanes) for i in range(self.height)]
            size = lanes // 2
            while size:  # a transpose, except that each step combines its two results
                vectors = [
                    self.combine(*swap_quarters(a, vectors[min(i + size, len(vectors) - 1)], size))
                    for i, a in enumerate(vectors[:size])
                ]
                size //= 2
            (totals + row).store(vectors[0])
