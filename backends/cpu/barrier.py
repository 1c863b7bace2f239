"""A spin barrier for the threads of one call of compiled code."""

from collections.abc import Callable

from .ir import INT32, INT64, POINTER, FunctionBuilder, Pointer, Value, Variable
from .target import CpuTarget

ARRIVALS, STATUS, CALLBACK = 0, 1, 2  # indices into the barrier state
RUNNING, CANCELLED = 0, 1
MAX_SPINS = 200  # then yield the core, which the awaited thread may need


def emit_spin_loop(
    target: CpuTarget, yield_thread: Value, condition: Callable[[], Value], limit: int | None = None
) -> None:
    """Spin while `condition` holds, at most `limit` times."""
    code = yield_thread.code
    spin_count = Variable(code.as_value(0))
    with code.emit_while(
        lambda: condition() & (spin_count.get() < limit) if limit else condition()
    ):
        spin_count.set(spin_count.get() + 1)
        if target.is_x86:
            code.call("llvm.x86.sse2.pause")
        with code.emit_if(spin_count.get() > MAX_SPINS):
            code.emit(f"call i32 {yield_thread.name}()", INT32)


class Barrier:
    def __init__(
        self,
        target: CpuTarget,
        barrier_state: Value,
        yield_thread: Value,
        thread_index: Value,
        thread_count: Value,
    ) -> None:
        self._code, self._target, self._yield_thread = barrier_state.code, target, yield_thread
        self._thread_index, self._thread_count = thread_index, thread_count
        self._arrivals = Pointer(barrier_state, INT64) + ARRIVALS
        self._status = Pointer(barrier_state, INT64) + STATUS
        self._callback = Pointer(barrier_state, POINTER) + CALLBACK
        self._expected = self._code.alloca(INT64, 1)
        self._expected.store(self._code.as_value(0))

    def is_running(self) -> Value:
        return self._status.load_acquire().equals(RUNNING)

    def wait(self) -> None:
        """Wait for all threads. The arrival count only grows, so it needs no reset."""
        addresses = (self._arrivals.address, self._expected.address)
        self._code.call_shared(self._emit_wait, *addresses, self._thread_count, self._yield_thread)

    def _emit_wait(self, code: FunctionBuilder) -> None:
        arrivals, expected = (Pointer(address, INT64) for address in code.arguments[:2])
        thread_count, yield_thread = code.arguments[2:]
        with code.emit_if(thread_count > 1):
            expected.store(count := expected.load() + thread_count)
            arrivals.update_atomically("add", 1)
            emit_spin_loop(self._target, yield_thread, lambda: arrivals.load_acquire() < count)

    def emit_callback(self) -> None:
        """Let thread 0 call Python, which restores RUNNING on success, and wait for it."""
        with self._code.emit_if(self._thread_index.equals(0)):
            self._status.store_release(CANCELLED)
            self._code.append(f"call void {self._callback.load().name}()")
        self.wait()
