"""Persistent worker threads that run calls of compiled code.

Dispatch is machine code too, so it needs no GIL, and a KeyboardInterrupt cannot split it. An idle
worker spins for about a millisecond, and then blocks on a lock. Workers are not Python threads, so
the interpreter does not wait for them at exit, and gevent does not turn them into greenlets.
"""

import ctypes
import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..interrupts import defer_interrupts
from .barrier import emit_spin_loop
from .ir import BOOL, INT32, INT64, POINTER, FunctionBuilder, Index, Module, Pointer, Value
from .jit import load_module
from .layout import ALIGNMENT, allocate_aligned
from .target import detect_host_target
from .threads import get_yield_address

LINE = ALIGNMENT // INT64.itemsize

# A task is one call of an entry function, stored as TASK_SIZE integers. MEMORY points to each
# thread's scratch and thread-local addresses. Tasks that share a barrier are consecutive, and use
# the state at BARRIER in the first. A task waits for the one DEPENDENCY rows before it, if not 0.
ENTRY, ADDRESSES, MEMORY, THREAD_INDEX, THREAD_COUNT, FIRST_STEP, END_STEP, DEPENDENCY = range(8)
BARRIER, IS_DONE, TASK_SIZE = LINE, 2 * LINE - 1, 2 * LINE

# A pool's state has one cache line per thread. The caller's is first, and then each worker's.
IS_BUSY, TASKS, TASK_COUNT, NEXT_TASK, YIELD, ACQUIRE, RELEASE, GET_ID = range(8)
STATUS, LOCK, WORKER_INDEX, NATIVE_ID = range(4)
IDLE, BLOCKED, ASSIGNED, RUNNING, STOPPED, EXITED = range(6)
MAX_IDLE_SPINS = 2000


def _load_c_api(name: str, result: Any, pointer_count: int = 0) -> Any:
    """Return a function of CPython's stable ABI, which hides the platform's thread library."""
    prototype = ctypes.PYFUNCTYPE(result, *[ctypes.c_void_p] * pointer_count)
    return prototype((name, ctypes.pythonapi))


_allocate_lock = _load_c_api("PyThread_allocate_lock", ctypes.c_void_p)
_free_lock = _load_c_api("PyThread_free_lock", None, 1)
_start_thread = _load_c_api("PyThread_start_new_thread", ctypes.c_long, 2)
_increment_reference_count = _load_c_api("Py_IncRef", None, 1)
_WORKER_FUNCTIONS = ("acquire_lock", "release_lock", "get_thread_native_id")  # these need no GIL


def allocate_tasks(task_count: int) -> NDArray[np.int64]:
    """Return zeros of shape (task_count, TASK_SIZE)."""
    memory = allocate_aligned(task_count * TASK_SIZE * INT64.itemsize)
    return memory.view(np.int64).reshape(task_count, TASK_SIZE)


def run_tasks(address: int, task_count: int, thread_count: int, max_threads: int) -> None:
    """Run the tasks at `address`, whose columns from BARRIER on must be zero but for a callback.

    The caller runs the first, and each of `thread_count` threads then takes the next in order.
    `max_threads` is the size of a new pool, if all are busy or too small.
    """
    for pool in _pools:
        if pool.size >= thread_count and pool.try_run(address, task_count, thread_count):
            return
    with defer_interrupts():
        pool = ThreadPool(max_threads)
        pool.try_run(address, task_count, thread_count)
        _pools.append(pool)


