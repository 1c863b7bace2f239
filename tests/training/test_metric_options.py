"""The options `metric` and `decision_threshold`, through each interface."""

import csv
import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as reference
from sklearn.model_selection import cross_val_predict

import ann
from ann.cli.main import main
from tests.examples import QUICK_OPTIONS
from tests.training.sources.windows import shrink_windows

rng = np.random.default_rng(0)
X = rng.normal(size=(1500, 4)).astype(np.float32)
LABELS = (X[:, :2] + rng.normal(size=(1500, 2)) > [1.8, 1]).astype(int)
Y = np.array(["no", "yes"])[LABELS[:, 0]]  # 10% are "yes"
OPTIONS = QUICK_OPTIONS | {"hidden": 8, "epochs": 5, "learning_rate": 0.1, "report": False}


def train(y=Y, **options):
    return ann.train(X[:1000], y[:1000], test_data=(X[1000:], y[1000:]), **OPTIONS | options)


@pytest.mark.parametrize(
    ("metric", "y", "compute_reference"),
    [
        ("roc_auc", Y, lambda m, x, y: reference.roc_auc_score(y, m.predict_proba(x)[:, 1])),
        ("f1", LABELS, lambda m, x, y: reference.f1_score(y, m.predict(x), average="macro")),
        ("log_loss", Y, lambda m, x, y: reference.log_loss(y, m.predict_proba(x))),
        ("mae", X[:, 0] ** 3, lambda m, x, y: reference.mean_absolute_error(y, m.predict(x))),
    ],
)
def test_metric_selects_the_kept_epoch(metric, y, compute_reference):
    options = OPTIONS | {"epochs": 12, "learning_rate": 0.2, "schedule": "constant"}
    validation = X[200:], y[200:]
    model = ann.train(X[:200], y[:200], validation=validation, metric=metric, **options)
    values = [record[f"validation_{metric}"] for record in model.history]
    best = min(values) if metric in ("log_loss", "mae") else max(values)
    assert model.metrics["kept_epoch"] == values.index(best) + 1
    assert compute_reference(model, *validation) == pytest.approx(best, rel=1e-4)


def test_equal_scores_are_ordered_by_the_loss():
    model = train(metric="f1", learning_rate=0.003, patience=2, epochs=8, validation=0.2)
    scores = [record["validation_f1"] for record in model.history]
    assert scores[-1] == scores[-2] == max(scores) and model.metrics["kept_epoch"] == 8


def test_metric_holds_out_rows_if_the_preset_does_not():
    assert train(metric="roc-auc").metrics["validation"]["total"] == 125
    assert "validation" not in train(decision_threshold=0.2).metrics


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y, {"metric": "auc"}, "metric must be one of accuracy"),
        (Y, {"metric": "mae"}, "metric='mae' does not apply to classification"),
        (LABELS.sum(1), {"metric": "average_precision"}, "does not apply to over two classes"),
        (Y, {"metric": "f1", "validation": 0}, "metric='f1' needs validation rows"),
        (Y, {"decision_threshold": "f1", "validation": 0}, "decision_threshold='f1' needs"),
        (Y, {"decision_threshold": 1}, "decision_threshold must be a probability"),
        (Y, {"decision_threshold": 0.3, "loss": "perceptron"}, "gives no probabilities"),
        (LABELS.sum(1), {"decision_threshold": 0.3}, "there are 3 classes"),
        (X[:, 0] ** 3, {"decision_threshold": 0.3}, "the task is regression"),
    ],
)
def test_invalid_option_is_named(y, options, message):
    with pytest.raises(ann.InputError, match=message):
        train(y, **options)


@pytest.mark.parametrize("loss", ["cross-entropy", "binary-cross-entropy", "quadratic"])
def test_given_threshold_applies_to_predict_and_evaluate(loss):
    model = train(decision_threshold=0.2, loss=loss, ensemble=2)
    probabilities, predicted = model.predict_proba(X[1000:])[:, 1], model.predict(X[1000:])
    np.testing.assert_array_equal(predicted == "yes", probabilities >= 0.2)
    assert np.any((predicted == "yes") & (probabilities < 0.5))
    expected = reference.f1_score(Y[1000:], predicted, average="macro")
    assert model.metrics["test"]["f1"] == pytest.approx(expected)
    assert model.evaluate(X[1000:], Y[1000:])["f1"] == pytest.approx(expected)


@pytest.mark.parametrize("y", [Y, LABELS], ids=["binary", "multilabel"])
def test_tuned_threshold_improves_the_test_score_and_is_saved(y, tmp_path, get_log_text):
    model = train(y, decision_threshold="balanced_accuracy", validation=0.3, out=tmp_path)
    untuned = train(y, validation=0.3).metrics["test"]["balanced_accuracy"]
    assert model.metrics["test"]["balanced_accuracy"] > untuned + 0.05
    assert np.shape(model.decision_threshold) == y.shape[1:]
    assert get_log_text().count("Decision threshold: 0.") == 1
    for copy in (
        ann.load(tmp_path),
        pickle.loads(pickle.dumps(model)),
        ann.train(X[:1000], y[:1000], test_data=(X[1000:], y[1000:]), resume=tmp_path),
    ):
        assert copy.decision_threshold == model.decision_threshold
        np.testing.assert_array_equal(copy.predict(X), model.predict(X))


