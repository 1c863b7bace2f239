"""`time_limit`, on a fake clock."""

import json

import numpy as np
import pandas as pd
import pytest

import ann
from ann.cli.main import main
from tests.datasets import SMALL_OPTIONS, assert_same_weights, make_blobs
from tests.training.fake_clock import FakeClock
from tests.training.sources.windows import shrink_windows

X, Y = make_blobs(320)
HELD_OUT = make_blobs(60, seed=1)
OPTIONS = SMALL_OPTIONS | {"compile": False, "schedule": "linear", "warmup": 0.2, "report": False}
PEAK_RATE = OPTIONS["learning_rate"]


def write_blobs(directory, row_count):
    x, y = make_blobs(row_count)
    pd.DataFrame(x).add_prefix("x").assign(label=y).to_csv(directory / "blobs.csv", index=False)
    return directory / "blobs.csv"


def assert_fits_limit(model, time_limit, min_fraction=0.8):
    assert model.metrics["stopped"] == "time_limit"
    assert min_fraction * time_limit <= model.metrics["seconds"] <= time_limit


def assert_schedule_is_complete(learning_rates):
    """Assert one rise to near the peak, and then one decay to near 0."""
    peak_index = np.argmax(learning_rates)
    assert 0 < peak_index < 0.6 * len(learning_rates)
    assert (np.diff(learning_rates[: peak_index + 1]) >= 0).all()
    assert (np.diff(learning_rates[peak_index:]) < 0).all()
    assert 0.9 * PEAK_RATE < learning_rates[peak_index] <= 1.0001 * PEAK_RATE
    assert 0 < learning_rates[-1] < 0.05 * PEAK_RATE


@pytest.mark.parametrize("epochs", [20, 60, 10**6])
def test_schedule_is_compressed_to_limit(epochs, monkeypatch, get_log_text):
    clock = FakeClock(monkeypatch, evaluation_seconds=0.02, compile_seconds=0.2)
    model = ann.train(X, Y, **OPTIONS, epochs=epochs, time_limit=2, validation=HELD_OUT)
    assert_fits_limit(model, 2)
    assert_schedule_is_complete(clock.learning_rates)
    assert model.history[-1]["learning_rate"] == clock.learning_rates[-1]
    assert model.metrics["validation"]["accuracy"] > 0.95
    assert "time_limit=2 allows about" in get_log_text() and "more than" not in get_log_text()
    assert f"Stopped in epoch {len(model.history)} of {epochs}" in get_log_text()


def test_schedule_follows_change_of_speed(monkeypatch):
    clock = FakeClock(monkeypatch)

    def slow_down(record):
        clock.step_seconds = 0.03 if record["epoch"] >= 8 else 0.01

    model = ann.train(X, Y, **OPTIONS, epochs=100, time_limit=3, on_epoch=slow_down)
    assert_fits_limit(model, 3)
    assert_schedule_is_complete(clock.learning_rates)


@pytest.mark.parametrize(
    ("options", "stopped"),
    [
        ({"epochs": 10}, "epochs"),
        ({"epochs": 10**4, "schedule": "constant", "warmup": 0, "patience": 1}, "patience"),
    ],
)
def test_unreached_limit_changes_no_weight(options, stopped, monkeypatch):
    options = OPTIONS | {"dropout": 0.1, "validation": (X, (Y + 1) % 3)} | options
    expected = ann.train(X, Y, **options)
    clock = FakeClock(monkeypatch, compile_seconds=1)

    def stall_once(record):
        clock.now += 0.3 * (record["epoch"] == 1)

    model = ann.train(X, Y, **options, time_limit=3, on_epoch=stall_once)
    assert model.metrics["stopped"] == expected.metrics["stopped"] == stopped
    assert_same_weights(model, expected)
    assert [each["loss"] for each in model.history] == [each["loss"] for each in expected.history]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_partial_first_epoch_gives_finished_model(is_streamed, monkeypatch, tmp_path):
    path = write_blobs(tmp_path, 6000)
    if is_streamed:
        shrink_windows(monkeypatch)
    clock = FakeClock(monkeypatch)
    test_data = pd.DataFrame(HELD_OUT[0]).add_prefix("x"), HELD_OUT[1]
    options = {"validation": 0.02, "label_smoothing": 0.1, "test_data": test_data}
    model = ann.train(path, **OPTIONS, **options, epochs=3, time_limit=1)
    assert_fits_limit(model, 1)
    assert_schedule_is_complete(clock.learning_rates)
    assert len(clock.learning_rates) < 100 and model.metrics["streamed"] == is_streamed
    assert len(model.history) == model.metrics["kept_epoch"] == 1
    assert model.metrics["temperature"] != 1
    assert model.metrics["test"]["accuracy"] == model.evaluate(*test_data)["accuracy"] > 0.9


