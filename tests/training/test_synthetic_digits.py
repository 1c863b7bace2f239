"""Synthetic digits: when they are used, what they look like, and that no split holds them."""

import logging

import numpy as np
import pytest

import ann
from ann.data.dataset import Samples
from ann.data.image_stats import compute_image_stats
from ann.data.schema import MNIST_STATS, ImageStats, StrokeStats
from ann.preprocessing.digit_synthesis import synthesize_digits
from tests.datasets import make_plan
from tests.examples import get_digit_model, load_digits

IMAGES, LABELS = load_digits(600)
SHORT_RUN = {"epochs": 2, "hidden": 16, "synthetic_digits": 100, "compile": False}


def plan_run(images=IMAGES, labels=LABELS, **options):
    samples = Samples(images.reshape(len(images), -1), labels)
    return make_plan(ann.Dataset(samples, image_shape=images.shape[1:]), options)


def test_model_of_real_digits_recognizes_each_synthetic_digit():
    digits = np.arange(1000) % 10
    predicted = get_digit_model().predict(
        synthesize_digits(digits, MNIST_STATS, np.random.default_rng(0))
    )
    assert [np.bincount(predicted[digits == d]).argmax() for d in range(10)] == [*range(10)]


@pytest.mark.parametrize(("shape", "size", "stroke"), [((28, 28), 20, 2.3), ((64, 48), 40, 3.0)])
def test_synthetic_digits_match_the_training_stats(shape, size, stroke):
    image_stats = ImageStats(shape, 0, 1, 0, StrokeStats(size, stroke))
    images = synthesize_digits(np.arange(150) % 10, image_stats, np.random.default_rng(0))
    assert compute_image_stats(images, shape).stroke_stats == pytest.approx((size, stroke), rel=0.1)


@pytest.mark.parametrize(
    ("images", "labels"),
    [(IMAGES, LABELS.astype(str)), (IMAGES / 255, LABELS), (1 - IMAGES / 127.5, LABELS)],
)
def test_synthetic_rows_have_the_range_and_polarity_of_the_data(images, labels):
    plan = plan_run(images, labels)
    real, synthetic = np.split(plan.batch_source.get_sample().matrix.values, [len(images)])
    assert len(synthetic) == plan.settings.synthetic_digits > 0
    assert (synthetic.min(), synthetic.max()) == pytest.approx((real.min(), real.max()))
    assert synthetic.mean() == pytest.approx(real.mean(), rel=0.2)


@pytest.mark.parametrize(
    ("images", "labels", "options"),
    [
        (IMAGES, (LABELS + 1) % 10, {}),
        (IMAGES, np.choose(LABELS, [0, 1, 2, 3, 9, 5, 6, 7, 8, 4]), {}),
        (IMAGES.swapaxes(1, 2), LABELS, {}),
        (IMAGES, LABELS % 2, {}),
        (IMAGES, LABELS, {"classes": ("3", "8")}),
        (IMAGES, LABELS, {"synthetic_digits": 0}),
        (IMAGES, LABELS, {"preset": "plain"}),
    ],
)
def test_other_data_and_options_get_nothing_digit_specific(images, labels, options):
    plan = plan_run(images, labels, **options)
    assert plan.batch_source.row_count == plan.train.row_count
    assert not plan.input_encoder.guides_segmentation


def test_run_states_the_synthetic_digits_and_scores_only_real_rows(caplog):
    with caplog.at_level(logging.INFO, "ann"):
        model = ann.train(IMAGES, LABELS, validation=0.25, **SHORT_RUN)
    assert "100 synthetic digits" in caplog.text and "set synthetic_digits to 0" in caplog.text
    assert f"{600 - model.metrics['validation']['total']} training" in caplog.text


def test_synthetic_rows_follow_the_class_weights():
    rows = plan_run(class_weight={"3": 5.0}).batch_source.get_sample()
    targets, weights = rows.y[-800:].argmax(axis=1), rows.weights[-800:]
    np.testing.assert_allclose(weights / weights.min(), np.where(targets == 3, 5, 1))


def test_resumed_run_equals_an_uninterrupted_one(tmp_path):
    options = SHORT_RUN | {"schedule": "constant", "warmup": 0, "validation": 0, "report": False}
    ann.train(IMAGES, LABELS, out=tmp_path, **options | {"epochs": 1})
    resumed = ann.train(IMAGES, LABELS, resume=tmp_path, epochs=2)
    np.testing.assert_array_equal(
        resumed.weights[0], ann.train(IMAGES, LABELS, **options).weights[0]
    )


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [(IMAGES, LABELS % 3, "ten classes 0 to 9"), (IMAGES[:, 14], LABELS, "images of pen strokes")],
)
def test_explicit_option_rejects_other_data(x, labels, message):
    with pytest.raises(ann.InputError, match=f"synthetic_digits needs .*{message}"):
        ann.train(x, labels, **SHORT_RUN)
