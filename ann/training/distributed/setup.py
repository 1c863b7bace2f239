"""Join the processes that an MPI launcher started, and divide each host's cores and GPUs."""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

from ann.backends.cpu.threads import count_usable_cpus
from ann.config.presets import Options
from ann.training.distributed.process_group import ProcessGroup
from ann.utils.errors import InputError
from ann.utils.launcher import detect_launcher, should_use_mpi

JOIN_WARNING_SECONDS = 30.0
PER_RANK_OPTIONS = ("device", "threads", "progress", "out")  # may differ between ranks
NO_MPI_HINT = "To train a separate model in each process, pass mpi=False or --no-mpi."

log = logging.getLogger("ann")


@contextmanager
def init_process_group(mpi: bool | None) -> Iterator[ProcessGroup]:
    """Yield the group. Only the root logs, and an error on any rank is raised on all."""
    if not should_use_mpi(mpi):
        yield (process_group := ProcessGroup())
        process_group.deliver_termination()
        return
    process_group = ProcessGroup(_get_world_communicator())

    def should_log(record: logging.LogRecord) -> bool:
        return process_group.is_root

    log.addFilter(should_log)
    try:
        with process_group.propagate_errors():
            yield process_group
    finally:
        log.removeFilter(should_log)
    process_group.deliver_termination()


def sync_options(options: Options, process_group: ProcessGroup) -> Options:
    """Check that the ranks' options match. Use the root's `out`, since each may generate one."""
    shared = {name: value for name, value in options.items() if name not in PER_RANK_OPTIONS}
    check_equal_across_ranks(process_group, shared, "options")
    out = process_group.broadcast(options.get("out"))
    return {name: value for name, value in (options | {"out": out}).items() if value is not None}


def check_equal_across_ranks(process_group: ProcessGroup, value: object, name: str) -> None:
    values = process_group.all_gather(value)
    if mismatched_ranks := [rank for rank, other in enumerate(values) if other != values[0]]:
        raise InputError(
            f"Ranks 0 and {mismatched_ranks[0]} have different {name}. They train one model and "
            f"shard the work themselves, so pass the same {name} to each. {NO_MPI_HINT}"
        )


@cache
def _get_world_communicator() -> Any:
    """Duplicate COMM_WORLD, to isolate these messages from the caller's own."""
    size = detect_launcher().size
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # RuntimeError: no MPI library was found
        raise InputError(
            f"This is one of {size} processes that were launched together, but MPI does not load "
            f'({str(error).splitlines()[0]}). Add the mpi extra: pip install ".[mpi]". '
            f"{NO_MPI_HINT}"
        ) from None
    if MPI.COMM_WORLD.size == 1 < size:
        raise InputError(
            f"{size} processes were launched, but MPI.COMM_WORLD has size 1. Use the mpiexec of "
            f"the MPI that mpi4py loads, or try srun --mpi=pmi2 or --mpi=pmix. {NO_MPI_HINT}"
        )
    hint = f"Waiting for the other ranks to call ann.train. {NO_MPI_HINT}"
    timer = threading.Timer(JOIN_WARNING_SECONDS, log.warning, [hint])
    timer.start()
    try:
        return MPI.COMM_WORLD.Dup()
    finally:
        timer.cancel()


class LocalRank(NamedTuple):
    """A rank's index among the ranks on its host."""

    local_index: int = 0
    shared_core_ranks: int = 1  # the ranks that may run on the same cores, itself included

    def get_thread_count(self, requested: int | None) -> int | None:
        if requested or self.shared_core_ranks == 1 or "OMP_NUM_THREADS" in os.environ:
            return requested
        return max(1, count_usable_cpus() // self.shared_core_ranks)

    def assign_gpu(self, requested: str) -> str:
        """Assign the visible GPUs to the host's ranks round-robin."""
        if self.local_index:
            with suppress(Exception):  # opening the backend reports why there is no GPU
                import cupy

                return f"{requested}:{self.local_index % cupy.cuda.runtime.getDeviceCount()}"
        return requested


def get_local_rank(process_group: ProcessGroup) -> LocalRank:
    if process_group.size == 1:
        return LocalRank()
    # A launcher may have bound each rank to cores of its own.
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    host = socket.gethostname()
    local_cores = {
        rank: rank_cores
        for rank, (rank_host, rank_cores) in enumerate(process_group.all_gather((host, cores)))
        if rank_host == host
    }
    shared_core_ranks = sum(bool(cores & rank_cores) for rank_cores in local_cores.values())
    return LocalRank(list(local_cores).index(process_group.rank), shared_core_ranks)