class ThreadPool:
    """`size` counts the calling thread."""

    def __init__(self, size: int) -> None:
        engine, self._run, self._stop, serve = _load_functions()
        self._state = state = allocate_aligned(size * ALIGNMENT).view(np.int64).reshape(size, LINE)
        # Workers may use their code and state while the interpreter exits, so neither is freed.
        self._memory = engine, state
        _increment_reference_count(id(self._memory))
        self.size, self._address = 1, ctypes.c_void_p(state.ctypes.data)
        functions = (getattr(ctypes.pythonapi, f"PyThread_{name}") for name in _WORKER_FUNCTIONS)
        addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in functions)
        state[0, YIELD:] = np.array([get_yield_address(), *addresses])
        for index in range(1, size):
            state[index, [LOCK, WORKER_INDEX]] = _allocate_lock(), index
            if _start_thread(serve, state[index].ctypes.data) == -1:
                self.try_close()
                raise RuntimeError(f"Cannot start {size} threads. Lower the option threads.")
            self.size += 1

    def try_run(self, address: int, task_count: int, thread_count: int) -> bool:
        """Return False, without running a task, if the pool is busy or closed."""
        return bool(self._run(self._address, address, task_count, thread_count))

    def try_close(self) -> bool:
        """Join the workers. Return False if the pool is busy or closed."""
        if not self._stop(self._address, self.size):
            return False
        for lock, native_id in self._state[1 : self.size, [LOCK, NATIVE_ID]].tolist():
            _free_lock(lock)
            while os.path.exists(f"/proc/self/task/{native_id}"):  # Linux lists it a little longer
                time.sleep(0)
        return True


_pools: list[ThreadPool] = []  # one per concurrent caller


def close_idle_pools() -> None:
    for pool in _pools.copy():
        if pool.try_close():
            _pools.remove(pool)


if hasattr(os, "register_at_fork"):  # Python warns of a fork while other threads are alive
    os.register_at_fork(before=close_idle_pools, after_in_child=_pools.clear)


@cache
def _load_functions() -> tuple[Any, ...]:
    """Return the engine that owns the code, the functions run and stop, and serve's address."""
    engine, _ = load_module("thread_pool", lambda: (_emit_module(), None), detect_host_target())

    def get_function(name: str, integer_count: int) -> Any:
        prototype = ctypes.CFUNCTYPE(
            ctypes.c_int32, ctypes.c_void_p, *[ctypes.c_int64] * integer_count
        )
        return prototype(engine.get_function_address(name))

    run, stop = get_function("run", 3), get_function("stop", 1)
    return engine, run, stop, engine.get_function_address("serve")


def _emit_module() -> Module:
    module = Module()
    _emit_run_from(module.define_function("run_from", [POINTER, INT64, INT64]))
    _emit_run(module.define_function("run", [POINTER] + [INT64] * 3, INT32))
    _emit_stop(module.define_function("stop", [POINTER, INT64], INT32))
    _emit_serve(module.define_function("serve", [POINTER]))
    return module


def _emit_run_from(code: FunctionBuilder) -> None:
    """Run the task at the given index, and then claim others until none remain."""
    pool, (thread_index, first_index) = Pointer(code.arguments[0], INT64), code.arguments[1:]
    tasks = Pointer(_load_pointer(pool + TASKS), INT64)
    index = code.alloca(INT64, 1)
    index.store(first_index)
    with code.emit_while(lambda: index.load() < (pool + TASK_COUNT).load()):
        task = tasks + index.load() * TASK_SIZE
        distance = (task + DEPENDENCY).load()
        is_done = task + (IS_DONE - distance * TASK_SIZE)
        _spin_while(pool, lambda: (distance > 0) & is_done.load_acquire().equals(0))
        memory = Pointer(_load_pointer(task + MEMORY), INT64) + thread_index * 2
        barrier = task + (BARRIER - (task + THREAD_INDEX).load() * TASK_SIZE)
        arguments = [
            *map(_load_pointer, (task + ADDRESSES, memory, memory + 1)),
            barrier.address,
            _load_pointer(pool + YIELD),
            *((task + field).load() for field in range(THREAD_INDEX, END_STEP + 1)),
        ]
        entry = _load_pointer(task + ENTRY)
        code.append(f"call void {entry.name}({', '.join(map(str, arguments))})")
        (task + IS_DONE).store_release(1)
        index.store((pool + NEXT_TASK).update_atomically("add", 1))