def test_tuning_ignores_class_weights():
    validation = X[1000:], Y[1000:]
    options = {"class_weight": "balanced", "decision_threshold": "f1"}
    model = train(validation=0.4, **options)
    # The weights raise the probabilities of the rare class, so the best threshold is higher.
    assert model.decision_threshold > 0.6
    assert 0.03 < np.mean(model.predict(validation[0]) == "yes") < 0.2


@pytest.mark.parametrize("y", [Y, LABELS], ids=["binary", "multilabel"])
def test_onnx_applies_the_threshold(y, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = train(y, decision_threshold="balanced_accuracy")
    model.export_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    np.testing.assert_array_equal(session.run(["prediction"], {"x": X})[0], model.predict(X))
    stored = session.get_modelmeta().custom_metadata_map["decision_threshold"]
    assert json.loads(stored) == model.decision_threshold
    assert np.max(model.decision_threshold) < 0.45


def test_estimator_and_row_kernel_apply_the_threshold():
    estimator = ann.Classifier(decision_threshold=0.15, **OPTIONS | {"compile": True}).fit(X, Y)
    expected = np.where(estimator.predict_proba(X)[:, 1] >= 0.15, "yes", "no")
    np.testing.assert_array_equal(estimator.predict(X), expected)
    actual = [estimator.model_.predict(row[None])[0] for row in X]
    np.testing.assert_array_equal(actual, expected)


def test_command_gives_the_confidence_of_the_thresholded_class(tmp_path, capsys):
    data, run = str(tmp_path / "data.csv"), str(tmp_path / "run")
    pd.DataFrame(X).add_prefix("x").assign(target=Y).to_csv(data, index=False)
    options = "--preset plain --no-compile --no-report --decision-threshold 0.2 --metric roc_auc"
    assert main(["train", "--data", data, "--out", run, *options.split()]) == 0
    capsys.readouterr()
    assert main(["predict", run, data, "--probabilities"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    for row in rows:
        assert (row["prediction"] == "yes") == (float(row["probability_yes"]) >= 0.2)
        assert row["confidence"] == row[f"probability_{row['prediction']}"]
    assert min(float(row["confidence"]) for row in rows) < 0.5
    assert main(["evaluate", run, data, "--json", "--decision-threshold", "0.6"]) == 0
    predicted = np.where([float(row["probability_yes"]) >= 0.6 for row in rows], "yes", "no")
    assert json.loads(capsys.readouterr().out)["correct"] == np.sum(predicted == Y)


def test_with_decision_threshold_returns_a_copy_that_saves(tmp_path):
    original = train()
    model = original.with_decision_threshold("f1", X[1000:], Y[1000:])
    assert original.decision_threshold is None and "test" not in model.metrics
    scores = original.predict_proba(X[1000:])[:, 1]
    expected = max(
        reference.f1_score(Y[1000:] == "yes", scores >= value, average="macro")
        for value in scores[Y[1000:] == "yes"]
    )
    assert model.evaluate(X[1000:], Y[1000:])["f1"] == pytest.approx(expected)
    model.with_decision_threshold(0.05).save(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(ann.load(tmp_path).predict(X[1000:]) == "yes", scores >= 0.05)
    with pytest.raises(ann.InputError, match="decision_threshold='f1' needs labelled rows"):
        original.with_decision_threshold("f1")


def test_resume_changes_the_threshold_and_start_inherits_it(tmp_path):
    train(validation=0.3, out=tmp_path)
    model = train(resume=tmp_path, decision_threshold="f1")
    expected = train(validation=0.3, decision_threshold="f1").decision_threshold
    assert model.decision_threshold == ann.load(tmp_path).decision_threshold == expected
    assert train(start=model.with_decision_threshold(0.2)).decision_threshold == 0.2
    assert train(start=model).decision_threshold not in (None, expected)


def test_streamed_run_has_sklearns_metrics(tmp_path, monkeypatch):
    shrink_windows(monkeypatch)
    frame = pd.DataFrame(X.astype(float).round(3)).add_prefix("x").assign(target=LABELS[:, 0])
    frame[:1000].to_csv(tmp_path / "train.csv", index=False)
    frame[1000:].to_csv(tmp_path / "test.csv", index=False)
    data, test_data = (ann.load_data(tmp_path / f"{name}.csv") for name in ("train", "test"))
    options = OPTIONS | {"metric": "average_precision", "decision_threshold": "f1"}
    model = ann.train(data, test_data=test_data, validation=0.3, **options)
    assert model.metrics["streamed"] and "validation_average_precision" in model.history[0]
    x, y = frame[1000:].drop(columns="target"), LABELS[1000:, 0]
    expected = {
        "roc_auc": reference.roc_auc_score(y, model.predict_proba(x)[:, 1]),
        "f1": reference.f1_score(y, model.predict(x), average="macro"),
    }
    for scores in (model.metrics["test"], model.evaluate(test_data)):
        assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("scoring", ["roc_auc", "average_precision"])
def test_sklearn_scorer_takes_exactly_two_labels(scoring):
    estimator = ann.Classifier(**OPTIONS).fit(X, LABELS)
    expected = estimator.model_.evaluate(X, LABELS)[scoring]
    assert reference.get_scorer(scoring)(estimator, X, LABELS) == pytest.approx(expected)
    assert estimator.classes_.tolist() == [0, 1]
    assert cross_val_predict(estimator, X, LABELS, cv=2, method="predict_proba").shape == (1500, 2)
