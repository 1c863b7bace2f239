"""The option `moment_grid`, in training and in each way to predict."""

from functools import cache

import numpy as np
import pytest

import ann
from tests.examples import load_digits
from tests.training.test_synthetic_digits import plan_run

IMAGES, LABELS = load_digits(600)
ROWS = IMAGES.reshape(len(IMAGES), -1)
OPTIONS = {"hidden": 32, "epochs": 6, "synthetic_digits": 0, "device": "cpu", "threads": 1}


@cache
def get_model():
    return ann.train(IMAGES, LABELS, **OPTIONS)


@pytest.mark.parametrize(
    ("labels", "options", "side"),
    [
        (LABELS, {}, 18),
        (LABELS % 2, {}, 0),
        (LABELS % 2, {"moment_grid": 12}, 12),
        (LABELS, {"preprocess": "standard"}, 0),
        (LABELS, {"moment_grid": 0}, 0),
    ],
)
def test_preset_normalizes_only_digits(labels, options, side):
    assert plan_run(IMAGES, labels, **options).architecture.widths[0] == (side**2 or 784)


def test_shifted_images_predict_the_same():
    shifted, has_margin = np.roll(IMAGES, 3, axis=2), ~IMAGES[:, :, -3:].any(axis=(1, 2))
    actual, expected = (get_model().predict_proba(x[has_margin]) for x in (shifted, IMAGES))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_polarity_range_and_compilation_do_not_change_training():
    options = OPTIONS | {"epochs": 1, "hard_fraction": 0}
    expected = ann.train(IMAGES, LABELS, **options).predict_proba(IMAGES)
    inverted = 1 - IMAGES / 127.5
    actual = ann.train(inverted, LABELS, compile=False, **options).predict_proba(inverted)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_row_kernel_and_saved_model_predict_the_same(tmp_path):
    expected = get_model().predict_proba(ROWS[:40])
    get_model().save(tmp_path / "model.safetensors")
    model = ann.load(tmp_path / "model.safetensors")
    actual = np.concatenate([model.predict_proba(row[None]) for row in ROWS[:40]])
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_explanation_adds_up_and_ignores_constant_pixels():
    explanation = np.asarray(get_model().explain(ROWS[:3], background=ROWS[100:108]))
    probabilities = get_model().predict_proba(ROWS[:3]).max(axis=1)
    np.testing.assert_allclose(explanation.sum(axis=1), probabilities, atol=1e-4)
    is_constant = ~ROWS[:108].any(axis=0)
    assert not explanation[:, :-1][:, is_constant].any()
    assert (explanation[:, :-1] * (ROWS[:3] > 128)).sum() > 0.3 * explanation[:, :-1].sum()


def test_start_keeps_the_grid_of_its_model():
    with pytest.raises(ann.InputError, match="moment_grid is 18 in a trained model"):
        ann.train(IMAGES, LABELS, start=get_model(), moment_grid=0)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (IMAGES[:, 14], {"preset": "plain"}, "needs greyscale images"),
        (IMAGES[..., None].repeat(3, axis=3), {}, "needs greyscale images"),
        (IMAGES, {"preprocess": "standard"}, "cannot be combined with preprocess"),
        (IMAGES, {"embedding": 4}, "cannot be combined with embedding"),
    ],
)
def test_explicit_option_rejects_other_data_and_options(x, options, message):
    with pytest.raises(ann.InputError, match=f"moment_grid {message}"):
        ann.train(x, LABELS, moment_grid=18, **options)