def test_loss_of_partial_epoch_is_mean_over_its_rows(monkeypatch):
    options = OPTIONS | {"batch_size": 4, "shuffle": False, "schedule": "constant", "warmup": 0}
    clock = FakeClock(monkeypatch)
    model = ann.train(X, Y, **options, time_limit=0.5)
    row_count = 4 * len(clock.learning_rates)
    expected = ann.train(X[:row_count], Y[:row_count], **options, epochs=1)
    assert row_count < len(X)
    assert model.history[0]["loss"] == pytest.approx(expected.history[0]["loss"])
    assert_same_weights(model, expected)


def test_limit_that_compilation_exceeds_warns_and_still_trains(monkeypatch, get_log_text):
    clock = FakeClock(monkeypatch, step_seconds=0.002, compile_seconds=5)
    model = ann.train(X, Y, **OPTIONS, epochs=100, time_limit=2, test_data=HELD_OUT)
    assert model.metrics["stopped"] == "time_limit" and model.metrics["test"]["accuracy"] > 0.9
    assert clock.now == pytest.approx(5.4, abs=0.01)
    assert "took 5.4 s, more than time_limit=2" in get_log_text()


def test_sweep_scales_each_learning_rate(monkeypatch):
    FakeClock(monkeypatch)
    options = OPTIONS | {"learning_rate": [1e-6, PEAK_RATE], "epochs": 100}
    model = ann.train(X, Y, **options, time_limit=1)
    assert_fits_limit(model, 1)
    assert [trial["stopped"] for trial in model.metrics["sweep"]] == ["time_limit"] * 2
    assert model.settings.learning_rate == PEAK_RATE
    assert max(record["learning_rate"] for record in model.history) > 0.8 * PEAK_RATE


def test_estimator_selects_table_variants_within_limit(monkeypatch):
    FakeClock(monkeypatch, step_seconds=0.1)
    table = pd.DataFrame(X).add_prefix("x")
    model = ann.Classifier(time_limit=1.5, compile=False).fit(table, Y).model_
    assert_fits_limit(model, 1.5, min_fraction=0.7)
    assert sum(variant["weight"] for variant in model.metrics["variants"]) == pytest.approx(1)
    assert model.metrics["validation"]["accuracy"] > 0.9


def train_with_refit(**options):
    table = pd.DataFrame(X).add_prefix("x").assign(day=pd.date_range("2024-01-01", periods=len(X)))
    options |= {"time_column": "day", "validation": 0.1, "preprocess": "auto"}
    return ann.train(table, Y, **OPTIONS, **options)


def test_refit_shares_limit(monkeypatch):
    clock, step_counts = FakeClock(monkeypatch), []
    model = train_with_refit(
        epochs=100, time_limit=2, on_epoch=lambda _: step_counts.append(len(clock.learning_rates))
    )
    assert_fits_limit(model, 2)
    assert model.metrics["refit_epochs"] > 5
    assert_schedule_is_complete(clock.learning_rates[: step_counts[-1]])
    assert_schedule_is_complete(clock.learning_rates[step_counts[-1] :])


