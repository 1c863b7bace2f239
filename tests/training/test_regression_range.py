"""Predictions follow the trend, sign and magnitude of a regression target."""

from dataclasses import replace

import numpy as np
import pytest

import ann
from ann.core.losses import GammaDeviance
from ann.data.disk_array import as_disk_array

FAST = {"ensemble": 2, "epochs": 40}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def linear_model():
    x = np.random.default_rng(0).uniform(0, 10, (300, 1))
    return ann.train(x, 3 * x[:, 0] + 2, **FAST)


@pytest.fixture(scope="module")
def skewed_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3))
    return x, np.exp(2 * x[:, 0] + x[:, 1] + rng.normal(0, 0.1, 2000))


@pytest.fixture(scope="module")
def log_model(skewed_data):
    x, y = skewed_data
    return ann.train(x[:1000], y[:1000], ensemble=2)


@pytest.fixture(scope="module")
def count_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 3))
    return x, rng.poisson(np.exp(1.5 * x[:, 0]))


@pytest.fixture(scope="module")
def count_model(count_data):
    x, y = count_data
    return ann.train(x[:500], y[:500], **FAST)


def test_linear_target_extrapolates_in_batch_and_row_kernel(linear_model):
    x = np.array([[20.0], [100], [-50]])
    for _ in range(40):  # the later calls use the row kernel
        np.testing.assert_allclose(linear_model.predict(x), [62, 302, -148], rtol=0.05)
    assert linear_model.evaluate(x, [62, 302, -148])["rmse"] < 2


def test_trend_changes_no_prediction_within_training_range(linear_model):
    x = np.random.default_rng(0).uniform(0, 10, (300, 1))
    flat = ann.train(x, 3 * x[:, 0] + 2, extrapolate=False, **FAST)
    no_trend = replace(linear_model, scaling=linear_model.scaling._replace(trend=()))
    inner = np.linspace(0.5, 9.5, 50)[:, None]
    np.testing.assert_allclose(linear_model.predict(inner), no_trend.predict(inner), rtol=1e-5)
    assert flat.predict([[100]]) < 150


@pytest.mark.parametrize("function", [np.tanh, np.square, np.sin, np.zeros_like])
def test_nonlinear_or_noise_target_gets_no_trend(rng, function):
    x = rng.uniform(-4, 4, (300, 2))
    y = function(x[:, 0]) + rng.normal(0, 0.1, 300)
    assert not ann.train(x, y, epochs=1, compile=False).scaling.trend


def test_further_training_widens_range(linear_model, rng):
    x = rng.uniform(0, 20, (300, 1))
    model = ann.train(x, 3 * x[:, 0] + 2, start=linear_model, epochs=40)
    np.testing.assert_allclose(model.predict([[5], [15], [40]]), [17, 47, 122], rtol=0.05)


def test_skewed_target_has_small_relative_error_and_right_total(log_model, skewed_data):
    x, y = (array[1000:] for array in skewed_data)
    predicted = log_model.predict(x)
    assert log_model.settings.target_transform == "log"
    assert predicted.min() > 0
    assert np.median(abs(predicted / y - 1)) < 0.15
    assert predicted.sum() == pytest.approx(y.sum(), rel=0.15)


def test_log_transform_predicts_mean_of_noisy_target(rng):
    x = rng.normal(size=(3000, 1))
    y = np.exp(0.5 * x[:, 0] + rng.normal(size=3000))  # the medians sum to 61% of the total
    model = ann.train(x, y, target_transform="log", **FAST)
    assert model.predict(x).sum() == pytest.approx(y.sum(), rel=0.1)


def test_skewed_but_linear_target_is_not_transformed(rng):
    x = rng.lognormal(size=(300, 2))
    model = ann.train(x, x.sum(axis=1), epochs=1, compile=False)
    assert model.settings.target_transform == "none"


def test_log_model_evaluates_zero_targets_in_target_units(log_model, skewed_data):
    x = skewed_data[0][:50]
    expected = np.sqrt(np.mean(log_model.predict(x) ** 2))
    assert log_model.evaluate(x, np.zeros(50))["rmse"] == pytest.approx(expected, rel=1e-5)


def test_streamed_run_resumes_with_its_transform(skewed_data, tmp_path):
    x, y = map(as_disk_array, skewed_data)
    ann.train(x, y, epochs=1, ensemble=1, out=tmp_path, report=False)
    model = ann.train(x, y, resume=tmp_path, epochs=2, target_transform="auto")
    assert (model.settings.target_transform, len(model.history)) == ("log", 2)


def test_gamma_deviance_delta_matches_finite_differences():
    z, targets, step = np.array([[-1.5], [0.3], [2]]), np.array([[0.1], [4], [2]]), 1e-6
    loss = GammaDeviance()
    expected = (loss.value(np, z + step, targets) - loss.value(np, z - step, targets)) / (2 * step)
    np.testing.assert_allclose(loss.delta(np, z, targets), expected, rtol=1e-6)


def test_counts_are_not_negative(count_model, count_data):
    assert count_model.predict(count_data[0][500:]).min() >= 0


def test_further_training_on_negative_targets_removes_bound(count_model, count_data):
    x = count_data[0]
    model = ann.train(x, 5 * x[:, 0], start=count_model, epochs=10)
    assert model.predict(x).min() < -5


def test_poisson_loss_predicts_positive_counts_with_right_total(count_data):
    x, y = count_data
    predicted = ann.Regressor(loss="poisson", **FAST).fit(x[:500], y[:500]).predict(x[500:])
    assert predicted.min() > 0
    assert predicted.sum() == pytest.approx(y[500:].sum(), rel=0.15)


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_extreme_target_scale(rng, scale):
    x = rng.normal(size=(200, 1))
    model = ann.train(x, scale * (x[:, 0] + 5), **FAST)
    assert model.predict([[0]])[0] / scale == pytest.approx(5, rel=0.01)
    assert 0 < model.metrics["validation"]["rmse"] / scale < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "poisson"}, "needs targets of at least 0, but y has -1"),
        ({"target_transform": "log"}, "needs positive targets, but y has -1"),
        ({"target_transform": "log", "task": "classification"}, "is for regression"),
    ],
)
def test_invalid_transform_names_cause(options, message):
    with pytest.raises(ValueError, match=message):
        ann.train(np.eye(4), [-1, 0, 1, 2], **options)


@pytest.mark.parametrize("model_name", ["linear_model", "log_model", "count_model"])
def test_saved_and_exported_models_agree(request, model_name, rng, tmp_path):
    model = request.getfixturevalue(model_name)
    x = rng.normal(0, 5, (50, model.input_encoder.feature_count)).astype(np.float32)
    model.save(tmp_path / "model.safetensors")
    expected = model.predict(x)
    np.testing.assert_allclose(ann.load(tmp_path).predict(x), expected, rtol=1e-4, atol=1e-4)
    runtime = pytest.importorskip("onnxruntime")
    model.export_onnx(tmp_path / "model.onnx")
    [actual] = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
