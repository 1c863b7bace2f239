"""The CUDA source of a step's kernels."""

from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from ..compiler.fusion import Buffer, Stage
from ..compiler.graph import Node, Op
from .expressions import C_TYPES, ExpressionWriter, format_number, format_operation
from .launches import Kernel, Schedule, Task
from .memory import TaskMemory, format_pointer, get_name, plan_task_memory
from .operands import EncodedBuffer, is_column_major
from .scalars import CONSTANT_ROLES, find_constant_scalars
from .target import CudaTarget
from .tiles import (
    PATCH_SIZE,
    THREAD_COUNT,
    WARP_SIZE,
    Tile,
    count_lanes,
    get_matmul,
    round_up_to_power_of_two,
    split_matmul,
)

BARRIER = "__syncthreads();"
LOAD_REGISTERS = 160  # of the 255 that a thread has if its block is alone on an SM


class Entry(NamedTuple):
    """What a launch of a kernel needs."""

    name: str
    shared_bytes: int


def generate_source(schedule: Schedule, target: CudaTarget) -> tuple[str, dict[Kernel, Entry]]:
    """Return the source of one module, and its entry points."""
    memories = plan_task_memory(schedule, target.card)
    entries = {
        kernel: Entry(f"kernel{index}", max(memories[task].shared_bytes for task in kernel.tasks))
        for index, kernel in enumerate(schedule.kernels)
    }
    parts = [
        f"constexpr int THREAD_COUNT = {THREAD_COUNT}, PATCH_SIZE = {PATCH_SIZE};",
        files(__package__).joinpath("common.cuh").read_text("utf-8"),
        *(_indent(_iter_kernel(*item, memories, target)) for item in entries.items()),
    ]
    return "\n".join(parts), entries


def _iter_kernel(
    kernel: Kernel, entry: Entry, memories: dict[Task, TaskMemory], target: CudaTarget
) -> Iterator[str]:
    pointers = ", ".join(f"{C_TYPES[b.dtype]}* {get_name(b)}" for b in kernel.buffers)
    # Without a bound, the compiler saves registers by waiting for loads one at a time.
    blocks_per_sm = 1 if kernel.block_count * target.member_count <= target.card.sm_count else 2
    bounds = f"__launch_bounds__(THREAD_COUNT, {blocks_per_sm})"
    yield f'extern "C" __global__ void {bounds} {entry.name}('
    yield f"    int* step_counter, int step, {pointers}) {{"
    yield f"constexpr int LOAD_REGISTERS = {LOAD_REGISTERS // blocks_per_sm};"
    if entry.shared_bytes:
        yield f"DECLARE_SHARED_MEMORY(smem, {entry.shared_bytes});"
    yield "const int first_step = *step_counter;"
    yield "const long long member = blockIdx.y, member_count = gridDim.y;"
    first_block = 0
    for task in kernel.tasks:
        yield f"if (blockIdx.x < {first_block + task.block_count}) {{"
        yield f"const unsigned block = blockIdx.x - {first_block};"
        yield from _TaskWriter(task, memories[task]).iter_lines()
        yield "return;"
        yield "}"
        first_block += task.block_count
    yield "}"


