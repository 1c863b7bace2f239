"""Launcher detection, and the division of a host's cores and GPUs among its ranks."""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import ann
from ann.training.distributed import setup
from ann.utils.launcher import LaunchInfo, detect_launcher, should_use_mpi
from tests.datasets import SMALL_OPTIONS, make_blobs

BATCH_SCRIPT = "SLURM_NTASKS=8 SLURM_PROCID=0"
SRUN = "SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_STEP_TASKS_PER_NODE=4(x2)"
MPICH = "PMI_SIZE=4 PMI_RANK=3 MPI_LOCALNRANKS=2"


@pytest.fixture
def set_launcher_environment(monkeypatch):
    def set_variables(variables):
        for pair in variables.split():
            monkeypatch.setenv(*pair.split("="))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BATCH_SCRIPT, LaunchInfo()),
        (SRUN, LaunchInfo(8, 5, 4)),
        (f"{SRUN} SLURM_PTY_PORT=1", LaunchInfo()),
        (f"{SRUN} {MPICH}", LaunchInfo(4, 3, 2)),  # mpiexec has started its own servers with srun
        (f"{SRUN} PMI_SIZE=1 PMI_RANK=0 MPI_LOCALNRANKS=1", LaunchInfo()),
        ("OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1", LaunchInfo(2, 1, 1)),
    ],
)
def test_launcher_is_detected_from_environment(variables, expected, set_launcher_environment):
    set_launcher_environment(variables)
    assert (detect_launcher(), should_use_mpi(None)) == (expected, expected.size > 1)


def test_worker_threads_and_processes_do_not_join(set_launcher_environment, monkeypatch):
    set_launcher_environment(MPICH)
    with ThreadPoolExecutor() as threads:
        assert not threads.submit(should_use_mpi, None).result()
    with monkeypatch.context() as patch:
        patch.setattr(multiprocessing, "parent_process", object)
        assert not should_use_mpi(None)
    monkeypatch.setitem(sys.modules, "mpi4py.futures", None)
    assert not should_use_mpi(None) and should_use_mpi(True)


def test_mpi_false_and_environment_variable_disable_mpi(set_launcher_environment, monkeypatch):
    set_launcher_environment(MPICH)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ann.InputError, match=r"one of 4 processes.*mpi extra.*mpi=False"):
        ann.train(*make_blobs(), **SMALL_OPTIONS)
    assert ann.train(*make_blobs(), **SMALL_OPTIONS, mpi=False).metrics["ranks"] == 1
    set_launcher_environment("ANN_MPI=0")
    assert ann.train(*make_blobs(), **SMALL_OPTIONS).metrics["ranks"] == 1


def test_unconnected_ranks_are_rejected(set_launcher_environment, monkeypatch):
    set_launcher_environment(SRUN)
    fake_mpi4py = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1)))
    monkeypatch.setitem(sys.modules, "mpi4py", fake_mpi4py)
    with pytest.raises(ann.InputError, match="COMM_WORLD has size 1"):
        ann.train(*make_blobs(), **SMALL_OPTIONS)


def test_local_ranks_divide_cores_and_get_gpus_round_robin(monkeypatch):
    def all_gather(local):
        host, cores = local
        return [("other-host", cores), local, (host, {-1}), local, local]  # {-1}: other cores

    local_rank = setup.get_local_rank(SimpleNamespace(size=5, rank=4, all_gather=all_gather))
    assert local_rank == setup.LocalRank(local_index=3, shared_core_ranks=3)
    monkeypatch.delitem(os.environ, "OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(setup, "count_usable_cpus", lambda: 8)
    assert (local_rank.get_thread_count(None), local_rank.get_thread_count(5)) == (2, 5)
    runtime = SimpleNamespace(getDeviceCount=lambda: 2)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=runtime)))
    assert local_rank.assign_gpu("cuda") == "cuda:1"
