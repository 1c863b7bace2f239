import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ann
from tests.report.test_page import get_rows, get_sections

QUICK_OPTIONS = {
    "preset": "plain",
    "preprocess": "auto",
    "hidden": 8,
    "learning_rate": 0.02,
    "epochs": 8,
    "batch_size": 64,
    "compile": False,
    "task": "regression",
}
# None of these is related to the mean, which depends on the column `a`.
NOISE_PATTERNS = {
    "step": lambda x: x.b > 0,
    "both tails": lambda x: x.b.abs() > 0.67,
    "oblique": lambda x: x.b + x.c - x.d > 0,
    "interaction": lambda x: x.b * x.c > 0,
    "periodic": lambda x: np.sin(4 * x.b) > 0,
    "category": lambda x: x.store.str[1:].astype(int) % 2 == 0,
}


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=list("abcd"))
    x["store"] = [f"s{index}" for index in rng.integers(30, size=row_count)]
    return x, rng.normal(size=row_count)


def train_model(make_targets, held_out_count=2000, seed=1, **options):
    """Return a model, and new rows with their targets."""
    training, validation, test = (
        (x, make_targets(x, noise))
        for x, noise in map(make_table, (1500, held_out_count, 4000), (0, seed, 2))
    )
    return ann.train(*training, validation=validation, **QUICK_OPTIONS | options), *test


@cache
def get_step_model():
    return train_model(lambda x, noise: 3 * x.a + np.where(x.b > 0, 1, 0.2) * noise)


def find_covered(model, x, y, coverage=0.9):
    lower, upper = model.predict_interval(x, coverage)
    predictions = model.predict(x)
    assert lower.shape == predictions.shape and np.all(
        (lower <= predictions) & (predictions <= upper)
    )
    return (lower <= np.asarray(y)) & (np.asarray(y) <= upper)


@pytest.mark.parametrize("pattern", NOISE_PATTERNS)
def test_noisy_and_quiet_halves_are_both_covered(pattern):
    is_noisy = NOISE_PATTERNS[pattern]
    model, x, y = train_model(lambda x, noise: 3 * x.a + np.where(is_noisy(x), 1, 0.2) * noise)
    is_covered = find_covered(model, x, y)
    assert 0.87 < is_covered.mean() < 0.93
    assert 0.85 < is_covered[is_noisy(x)].mean() < 0.95
    assert 0.85 < is_covered[~is_noisy(x)].mean() < 0.95


@pytest.mark.parametrize("coverage", [0.05, 0.5, 0.8, 0.99])
def test_any_coverage_is_met(coverage):
    standard_error = np.sqrt(coverage * (1 - coverage) * (1 / 2000 + 1 / 4000))
    actual = find_covered(*get_step_model(), coverage).mean()
    assert actual == pytest.approx(coverage, abs=3 * standard_error)


def test_bagged_ensemble_is_calibrated_on_its_folds():
    (x, noise), (new_x, new_noise) = make_table(3000, 0), make_table(4000, 1)
    options = {
        "ensemble": 4,
        "hidden": 16,
        "embedding": 0,
        "bagging": True,
        "epochs": 10,
        "compile": False,
    }
    model = ann.train(x, x.a + noise, validation=0.25, **options)
    assert model.metrics["bagged"]
    assert 0.87 < find_covered(model, new_x, new_x.a + new_noise).mean() < 0.93


def test_each_target_has_its_own_width():
    def make_targets(x, noise):
        first = x.a + np.where(x.b > 0, 1, 0.2) * noise
        return np.column_stack([first, 1e6 * (x.a + np.where(x.c > 0, 1, 0.2) * noise[::-1])])

    model, x, y = train_model(make_targets)
    is_covered = find_covered(model, x, y)
    for target, is_noisy in enumerate([x.b > 0, x.c > 0]):
        assert 0.85 < is_covered[is_noisy, target].mean() < 0.95
        assert 0.85 < is_covered[~is_noisy, target].mean() < 0.95


def test_log_target_has_a_positive_interval_that_grows_with_the_prediction():
    model, x, y = train_model(
        lambda x, noise: np.exp(x.a + 0.5 * noise),
        target_transform="log",
        schedule="linear",
        epochs=25,
        weight_decay=0.01,
    )
    lower, upper = model.predict_interval(x)
    assert lower.min() > 0
    assert np.median(upper / lower) == pytest.approx(np.exp(1.645), rel=0.1)
    for is_selected in (x.a > 0, x.a <= 0):
        assert 0.87 < find_covered(model, x, y)[is_selected].mean() < 0.93


