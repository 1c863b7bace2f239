"""The absolute, Huber and quantile losses, with target scaling and extrapolation."""

import numpy as np
import pytest
from scipy.special import huber
from sklearn.metrics import mean_absolute_error, mean_pinball_loss

import ann
from ann.core.losses import get_loss
from ann.inference.metrics import is_at_baseline
from tests.training.sources.test_streaming import make_disk_dataset
from tests.training.sources.windows import shrink_windows

OPTIONS = {"ensemble": 2, "epochs": 25, "hidden": 32, "embedding": 0, "compile": False}
NORMAL_90TH_PERCENTILE = 1.2816


def make_heteroscedastic_data(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, (row_count, 1))
    return x, 1e4 + 300 * x[:, 0] + 100 * (1 + x[:, 0]) * rng.normal(size=row_count)


@pytest.fixture(scope="module")
def quantile_model():
    return ann.train(*make_heteroscedastic_data(3000, 0), quantile=0.9, **OPTIONS)


@pytest.mark.parametrize("transform", ["none", "log"])
def test_loss_values_match_references(transform):
    rng = np.random.default_rng(0)
    z, targets = rng.normal(size=(50, 1)), rng.uniform(0.1, 3, (50, 1))
    y = np.log(targets) if transform == "log" else targets
    for name, expected in {
        "absolute": mean_absolute_error(y, z),
        "quantile": mean_pinball_loss(y, z, alpha=0.2),
        "huber": huber(0.7, z - y).mean(),
    }.items():
        loss = get_loss("regression", name, transform, quantile=0.2, huber_delta=0.7)
        assert loss.value(np, z, targets).mean() == pytest.approx(expected)


def test_quantile_model_covers_quiet_and_noisy_rows(quantile_model):
    x, y = make_heteroscedastic_data(10_000, 1)
    is_covered = y <= quantile_model.predict(x)
    for half in (x[:, 0] < 5, x[:, 0] >= 5):
        assert is_covered[half].mean() == pytest.approx(0.9, abs=0.025)


def test_quantile_metrics_match_references(quantile_model):
    x, y = make_heteroscedastic_data(500, 1)
    metrics, predictions = quantile_model.evaluate(x, y), quantile_model.predict(x)
    assert metrics["pinball_loss"] == pytest.approx(mean_pinball_loss(y, predictions, alpha=0.9))
    assert metrics["coverage"] == np.mean(y <= predictions)
    assert not is_at_baseline(metrics)
    assert is_at_baseline(quantile_model.evaluate(x, y[::-1]))


def test_calibration_removes_excess_coverage_of_dropout():
    x = np.random.default_rng(0).uniform(0, 10, (6000, 1))
    y = 3 * x[:, 0] + np.random.default_rng(1).normal(0, 0.3, 6000)
    options = OPTIONS | {"dropout": 0.2, "ensemble": 1, "validation": 0.4}
    model = ann.train(x[:3000], y[:3000], quantile=0.9, **options)
    assert np.mean(y[3000:] <= model.predict(x[3000:])) == pytest.approx(0.9, abs=0.025)


def test_quantile_model_extrapolates_slope_of_quantile():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (3000, 1))
    y = x[:, 0] * (3 + 0.25 * rng.normal(size=3000))
    near, far = ann.train(x, y, quantile=0.9, **OPTIONS | {"epochs": 1}).predict([[20], [30]])
    assert (far - near) / 10 == pytest.approx(3 + 0.25 * NORMAL_90TH_PERCENTILE, abs=0.05)


@pytest.mark.parametrize(("transform", "quantile"), [("auto", 0.9), ("log", 0.1)])
def test_quantile_is_preserved_on_log_scale(transform, quantile):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 2))
    y = np.exp(8 + x[:, 0] + 0.4 * rng.normal(size=8000))
    model = ann.train(x[:3000], y[:3000], quantile=quantile, target_transform=transform, **OPTIONS)
    assert model.settings.target_transform == "log"
    assert np.mean(y[3000:] <= model.predict(x[3000:])) == pytest.approx(quantile, abs=0.025)


@pytest.mark.parametrize("loss", ["absolute", "huber"])
def test_outliers_do_not_affect_fit_or_trend(loss, get_log_text):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (2000, 1))
    y = 3 * x[:, 0] - 5 + rng.normal(size=2000)
    inputs = np.array([[1.0], [5.0], [9.0], [20.0]])
    expected = ann.train(x, y, loss=loss, **OPTIONS).predict(inputs)
    y[::50] = 1e9
    actual = ann.train(x, y, loss=loss, **OPTIONS).predict(inputs)
    np.testing.assert_allclose(actual, expected, atol=0.5)
    assert actual[-1] - actual[-2] == pytest.approx(3 * 11, rel=0.03)
    assert "no better than a constant" not in get_log_text()


def test_streamed_quantile_model_covers_targets(monkeypatch):
    shrink_windows(monkeypatch)
    x, y = make_heteroscedastic_data(3000, 0)
    model = ann.train(make_disk_dataset(x, y), quantile=0.9, **OPTIONS | {"epochs": 10})
    assert model.metrics["streamed"]
    assert model.evaluate(x, y)["coverage"] == pytest.approx(0.9, abs=0.025)


def test_quantile_is_saved_and_inherited(quantile_model, tmp_path):
    quantile_model.save(tmp_path / "model")
    x, y = make_heteroscedastic_data(300, 2)
    model = ann.train(x, y, start=tmp_path / "model", epochs=1, compile=False)
    assert (model.settings.loss, model.settings.quantile) == ("quantile", 0.9)
    with pytest.raises(ann.InputError, match=r"quantile is 0\.9 in a trained model"):
        ann.train(x, y, start=quantile_model, quantile=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantile": 1}, r"quantile must be a fraction in \(0, 1\)"),
        ({"quantile": 0.9, "loss": "huber"}, "quantile is for loss='quantile'"),
        ({"huber_delta": 2, "loss": "absolute"}, "huber_delta is for loss='huber'"),
        ({"loss": "absolute", "task": "classification"}, "does not support classification"),
    ],
)
def test_invalid_loss_options_raise(options, message):
    with pytest.raises(ann.InputError, match=message):
        ann.train(*make_heteroscedastic_data(50, 0), **options)
