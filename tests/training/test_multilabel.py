"""A matrix of 0 and 1 is a set of labels per row."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import ann
from ann.data.disk_array import as_disk_array

X = np.random.default_rng(0).normal(size=(300, 3)).astype(np.float32)
Y = (X > 0).astype(int)
FAST = {"ensemble": 2, "epochs": 20}


@pytest.fixture(scope="module")
def model():
    return ann.train(X, pd.DataFrame(Y, columns=["red", "<b>", "blue"]), **FAST)


@pytest.mark.parametrize("y", [Y, Y > 0, Y.astype(float), Y[:, :2]])
def test_binary_matrix_is_multilabel(y):
    model = ann.train(X, y, **FAST)
    predicted = model.predict(X)
    assert (model.settings.task, predicted.shape) == ("multilabel", y.shape)
    assert np.mean(predicted == y) > 0.97
    np.testing.assert_array_equal(model.predict_proba(X) > 0.5, predicted)


def test_streamed_binary_matrix_is_multilabel():
    model = ann.train(as_disk_array(X), as_disk_array(Y), **FAST)
    assert np.mean(model.predict(X) == Y) > 0.95


def test_task_overrides_inference():
    one_hot = np.eye(3)[X.argmax(axis=1)]
    options = {"epochs": 1, "compile": False}
    assert ann.train(X, one_hot, **options).predict(X).shape == (300,)
    assert ann.train(X, one_hot, **options, task="multilabel").predict(X).shape == (300, 3)
    assert ann.train(X, Y, **options, task="regression").predict(X).dtype == float


def test_classifier_fits_multilabel():
    classifier = ann.Classifier(**FAST).fit(X, Y > 0)
    assert classifier.classes_.tolist() == [0, 1, 2]
    assert classifier.score(X, Y) > 0.9
    assert metrics.get_scorer("roc_auc")(classifier, X, Y) > 0.99


def test_metrics_equal_scikit_learn(model):
    x = X + np.random.default_rng(1).normal(0, 0.1, X.shape)
    scores, predicted = model.evaluate(x, Y), model.predict(x)
    assert list(scores["per_label"]) == ["red", "<b>", "blue"]
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(Y, predicted))
    assert scores["f1"] == pytest.approx(metrics.f1_score(Y, predicted, average="macro"))
    assert scores["informative"]


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (2 * Y, {"task": "multilabel"}, "needs a column of 0 and 1 per label"),
        (Y, {"task": "classification"}, "set task to multilabel"),
        (Y, {"class_weight": "balanced"}, "the task is multilabel"),
    ],
)
def test_invalid_input_names_cause(y, options, message):
    with pytest.raises(ValueError, match=message):
        ann.train(X, y, **options)


def test_report_has_label_scores_and_escapes_names(model, tmp_path):
    model.save_report(tmp_path / "report.html", X + 0.2, Y)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Macro F1", "F1 by label", "&lt;b&gt;"))
    assert "Residuals" not in page


def test_saved_and_exported_models_agree(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    loaded = ann.load(tmp_path)
    assert loaded.classes.tolist() == ["red", "<b>", "blue"]
    runtime = pytest.importorskip("onnxruntime")
    loaded.export_onnx(tmp_path / "model.onnx")
    probabilities, predicted = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": X})
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=2e-5)
    np.testing.assert_array_equal(predicted, model.predict(X))
