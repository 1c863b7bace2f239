import array_api_strict
import numpy as np
import pytest

import ann
from ann.core.gabor import init_gabor
from tests.datasets import make_plan
from tests.examples import load_digits


@pytest.mark.parametrize("shape", [(28, 28), (20, 64), (32, 32, 3)])
def test_filters_are_local_and_ignore_the_background_level(shape):
    weights, _ = init_gabor(np, np.random.RandomState(0), shape, 50)
    assert weights.shape == (np.prod(shape), 50)
    np.testing.assert_allclose(weights.sum(axis=0), 0, atol=1e-3)
    energy = np.sort(weights**2, axis=0)
    assert np.all(energy[-len(energy) // 5 :].sum(axis=0) > 0.98 * energy.sum(axis=0))


def test_strict_array_api_gives_the_same_layer():
    strict, expected = (
        init_gabor(xp, np.random.RandomState(0), (16, 20, 3), 5) for xp in (array_api_strict, np)
    )
    np.testing.assert_allclose(np.asarray(strict.weights), expected.weights, atol=1e-12)


def test_filters_beat_random_weights_on_few_images():
    images, labels = load_digits(1000)
    options = {"epochs": 15, "augment": False, "synthetic_digits": 0, "compile": False}
    options["ensemble"] = 3  # reduces the variance
    gabor, he = (
        ann.train(images[:300], labels[:300], init=init, **options).evaluate(
            images[300:], labels[300:]
        )["accuracy"]
        for init in ("gabor", "auto")
    )
    assert gabor > he


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "gabor"),
        ({"activation": ("sigmoid",)}, "auto"),
        ({"optimizer": "sgd"}, "auto"),
        ({"preprocess": "standard"}, "auto"),
        ({"preset": "classic"}, "auto"),
    ],
)
def test_preset_uses_filters_only_with_options_that_suit_them(options, expected):
    assert make_plan(ann.load_data("sample"), options).settings.init == expected


def test_filters_need_images():
    with pytest.raises(ann.InputError, match="init='gabor' needs images"):
        ann.train(np.eye(4), [0, 1, 0, 1], init="gabor")