@pytest.mark.parametrize("loss", ["poisson", "quadratic"])
def test_counts_have_no_negative_bound(loss):
    model, x, y = train_model(
        lambda x, _: np.random.default_rng(0).poisson(np.exp(0.7 * x.a)), loss=loss
    )
    assert model.predict_interval(x)[0].min() == 0
    assert 0.87 < find_covered(model, x, y).mean() < 0.93


def test_skewed_noise_gives_an_asymmetric_interval():
    model, x, _ = train_model(lambda x, noise: x.a + np.exp(0.7 * noise))
    (lower, upper), predictions = model.predict_interval(x), model.predict(x)
    assert np.mean(upper - predictions) > 1.4 * np.mean(predictions - lower)


def test_few_held_out_rows_are_covered_on_average():
    model, x, y = pickle.loads(pickle.dumps(get_step_model()))
    coverages = []
    for indices in np.arange(25 * 24).reshape(25, 24):
        model.calibrate_intervals(x.iloc[indices], y.iloc[indices])
        coverages.append(find_covered(model, x[-500:], y[-500:]).mean())
    assert 0.89 < np.mean(coverages) < 0.95  # the rank 23 of 24 covers 92%
    with pytest.raises(ValueError, match=r"24 held-out rows.*at most 0\.96"):
        model.predict_interval(x, 0.99)
    with pytest.raises(ValueError, match="too few rows"):
        model.calibrate_intervals(x[:3], y[:3])


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_noise_column_is_found_among_many(convert):
    rng = np.random.default_rng(0)
    x = (rng.random((5000, 400)) < 0.02).astype(np.float32)
    x[:, 333] = is_noisy = rng.random(5000) < 0.5
    y = x[:, 0] + np.where(is_noisy, 2, 0.4) * rng.normal(size=5000)
    options = QUICK_OPTIONS | {"epochs": 1, "learning_rate": 0.001, "init": "small"}
    model = ann.train(convert(x[:3000]), y[:3000], validation=0.6, **options)
    is_covered = find_covered(model, convert(x[3000:]), y[3000:])
    assert 0.85 < is_covered[is_noisy[3000:]].mean() < 0.95
    assert 0.85 < is_covered[~is_noisy[3000:]].mean() < 0.95


def test_streamed_data_is_calibrated_and_predicted(load_streamed, tmp_path, monkeypatch):
    monkeypatch.setattr("ann.training.sources.row_store.WINDOW_BYTES", 2**16)
    x, noise = make_table(2000, 0)
    x.assign(y=x.a + noise).to_csv(tmp_path / "data.csv", index=False)
    data = load_streamed(tmp_path / "data.csv", target="y")
    model = ann.train(data, validation=0.2, **QUICK_OPTIONS | {"epochs": 2})
    assert model.metrics["streamed"]
    np.testing.assert_allclose(model.predict_interval(data), model.predict_interval(x), atol=1e-4)
    assert 0.84 < find_covered(model, x, x.a + noise).mean() < 0.96


def test_intervals_survive_saving_and_pickling(tmp_path):
    model, x, _ = get_step_model()
    model.save(tmp_path / "model.safetensors")
    for restored in (ann.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(restored.predict_interval(x), model.predict_interval(x))


def test_report_has_the_measured_coverage(tmp_path):
    model, x, y = get_step_model()
    model.save_report(tmp_path / "report.html", x, y)
    rows = get_rows(get_sections(tmp_path / "report.html")["Prediction intervals"])
    assert ["80%", f"{find_covered(model, x, y, 0.8).mean():.1%}"] in [row[:2] for row in rows]


def test_further_training_does_not_inherit_the_calibration():
    model, x, y = get_step_model()
    continued = ann.train(x, y, start=model, validation=0, epochs=1, compile=False)
    with pytest.raises(ValueError, match=r"no calibration.*validation=0\.2"):
        continued.predict_interval(x)


@pytest.mark.parametrize("coverage", [0, 1, 90, -0.1, float("nan"), "0.9", None])
def test_invalid_coverage_raises(coverage):
    model, x, _ = get_step_model()
    with pytest.raises(ValueError, match="coverage must be between 0 and 1"):
        model.predict_interval(x, coverage)


def test_classifier_raises():
    x, _ = make_table(50, 0)
    model = ann.train(x, x.a > 0, preset="plain", epochs=1, compile=False)
    with pytest.raises(ValueError, match="need a regression model"):
        model.predict_interval(x)
    with pytest.raises(ValueError, match="needs a regression model"):
        model.calibrate_intervals(x, x.a > 0)
