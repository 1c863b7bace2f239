"""The compiled row kernel, used for repeated predictions on small arrays."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import ann
from ann.inference import row_kernel
from tests.datasets import SMALL_OPTIONS, make_blobs

X, Y = make_blobs()
PIXELS = np.random.default_rng(0).integers(256, size=(len(Y), 3, 3), dtype=np.uint8)
TABLE = pd.DataFrame({"size": X[:, 0], "shop": [f"shop {n % 40}" for n in range(len(Y))]})
CASES = {
    "float32": (lambda: ann.train(X, Y, **SMALL_OPTIONS), X),
    "float64": (lambda: ann.train(X, Y, **SMALL_OPTIONS, loss="quadratic"), X.astype(float)),
    "uint8": (lambda: ann.train(PIXELS, Y, **SMALL_OPTIONS), PIXELS.reshape(-1, 9)),
    "float pixels": (lambda: ann.train(PIXELS, Y, **SMALL_OPTIONS), PIXELS.reshape(-1, 9) * 1.0),
    "table": (lambda: ann.train(TABLE, Y, epochs=2, hidden=9, ensemble=2), TABLE),
    "estimator": (
        lambda: ann.MLPClassifier(9).partial_fit(X, Y, classes=[0, 1, 2]),
        X.astype(float),
    ),
    "binary": (lambda: ann.MLPClassifier(9).partial_fit(X, Y > 0, classes=[0, 1]), X),
}


def force_row_kernel(monkeypatch):
    monkeypatch.setattr(row_kernel, "CALLS_BEFORE_COMPILING", 0)
    for module in ("ann.inference.model", "ann.estimators.base"):
        monkeypatch.setattr(f"{module}.predict_logits", None)


@pytest.mark.parametrize("case", CASES)
def test_row_kernel_matches_batch_path(case, monkeypatch):
    make_model, x = CASES[case]
    model = make_model()
    probabilities, labels = model.predict_proba(x), model.predict(x)
    force_row_kernel(monkeypatch)
    for rows in [slice(0, 1), slice(1, 2), slice(2, 4), slice(4, 70)]:
        actual = model.predict_proba(x[rows])
        assert actual.dtype == probabilities.dtype
        np.testing.assert_allclose(actual, probabilities[rows], atol=1e-5)
        np.testing.assert_array_equal(model.predict(x[rows]), labels[rows], strict=True)


def test_row_kernel_reads_edited_and_replaced_weights(monkeypatch):
    model = ann.train(X, Y, **SMALL_OPTIONS)
    mlp = ann.MLPClassifier(9).partial_fit(X, Y, classes=[0, 1, 2])
    force_row_kernel(monkeypatch)
    for label in (0, 1, 2):
        model.biases[-1] = mlp.intercepts_[-1] = 1000 * np.eye(3, dtype=np.float32)[label]
        assert model.predict(X[:1]) == mlp.predict(X[:1]) == label
    assert pickle.loads(pickle.dumps(mlp)).predict(X[:1]) == copy.deepcopy(model).predict(X[:1])


@pytest.mark.parametrize(
    ("x", "message"),
    [(X[:1, :3], "3 features"), (X[:1] * np.nan, "NaN"), (X[:9] - np.inf, "inf"), (X[:0], "rows")],
)
def test_row_kernel_rejects_invalid_inputs(x, message, monkeypatch):
    monkeypatch.setattr(row_kernel, "CALLS_BEFORE_COMPILING", 0)
    model = ann.train(X, Y, **SMALL_OPTIONS, activation="tanh")
    with pytest.raises(ann.InputError, match=message):
        model.predict(x)


def test_row_kernel_is_thread_safe(monkeypatch):
    model = ann.train(X, 2 * X[:, 0], **SMALL_OPTIONS)
    expected = model.predict(X)
    force_row_kernel(monkeypatch)
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(model.predict, X[:, None]))
    np.testing.assert_allclose(np.concatenate(actual), expected, atol=1e-5)


@pytest.mark.parametrize("loss", ["cross-entropy", "quadratic"])
def test_row_kernel_applies_decision_threshold_to_its_probabilities(loss, monkeypatch):
    model = ann.train(X, Y > 0, **SMALL_OPTIONS, loss=loss)
    threshold = float(np.median(model.predict_proba(X[:40])[:, 1]))
    model = model.with_decision_threshold(threshold)
    force_row_kernel(monkeypatch)
    expected = model.predict_proba(X[:40])[:, 1] >= np.float32(threshold)
    assert expected.sum() == 20
    np.testing.assert_array_equal(model.predict(X[:40]), expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_network_forward_matches_eager_and_reads_edits(dtype, monkeypatch):
    network, x = ann.Network([X.shape[1], 9, 3], "tanh", loss="cross-entropy"), X.astype(dtype)
    inputs = (x[0], x[:70])
    expected = [network.forward(rows) for rows in inputs]
    monkeypatch.setattr(row_kernel, "CALLS_BEFORE_COMPILING", 0)
    assert np.isnan(network.forward(x[0] * np.nan)).all()
    monkeypatch.setattr("ann.model.network.forward", None)
    for rows, outputs in zip(inputs, expected, strict=True):
        np.testing.assert_allclose(network.forward(rows), outputs, atol=1e-6, strict=True)
    network.biases[-1][2] = 100
    assert network.forward(x[0])[2] == 1
