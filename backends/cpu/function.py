"""A row-wise function, compiled for a latency of a few microseconds.

A scan copies its state into a tiled layout. This reads the caller's arrays in each call, so it
needs no setup and sees any modification of them.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..compiler.graph import Role
from ..compiler.plan import Plan
from ..compiler.program import ArraySpec, Program, trace_step
from ..trees import Tree, tree_leaves, tree_map
from .context import CodegenContext
from .jit import Executable, Workspace, load_executables
from .layout import ALIGNMENT, allocate_aligned
from .memory import Arena
from .row_driver import (
    HAS_NON_FINITE,
    INPUT_ADDRESS,
    NEXT_ROW,
    ROW_COUNT,
    ROWS_PER_BLOCK,
    emit_row_module,
    get_row_stride,
    plan_rows,
)
from .target import TILE_ROWS, detect_host_target
from .thread_pool import THREAD_INDEX, allocate_tasks, run_tasks

MIN_MULTIPLY_ADDS_PER_THREAD = 250_000  # several times the cost of waking it
MAX_PACKED_BYTES = 2**28  # of all threads, each of which packs the parameters
MAX_STAGED_BYTES = 8192  # copying an input this small is faster than getting its address


class RowCall(NamedTuple):
    """`function(xp, parameters, *arguments)` is pure and hashable, and treats rows independently.

    `parameters` is a tree of contiguous NumPy arrays. Each argument is a tree of matrices, given
    as the index of an earlier call that returns it, or as -1 for the input. Calls of one function
    with equal shapes share their code.
    """

    function: Callable[..., Tree]
    parameters: Tree
    arguments: tuple[int, ...] = (-1,)


@dataclass(frozen=True)
class _RowStep:
    function: Callable[..., Tree]

    def __call__(self, xp: Any, state: Tree, parameters: Tree, feed: Tree) -> tuple[Tree, Tree]:
        return state, self.function(xp, parameters, *feed)


class RowFunction:
    """Runs `calls` on `block_rows` rows at a time, and returns the matrices of the last.

    `max_input` has the shape and dtype of the largest input. `block_rows` is 1, or a multiple of
    TILE_ROWS up to BLOCK_ROWS.
    """

    def __init__(
        self, calls: Sequence[RowCall], max_input: ArraySpec, block_rows: int, max_threads: int = 1
    ) -> None:
        self._calls, self._block_rows, self._dtype = calls, block_rows, max_input.dtype
        self._max_rows, self._column_count = max_input.shape
        self._row_type = self._column_count, self._dtype
        self._parameters = [tree_leaves(call.parameters) for call in calls]
        arrays = tree_leaves(self._parameters)
        if not all(array.flags.c_contiguous and array.flags.aligned for array in arrays):
            raise ValueError("The arrays in parameters must be C-contiguous and aligned.")
        input_block = ArraySpec((block_rows, self._column_count), self._dtype)
        programs = _trace_calls(calls, input_block)
        self._executables = _compile(tuple(programs), input_block, max_threads)
        self._outputs = [
            np.empty((self._max_rows, spec.shape[1]), spec.dtype)
            for spec in tree_leaves(programs[-1].result_specs)
        ]

        parameter_bytes = sum(array.nbytes for array in arrays)
        self._max_threads = max(1, min(max_threads, MAX_PACKED_BYTES // (parameter_bytes + 1)))
        multiply_adds = sum(executable.multiply_add_count for executable in self._executables)
        rows_per_thread = MIN_MULTIPLY_ADDS_PER_THREAD * block_rows // (multiply_adds + 1)
        self._min_rows_per_thread = max(rows_per_thread, TILE_ROWS - 1)
        self._workspace = Workspace(self._executables[-1], self._max_threads)
        staged_rows = MAX_STAGED_BYTES // (self._column_count * self._dtype.itemsize)
        self._staged = np.empty((staged_rows, self._column_count), self._dtype)
        self._control_array = allocate_aligned(ALIGNMENT).view(np.int64)
        self._tasks = allocate_tasks(self._max_threads)
        self._task_memory: list[object] = []  # allocated when a call first needs the task
        self._control, self._lock = self._control_array.data, threading.Lock()
        self._staged_address, self._task_address = self._staged.ctypes.data, self._tasks.ctypes.data

    def run(self, rows: NDArray[Any]) -> list[NDArray[Any]] | None:
        """Return the results, each with one row per row of `rows`.

        Return None if `rows` is empty or exceeds `max_input`, has another width or dtype, or if a
        value of it or of a result is not finite.
        """
        row_count, column_count = rows.shape
        if not 0 < row_count <= self._max_rows or (column_count, rows.dtype) != self._row_type:
            return None
        thread_count, block_rows, control = 1, self._block_rows, self._control
        if row_count >= 2 * self._min_rows_per_thread and self._max_threads > 1:
            thread_count = min(row_count // self._min_rows_per_thread, self._max_threads)
        if thread_count > 1 or row_count > block_rows:  # equal blocks
            block_count = -(-row_count // (block_rows * thread_count)) * thread_count
            block_rows = min(block_rows, -(-row_count // (block_count * TILE_ROWS)) * TILE_ROWS)
        with self._lock:
            while len(self._task_memory) < thread_count:
                self._add_task()
            if row_count <= len(self._staged):
                self._staged[:row_count] = rows
                control[INPUT_ADDRESS] = self._staged_address
            else:
                rows = rows if rows.flags.carray else np.require(rows, None, ["C", "A"])
                control[INPUT_ADDRESS] = rows.ctypes.data
            control[ROW_COUNT], control[ROWS_PER_BLOCK] = row_count, block_rows
            control[NEXT_ROW] = control[HAS_NON_FINITE] = 0
            run_tasks(self._task_address, thread_count, thread_count, self._max_threads)
            if control[HAS_NON_FINITE]:
                return None
            return [output[:row_count].copy() for output in self._outputs]

    def _add_task(self) -> None:
        """Allocate one more thread's buffers, and make its address table."""
        shape = (self._block_rows + TILE_ROWS, get_row_stride(self._column_count))
        input_block = allocate_aligned(shape[0] * shape[1] * self._dtype.itemsize + 4 * ALIGNMENT)
        shared_arenas = {
            executable: Arena(executable, [Role.TEMPORARY, Role.LITERAL])
            for executable in self._executables
        }
        for executable, arena in shared_arenas.items():
            arena.write(Role.LITERAL, executable.literals)
        arenas = [Arena(executable, [Role.STATE, Role.RESULT]) for executable in self._executables]
        results = [
            [
                address
                for buffer, address in sorted(
                    arena.addresses.items(), key=lambda item: item[0].slot
                )
                if buffer.slot.role is Role.RESULT
            ]
            for arena in arenas
        ]
        table = [self._control_array.ctypes.data, input_block.ctypes.data]
        for output, address in zip(self._outputs, results[-1], strict=True):
            table += output.ctypes.data, address
        results.append([input_block.ctypes.data])
        for index, executable in enumerate(self._executables):
            inputs = {
                Role.FEED: tree_leaves([results[i] for i in self._calls[index].arguments]),
                Role.SHARED: [array.ctypes.data for array in self._parameters[index]],
            }
            addresses = shared_arenas[executable].addresses | arenas[index].addresses
            table += [
                addresses.get(buffer) or inputs[buffer.slot.role][buffer.slot.leaf_index]
                for buffer in executable.layouts
            ]
        array = np.array(table, np.uintp)
        self._tasks[len(self._task_memory), :THREAD_INDEX] = self._workspace.describe_call(array)
        self._task_memory.append((array, input_block, shared_arenas, arenas))


def _trace_calls(calls: Sequence[RowCall], input_block: ArraySpec) -> list[Program]:
    programs: list[Program] = []
    for function, parameters, arguments in calls:
        specs = [programs[i].result_specs if i >= 0 else input_block for i in arguments]
        feed = tree_map(lambda spec: ArraySpec((1, *spec.shape), spec.dtype), specs)
        programs.append(trace_step(_RowStep(function), (), parameters, feed))
    return programs


@lru_cache(maxsize=64)
def _compile(
    programs: tuple[Program, ...], input_block: ArraySpec, max_threads: int
) -> list[Executable]:
    """Return each call's executable."""
    distinct, target = list(dict.fromkeys(programs)), detect_host_target()
    call_order = [distinct.index(program) for program in programs]

    def emit() -> tuple[list[Plan], list[CodegenContext]]:
        plans = [plan_rows(program.graph, input_block.shape[0]) for program in distinct]
        outputs = [ArraySpec.from_array(node) for node in programs[-1].graph.results]
        return plans, emit_row_module(plans, call_order, input_block, outputs, target)

    key = "rows", [program.fingerprint for program in distinct], call_order, input_block
    executables = load_executables(key, emit, target, max_threads)
    return [executables[index] for index in call_order]
