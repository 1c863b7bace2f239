"""The options and accuracy of the preset `auto`."""

from pathlib import Path

import numpy as np
import pytest

import ann
from ann.config.presets import DatasetProfile, make_auto_options
from tests.datasets import make_plan

FASHION_MNIST_DIRECTORY = Path(
    "/usr/share/datasets/fashion-mnist"
)  # Debian's dataset-fashion-mnist


@pytest.fixture(scope="module")
def sample():
    return ann.load_data("sample")


@pytest.fixture(scope="module")
def model(sample):
    return ann.train(sample, device="cpu")


def is_augmented(data, **options):
    return make_plan(data, options).settings.augment


def test_auto_reaches_97_percent_on_sample(model):
    assert model.settings.augment
    assert model.metrics["test"]["accuracy"] > 0.97


def test_confidence_with_label_smoothing_matches_accuracy(model, sample):
    assert model.settings.label_smoothing
    confidence = model.predict_proba(sample.x_test).max(axis=1)
    assert confidence.mean() == pytest.approx(model.metrics["test"]["accuracy"], abs=0.015)


def test_augmentation_requires_image_shape(sample):
    assert is_augmented(sample)
    assert not is_augmented(sample, augment=False)
    assert not is_augmented(ann.Dataset(sample.train))


def test_position_dependent_strokes_are_not_augmented():
    rng = np.random.default_rng(0)
    y, images = rng.integers(10, size=600), np.zeros((600, 28, 28), np.uint8)
    for image, label, left in zip(images, y, rng.integers(10, size=600), strict=True):
        image[4 + 2 * label, left : left + 15] = 255
    settings = ann.train(images, y, epochs=1, compile=False).settings
    assert not (settings.augment or settings.jitter)


@pytest.mark.skipif(not FASHION_MNIST_DIRECTORY.is_dir(), reason="Fashion-MNIST is not installed")
def test_fashion_mnist_gets_jitter_and_no_synthetic_digits():
    settings = make_plan(ann.load_data(FASHION_MNIST_DIRECTORY), {}).settings
    assert (settings.augment, settings.jitter, settings.synthetic_digits) == (False, 0.3, 0)


@pytest.mark.parametrize("amplitude", [0.05, 2])
def test_labels_that_depend_on_single_pixels_are_not_augmented(amplitude):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=400)
    checkerboard = np.indices((64, 64)).sum(axis=0) % 2
    images = rng.random((400, 64, 64)) + amplitude * (checkerboard == y[:, None, None])
    settings = ann.train(images, y, epochs=1, hidden=4, compile=False).settings
    assert not (settings.augment or settings.jitter)


@pytest.mark.parametrize("shape", [(8, 8), (5, 12, 3)])
def test_explicit_augment_supports_any_image_shape(shape):
    y = np.arange(200) % 2
    images = np.random.default_rng(0).random((200, *shape)) + y.reshape(-1, *[1] * len(shape))
    options = {"hidden": 16, "epochs": 40, "preprocess": "standard", "compile": False}
    model = ann.train(images, y, augment=True, **options)
    assert model.evaluate(images, y)["accuracy"] > 0.95
    assert not np.array_equal(model.weights[0], ann.train(images, y, **options).weights[0])


@pytest.mark.parametrize("shape", [None, (28, 28)])
def test_more_rows_get_wider_network_and_fewer_epochs(shape):
    small, large = (
        make_auto_options(DatasetProfile(row_count, 784, "classification", shape))
        for row_count in (300, 300_000)
    )
    assert small["hidden"] < large["hidden"]
    assert small["epochs"] > large["epochs"]


def test_label_smoothing_requires_validation_data(sample):
    assert make_plan(sample, {"validation": 0}, sample.test).settings.label_smoothing
    assert not make_plan(sample, {"validation": 0}).settings.label_smoothing


def test_jitter_and_sqrt_train_alike_in_either_polarity_and_when_compiled():
    y = np.arange(64) % 2
    images = np.pad(np.random.default_rng(0).random((64, 4, 5)), [(0, 0), (1, 1), (1, 1)])
    options = {"preset": "plain", "hidden": 4, "epochs": 3, "preprocess": "sqrt"}
    expected = ann.train(images, y, jitter=0.5, compile=False, **options)
    actual = ann.train(1 - images, y, jitter=0.5, **options)
    np.testing.assert_allclose(actual.weights[0], expected.weights[0], atol=1e-5)
    assert not np.allclose(
        ann.train(images, y, compile=False, **options).weights[0], actual.weights[0]
    )
    z = np.sqrt(images.reshape(64, -1)) @ actual.weights[0] + actual.biases[0]
    np.testing.assert_allclose(actual.hidden_activations(1 - images), z.clip(0), atol=1e-5)


def test_first_layer_rate_scales_only_that_layers_step():
    x, y = np.random.default_rng(0).normal(size=(20, 3)), np.arange(20) % 2
    options = {"preset": "plain", "optimizer": "sgd", "epochs": 1, "compile": False}
    frozen, half, full = (ann.train(x, y, first_layer_rate=r, **options) for r in (0, 0.5, 1))
    assert not np.allclose(frozen.weights[0], full.weights[0])
    np.testing.assert_allclose(2 * half.weights[0], frozen.weights[0] + full.weights[0], atol=1e-6)
    np.testing.assert_array_equal(frozen.weights[1], full.weights[1])