class _TaskWriter:
    def __init__(self, task: Task, memory: TaskMemory) -> None:
        self._task, self._memory = task, memory
        self._scalar_names: dict[Node, str] = {}

    def iter_lines(self) -> Iterator[str]:
        task, tile = self._task, self._task.tile
        yield f"const int split = block / {task.tile_count};"
        yield f"const int top = block % {task.tile_count} / {task.tiles_across} * {tile.row_count};"
        yield f"const int left = block % {task.tiles_across} * {tile.column_count};"
        yield from self._memory.declare_pointers()
        yield from self._declare_scalars()
        unsynchronized: list[Stage] = []
        for stage in task.stages:
            if any(_must_follow(stage, earlier) for earlier in unsynchronized):
                unsynchronized.clear()
                yield BARRIER
            unsynchronized.append(stage)
            yield f"{{  // {stage.anchor.op.name if stage.anchor else 'map'} {stage.shape}"
            yield from self._iter_stage(stage)
            yield from self._iter_transposed_copies(stage)
            yield "}"

    def _declare_scalars(self) -> Iterator[str]:
        stages = self._task.stages
        loads = {n: b for s in stages for n, b in s.loads.items() if b.slot.role in CONSTANT_ROLES}
        scalars = [node for stage in stages for node in find_constant_scalars(stage)]
        writer = ExpressionWriter(Stage((1, 1), loads=loads), self._memory.format_load, prefix="s")
        yield from writer.declare(scalars)
        self._scalar_names = {node: writer.get_name(node) for node in scalars}

    def _iter_stage(self, stage: Stage) -> Iterator[str]:
        if matmul := get_matmul(stage):
            return self._iter_matmul(stage, matmul)
        if stage.anchor is None:
            return self._iter_elements(stage, self._task.tile, "left")
        if stage.anchor.op is Op.SPARSE_MATMUL:
            return self._iter_sparse_matmul(stage, stage.anchor)
        if stage.anchor.op is Op.GATHER_SUM:
            return self._iter_gather_sum(stage, stage.anchor)
        if stage.anchor.op is Op.SCATTER_ADD:
            return self._iter_scatter_add(stage, stage.anchor)
        return self._iter_row_reduction(stage, stage.anchor)

    def _iter_matmul(self, stage: Stage, matmul: Node) -> Iterator[str]:
        tile, split_count = self._task.tile, self._task.split_count
        split, c_type = split_matmul(stage, tile, split_count), C_TYPES[matmul.dtype]
        is_depth_inner = (not matmul.attribute.left, matmul.attribute.right)
        for name, line_count, inner, patch_lines in zip(
            "AB", matmul.shape, is_depth_inner, split.patch, strict=True
        ):
            sizes = f"{line_count}, {stage.depth}, {int(inner)}, {patch_lines}"
            yield f"using {name} = Operand<{c_type}, {sizes}>;"
        sizes = ", ".join(map(str, (*split.strip, split.slice_count, split_count, split.pitch)))
        yield f"const Matmul<{c_type}, A, B, {sizes}> matmul{{({c_type}*)smem}};"

        a, b = (self._memory.format_operand(stage.loads[operand]) for operand in matmul.inputs)
        strip_width = split.strip.column_count
        yield f"const int right = min(left + {tile.column_count}, {matmul.shape[1]});"
        yield "#pragma unroll 1"
        yield f"for (int strip = left; strip < right; strip += {strip_width}) {{"
        if strip_width < min(tile.column_count, matmul.shape[1]):
            yield f"if (strip > left) {BARRIER}"
        yield f"matmul.multiply<LOAD_REGISTERS>({a}, {b}, top, strip, split);"
        yield BARRIER
        anchor = "matmul.at(row{lane} - top, column{lane} - strip)"
        yield from self._iter_elements(stage, split.strip, "strip", anchor)
        yield "}"

    def _iter_sparse_matmul(self, stage: Stage, matmul: Node) -> Iterator[str]:
        """Its operands are read across rows, so they are in global memory."""
        operands = [stage.loads[operand] for operand in matmul.inputs]
        (_, capacity), (depth, column_count) = operands[1].shape, operands[3].shape
        c_type = f"SparseMatmul<{C_TYPES[matmul.dtype]}, {capacity}, {depth}, {column_count}>"
        yield f"const {c_type} matmul{{{', '.join(map(format_pointer, operands))}}};"
        anchor = "matmul.at(row{lane}, column{lane})"
        yield from self._iter_elements(stage, self._task.tile, "left", anchor)

    def _iter_gather_sum(self, stage: Stage, anchor: Node) -> Iterator[str]:
        element = self._memory.format_load(stage.loads[anchor.inputs[0]], "index", "column")
        yield "const auto gather_sum = [&](int row, int column) {"
        yield f"{C_TYPES[anchor.dtype]} total = 0;"
        yield from self._iter_entries(stage, anchor, f"total += weight * {element};")
        yield "return total;"
        yield "};"
        anchor_call = "gather_sum(row{lane}, column{lane})"
        yield from self._iter_elements(stage, self._task.tile, "left", anchor_call)

    def _iter_scatter_add(self, stage: Stage, anchor: Node) -> Iterator[str]:
        """A thread scans all the entries for one column of one shard, so it needs no atomics."""
        table, indices, _, updates = (stage.loads[operand] for operand in anchor.inputs)
        element = self._memory.format_load(table, "index", "column0")
        update = self._memory.format_load(updates, "row", "column0")
        statement = f"if (index % {stage.shape[0]} == row0) {element} += weight * {update};"
        body = [
            f"for (int row = 0; row < {indices.shape[0]}; ++row) {{",
            *self._iter_entries(stage, anchor, statement),
            "}",
        ]
        yield from self._iter_tile_loop(stage, self._task.tile, "left", 1, body)

    def _iter_entries(self, stage: Stage, anchor: Node, statement: str) -> Iterator[str]:
        """Run `statement` for each `index` of `row` whose `weight` is not 0."""
        table, indices, weights = (stage.loads[operand] for operand in anchor.inputs[:3])
        index, weight = (self._memory.format_load(b, "row", "entry") for b in (indices, weights))
        yield "#pragma unroll 4"
        yield f"for (int entry = 0; entry < {indices.shape[1]}; ++entry) {{"
        yield f"const int index = clamp_index({index}, {table.shape[0]});"
        yield f"const {C_TYPES[anchor.dtype]} weight = {weight};"
        yield f"if (weight != 0) {statement}"
        yield "}"

    def _iter_elements(
        self, stage: Stage, tile: Tile, left: str, anchor: str = ""
    ) -> Iterator[str]:
        lane_count = count_lanes(stage, tile.row_count * min(tile.column_count, stage.shape[1]))
        stores = self._iter_stores(stage, lane_count, anchor)
        return self._iter_tile_loop(stage, tile, left, lane_count, stores)

    def _iter_tile_loop(
        self, stage: Stage, tile: Tile, left: str, lane_count: int, body: Iterable[str]
    ) -> Iterator[str]:
        """If a thread's first element is outside the matrix, so are its other lanes."""
        row_count, column_count = stage.shape
        width = min(tile.column_count, column_count)
        size = tile.row_count * width
        sizes = f"{row_count}, {column_count}, {tile.row_count}, {width}"
        yield f"const Tile<{sizes}> tile{{top, {left}}};"
        yield "#pragma unroll 1"
        yield f"for (unsigned e = threadIdx.x; e < {size}; e += {lane_count} * THREAD_COUNT) {{"
        yield "if (!tile.contains(e)) continue;"
        for lane in range(lane_count):
            index = f"tile.lane(e, {lane})" if lane else "e"
            yield f"const int row{lane} = tile.row({index}), column{lane} = tile.column({index});"
        yield from body
        yield "}"

    def _iter_row_reduction(self, stage: Stage, reduction: Node) -> Iterator[str]:
        """Each row is reduced by a power of two of a warp's threads."""
        [operand], dtype = reduction.inputs, reduction.dtype
        op = Op.ADD if reduction.op is Op.ROW_SUM else Op.MAXIMUM
        lowest = -np.inf if dtype.kind == "f" else np.iinfo(dtype).min
        row_count, column_count = operand.shape
        writer = self._create_writer(stage)
        group = min(WARP_SIZE, round_up_to_power_of_two(column_count))
        yield f"const int bottom = min(top + {self._task.tile.row_count}, {row_count});"
        yield "#pragma unroll 1"
        warp_row = f"top + threadIdx.x / {WARP_SIZE} * {WARP_SIZE // group}"
        yield f"for (int row = {warp_row}; row < bottom; row += {THREAD_COUNT // group}) {{"
        yield f"const int own_row = row + threadIdx.x % {WARP_SIZE} / {group};"
        yield "const int row0 = min(own_row, bottom - 1);  // the whole warp must shuffle"
        yield f"{C_TYPES[dtype]} total = {format_number(0 if op is Op.ADD else lowest, dtype)};"
        yield f"#pragma unroll {4 if column_count > 2 * group else 1}"
        condition = f"column0 < {column_count}"
        yield f"for (int column0 = threadIdx.x % {group}; {condition}; column0 += {group}) {{"
        yield from writer.declare([operand])
        yield f"total = {format_operation(op, dtype, 'total', writer.get_name(operand))};"
        yield "}"
        yield f"for (int distance = 1; distance < {group}; distance *= 2) {{"
        yield f"const {C_TYPES[dtype]} other = __shfl_xor_sync(0xffffffffu, total, distance);"
        yield f"total = {format_operation(op, dtype, 'total', 'other')};"
        yield "}"
        yield f"if (threadIdx.x % {group} == 0 && own_row < bottom) {{"
        yield "const int column0 = 0;"
        yield from self._iter_stores(stage, 1, "total")
        yield "}"
        yield "}"

    def _iter_stores(self, stage: Stage, lane_count: int, anchor: str) -> Iterator[str]:
        stores = {b: node for b, node in stage.stores.items() if not is_column_major(b)}
        writer = self._create_writer(stage, lane_count, anchor)
        yield from writer.declare(stores.values())
        for buffer, node in stores.items():
            for lane in range(lane_count):
                value = writer.get_name(node, lane)
                yield from self._memory.format_stores(buffer, f"row{lane}", f"column{lane}", value)

    def _iter_transposed_copies(self, stage: Stage) -> Iterator[str]:
        """Read the stored tile again, in an order that coalesces column-major stores."""
        sources: dict[Node, Buffer] = stage.loads | {
            node: buffer
            for buffer, node in stage.stores.items()
            if not isinstance(buffer, EncodedBuffer)
        }
        tile = self._task.tile
        sizes = ", ".join(
            map(str, (*stage.shape, tile.row_count, min(tile.column_count, stage.shape[1])))
        )
        for copy in filter(is_column_major, stage.stores):
            load = self._memory.format_load(sources[stage.stores[copy]], "row", "column")
            [store] = self._memory.format_stores(copy, "row", "column", "value")
            yield BARRIER
            yield f"for_each_by_column<{sizes}>(top, left,"
            yield f"    [&](int row, int column) {{ return {load}; }},"
            yield f"    [&](int row, int column, float value) {{ {store} }});"

    def _create_writer(
        self, stage: Stage, lane_count: int = 1, anchor: str = ""
    ) -> ExpressionWriter:
        return ExpressionWriter(
            stage, self._memory.format_load, lane_count, anchor, self._scalar_names
        )


def _must_follow(stage: Stage, earlier: Stage) -> bool:
    """Whether a barrier must separate the two: for a buffer, or for the partial sums."""
    both_multiply = get_matmul(stage) is not None and get_matmul(earlier) is not None
    return both_multiply or not earlier.stores.keys().isdisjoint(stage.loads.values())


def _indent(lines: Iterable[str]) -> str:
    indented, level = [], 0
    for line in lines:
        level -= line in ("}", "};")
        indented.append("  " * level + line + "\n")
        level += line.count("{") > line.count("}")
    return "".join(indented)
