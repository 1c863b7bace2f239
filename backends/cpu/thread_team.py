"""Distribute the members and steps of compiled code among threads."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .all_reduce import AllReduceCall
from .thread_pool import (
    BARRIER,
    DEPENDENCY,
    END_STEP,
    ENTRY,
    FIRST_STEP,
    THREAD_COUNT,
    THREAD_INDEX,
    allocate_tasks,
    run_tasks,
)
from .threads import ThreadCountTuner

MAX_CHUNK_COUNT = 4  # of one member's steps, for load balancing


class Member(NamedTuple):
    call: tuple[int, int, int]  # from `Workspace.describe_call`
    all_reduce: AllReduceCall | None = None


class ThreadTeam:
    """Runs members concurrently. If there are fewer than threads, it tunes the threads of each."""

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._tuners: dict[
            tuple[int, ...], ThreadCountTuner
        ] = {}  # by the members' entry functions

    def run(self, members: Sequence[Member], step_count: int) -> None:
        if not members[0].all_reduce:
            self._run_members(members, range(step_count))
            return
        # Interleave members, so that ranks stay synchronized whatever their steps per call.
        steps_per_call = 1 if len(members) > 1 else max(step_count, 1)
        for first in range(0, step_count, steps_per_call):
            for member in members:
                self._run_members([member], range(first, first + steps_per_call))

    def _run_members(self, members: Sequence[Member], steps: range) -> None:
        calls, all_reduce = np.array([member.call for member in members]), members[0].all_reduce
        if (key := tuple(calls[:, ENTRY].tolist())) not in self._tuners:
            limit = self._max_threads if len(members) < self._max_threads else 1
            self._tuners[key] = ThreadCountTuner(limit, self._max_threads // len(members) or 1)
        tuner = self._tuners[key]
        while steps:
            team_size, step_count = tuner.plan_next_run(len(steps))
            tasks = make_tasks(calls, steps[:step_count], team_size, self._max_threads)
            thread_count = min(len(calls) * team_size, self._max_threads)
            start_time = time.perf_counter()
            with all_reduce.serve_callback(tasks[0, BARRIER:]) if all_reduce else nullcontext():
                run_tasks(tasks.ctypes.data, len(tasks), thread_count, self._max_threads)
            tuner.record(team_size, step_count, time.perf_counter() - start_time)
            steps = steps[step_count:]


def make_tasks(
    calls: NDArray[np.int64], steps: range, team_size: int, thread_count: int
) -> NDArray[np.int64]:
    """Return the tasks that run `steps` of each call on `team_size` threads.

    If the last round would leave threads idle, the members of the last two rounds take turns, a
    chunk of steps at a time.
    """
    member_count, remainder = len(calls), len(calls) % thread_count
    is_uneven = team_size == 1 and member_count > thread_count and remainder
    chunk_count = min(MAX_CHUNK_COUNT, len(steps)) if is_uneven else 1
    chunked_count = thread_count + remainder
    tasks = allocate_tasks(member_count * team_size + (chunk_count - 1) * chunked_count)
    teams = tasks[: member_count * team_size].reshape(member_count, team_size, -1)
    teams[..., :THREAD_INDEX], teams[..., THREAD_INDEX] = calls[:, None], range(team_size)
    tasks[:, THREAD_COUNT : END_STEP + 1] = team_size, steps.start, steps.stop
    if chunk_count > 1:
        chunks = tasks[-chunk_count * chunked_count :].reshape(chunk_count, chunked_count, -1)
        edges = steps.start + np.arange(chunk_count + 1)[:, None] * len(steps) // chunk_count
        chunks[1:] = chunks[0]
        chunks[..., FIRST_STEP], chunks[..., END_STEP] = edges[:-1], edges[1:]
        chunks[1:, :, DEPENDENCY] = chunked_count
    return tasks