def test_unreached_limit_changes_no_weight_of_refit(monkeypatch):
    expected = train_with_refit(epochs=5)
    FakeClock(monkeypatch)
    model = train_with_refit(epochs=5, time_limit=1.5)
    assert model.metrics["stopped"] == "epochs"
    assert_same_weights(model, expected)


def test_refit_is_skipped_without_time(monkeypatch, get_log_text):
    FakeClock(monkeypatch, compile_seconds=5)
    model = train_with_refit(epochs=2, time_limit=4)
    assert model.metrics["stopped"] == "time_limit" and "refit_epochs" not in model.metrics
    assert "time_limit allows no refit" in get_log_text()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_resume_has_new_limit_and_skips_no_step(is_streamed, monkeypatch, tmp_path):
    path = write_blobs(tmp_path, 1600)
    if is_streamed:
        shrink_windows(monkeypatch)
    options = OPTIONS | {"schedule": "constant", "warmup": 0, "epochs": 3}
    expected, clock = ann.train(path, **options), FakeClock(monkeypatch)
    first = ann.train(path, **options, time_limit=0.4, out=tmp_path / "run")
    assert_same_weights(ann.load(tmp_path / "run" / "checkpoint.safetensors"), first)
    assert ann.train(resume=tmp_path / "run").metrics["stopped"] == "time_limit"
    assert 0.7 < clock.now <= 0.8
    resumed = ann.train(resume=tmp_path / "run", time_limit=100)
    assert resumed.metrics["stopped"] == "epochs" and len(clock.learning_rates) == 150
    assert resumed.metrics["streamed"] == is_streamed
    assert_same_weights(resumed, expected)


def test_command_saves_limit_and_start_does_not_inherit_it(monkeypatch, tmp_path):
    FakeClock(monkeypatch)
    path = write_blobs(tmp_path, 320)
    flags = ["--preset=plain", "--no-compile", "--no-report", "--epochs=99", "--time-limit=0.5"]
    assert main(["train", f"--data={path}", *flags, f"--out={tmp_path / 'run'}"]) == 0
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["stopped"] == "time_limit"
    model = ann.load(tmp_path / "run")
    assert model.settings.time_limit == 0.5
    assert ann.train(X, Y, start=model, epochs=1, compile=False).settings.time_limit is None


@pytest.mark.parametrize("time_limit", [0, -1, float("nan"), "5 minutes"])
def test_invalid_limit_is_rejected(time_limit):
    with pytest.raises(ann.InputError, match="time_limit must be a number above 0"):
        ann.train(X, Y, time_limit=time_limit)


@pytest.mark.parametrize(("seconds_per_text", "is_sampled"), [(1e-2, True), (1e-5, False)])
def test_slow_text_encoding_samples_rows(seconds_per_text, is_sampled, tmp_path, monkeypatch):
    clock = FakeClock(monkeypatch, step_seconds=1e-4)

    def count_slowly(texts):
        clock.now += seconds_per_text * len(texts)
        return ()

    monkeypatch.setattr("ann.training.text_budget.iter_ngram_counts", count_slowly)
    y = np.array(["good", "bad"] * 1500, "U4")
    y[-1] = "rare"
    texts = [f"item {index} is {label}" for index, label in enumerate(y)]
    data = {"x": texts, "y": y, "sample_weight": np.ones(3000), "groups": np.arange(3000) // 2}
    options = {"hidden": 4, "ensemble": 1, "epochs": 2, "compile": False, "report": False}
    model = ann.train(**data, **options, time_limit=20, out=tmp_path)
    assert model.metrics["stopped"] == ("time_limit" if is_sampled else "epochs")
    assert model.metrics["draw"]["rows"] == pytest.approx(2000 if is_sampled else 3000, abs=3)
    assert model.classes.tolist() == ["bad", "good", "rare"]
    assert model.metrics["validation"]["accuracy"] > 0.95
    assert_same_weights(ann.train(**data, resume=tmp_path, time_limit=1000), model)
