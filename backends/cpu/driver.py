"""The entry function that every thread calls: a loop over steps, with a barrier per phase."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import groupby

from ..compiler.fusion import Stage
from ..compiler.graph import Op, Role
from ..compiler.padding import Padding, find_padding
from ..compiler.plan import Chain, Plan
from .barrier import Barrier
from .context import ENTRY_FUNCTION, CodegenContext, StageContext, StageFunction
from .indexed_rows import emit_gather_sum, emit_scatter_add
from .ir import INT32, INT64, POINTER, FunctionBuilder, Index, Pointer, Value
from .layout import choose_layouts, choose_tiling, find_chain_local_buffers
from .matmul import Matmul
from .narrow_matmul import NarrowMatmul, is_narrow
from .partition import MIN_ROWS_PER_THREAD, can_split_columns, count_unpadded_rows, partition_rows
from .prefetch import emit_prefetch
from .sparse_matmul import SparseMatmul
from .split_k import SplitKPart, SplitKReduction, apply_split_k
from .stages import emit_map, emit_row_reduction, emit_split_k_reduction
from .target import BLOCK_ROWS, CpuTarget

X86_FLUSH_DENORMALS = 0x8040  # the FTZ and DAZ bits of MXCSR
ARM_FLUSH_DENORMALS = 1 << 24  # the FZ bit of FPCR


def emit_module(plan: Plan, target: CpuTarget) -> CodegenContext:
    tiling = choose_tiling(plan, target)
    multiply_add_count = sum(stage.multiply_add_count for stage in plan.stages)
    padding = find_padding(plan)
    plan = apply_split_k(plan)
    codegen = CodegenContext(target, tiling, choose_layouts(plan, tiling), multiply_add_count)
    for buffer in find_chain_local_buffers(plan):
        codegen.make_thread_local(buffer)
    collectors = emit_prefetch(codegen, plan)
    sums = padding.sums if padding else frozenset()
    functions = {
        stage: emit_stage(codegen, stage, index, stage.anchor in sums)
        for index, stage in enumerate(plan.stages)
    }

    _EntryFunction(codegen, plan, padding, functions, collectors).emit()
    return codegen


class _EntryFunction:
    def __init__(
        self,
        codegen: CodegenContext,
        plan: Plan,
        padding: Padding | None,
        functions: dict[Stage, StageFunction],
        collectors: dict[Stage, StageFunction],
    ) -> None:
        self._codegen, self._plan, self._padding = codegen, plan, padding
        self._functions, self._collectors = functions, collectors
        parameters = [POINTER] * 5 + [INT64] * 4
        self._code = code = codegen.module.define_function(ENTRY_FUNCTION, parameters)
        *self._memory, barrier_state, yield_thread = code.arguments[:5]
        self._thread_index, self._thread_count = threads = code.arguments[5:7]
        self._first_step, self._end_step = code.arguments[7:]
        self._barrier = Barrier(codegen.target, barrier_state, yield_thread, *threads)
        writes_state = any(b.slot.role is Role.STATE for stage in plan.stages for b in stage.stores)
        self._has_barriers = writes_state or len(plan.phases) > 1
        self._fixed_partitions = {
            chain: self._partition_rows(chain, chain.row_count)
            for chain in plan.chains
            if not (padding and chain.stages[0] in padding.stages)
        }

    def emit(self) -> None:
        code, plan, barrier = self._code, self._plan, self._barrier
        with flush_denormals(code, self._codegen.target):
            for step in code.loop(self._first_step, self._end_step):
                unpadded_count = self._count_unpadded_rows(step)
                for index, phase in enumerate(plan.phases):
                    # Skip all remaining phases after a failed all-reduce.
                    can_fail = bool(plan.all_reduce_buffers)
                    with code.emit_if(barrier.is_running()) if can_fail else nullcontext():
                        for chain in phase:
                            self._run_chain(chain, step, unpadded_count)
                        if self._has_barriers:
                            barrier.wait()
                        if index == plan.all_reduce_phase:
                            barrier.emit_callback()

    def _partition_rows(self, chain: Chain, row_count: Index) -> Pointer:
        # Rotate the thread assignment per chain, to distribute the single-row chains.
        index = self._thread_index + self._plan.chains.index(chain)
        return partition_rows(chain, row_count, index, self._thread_count)

    def _count_unpadded_rows(self, step: Index) -> Index:
        if not self._padding:
            return 0
        buffer, codegen = self._padding.weights, self._codegen
        weights = codegen.load_matrix(
            buffer, self._memory[0], codegen.address_indices[buffer], step
        )
        return count_unpadded_rows(weights.start, buffer.shape[0])

    def _run_chain(self, chain: Chain, step: Index, unpadded_count: Index) -> None:
        code, memory = self._code, self._memory
        row_count = chain.row_count if chain in self._fixed_partitions else unpadded_count
        partition = self._fixed_partitions.get(chain) or self._partition_rows(chain, row_count)
        first, end, block_rows = ((partition + i).load() for i in range(3))

        def run_rows(stages: Iterable[Stage], start: Index, stop: Value) -> None:
            for stage in stages:
                self._functions[stage].emit_call(memory, step, (start, stop), unpadded_count)
                if stage in self._collectors:
                    has_more, last_step = stop < end, self._end_step - 1
                    next_step = code.select(has_more, step, code.clamp_max(step + 1, last_step))
                    next_start = code.select(has_more, stop, first)
                    next_rows = next_start, code.clamp_max(next_start + block_rows, end)
                    self._collectors[stage].emit_call(memory, next_step, next_rows)

        def run_columns(stage: Stage) -> None:
            """Every thread must reach the barriers, even one without rows of its own."""
            is_split = self._thread_count * MIN_ROWS_PER_THREAD > row_count
            rows = code.select(is_split, 0, first), code.select(is_split, row_count, end)
            index = code.select(is_split, self._thread_index, 0)
            share = index, code.select(is_split, self._thread_count, 1)
            position = chain.stages.index(stage)
            follows_barrier = self._has_barriers
            if position:
                follows_barrier = can_split_columns(chain.stages[position - 1])
            if not follows_barrier:
                with code.emit_if(is_split):
                    self._barrier.wait()
            self._functions[stage].emit_call(memory, step, rows, unpadded_count, share)
            if stage is not chain.stages[-1] or not self._has_barriers:
                with code.emit_if(is_split):
                    self._barrier.wait()

        if chain.row_count > BLOCK_ROWS:
            for start in code.loop(first, end, block_rows):
                run_rows(chain.stages, start, code.clamp_max(start + block_rows, end))
            return
        for is_wide, stages in groupby(chain.stages, can_split_columns):
            if is_wide:
                for stage in stages:
                    run_columns(stage)
            else:
                with code.emit_if(first < end):
                    run_rows(stages, first, end)


def emit_stage(
    codegen: CodegenContext, stage: Stage, index: int, has_padding: bool
) -> StageFunction:
    kind = stage.anchor.op.name.lower() if stage.anchor else "map"
    name = f"stage{index}_{kind}_{stage.shape[0]}x{stage.shape[1]}"
    ctx = StageContext(codegen, stage, name, has_padding)
    if stage.anchor is None:
        emit_map(ctx)
    elif isinstance(stage, SplitKReduction):
        emit_split_k_reduction(ctx, stage.anchor, stage.block_rows)
    elif stage.anchor.op is Op.MATMUL:
        emitter = NarrowMatmul if is_narrow(ctx, stage.anchor) else Matmul
        for _ in ctx.select_split_k_part(stage) if isinstance(stage, SplitKPart) else [None]:
            emitter(ctx, stage.anchor).emit()
    elif stage.anchor.op is Op.SPARSE_MATMUL:
        SparseMatmul(ctx, stage.anchor).emit()
    elif stage.anchor.op is Op.GATHER_SUM:
        emit_gather_sum(ctx, stage.anchor)
    elif stage.anchor.op is Op.SCATTER_ADD:
        emit_scatter_add(ctx, stage.anchor)
    else:
        emit_row_reduction(ctx, stage.anchor)
    return ctx.finish()


@contextmanager
def flush_denormals(code: FunctionBuilder, target: CpuTarget) -> Iterator[None]:
    """Moving averages of sparse gradients decay to denormals, which are slow on many CPUs."""
    if target.is_x86:
        flags = code.alloca(INT32, 1)
        code.call("llvm.x86.sse.stmxcsr", flags.address)
        saved_flags = flags.load()
        flags.store(saved_flags | X86_FLUSH_DENORMALS)
        code.call("llvm.x86.sse.ldmxcsr", flags.address)
        yield
        flags.store(saved_flags)
        code.call("llvm.x86.sse.ldmxcsr", flags.address)
    elif target.is_arm:
        saved_flags = code.call_value("llvm.aarch64.get.fpcr", [], INT64)
        code.call("llvm.aarch64.set.fpcr", saved_flags | ARM_FLUSH_DENORMALS)
        yield
        code.call("llvm.aarch64.set.fpcr", saved_flags)
    else:
        yield
