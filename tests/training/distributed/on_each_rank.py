"""Checks that run on every rank. They share one job, because starting a job takes longer.

Usage: on_each_rank.py DIRECTORY CHECK...
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import ann
from ann.backends import AllReduceSum, tree_leaves
from ann.data.dataset import Dataset
from ann.data.disk_array import as_disk_array
from ann.data.disk_samples import make_samples
from ann.training.checkpoint import read_checkpoint
from ann.training.sources import row_store
from tests.datasets import SMALL_OPTIONS, make_blobs
from tests.lookup_cases import LOOKUP_OPTIONS, make_rating_table
from tests.training.fake_clock import FakeClock
from tests.training.sources.windows import shrink_windows

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
X, Y = make_blobs(322, spread=2)  # a tenth is held out, and the last batch then has 2 rows
HELD_OUT = make_blobs(101, seed=1, spread=2)
EXACT_OPTIONS = SMALL_OPTIONS | {
    "precision": "float64",
    "epochs": 3,
    "dropout": 0.2,
    "validation": 0.1,
}
EAGER_OPTIONS = EXACT_OPTIONS | {"compile": False}


def assert_runs_close(model, expected, tolerance=1e-8):
    for actual_item, expected_item in zip(
        tree_leaves(model.members), tree_leaves(expected.members), strict=True
    ):
        np.testing.assert_allclose(actual_item, expected_item, rtol=0, atol=tolerance)
    for actual_item, expected_item in zip(model.history, expected.history, strict=True):
        for name in expected_item.keys() - {"seconds"}:
            assert actual_item[name] == pytest.approx(expected_item[name], abs=1e-8), name
    assert model.settings.learning_rate == expected.settings.learning_rate


def assert_matches_single_process(*data, tolerance=1e-8, **options):
    distributed, single = (ann.train(*data, **options, mpi=mpi) for mpi in (None, False))
    assert (distributed.metrics["ranks"], single.metrics["ranks"]) == (SIZE, 1)
    assert_runs_close(distributed, single, tolerance)
    return distributed


def check_sharded_batches(directory, patch):
    assert assert_matches_single_process(X, Y, **EXACT_OPTIONS, test_data=HELD_OUT).metrics[
        "compiled"
    ]
    assert_matches_single_process(
        abs(X).reshape(-1, 2, 2), Y, **EAGER_OPTIONS, augment=True, class_weight="balanced"
    )
    assert_matches_single_process(
        X[:9], X[:9, 0], **EAGER_OPTIONS | {"batch_size": 1}
    )  # fewer rows than ranks


def check_sparse_inputs(directory, patch):
    from scipy.sparse import csr_array

    assert_matches_single_process(csr_array(X * (X > 1)), Y, **EAGER_OPTIONS)


def check_lookup(directory, patch):
    data = make_rating_table()
    assert assert_matches_single_process(*data, **LOOKUP_OPTIONS).scaling.embedding.lookup
    assert_matches_single_process(*data, **LOOKUP_OPTIONS | {"batch_size": 33, "compile": False})


def check_sharded_members(directory, patch):
    patch.delattr(AllReduceSum, "__call__")  # any all-reduce now fails
    assert_matches_single_process(
        X, Y, **EXACT_OPTIONS, ensemble=3, bagging=True, test_data=HELD_OUT, tolerance=0
    )
    sweep_options = {"learning_rate": (1e300, 0.001, 0.03), "patience": 1}
    assert_matches_single_process(X, Y, **EAGER_OPTIONS | sweep_options, tolerance=0)


def check_more_ranks_than_members(directory, patch):
    assert_matches_single_process(X, Y, **EAGER_OPTIONS, ensemble=SIZE - 1)


def check_streamed_data(directory, patch):
    shrink_windows(patch)
    patch.setattr(row_store, "MAX_GAP_BYTES", 0)
    x, y = make_blobs(3001, spread=2)
    counts, array = [], as_disk_array(x)

    def fill(out, start):
        counts.append(len(out))
        array.fill(out, start)

    data = Dataset(make_samples(replace(array, fill=fill), y))
    assert_matches_single_process(
        data, **EAGER_OPTIONS | {"validation": 0.2}, test_fraction=0.2, class_weight="balanced"
    )
    assert_matches_single_process(data, **EAGER_OPTIONS, ensemble=2, shuffle=False)
    # Free memory differs between ranks, so only some of them stream at first.
    mixed = ann.train(data if RANK else Dataset(make_samples(x, y)), **EAGER_OPTIONS)
    assert_runs_close(mixed, ann.train(data, **EAGER_OPTIONS, mpi=False))

    def count_rows_read(epochs):
        counts.clear()
        ann.train(data, **EAGER_OPTIONS | {"epochs": epochs, "validation": 0})
        return sum(counts)

    assert count_rows_read(2) - count_rows_read(1) == pytest.approx(len(x) / SIZE, rel=0.1)


def check_callback_and_resume(directory, patch):
    for member_count in (1, 3):
        callback_epochs, out = [], directory / f"{member_count}-of-rank-{RANK}"
        options = EAGER_OPTIONS | {"ensemble": member_count, "report": False}

        def stop_training(record, callback_epochs=callback_epochs):
            callback_epochs.append(record["epoch"])
            return True

        stopped = ann.train(X, Y, **options, out=out, on_epoch=stop_training)
        assert (len(stopped.history), callback_epochs) == (1, [] if RANK else [1])
        assert out.exists() == (RANK == 0)
        resumed = ann.train(X, Y, resume=stopped.settings.out)
        assert_runs_close(resumed, ann.train(X, Y, **options, mpi=False))


def check_error_propagation(directory, patch):
    is_last_rank = RANK == SIZE - 1
    with pytest.raises(ann.InputError, match="NaN in row 0"):
        ann.train(X * np.nan if is_last_rank else X, Y, **EAGER_OPTIONS)
    with pytest.raises(ann.InputError, match=r"different data.*mpi=False"):
        ann.train(X + is_last_rank, Y, **EAGER_OPTIONS)
    with pytest.raises(ann.InputError, match="different options"):
        ann.train(X, Y, **EAGER_OPTIONS, seed=RANK)
    with pytest.raises(ann.DivergedError):
        ann.train(X, Y, **EAGER_OPTIONS | {"learning_rate": 1e300})
    with pytest.raises(Exception, match="division by zero"):
        ann.train(
            X, Y, **EAGER_OPTIONS, out=directory, on_epoch=lambda record: 1 / (2 - record["epoch"])
        )
    assert read_checkpoint(directory).run_state.completed_epochs == 2
    with pytest.raises(ann.InputError, match="already holds a run"):
        ann.train(X, Y, **EAGER_OPTIONS, out=directory)


def check_time_limit(directory, patch):
    """The clocks of the ranks differ, and the slowest decides."""
    options = EAGER_OPTIONS | {"epochs": 50, "schedule": "linear", "time_limit": 2}
    for ensemble in (1, 2):  # sharded batches, then sharded members
        with pytest.MonkeyPatch.context() as clock_patch:
            FakeClock(clock_patch, step_seconds=0.04 * (RANK + 1) / SIZE)
            model = ann.train(X, Y, **options, ensemble=ensemble)
        assert model.metrics["stopped"] == "time_limit" and 3 <= len(model.history) <= 5
        assert model.history[-1]["learning_rate"] < 0.001
        for other_members in MPI.COMM_WORLD.allgather(model.members):
            np.testing.assert_equal(tree_leaves(other_members), tree_leaves(model.members))


def check_estimators_do_not_join(directory, patch):
    if RANK == SIZE - 1:  # joining the group would block forever
        ann.MLPClassifier(4, tol=1e9, n_iter_no_change=1).fit(X, Y)
        assert ann.Classifier(**EAGER_OPTIONS).fit(X, Y).model_.metrics["ranks"] == 1


if __name__ == "__main__":
    for check in sys.argv[2:]:
        with pytest.MonkeyPatch.context() as patch:
            globals()[f"check_{check}"](Path(sys.argv[1]) / check, patch)
        MPI.COMM_WORLD.Barrier()
        if RANK == 0:
            print("passed", check, flush=True)
