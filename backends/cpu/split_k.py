"""Split-K: divide a matmul with a small output and a large depth into partial matmuls.

Such a matmul sums over all rows of an earlier chain. Unsplit, it has too few output rows to
parallelize, and reads its operands from main memory. Instead, each row block of that chain computes
a partial result while its rows are cached, and a later stage sums the parts. The blocks do not
depend on the thread count, so neither does the result.
"""

from dataclasses import dataclass

from ..compiler.fusion import Buffer, Stage
from ..compiler.graph import Op, Role, Slot
from ..compiler.plan import Chain, Plan
from .rounding import ceil_div
from .target import BLOCK_ROWS, TILE_ROWS

MIN_SPLIT_ROWS = 768
PART_COUNT_MULTIPLE = 16  # the parts then divide evenly among 2, 4, 8 or 16 threads


@dataclass(eq=False)
class SplitKPart(Stage):
    """A matmul over one row block. Row r of part p is row `r * part_count + p` of its buffer."""

    block_rows: int = 0

    @property
    def depth(self) -> int:
        return self.block_rows

    @property
    def multiply_add_count(self) -> int:
        return self.shape[0] * self.shape[1] * super().depth


@dataclass(eq=False)
class SplitKReduction(Stage):
    """Sums the partial results of its anchor, and then runs the epilogue."""

    block_rows: int = 0  # the depth of each part


def apply_split_k(plan: Plan) -> Plan:
    added: dict[Chain, list[Stage]] = {}
    reductions: dict[Stage, Stage] = {}
    for chain in plan.chains:
        block_rows = _choose_block_rows(chain.row_count)
        written = {buffer for stage in chain.stages for buffer in stage.stores}
        candidates = [stage for stage in plan.stages if _sums_over_rows(stage, written)]
        # A large matmul dominates the time, and runs faster with a free partition of rows.
        is_tall = chain.row_count >= MIN_SPLIT_ROWS
        if is_tall and all(_can_split(stage, written, block_rows) for stage in candidates):
            for stage in candidates:
                slot = Slot(Role.TEMPORARY, len(plan.buffers) + plan.stages.index(stage))
                part, reductions[stage] = _split_stage(stage, slot, block_rows)
                added.setdefault(chain, []).append(part)

    def rewrite_chain(chain: Chain) -> Chain:
        stages = [reductions.get(stage, stage) for stage in chain.stages]
        return Chain((*stages, *added.get(chain, ())))

    return Plan(tuple(tuple(map(rewrite_chain, phase)) for phase in plan.phases))


def _choose_block_rows(row_count: int) -> int:
    part_count = ceil_div(row_count, BLOCK_ROWS * PART_COUNT_MULTIPLE) * PART_COUNT_MULTIPLE
    return ceil_div(row_count, part_count * TILE_ROWS) * TILE_ROWS


def _sums_over_rows(stage: Stage, written: set[Buffer]) -> bool:
    anchor = stage.anchor
    if anchor is None or anchor.op is not Op.MATMUL or anchor.attribute.right:
        return False
    return stage.loads[anchor.inputs[1]] in written


def _can_split(stage: Stage, written: set[Buffer], block_rows: int) -> bool:
    assert stage.anchor
    (row_count, column_count), left = stage.shape, stage.loads[stage.anchor.inputs[0]]
    is_ready = left in written or left.slot.role in (Role.LITERAL, Role.SHARED, Role.FEED)
    # Splitting pays if the output is small relative to one block's operands.
    is_small = 2 * row_count * column_count <= block_rows * (row_count + column_count)
    return is_ready and is_small and (stage.anchor.attribute.left or row_count == 1)


def _split_stage(stage: Stage, slot: Slot, block_rows: int) -> tuple[SplitKPart, SplitKReduction]:
    anchor = stage.anchor
    assert anchor
    part_count = ceil_div(stage.depth, block_rows)
    buffer = Buffer(slot, (stage.shape[0] * part_count, stage.shape[1]), anchor.dtype)
    operands = {operand: stage.loads[operand] for operand in anchor.inputs}
    loads = stage.loads | {anchor: buffer}
    reduction = SplitKReduction(stage.shape, anchor, loads, stage.stores, block_rows)
    used = {operand for node in reduction.get_computed_nodes() for operand in node.inputs}
    used.update(reduction.stores.values())
    reduction.loads = {node: b for node, b in reduction.loads.items() if node in used}
    return SplitKPart(stage.shape, anchor, operands, {buffer: anchor}, block_rows), reduction
