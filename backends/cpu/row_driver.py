"""Code generation for a sequence of row-wise programs, over a run-time number of rows.

Each thread claims blocks of rows, and passes a block through every program. Stages that do not
depend on the rows, such as those that pack weights, run only before its first block.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..compiler.fusion import Buffer, Stage
from ..compiler.graph import DYNAMIC_ROWS, Graph, Node, Op, Role
from ..compiler.plan import Plan, make_plan
from ..compiler.program import ArraySpec
from .context import ENTRY_FUNCTION, CodegenContext
from .driver import emit_stage, flush_denormals
from .ir import BOOL, INT64, POINTER, Module, Pointer, Value, Variable
from .layout import MemoryLayout, choose_layouts, choose_tiling, find_chain_local_buffers
from .rounding import round_up
from .target import BLOCK_ROWS, TILE_ROWS, CpuTarget

# An address table has these two entries, those of the outputs, and then each call's buffers.
CONTROL, INPUT_BLOCK, FIRST_OUTPUT = range(3)
# The integers at CONTROL, which all threads share
INPUT_ADDRESS, ROW_COUNT, ROWS_PER_BLOCK, NEXT_ROW, HAS_NON_FINITE = range(5)
MAX_LANES = 16
MAX_UNPACKED_ROWS = 48  # fewer rows do not amortize packing a matrix that has whole vectors


def plan_rows(graph: Graph, block_rows: int) -> Plan:
    """Return a plan that reads SHARED buffers in place. STATE buffers persist between blocks."""

    def pack_weights(node: Node) -> Node:
        if node.op is not Op.MATMUL or (right := node.inputs[1]).op is not Op.INPUT:
            return node
        is_narrow = block_rows > 1 and right.shape[1] <= TILE_ROWS  # see narrow_matmul.py
        if block_rows <= MAX_UNPACKED_ROWS and not is_narrow:
            return node
        packed = Node(Op.COPY, (right,), right.shape, right.dtype)
        return replace(node, inputs=(node.inputs[0], packed))

    plan = make_plan(graph.rewrite(pack_weights))
    row_stages = _find_row_stages(plan)
    persistent = {b for stage in plan.stages if stage not in row_stages for b in stage.stores}

    def convert_buffer(buffer: Buffer) -> Buffer:
        if buffer.slot.role is Role.SHARED:
            return replace(buffer, shape=(DYNAMIC_ROWS, buffer.shape[1]))
        if buffer.slot.role is Role.TEMPORARY and buffer in persistent:
            return replace(buffer, slot=buffer.slot._replace(role=Role.STATE))
        return buffer

    for stage in plan.stages:
        stage.loads = {node: convert_buffer(buffer) for node, buffer in stage.loads.items()}
        stage.stores = {convert_buffer(buffer): node for buffer, node in stage.stores.items()}
    return plan


def get_row_stride(column_count: int) -> int:
    """Return the stride of a block that programs exchange, whatever their vector widths."""
    return round_up(column_count, MAX_LANES) if column_count > 1 else 1


def emit_row_module(
    plans: Sequence[Plan],
    call_order: Sequence[int],
    input_block: ArraySpec,
    outputs: Sequence[ArraySpec],
    target: CpuTarget,
) -> list[CodegenContext]:
    """Return each plan's context, all of one module. `call_order` has indices into `plans`."""
    module, contexts = Module(), list[CodegenContext]()
    for index, plan in enumerate(plans):
        offset = contexts[-1].thread_local_bytes if contexts else 0
        contexts.append(_emit_block_function(module, plan, f"block{index}", offset, target))

    code = module.define_function(ENTRY_FUNCTION, [POINTER] * 5 + [INT64] * 4)
    table, memory = Pointer(code.arguments[0], POINTER), code.arguments[1:3]
    control = Pointer((table + CONTROL).load(), INT64)
    source, row_count, block_rows = (
        Pointer((control + field).address, dtype).load()
        for field, dtype in enumerate([POINTER, INT64, INT64])
    )
    first_row, is_first = code.alloca(INT64, 1), code.alloca(BOOL, 1)
    is_first.store(code.constant(True, BOOL))

    flag = control + HAS_NON_FINITE

    def claim_block() -> Value:
        first_row.store((control + NEXT_ROW).update_atomically("add", block_rows))
        return first_row.load() < row_count

    with flush_denormals(code, target), code.emit_while(claim_block):
        start = first_row.load()
        count = code.clamp_max(row_count - start, block_rows)
        _copy_block(input_block, source, (table + INPUT_BLOCK).load(), start, count, True, flag)
        # Rows past `count` hold earlier values, whose results are unused.
        padded_count = round_up(count, min(TILE_ROWS, input_block.shape[0]))
        offset = FIRST_OUTPUT + 2 * len(outputs)
        for index in call_order:
            addresses = (table + offset).address
            code.call(f"block{index}", addresses, *memory, padded_count, is_first.load())
            offset += len(contexts[index].layouts)
        for index, spec in enumerate(outputs):
            array, block = ((table + (FIRST_OUTPUT + 2 * index + i)).load() for i in (0, 1))
            _copy_block(spec, array, block, start, count, False, flag)
        is_first.store(code.constant(False, BOOL))
    return contexts