def _emit_run(code: FunctionBuilder) -> None:
    pool, (tasks, task_count, thread_count) = Pointer(code.arguments[0], INT64), code.arguments[1:]
    is_acquired = _compare_and_swap(pool + IS_BUSY, 0, 1)
    with code.emit_if(is_acquired):
        for field, value in {TASKS: tasks, TASK_COUNT: task_count, NEXT_TASK: 1}.items():
            (pool + field).store(code.as_value(value))
        _notify_workers(pool, thread_count, ASSIGNED)
        code.call("run_from", pool.address, 0, 0)
        for index in code.loop(1, thread_count):
            status = pool + index * LINE + STATUS
            _compare_and_swap(status, ASSIGNED, IDLE)  # do not wait for a worker that is late
            _spin_while(pool, lambda: status.load_acquire().equals(RUNNING))  # noqa: B023
        (pool + IS_BUSY).store_release(0)
    code.result = is_acquired.convert(INT32)


def _emit_stop(code: FunctionBuilder) -> None:
    pool = Pointer(code.arguments[0], INT64)
    is_acquired = _compare_and_swap(pool + IS_BUSY, 0, 1)
    with code.emit_if(is_acquired):
        _notify_workers(pool, code.arguments[1], STOPPED)
        for index in code.loop(1, code.arguments[1]):
            status = pool + index * LINE + STATUS
            _spin_while(pool, lambda: status.load_acquire().not_equals(EXITED))  # noqa: B023
    code.result = is_acquired.convert(INT32)


def _emit_serve(code: FunctionBuilder) -> None:
    worker = Pointer(code.arguments[0], INT64)
    thread_index, status = (worker + WORKER_INDEX).load(), worker + STATUS
    pool = worker + (0 - thread_index * LINE)
    native_id = code.emit(f"call i32 {_load_pointer(pool + GET_ID).name}()", INT32)
    (worker + NATIVE_ID).store(native_id)

    def acquire_lock() -> None:
        function, lock = _load_pointer(pool + ACQUIRE), _load_pointer(worker + LOCK)
        code.emit(f"call i32 {function.name}({lock}, i32 1)", INT32)

    acquire_lock()  # each later acquisition waits for `_notify_workers`
    with code.emit_while(lambda: status.load_acquire().not_equals(STOPPED)):
        _spin_while(pool, lambda: status.load_acquire().equals(IDLE), MAX_IDLE_SPINS)
        with code.emit_if(_compare_and_swap(status, IDLE, BLOCKED)):
            acquire_lock()
        with code.emit_if(_compare_and_swap(status, ASSIGNED, RUNNING)):
            first_index = (pool + NEXT_TASK).update_atomically("add", 1)
            code.call("run_from", pool.address, thread_index, first_index)
            status.store_release(IDLE)
    status.store_release(EXITED)


def _notify_workers(pool: Pointer, thread_count: Value, status: int) -> None:
    code = pool.address.code
    for index in code.loop(1, thread_count):
        worker = pool + index * LINE
        with code.emit_if((worker + STATUS).update_atomically("xchg", status).equals(BLOCKED)):
            function, lock = _load_pointer(pool + RELEASE), _load_pointer(worker + LOCK)
            code.append(f"call void {function.name}({lock})")


def _spin_while(pool: Pointer, condition: Callable[[], Value], limit: int | None = None) -> None:
    emit_spin_loop(detect_host_target(), _load_pointer(pool + YIELD), condition, limit)


def _load_pointer(field: Pointer) -> Value:
    return Pointer(field.address, POINTER).load()


def _compare_and_swap(field: Pointer, expected: Index, value: Index) -> Value:
    """The result is true if `field` held `expected`."""
    code = field.address.code
    pair = code.emit(f"cmpxchg {field.address}, i64 {expected}, i64 {value} acq_rel acquire", INT64)
    return code.emit(f"extractvalue {{i64, i1}} {pair.name}, 1", BOOL)
