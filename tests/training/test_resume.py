"""Resuming from a checkpoint, and continuing from a trained model."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import ann
from ann.backends import tree_leaves
from ann.cli.main import main
from ann.training import checkpoint, loop
from ann.training.checkpoint import read_checkpoint
from tests.datasets import SMALL_OPTIONS, assert_same_weights, make_blobs

X, Y = make_blobs(spread=2)
RESUME_OPTIONS = SMALL_OPTIONS | {
    "epochs": 8,
    "schedule": "cosine",
    "warmup": 0.2,
    "dropout": 0.2,
    "validation": 0.2,
}
KILL_COUNT = int(os.environ.get("ANN_KILLS", "3"))


def clear_seconds(history):
    return [record | {"seconds": 0} for record in history]


def assert_same_run(actual, expected):
    for actual_array, expected_array in zip(
        tree_leaves(actual.members), tree_leaves(expected.members), strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)
    assert clear_seconds(actual.history) == clear_seconds(expected.history)
    for name in ("stopped", "kept_epoch", "temperature", "sweep", "validation", "test"):
        assert actual.metrics.get(name) == expected.metrics.get(name)


def inject_interrupt(monkeypatch, call_number):
    """Run three steps per backend call, and raise SIGINT during call `call_number`."""
    run_steps, calls = loop.Trainer._run_steps, iter(range(1, 10**6))

    def run_three_steps(trainer, window):
        trainer._steps_per_call, run = 3, trainer.scan.run

        def interrupt_and_run(*arguments):
            signal.raise_signal(signal.SIGINT)
            return run(*arguments)

        if next(calls) == call_number:
            trainer.scan.run = interrupt_and_run
        return run_steps(trainer, window)

    monkeypatch.setattr(loop.Trainer, "_run_steps", run_three_steps)


@pytest.mark.parametrize(
    "call_number", [1, 9, 14]
)  # in the first epoch, at an epoch's end, and later
@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": 0.1},
        {"compile": False, "optimizer": "sgd", "momentum": 0.9},
        {"learning_rate": 0.3, "patience": 4, "epochs": 40},
        {"learning_rate": (0.001, 1e30, 0.01), "seed": (1, 2), "ensemble": 2},
    ],
    ids=["calibrated", "eager", "patience", "sweep"],
)
def test_interrupted_and_resumed_run_matches_uninterrupted(
    options, call_number, tmp_path, monkeypatch, caplog
):
    uninterrupted = ann.train(X, Y, **RESUME_OPTIONS | options, test_fraction=0.1)
    inject_interrupt(monkeypatch, call_number)
    stopped = ann.train(X, Y, **RESUME_OPTIONS | options, test_fraction=0.1, out=tmp_path)
    assert stopped.metrics["stopped"] == "interrupted"
    assert f"ann train --resume {tmp_path}" in caplog.text
    assert_same_run(ann.train(X, Y, resume=tmp_path), uninterrupted)
    assert_same_run(ann.load(tmp_path), uninterrupted)


def test_finished_run_resumes_with_more_epochs_or_eagerly(tmp_path):
    ann.train(X, Y, **SMALL_OPTIONS, epochs=3, out=tmp_path)
    assert_same_run(
        ann.train(X, Y, resume=tmp_path, epochs=5), ann.train(X, Y, **SMALL_OPTIONS, epochs=5)
    )
    eager = ann.train(X, Y, resume=tmp_path, epochs=6, compile=False)
    assert eager.metrics["compiled"] is False
    np.testing.assert_allclose(
        eager.weights[0], ann.train(X, Y, **SMALL_OPTIONS, epochs=6).weights[0], atol=1e-4
    )


def test_resume_accepts_original_unresolved_options(tmp_path):
    options = {"preprocess": "auto", "task": "auto", "optimizer": "sgd", "momentum": 0.5}
    first = ann.train(X, Y, **options, epochs=2, compile=False, out=tmp_path)
    assert_same_run(ann.train(X, Y, **options, resume=tmp_path), first)


def test_cli_resume_needs_only_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{size:.3f};{'red' if hue > 2 else 'blue'};{label}\n"
        for (size, hue, *_), label in zip(X, Y, strict=True)
    ]
    for name, split_rows in {"a": rows[:200], "b": rows[200:250], "c": rows[250:]}.items():
        Path(f"{name}.csv").write_text("size;colour;kind\n" + "".join(split_rows))
    options = "train --data a.csv --validation b.csv --test-data c.csv --target kind --preset plain"
    assert main([*options.split(), "--epochs=4", "--out=whole"]) == 0
    assert main([*options.split(), "--epochs=2", "--out=half"]) == 0
    monkeypatch.chdir("half")
    assert main(["train", "--resume", ".", "--epochs=4"]) == 0
    assert_same_run(ann.load("."), ann.load("../whole"))

    Path("../b.csv").write_text("size;colour;kind\n" + "".join(rows[:50]))
    assert main(["train", "--resume", "."]) == 1
    assert "The validation data has changed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X + (X > 9), "y": Y}, "training data has changed"),
        ({"x": X, "y": Y[::-1]}, "training data has changed"),
        ({"x": X, "y": Y, "sample_weight": Y + 1}, "training data has changed"),
        ({"x": X, "y": Y, "test_data": (X, Y)}, "test data has changed"),
        ({}, "used arrays, so pass them again"),
        ({"x": X, "y": Y, "learning_rate": 0.5}, "learning_rate is 0.01 in a resumed run"),
        ({"x": X, "y": Y, "epochs": 1}, "epochs=1 is below the 2 epochs"),
        ({"x": X, "y": Y, "out": "elsewhere"}, "the run's own directory"),
    ],
)
def test_invalid_resume_is_rejected_without_changing_files(arguments, message, tmp_path):
    ann.train(X, Y, **SMALL_OPTIONS, epochs=2, out=tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ann.InputError, match=message):
        ann.train(resume=tmp_path, **arguments)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_invalid_checkpoint_error_names_cause(tmp_path, monkeypatch):
    def assert_rejected(message):
        with pytest.raises(ann.InputError, match=message):
            ann.train(X, Y, resume=tmp_path)

    assert_rejected("has no checkpoint")
    with monkeypatch.context() as patch:
        patch.setattr("ann.training.checkpoint.VERSION", 2)
        ann.train(X, Y, **SMALL_OPTIONS, out=tmp_path)
    assert_rejected("checkpoint version 2.*Upgrade")
    path = tmp_path / "checkpoint.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert_rejected("truncated")
    shutil.copy(tmp_path / "model.safetensors", path)
    assert_rejected("a model, not a checkpoint")


def test_failed_checkpoint_write_keeps_training_and_previous_checkpoint(
    tmp_path, monkeypatch, caplog
):
    def fill_disk(record):
        if record["epoch"] == 3:
            monkeypatch.setattr(os, "fsync", lambda _: os.write(-1, b""))

    for name, value in {
        "MIN_CHECKPOINT_INTERVAL_SECONDS": 0,
        "CHECKPOINT_INTERVAL_FRACTION": 0,
        "MAX_CHECKPOINT_TIME_FRACTION": 1e9,
    }.items():
        monkeypatch.setattr(checkpoint, name, value)
    with pytest.raises(OSError, match=r"model\.safetensors") as caught:
        ann.train(X, Y, **SMALL_OPTIONS, epochs=5, out=tmp_path, on_epoch=fill_disk)
    assert len(caught.value.model.history) == 5
    assert "Could not write a checkpoint" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.safetensors"]
    monkeypatch.undo()
    assert read_checkpoint(tmp_path).run_state.completed_epochs == 2
    assert_same_run(ann.train(X, Y, resume=tmp_path), ann.train(X, Y, **SMALL_OPTIONS, epochs=5))


def test_version_1_checkpoint_resumes(tmp_path):
    directory = Path(__file__).parents[1] / "model" / "formats"
    case = json.loads((directory / "1-checkpoint.json").read_text())
    shutil.copy(directory / "1-checkpoint.safetensors", tmp_path / "checkpoint.safetensors")
    model = ann.train(case["x"], case["y"], resume=tmp_path)
    np.testing.assert_allclose(model.predict_proba(case["x"]), case["probabilities"], atol=1e-5)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_randomly_killed_runs_resume_to_same_weights(tmp_path, capsys):
    """ANN_KILLS sets the number of runs."""
    options = "train --hidden=24 --epochs=100 --no-augment --dropout=0.1 --device=cpu"
    # Checkpoints are ten times as frequent as usual, so that some kills interrupt a write.
    script = (
        "import sys, ann.cli.main as cli, ann.training.checkpoint as checkpoint;"
        "checkpoint.MIN_CHECKPOINT_INTERVAL_SECONDS = 0.1;"
        "checkpoint.CHECKPOINT_INTERVAL_FRACTION = 0;"
        "checkpoint.MAX_CHECKPOINT_TIME_FRACTION = 0.2;"
        "cli.main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, *options.split(), "--out"]
    start_time = time.perf_counter()
    subprocess.run([*command, tmp_path / "whole"], check=True, capture_output=True)
    duration, uninterrupted = time.perf_counter() - start_time, ann.load(tmp_path / "whole")

    resumed_count = 0
    fractions = (np.arange(KILL_COUNT) + np.random.default_rng(0).random(KILL_COUNT)) / KILL_COUNT
    for kill_index, fraction in enumerate(fractions):
        is_last = kill_index == KILL_COUNT - 1
        directory = tmp_path / str(kill_index)
        with subprocess.Popen(
            [*command, directory], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            time.sleep(fraction * duration)
            while is_last and process.poll() is None and not list(directory.glob("check*")):
                time.sleep(0.01)  # guarantees that one run has a checkpoint
            process.kill()
        if main(["train", "--resume", str(directory)]):
            cause = "has no checkpoint" if directory.exists() else "is not a directory"
            assert cause in capsys.readouterr().err
        else:
            assert_same_run(ann.load(directory), uninterrupted)
            assert not list(directory.glob(".*"))
            resumed_count += 1
    print(f"{resumed_count} of {KILL_COUNT} had a checkpoint")
    assert resumed_count


def test_start_trains_on_new_data_without_modifying_model(tmp_path):
    first = ann.train(
        X[:40], Y[:40], **SMALL_OPTIONS, epochs=1, preprocess="standard", ensemble=2, out=tmp_path
    )
    x, y = make_blobs(seed=1, spread=2)
    continued = ann.train(x, y, start=first, learning_rate=0.01)
    assert continued.evaluate(X, Y)["accuracy"] > first.evaluate(X, Y)["accuracy"] + 0.1
    np.testing.assert_array_equal(continued.scaling.centre, first.scaling.centre)
    assert_same_weights(first, ann.load(tmp_path))
    assert_same_weights(continued, ann.train(x, y, start=tmp_path, learning_rate=0.01))


def test_start_uses_edited_weights_and_keeps_classes():
    model = ann.train(X, Y, **SMALL_OPTIONS)
    model.biases[-1][:] = [0, 0, 500]
    continued = ann.train(X[Y < 2], Y[Y < 2], start=model, epochs=1)
    assert set(continued.predict(X)) == {2}
    with pytest.raises(ann.InputError, match=r"hidden is .* in a trained model"):
        ann.train(X, Y, start=model, hidden=5)
    with pytest.raises(ann.InputError, match="unseen labels: '3'"):
        ann.train(X, Y + 1, start=model)


def test_callback_error_writes_checkpoint(tmp_path):
    with pytest.raises(ZeroDivisionError):
        ann.train(
            X, Y, **SMALL_OPTIONS, out=tmp_path, on_epoch=lambda record: 1 / (3 - record["epoch"])
        )
    assert read_checkpoint(tmp_path).run_state.completed_epochs == 3


def test_load_without_model_file_points_to_resumable_checkpoint(tmp_path):
    uninterrupted = ann.train(X, Y, **SMALL_OPTIONS, epochs=2, out=tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ann.InputError, match=r"--resume .*checkpoint\.safetensors"):
        ann.load(tmp_path)
    assert_same_run(ann.train(X, Y, resume=tmp_path / "checkpoint.safetensors"), uninterrupted)
    assert_same_run(ann.load(tmp_path), uninterrupted)


def test_resume_of_missing_directory_fails_without_creating_it(tmp_path):
    with pytest.raises(ann.InputError, match=r"Cannot resume: .*runn is not a directory"):
        ann.train(X, Y, resume=tmp_path / "runn")
    assert not list(tmp_path.iterdir())
