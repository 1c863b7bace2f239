"""Training under a real mpiexec."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

import ann
from ann.cli.main import main
from ann.training.checkpoint import read_checkpoint
from tests.training.distributed.launcher import start_ranks, wait_for_job

TRAIN_COMMAND = ["-m", "ann", "train"]
OPTIONS = ["--preset=classic", "--limit=203", "--shuffle", "--precision=float64", "--no-compile"]
ENDLESS_OPTIONS = [*OPTIONS, "--epochs=1000000", "--no-report"]


def find_rank_process(job, rank):
    [match] = [
        process
        for process in psutil.Process(job.pid).children(recursive=True)
        if process.environ().get("PMI_RANK") == str(rank)
    ]
    return match


def assert_resumes_without_mpi(directory):
    epochs = read_checkpoint(directory).run_state.completed_epochs + 2
    resumed = ann.train(resume=directory, epochs=epochs)
    assert main(["train", *ENDLESS_OPTIONS, f"--epochs={epochs}", f"--out={directory}-single"]) == 0
    for actual, expected in zip(
        resumed.weights, ann.load(f"{directory}-single").weights, strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("rank_count", "checks"),
    [
        (2, "sharded_batches sparse_inputs sharded_members streamed_data"),
        (2, "callback_and_resume error_propagation estimators_do_not_join"),
        (2, "lookup time_limit"),
        (3, "more_ranks_than_members"),
    ],
)
def test_distributed_run_matches_single_process(rank_count, checks, tmp_path):
    script = Path(__file__).with_name("on_each_rank.py")
    result = wait_for_job(
        start_ranks(rank_count, "-m", "mpi4py", script, tmp_path, *checks.split())
    )
    assert result.stdout.count("passed") == len(checks.split()), result.stdout + result.stderr


def test_cli_prints_once_and_resumes_across_rank_counts(tmp_path):
    result = wait_for_job(start_ranks(2, *TRAIN_COMMAND, *OPTIONS, "--epochs=2", cwd=tmp_path))
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("epoch   2"), result.stdout.count("Test accuracy")) == (1, 1)
    assert result.stderr.count("2 ranks shard each batch") == 1
    [directory] = (tmp_path / "runs").iterdir()
    assert len(list(directory.iterdir())) == 4

    assert main(["train", "--resume", str(directory), "--epochs=3"]) == 0
    assert (
        wait_for_job(start_ranks(2, *TRAIN_COMMAND, "--resume", directory, "--epochs=4")).returncode
        == 0
    )
    assert json.loads((directory / "metrics.json").read_text())["ranks"] == 2
    assert_resumes_without_mpi(directory)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [("--data nowhere", 1, "nowhere is not"), ("--epoch 3", 2, "unrecognized arguments")],
)
def test_invalid_arguments_print_one_message(arguments, status, message, tmp_path):
    result = wait_for_job(
        start_ranks(2, *TRAIN_COMMAND, *arguments.split(), "--out", tmp_path / "run")
    )
    assert (result.returncode, result.stderr.count(message)) == (status, 1)
    assert "Traceback" not in result.stderr and not list(tmp_path.iterdir())


def test_missing_mpi4py_fails_before_training(tmp_path):
    script = "import sys, ann.cli.main as c; sys.modules['mpi4py'] = None; sys.exit(c.main())"
    result = wait_for_job(start_ranks(2, "-c", script, "train", cwd=tmp_path))
    assert (result.returncode, result.stderr.count("Add the mpi extra")) == (1, 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("signal_number", "message"),
    [
        (signal.SIGKILL, "BAD TERMINATION|lost its connection|Abort"),
        (signal.SIGTERM, "To resume: ann train --resume"),
        (signal.SIGINT, "To resume: ann train --resume"),
    ],
    ids=["killed", "terminated", "ctrl-c"],
)
def test_signal_to_one_rank_ends_job_with_checkpoint(signal_number, message, tmp_path):
    with start_ranks(2, *TRAIN_COMMAND, *ENDLESS_OPTIONS, "--out", tmp_path / "run") as job:
        assert job.stdout.readline().startswith("epoch   1")
        ranks = [find_rank_process(job, rank) for rank in (0, 1)]
        os.kill(ranks[1].pid, signal_number)
        result = wait_for_job(job)
    assert result.returncode and re.search(message, result.stdout + result.stderr), result.stderr
    assert "Traceback" not in result.stderr
    assert not any(rank.is_running() and rank.status() != psutil.STATUS_ZOMBIE for rank in ranks)
    assert_resumes_without_mpi(tmp_path / "run")


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("MemoryError('no memory')", "Rank 1 failed with MemoryError: no memory"),
        ("sys.modules['mpi4py.MPI'].Exception(15)", "Rank 1 lost its connection"),
    ],
)
def test_failure_within_step_aborts_other_rank(error, message, tmp_path):
    script = f"""
import os, sys, ann.cli.main as cli, ann.training.distributed.process_group as process_group
from ann.backends import AllReduceSum
process_group.ABORT_TIMEOUT_SECONDS = 0.2
sum_in_place, steps = AllReduceSum.sum_in_place, iter(range(30))
def sum_or_raise(self, block):
    if os.environ["PMI_RANK"] == "1" and next(steps, None) is None:
        raise {error}
    sum_in_place(self, block)
AllReduceSum.sum_in_place = sum_or_raise
sys.exit(cli.main())
"""
    result = wait_for_job(
        start_ranks(2, "-c", script, "train", *ENDLESS_OPTIONS, "--out", tmp_path / "run")
    )
    assert result.returncode and result.stderr.count(message) == 1
    assert_resumes_without_mpi(tmp_path / "run")
