import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ann.backends import open_backend
from ann.backends.cpu import threads
from ann.backends.cpu.threads import ThreadCountTuner, get_thread_limit
from tests.steps import assert_identical, make_training_case

CASE = make_training_case([30, 20, 3], 24, step_count=50)


def run_case(_=None):
    return CASE.run(open_backend("cpu"))


def test_thread_limit_prefers_option_to_environment(monkeypatch):
    monkeypatch.setattr(threads, "count_usable_cpus", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [get_thread_limit(None), get_thread_limit(3), get_thread_limit(99)] == [8, 3, 8]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert [get_thread_limit(None), get_thread_limit(3)] == [2, 3]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({}, 8),
    ],
)
def test_cpu_count_respects_container_quota(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(threads, "CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(threads, "_read_cpu_quota", threads._read_cpu_quota.__wrapped__)
    assert threads.count_usable_cpus() == expected


def get_most_used_count(tuner, step_seconds):
    steps_by_count = dict.fromkeys(step_seconds, 0)
    for _ in range(300):
        thread_count, step_count = tuner.plan_next_run(1000)
        tuner.record(thread_count, step_count, step_count * step_seconds[thread_count])
        steps_by_count[thread_count] += step_count
    return max(steps_by_count, key=steps_by_count.get)


def test_tuner_tracks_fastest_thread_count():
    tuner = ThreadCountTuner(6)
    assert get_most_used_count(tuner, {1: 8e-4, 2: 4e-4, 4: 2e-4, 6: 3e-4}) == 4
    assert get_most_used_count(tuner, {1: 8e-4, 2: 9e-4, 4: 2e-3, 6: 4e-3}) == 1  # a busy machine
    assert get_most_used_count(tuner, {1: 8e-4, 2: 4e-4, 4: 2e-4, 6: 1e-4}) == 6


@pytest.mark.parametrize("performance_count", [5, 6, 8])
def test_tuner_switches_between_performance_cores_and_all_cores(performance_count, monkeypatch):
    def make_step_seconds(slowdown):
        return {n: 1e-3 / n * (slowdown if n > performance_count else 1) for n in range(1, 13)}

    monkeypatch.setattr(threads, "get_performance_core_count", lambda: performance_count)
    tuner = ThreadCountTuner(12)
    assert get_most_used_count(tuner, make_step_seconds(3)) == performance_count
    assert get_most_used_count(tuner, make_step_seconds(1.3)) == 12


def test_performance_core_count_does_not_raise_thread_limit(monkeypatch):
    monkeypatch.setattr(threads, "get_performance_core_count", lambda: 6)
    assert get_most_used_count(ThreadCountTuner(3), {n: 1e-3 / n for n in range(1, 7)}) == 3


@pytest.mark.parametrize("expected", [6, None])
def test_performance_core_count_comes_from_sysctl_on_macos(expected, monkeypatch):
    def read_sysctl(name, value, size, new_value, new_size):
        assert (name, size[0], new_value) == (b"hw.perflevel0.logicalcpu", 4, None)
        if expected is None:
            return -1
        value[0] = expected
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(threads.ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=read_sysctl))
        assert threads.get_performance_core_count.__wrapped__() == expected


def test_tuner_amortizes_thread_startup_in_long_call():
    tuner, remaining = ThreadCountTuner(2), 10_000
    while remaining:
        thread_count, step_count = tuner.plan_next_run(remaining)
        tuner.record(
            thread_count, step_count, (thread_count - 1) * 5e-4 + step_count * 3e-5 / thread_count
        )
        remaining -= step_count
    assert thread_count == 2 and step_count > 9000


def test_concurrent_scans_are_independent():
    with ThreadPoolExecutor(4) as pool:
        for actual in pool.map(run_case, range(8)):
            assert_identical(actual, run_case())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")  # it tests fork
def test_forked_process_matches_parent():
    expected = run_case()

    def assert_same_result():
        assert_identical(run_case(), expected)
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=assert_same_result, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
