"""Held-out rows are independent of the training rows: duplicates, groups, time and the target."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ann
from ann.cli.main import main
from ann.training import plan
from ann.training.loop import Trainer
from ann.training.split_rules import SplitRules
from tests.training.sources.windows import shrink_windows

QUICK_OPTIONS = {"compile": False, "report": False, "hidden": 4, "epochs": 1}
LEARNING_OPTIONS = {"compile": False, "ensemble": 4, "epochs": 25}


def make_duplicates():
    rng = np.random.default_rng(0)
    return rng.normal(size=(100, 8)).repeat(5, axis=0), rng.integers(0, 2, 100).repeat(5)


def make_patients(name="patient_id"):
    rng, patient = np.random.default_rng(0), np.arange(100).repeat(5)
    y = rng.integers(0, 2, 100)[patient]
    frame = pd.DataFrame(rng.normal(size=(100, 8))[patient] + rng.normal(0, 0.05, (500, 8)))
    return frame.add_prefix("x").assign(**{name: patient}), y


def make_random_walk(row_count=400):
    rng, days = np.random.default_rng(0), pd.date_range("2022-01-01", periods=row_count)
    frame = pd.DataFrame({"date": days, "x": rng.normal(size=row_count)})
    return frame, rng.normal(size=row_count).cumsum()


def infer_columns(frame, y, **options):
    settings = ann.train(frame, y, **QUICK_OPTIONS | options).settings
    return settings.group_column, settings.time_column


@pytest.mark.parametrize("make_data", [make_duplicates, make_patients])
def test_random_labels_score_near_chance(make_data):
    x, y = make_data()
    metrics = ann.train(x, y, **LEARNING_OPTIONS, test_fraction=0.2).metrics
    assert metrics["bagged"] and metrics["test"]["total"] == 100
    assert max(metrics["validation"]["accuracy"], metrics["test"]["accuracy"]) < 0.75
    unconstrained = ann.train(x, y, **LEARNING_OPTIONS, test_fraction=0.2, group_column="none")
    assert unconstrained.metrics["test"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("options", "is_split"),
    [
        ({}, True),
        ({"validation": 0}, False),
        ({"preset": "plain"}, False),
        ({"preset": "plain", "validation": 0.1}, True),
        ({"preset": "plain", "seed": (1, 2)}, True),
    ],
)
def test_duplicates_are_searched_only_for_a_split(options, is_split, caplog):
    with caplog.at_level(logging.INFO, "ann"):
        model = ann.train(*make_duplicates(), **QUICK_OPTIONS, **options)
    assert ("Duplicates: 400 of 500" in caplog.text) == ("validation" in model.metrics) == is_split


def test_inferred_group_is_logged_saved_and_not_a_feature(tmp_path, caplog):
    frame, y = make_patients("machine_id")
    with caplog.at_level(logging.INFO, "ann"):
        ann.train(frame, y, **QUICK_OPTIONS, out=tmp_path)
    model = ann.load(tmp_path)
    assert caplog.text.count("'machine_id' is a repeated id") == 1
    assert model.settings.group_column == "machine_id"
    assert np.array_equal(model.predict(frame.drop(columns="machine_id")), model.predict(frame))


def test_ids_without_evidence_of_groups_stay_features():
    frame, y = make_patients()
    assert infer_columns(frame.astype({"patient_id": "category"}), y) == (None, None)
    assert infer_columns(frame.assign(patient_id=frame.patient_id % 10), y) == (None, None)
    rng = np.random.default_rng(0)
    user, item = rng.integers(50, size=(2, 1000))
    ratings = pd.DataFrame({"user_id": user, "item_id": item})
    assert infer_columns(ratings, np.sin(user) + np.cos(item)) == (None, None)


def make_ratings():
    rng = np.random.default_rng(0)
    user, movie = rng.integers(60, size=(2, 1500))
    year, length, quality = rng.normal(size=(3, 60))[:, movie]
    frame = pd.DataFrame({"movieId": movie, "year": year, "length": length, "userId": user})
    return frame, quality, rng.normal(size=1500)


def test_item_id_crossed_with_user_id_stays_a_feature():
    frame, quality, noise = make_ratings()
    model = ann.train(frame, quality + 2 * noise, **QUICK_OPTIONS)
    assert model.settings.group_column is None
    assert "movieId" in [column.name for column in model.input_encoder.table.columns]


def test_crossed_id_with_evidence_of_leakage_is_a_group():
    frame, quality, noise = make_ratings()
    y = quality + 2 * noise
    assert infer_columns(frame, quality + 0.5 * noise)[0] == "movieId"
    assert infer_columns(frame.rename(columns={"movieId": "customer_id"}), y)[0] == "customer_id"
    jitter = 0.2 * np.random.default_rng(1).normal(size=1500)
    measured = frame.assign(year=frame.year + jitter, length=frame.length - jitter)
    assert infer_columns(measured, y)[0] == "movieId"
    nested = frame.assign(userId=3 * frame.movieId + frame.userId % 3)
    assert infer_columns(nested, y)[0] == "movieId"


def test_sorted_dates_hold_out_latest_rows():
    frame, y = make_random_walk()
    model = ann.train(frame, y, **QUICK_OPTIONS, test_fraction=0.2)
    assert model.settings.time_column == "date"
    assert model.metrics["test"] == pytest.approx(model.evaluate(frame[320:], y[320:]), rel=1e-4)
    assert model.metrics["validation"]["total"] == 40


def test_model_learns_from_latest_rows_after_validation():
    frame, _ = make_random_walk()
    y = frame.x.to_numpy() + 10 * (np.arange(400) >= 360)
    model = ann.train(frame, y)
    assert model.metrics["validation"]["rmse"] > 5
    assert model.evaluate(frame[365:], y[365:])["rmse"] < 1.5
    assert ann.train(frame, y, start=model, epochs=1).maybe_seen == ["validation"]


def test_refit_of_stationary_data_stops_at_best_epoch():
    frame, _ = make_random_walk()
    y = frame.x + np.random.default_rng(1).normal(size=400) > 0
    model = ann.train(frame, y, **LEARNING_OPTIONS)
    assert model.metrics["refit_epochs"] == model.metrics["kept_epoch"] < len(model.history)


def test_time_column_needs_sorted_rows_or_drift():
    frame, y = make_random_walk()
    rng = np.random.default_rng(0)
    order = rng.permutation(400)
    shuffled = frame.iloc[order]
    assert infer_columns(frame[::-1], y)[1] == "date"
    assert infer_columns(shuffled, y[order])[1] == "date"
    assert infer_columns(shuffled, rng.normal(size=400))[1] is None
    assert infer_columns(frame, y, time_column="none")[1] == "none"
    assert infer_columns(frame.rename(columns={"date": "Date of birth"}), y)[1] is None
    mostly_tied = frame.assign(date=frame.date.clip(lower=frame.date[360]))
    assert infer_columns(mostly_tied, y, test_fraction=0.2)[1] is None
    age = rng.integers(20_000, size=400)
    born = frame.assign(date=pd.Timestamp("2005-01-01") - pd.to_timedelta(age, "D"))
    assert infer_columns(born, age / 365)[1] is None


def test_class_that_appears_only_in_latest_rows_is_scored():
    frame, _ = make_random_walk()
    y = np.where(np.arange(400) >= 390, "new", np.where(frame.x > 0, "a", "b"))
    model = ann.train(frame, y, **QUICK_OPTIONS, test_fraction=0.2)
    assert model.classes.tolist() == ["a", "b", "new"] and model.metrics["test"]["total"] == 80


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("make_data", [make_patients, make_random_walk])
def test_command_resume_and_start_repeat_split(make_data, is_streamed, tmp_path, monkeypatch):
    frame, y = make_data()
    frame.assign(target=y).to_csv(tmp_path / "data.csv", index=False)
    monkeypatch.chdir(tmp_path)
    if is_streamed:
        shrink_windows(monkeypatch)
        monkeypatch.setattr("ann.training.sources.row_store.MAX_WINDOW_ROWS", 128)
    flags = "--no-compile --no-report --epochs 2"
    assert main(f"train --data data.csv --hidden 4 {flags} --out first".split()) == 0
    first = ann.load("first")
    assert first.metrics["streamed"] == is_streamed
    assert (first.settings.group_column or first.settings.time_column) in ("patient_id", "date")
    assert ann.train(resume="first").metrics["test"] == first.metrics["test"]
    assert main(f"train --data data.csv --start first {flags} --out next".split()) == 0
    assert (
        ann.load("next").metrics["draw"]["unseen"]["test"]
        == first.metrics["draw"]["unseen"]["test"]
    )


@pytest.mark.parametrize("make_data", [make_duplicates, make_patients, make_random_walk])
def test_run_of_earlier_version_keeps_unconstrained_split(make_data, tmp_path, monkeypatch):
    x, y = make_data()
    options = QUICK_OPTIONS | {"test_fraction": 0.2}
    to_json = plan.SplitRecord.to_json
    with monkeypatch.context() as patch:
        patch.setattr(plan, "resolve_split_rules", lambda *arguments: SplitRules())
        patch.setattr(
            plan.SplitRecord, "to_json", lambda self: to_json(replace(self, is_constrained=False))
        )
        first = ann.train(x, y, **options, out=tmp_path)
    resumed = ann.train(x, y, resume=tmp_path, epochs=2)
    continued = ann.train(x, y, **options, start=first)
    assert resumed.metrics["draw"] == continued.metrics["draw"] == first.metrics["draw"]
    assert ann.train(x[:300], y[:300], **options, start=first).metrics["draw"]["constrained"]


def test_groups_that_are_classes_warn_that_no_rows_are_held_out(caplog):
    x, y = np.random.default_rng(0).normal(size=(90, 2)), np.arange(90) % 3
    model = ann.train(x, y, **QUICK_OPTIONS, groups=y, test_fraction=0.2)
    assert "test" not in model.metrics and "No rows are held out" in caplog.text


def test_interrupted_refit_is_repeated_on_resume(tmp_path, monkeypatch):
    frame, y = make_random_walk()
    expected = ann.train(frame, y, **QUICK_OPTIONS)
    run = Trainer.run
    with monkeypatch.context() as patch:
        patch.setattr(
            Trainer,
            "run",
            lambda self, *args: run(self, *args) if self.plan.splits.validation else "interrupted",
        )
        interrupted = ann.train(frame, y, **QUICK_OPTIONS, out=tmp_path)
    assert interrupted.metrics["stopped"] == "interrupted"
    assert np.array_equal(
        ann.train(frame, y, resume=tmp_path).predict(frame), expected.predict(frame)
    )


def test_estimator_takes_groups_and_group_column():
    frame, y = make_patients("site")
    by_array = ann.Classifier(**LEARNING_OPTIONS).fit(
        frame.drop(columns="site"), y, groups=frame.site
    )
    by_column = ann.Classifier(**LEARNING_OPTIONS, group_column="site").fit(frame, y)
    assert by_array.model_.metrics["validation"] == by_column.model_.metrics["validation"]
    assert by_array.model_.metrics["validation"]["accuracy"] < 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_column": "absent"}, "group_column names 'absent'"),
        ({"groups": [1, 2]}, r"groups must have the shape \(500,\)"),
        ({"groups": np.zeros(500)}, "groups has one value"),
        ({"groups": np.arange(500), "group_column": "site"}, "not both"),
        ({"time_column": "colour"}, "needs dates or numbers, but has 'red'"),
        ({"time_column": "visit", "group_column": "site"}, "All groups start at one time"),
    ],
)
def test_invalid_split_options_raise(options, message):
    frame, y = make_patients("site")
    with pytest.raises(ValueError, match=message):
        ann.train(frame.assign(colour="red", visit=np.arange(500) % 5), y, **options)


def test_trend_of_less_than_a_year_continues_into_later_months():
    frame, _ = make_random_walk()
    y = 0.5 * np.arange(400) + 10 * frame.x
    model = ann.train(frame[:250], y[:250], compile=False, ensemble=2, epochs=60)
    assert model.evaluate(frame[300:], y[300:])["rmse"] < 6


@pytest.mark.parametrize("name", ["day", "day_id"])
def test_time_column_of_consecutive_integers_stays_a_feature(name):
    frame = pd.DataFrame({name: np.arange(200), "x": np.random.default_rng(0).normal(size=200)})
    model = ann.train(frame, 0.5 * frame[name] + frame.x, time_column=name, **QUICK_OPTIONS)
    assert [column.name for column in model.input_encoder.table.columns] == [name, "x"]


def test_column_option_with_array_raises():
    with pytest.raises(ValueError, match="group_column needs named columns"):
        ann.train(scipy.sparse.eye_array(30), np.arange(30) % 2, group_column="a")


@pytest.mark.parametrize(
    "convert", [lambda y: y, lambda y: y.astype(np.float32), lambda y: np.where(y > 0, "a", "b")]
)
def test_column_equal_to_target_is_dropped(convert):
    x, price = np.random.default_rng(0).normal(size=(2, 200))
    y = convert(price)
    frame = pd.DataFrame({"x": x, "price": y if y.dtype.kind == "U" else price})
    model = ann.train(frame, y, **QUICK_OPTIONS)
    assert model.input_encoder.table.dropped_columns == {"price": "equal to the target"}


@pytest.mark.parametrize("preset", ["auto", "plain"])
@pytest.mark.parametrize("convert", [np.asarray, np.float32, scipy.sparse.csr_array])
def test_array_column_equal_to_target_is_ignored(convert, preset, caplog):
    x = np.random.default_rng(0).normal(size=(200, 3))
    model = ann.train(convert(x), x[:, 1], preset=preset, **QUICK_OPTIONS)
    assert "x[:, 1] (equal to the target)" in caplog.text
    np.testing.assert_array_equal(model.predict(x * [1, -7, 1]), model.predict(x))
    assert not np.array_equal(model.predict(x * [-7, 1, 1]), model.predict(x))


@pytest.mark.parametrize("row", [0, 1, 126, 127, 199])
def test_array_column_that_differs_from_target_in_one_row_is_kept(row):
    x = np.random.default_rng(0).normal(size=(200, 3))
    y = x[:, 1].copy()
    y[row] += 0.01
    assert ann.train(x, y, **QUICK_OPTIONS).scaling.factor.all()


def test_array_autoencoder_keeps_all_inputs():
    x = np.random.default_rng(0).normal(size=(200, 3))
    assert ann.train(x, x, **QUICK_OPTIONS).scaling.factor.all()


def test_autoencoder_and_requested_column_keep_target_inputs():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["x", "price"])
    assert ann.train(frame, frame, **QUICK_OPTIONS).input_encoder.feature_count == 2
    model = ann.train(frame, frame.price, **QUICK_OPTIONS, numeric_columns="price")
    assert model.input_encoder.feature_count == 2
