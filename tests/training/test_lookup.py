"""The embedding lookup, compared with the one-hot features that it replaces."""

from dataclasses import replace

import numpy as np
import pytest

import ann
from ann.backends.compiler.program import trace_step
from ann.backends.cpu import scan
from ann.core.lookup import (
    DECAYED_ROWS_PER_STEP,
    LookupFeatures,
    LookupTable,
    TableGradient,
    update_table,
)
from ann.core.optimizers import Adam, Hyperparameters
from ann.inference import row_kernel
from ann.preprocessing.lookup import compute_feature_variances
from tests.lookup_cases import LOOKUP_OPTIONS, make_rating_table
from tests.steps import assert_close, assert_identical

X, Y = make_rating_table()
NEW_ROWS = X[:40].assign(user=["unseen", None, *X["user"][2:40]])
EAGER_OPTIONS = LOOKUP_OPTIONS | {"compile": False}


@pytest.fixture(scope="module")
def model():
    return ann.train(X, Y, **LOOKUP_OPTIONS, ensemble=2)


def make_one_hot_model(model):
    embedding = model.scaling.embedding._replace(lookup=())
    return replace(model, scaling=model.scaling._replace(embedding=embedding))


def test_sgd_on_the_lookup_equals_sgd_on_one_hot_features():
    options = EAGER_OPTIONS | {"optimizer": "sgd", "gates": False, "weight_decay": 0}
    start = ann.train(X, Y, **options)
    actual, expected = (
        ann.train(X, Y, start=it, **options) for it in (start, make_one_hot_model(start))
    )
    assert len(actual.scaling.embedding.lookup.column) == 2
    assert not expected.scaling.embedding.lookup
    assert_close(actual.members, expected.members)


def test_compiled_training_matches_eager(model):
    assert model.metrics["compiled"]
    assert_close(model.members, ann.train(X, Y, **EAGER_OPTIONS, ensemble=2).members)


def test_adam_step_of_a_row_equals_the_total_movement_under_dense_adam():
    """One sample in each 4 steps uses the row, with a constant gradient."""
    table = LookupTable(np.zeros((1, 1)), np.zeros((1, 1)))
    parameter, slots = np.zeros((1, 1)), (0, 0)
    for step_number in range(1, 2001):
        hyperparameters = Hyperparameters(0.01, np.float64(step_number), 0.9, 0.99, 1e-12, 0.0)
        weight, delta = np.full((1, 1), float(step_number % 4 == 0)), np.full((1, 1), 0.3)
        gradient = TableGradient(LookupFeatures(np.zeros((1, 1), np.int32), weight), delta)
        table = update_table(np, Adam(), table, gradient, hyperparameters)
        parameter, slots = Adam().update(np, parameter, weight * delta, slots, hyperparameters)
    np.testing.assert_allclose(table.weights, parameter, rtol=0.03)


def test_unused_rows_decay_as_under_adamw():
    row_count = 2 * DECAYED_ROWS_PER_STEP + 5
    table = LookupTable(np.ones((row_count, 2)), np.zeros((row_count, 1)))
    features = LookupFeatures(np.zeros((1, 1), np.int32), np.zeros((1, 1)))
    for step_number in range(1, 7):
        hyperparameters = Hyperparameters(0.1, np.float64(step_number), 0.9, 0.99, 1e-8, 0.5)
        gradient = TableGradient(features, np.ones((1, 2)))
        table = update_table(np, Adam(decoupled=True), table, gradient, hyperparameters)
    np.testing.assert_allclose(table.weights, 0.95**6)


def test_step_size_is_independent_of_the_category_count(monkeypatch):
    sizes = []

    def record_sizes(*arguments):
        program = trace_step(*arguments)
        sizes.extend(np.prod(stage.shape) for stage in program.plan.stages)
        return program

    monkeypatch.setattr(scan, "trace_step", record_sizes)
    model = ann.train(*make_rating_table(20_000, 20_000), **LOOKUP_OPTIONS | {"epochs": 1})
    assert len(model.weights[0]) > 15_000 and max(sizes) < 3000


def test_predictions_match_one_hot_features(model, monkeypatch):
    expected = make_one_hot_model(model).predict_proba(NEW_ROWS)
    np.testing.assert_allclose(model.predict_proba(NEW_ROWS), expected, rtol=1e-10)
    monkeypatch.setattr(row_kernel, "CALLS_BEFORE_COMPILING", 0)
    for row_count in (1, 40):
        actual = model.predict_proba(NEW_ROWS[:row_count])
        np.testing.assert_allclose(actual, expected[:row_count], rtol=1e-10)
    assert len(row_kernel._caches[model].kernels) == 2


def test_onnx_matches_the_model(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model.export_onnx(path := tmp_path / "model.onnx")
    rows = NEW_ROWS.fillna("")
    inputs = {name: column.to_numpy() for name, column in rows.items()}
    [actual] = runtime.InferenceSession(path).run(["probabilities"], inputs)
    np.testing.assert_allclose(actual, model.predict_proba(rows), rtol=1e-9)


def test_saved_model_keeps_the_lookup(model, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    assert_identical(ann.load(path).scaling, model.scaling)

    embedding = model.scaling.embedding
    lookup = embedding.lookup._replace(column=embedding.lookup.column + 100)
    scaling = model.scaling._replace(embedding=embedding._replace(lookup=lookup))
    replace(model, scaling=scaling).save(path)
    with pytest.raises(ann.InputError, match="the lookup does not match"):
        ann.load(path)


def test_resume_is_bit_identical(model, tmp_path):
    ann.train(X, Y, **LOOKUP_OPTIONS | {"epochs": 1}, ensemble=2, out=tmp_path, report=False)
    assert_identical(ann.train(X, Y, resume=tmp_path, epochs=2).members, model.members)


def test_table_with_only_a_lookup_column_learns():
    x, y = X[["user"]], X["user"].str[-1].isin(list("01234"))
    options = EAGER_OPTIONS | {"categorical_columns": "user", "hidden": (), "epochs": 15}
    model = ann.train(x, y, **options, learning_rate=0.05)
    assert model.scaling.embedding.lookup and np.mean(model.predict(x) == y) > 0.95


def test_feature_variances_match_one_hot_features(model):
    matrix = model.input_encoder.encode(NEW_ROWS)
    x, one_hot = (
        next(it.iter_forward_caches(matrix)).inputs[0] for it in (model, make_one_hot_model(model))
    )
    actual = compute_feature_variances(x, len(model.weights[0]))
    np.testing.assert_allclose(actual, one_hot.var(axis=0), atol=1e-12)


def test_report_has_the_importance_of_lookup_columns(model, tmp_path):
    model.save_report(path := tmp_path / "report.html", NEW_ROWS, Y[:40])
    assert "Permutation importance" in path.read_text("utf-8")
