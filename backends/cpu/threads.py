"""Limit and tune the thread count."""

import ctypes
import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

CGROUP_DIRECTORY = Path("/sys/fs/cgroup")
TRIAL_SECONDS = 0.005
TRIAL_TIME_FRACTION = 0.01  # of the total run time
MAX_SLOWDOWN_PER_SAMPLE = 1.2
THREAD_PENALTY = 0.07  # twice the threads must be 5% faster


def get_thread_limit(requested: int | None) -> int:
    """Respect affinity, container quotas and OMP_NUM_THREADS, which joblib's workers set."""
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested is None and limit.isdecimal():
        requested = int(limit)
    if requested == 1:
        return 1
    return min(requested or sys.maxsize, count_usable_cpus())


def count_usable_cpus() -> int:
    """Importing joblib for its `cpu_count` would add a tenth to the time of a small job."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(count or 1, _read_cpu_quota())


@cache
def _read_cpu_quota() -> int:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        with suppress(OSError, ValueError):  # "max" means no quota, and so does -1
            text = " ".join((CGROUP_DIRECTORY / name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return math.ceil(quota / period)
    return sys.maxsize


@cache
def get_performance_core_count() -> int | None:
    """Return the number of logical cores of the fastest type on macOS, and None elsewhere."""
    count = ctypes.c_int(0)  # a failed call leaves it unchanged
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(count))
        name, output = b"hw.perflevel0.logicalcpu", (ctypes.pointer(count), ctypes.pointer(size))
        ctypes.CDLL(None).sysctlbyname(name, *output, None, ctypes.c_size_t(0))
    return count.value or None


@cache
def get_yield_address() -> int | None:
    """Return the address of the system call that yields the core to another thread."""
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


class ThreadCountTuner:
    """Periodically times the step with different thread counts, and uses the fastest.

    One thread is faster for a small step, or when other processes use the cores. Results do not
    depend on the thread count, so trials are ordinary steps.
    """

    def __init__(self, limit: int, initial_count: int | None = None) -> None:
        # An efficiency core delays every barrier, so the step time has two local minima: on the
        # performance cores, and on all cores. A search of adjacent counts would find only one.
        performance_count = get_performance_core_count() or limit
        self._local_minima = {performance_count, limit} if performance_count < limit else set()
        powers_of_two = {min(2**power, limit) for power in range(limit.bit_length() + 1)}
        self._best_count = initial_count or limit
        self._counts = sorted({*powers_of_two, *self._local_minima, self._best_count})
        self._step_seconds: dict[int, float] = {}  # by thread count
        self._trials: list[int] = []
        self._trial_step_count = 0
        self._trial_budget = 0.0  # in seconds

    def plan_next_run(self, step_count: int) -> tuple[int, int]:
        """Return the next call's thread count, and how many of `step_count` steps to run."""
        if len(self._counts) == 1:
            return self._best_count, step_count
        if not self._step_seconds:
            return self._best_count, 1
        if not self._trials and self._trial_budget >= 0:
            self._trials = self._get_candidate_counts()
        if not self._trials:
            return self._best_count, step_count
        thread_count = self._trials[-1]
        estimate = self._step_seconds.get(thread_count, self._step_seconds[self._best_count])
        self._trial_step_count = math.ceil(TRIAL_SECONDS / estimate)
        return thread_count, min(step_count, self._trial_step_count)

    def record(self, thread_count: int, step_count: int, seconds: float) -> None:
        # One slow sample is probably noise, so an estimate rises only gradually.
        limit = MAX_SLOWDOWN_PER_SAMPLE * self._step_seconds.get(thread_count, math.inf)
        self._step_seconds[thread_count] = min(seconds / step_count, limit)
        self._trial_budget += TRIAL_TIME_FRACTION * seconds
        if self._trials:
            # Repeat a trial that was too short: thread start-up would dominate its time.
            if step_count < self._trial_step_count or seconds >= TRIAL_SECONDS / 2:
                self._trials.pop()
            overhead = seconds - step_count * self._step_seconds[self._best_count]
            self._trial_budget -= max(overhead, TRIAL_SECONDS / 10)
        if not self._trials:
            timed = [count for count in self._get_candidate_counts() if count in self._step_seconds]
            self._best_count = min(timed, key=lambda n: self._step_seconds[n] * n**THREAD_PENALTY)

    def _get_candidate_counts(self) -> list[int]:
        index = self._counts.index(self._best_count)
        return sorted({*self._counts[max(0, index - 1) : index + 2], *self._local_minima})