def _emit_block_function(
    module: Module, plan: Plan, name: str, thread_local_offset: int, target: CpuTarget
) -> CodegenContext:
    tiling = choose_tiling(plan, target)
    layouts = choose_layouts(plan, tiling)
    for buffer in (b for b in layouts if b.slot.role in (Role.FEED, Role.RESULT)):
        stride = get_row_stride(buffer.shape[1])
        layouts[buffer] = MemoryLayout(tiling.panel, stride, tiling.panel, buffer.shape[0] * stride)
    multiply_add_count = sum(stage.multiply_add_count for stage in plan.stages)
    codegen = CodegenContext(target, tiling, layouts, multiply_add_count, module)
    codegen.thread_local_bytes = thread_local_offset
    assert not find_chain_local_buffers(plan)  # taller stages store only STATE buffers

    code = module.define_function(name, [POINTER] * 3 + [INT64, BOOL])
    *memory, row_count, is_first = code.arguments
    row_stages = _find_row_stages(plan)
    for stage in plan.stages:
        function = emit_stage(codegen, stage, len(module.symbols), has_padding=False)
        if stage in row_stages:
            function.emit_call(memory, 0, (0, row_count))
            continue
        with code.emit_if(is_first):
            for start in code.loop(0, stage.shape[0], BLOCK_ROWS):
                end = code.clamp_max(start + BLOCK_ROWS, stage.shape[0])
                function.emit_call(memory, 0, (start, end))
    return codegen


def _find_row_stages(plan: Plan) -> set[Stage]:
    """Return the stages that depend on a feed."""
    stages, buffers = set(), set[Buffer]()
    for stage in plan.stages:
        if any(b.slot.role is Role.FEED or b in buffers for b in stage.loads.values()):
            stages.add(stage)
            buffers.update(stage.stores)
    return stages


def _copy_block(
    spec: ArraySpec,
    array: Value,
    block: Value,
    first_row: Value,
    row_count: Value,
    is_input: bool,
    flag: Pointer,
) -> None:
    """Copy between a contiguous array and a padded block. Set `flag` if a value is not finite."""
    code, width = array.code, spec.shape[1]
    aligned_width, remainder = width - width % MAX_LANES, width % MAX_LANES
    zero = code.constant(0, spec.dtype)
    checksums = {lanes: Variable(zero.splat(lanes)) for lanes in (MAX_LANES, remainder) if lanes}

    def copy_vector(source: Pointer, destination: Pointer, lanes: int) -> None:
        destination.store(values := source.load(lanes))
        checksums[lanes].set(values * 0 + checksums[lanes].get())

    for row in code.loop(0, row_count):
        in_array = Pointer(array, spec.dtype) + (first_row + row) * width
        in_block = Pointer(block, spec.dtype) + row * get_row_stride(width)
        source, destination = (in_array, in_block) if is_input else (in_block, in_array)
        for column in code.loop(0, aligned_width, MAX_LANES):
            copy_vector(source + column, destination + column, MAX_LANES)
        if remainder:
            copy_vector(source + aligned_width, destination + aligned_width, remainder)
    for lanes, checksum in checksums.items():
        mask = checksum.get().not_equals(0)
        name = f"llvm.vector.reduce.or.v{lanes}i1"
        with code.emit_if(code.call_value(name, [mask], BOOL) if lanes > 1 else mask):
            flag.store_release(1)
