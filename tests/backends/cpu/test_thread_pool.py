"""The persistent worker threads, and the distribution of members among them."""

import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from ann.backends import open_backend, open_scan, tree_map
from ann.backends.cpu import thread_pool
from ann.backends.cpu.scan import CompiledScan
from ann.backends.cpu.target import detect_host_target
from ann.backends.cpu.threads import ThreadCountTuner
from tests.steps import assert_identical, make_training_case

CASE = make_training_case([30, 20, 3], 24, step_count=50)
PRELUDE = """
import faulthandler, os, signal
from tests.backends.cpu.test_thread_pool import assert_identical, run_members
expected = run_members(3, 3)
"""


def run_members(member_count, thread_count):
    states = [
        tree_map(lambda a, i=i: a / np.float32(1 + i), CASE.state) for i in range(member_count)
    ]
    scan = CompiledScan(CASE.step, states, detect_host_target(), thread_count)
    return scan.run(CASE.shared, [CASE.feed] * member_count), scan.states()


def get_thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def run_script(body):
    command = [sys.executable, "-W", "always", "-c", PRELUDE + body]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


@pytest.mark.parametrize(
    ("member_count", "thread_count", "team_size"),
    [(7, 3, 1), (3, 2, 1), (6, 3, 1), (8, 16, 2), (3, 4, 3), (5, 7, 7)],
)
def test_results_do_not_depend_on_schedule(member_count, thread_count, team_size, monkeypatch):
    expected = run_members(member_count, 1)
    monkeypatch.setattr(ThreadCountTuner, "plan_next_run", lambda _, n: (team_size, min(n, 19)))
    monkeypatch.setattr(ThreadCountTuner, "record", lambda *_: None)
    assert_identical(run_members(member_count, thread_count), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="thread ids are stable only on Linux")
def test_workers_are_reused_and_block_when_idle():
    thread_pool.close_idle_pools()
    other_ids = get_thread_ids()
    expected, worker_ids = run_members(1, 3), get_thread_ids() - other_ids
    time.sleep(0.2)
    start_time = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - start_time < 0.05
    assert_identical(run_members(1, 3), expected)  # a barrier needs the blocked workers
    assert len(worker_ids) == 2 and get_thread_ids() - other_ids == worker_ids
    thread_pool.close_idle_pools()
    assert get_thread_ids() <= other_ids


@pytest.mark.skipif(sys.platform != "linux", reason="thread ids are stable only on Linux")
def test_failed_thread_start_stops_the_other_workers(monkeypatch):
    start_thread, results = thread_pool._start_thread, iter([None, -1])
    monkeypatch.setattr(
        thread_pool, "_start_thread", lambda *arguments: next(results) or start_thread(*arguments)
    )
    other_ids = get_thread_ids()
    with pytest.raises(RuntimeError, match="Cannot start 3 threads"):
        thread_pool.ThreadPool(3)
    assert get_thread_ids() <= other_ids


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_pool_survives_fork_interrupt_and_exit():
    output = run_script("""
import atexit
if not (child := os.fork()):
    assert_identical(run_members(3, 3), expected)
    os._exit(7)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
faulthandler.dump_traceback_later(60, exit=True)  # its thread would make fork warn
signal.signal(signal.SIGALRM, signal.default_int_handler)
for index in range(20):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001 + index / 2000)
        for _ in range(100):
            run_members(1, 3)
    except KeyboardInterrupt:
        pass
assert_identical(run_members(3, 3), expected)
atexit.register(lambda: print(len(run_members(3, 3)[0])))
""")
    assert output == "3\n"


def test_members_of_different_shapes_share_one_queue(monkeypatch):
    other = make_training_case([30, 7, 3], 24, step_count=50)
    states = [CASE.state, other.state, CASE.state]
    monkeypatch.setattr("ann.backends.cpu.backend.get_thread_limit", lambda _: 2)
    scan = open_scan(open_backend("cpu"), CASE.step, states)
    results = scan.run(CASE.shared, [CASE.feed] * 3)
    for state, *actual in zip(states, results, scan.states(), strict=True):
        alone = CompiledScan(CASE.step, [state], detect_host_target(), 1)
        assert_identical(actual, [*alone.run(CASE.shared, [CASE.feed]), *alone.states()])
