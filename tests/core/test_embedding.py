"""Embeddings and gates, compared with their definitions."""

from itertools import pairwise

import array_api_strict
import numpy as np
import pytest
import scipy.stats

from ann.backends import tree_map
from ann.core.embedding import Embedding, embed_columns
from ann.core.gates import GATE_LR_FACTOR, Gate, Gates, update_gated_weights
from ann.core.optimizers import GradientDescent, Hyperparameters
from ann.preprocessing.periodic import append_periodic_features
from ann.preprocessing.scaling import RAMP_HEIGHT, fit_embedding

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("xp", [np, array_api_strict])
def test_numbers_embed_piecewise_linear_and_codes_one_hot(xp):
    raw = np.column_stack([RNG.normal(size=200), RNG.integers(-1, 3, size=200)])
    scaled = raw * 2
    embedding = fit_embedding(scaled, {1: 3}, 4, "float64")
    actual = np.from_dlpack(embed_columns(xp, *tree_map(xp.asarray, (raw, scaled, embedding))))

    edges = [*embedding.low[1:5], embedding.high[4]]
    piecewise_linear = [
        np.interp(scaled[:, 0], ends, [0, 1]) - np.interp(0, ends, [0, 1])
        for ends in pairwise(edges)
    ]
    expected = [
        scaled[:, 0],
        *np.array(piecewise_linear) * RAMP_HEIGHT,
        *(raw[:, 1] == c for c in range(3)),
    ]
    np.testing.assert_allclose(actual, np.column_stack(expected), atol=1e-12)
    np.testing.assert_allclose(np.histogram(scaled[:, 0], edges)[0], 50, atol=2)


def test_sparse_column_bins_nonzeros_and_binary_column_has_no_bins():
    rare = np.where(np.arange(1000) < 950, 0, np.arange(1000.0))
    embedding = fit_embedding(np.column_stack([rare, rare > 0]), {}, 16, "float32")
    assert np.sum(embedding.low >= 950) >= 7
    assert np.sum(embedding.column == 1) == 1


def test_rounding_noise_creates_no_bins():
    waves = np.sin(2 * np.pi * np.arange(700) / 7)[:, None]
    assert fit_embedding(waves, {}, 16, "float64").steepness.max() < 10


def test_gate_and_weight_updates_match_finite_differences():
    column_indices = np.array([0, 0, 0, 1, 2, 2], np.int32)
    factors = [RNG.normal(size=shape) for shape in [(6, 1), (3, 1), (6, 2)]]
    target = RNG.normal(size=(6, 2))

    def estimate_gradient(index):
        def compute_loss(offset):
            feature, column, weights = (f + offset if f is factors[index] else f for f in factors)
            return np.sum((feature * column[column_indices] * weights - target) ** 2) / 2

        shape = factors[index].shape
        offsets = 1e-6 * np.eye(np.prod(shape)).reshape(-1, *shape)
        return np.reshape([(compute_loss(n) - compute_loss(-n)) / 2e-6 for n in offsets], shape)

    zeros, (feature, column, weights) = (np.zeros((6, 1)),) * 2, factors
    gates = Gates(Gate(feature, zeros), Gate(column[column_indices], zeros), weights)
    hyperparameters = Hyperparameters(
        learning_rate=0.001, step_number=1, momentum=0.9, beta2=0.99, epsilon=1e-12, weight_decay=0
    )
    embedding = Embedding(np.zeros(3, bool), column_indices, None, None, None)
    gradient = gates.gated_weights - target
    updated, _ = update_gated_weights(
        np, GradientDescent(), gates, gradient, (), hyperparameters, embedding, GATE_LR_FACTOR, 0.1
    )

    np.testing.assert_allclose(updated.weights, weights - 0.001 * estimate_gradient(2), atol=1e-9)
    np.testing.assert_allclose(updated.feature_gate.slots[0], 0.1 * estimate_gradient(0), atol=1e-7)
    np.testing.assert_allclose(
        updated.column_gate.slots[0], 0.1 * estimate_gradient(1)[column_indices], atol=1e-7
    )
    first_step = 0.001 * GATE_LR_FACTOR * (0.1 * feature + np.sign(estimate_gradient(0)))
    np.testing.assert_allclose(updated.feature_gate.value, feature - first_step, atol=1e-9)


def test_periodic_features_are_cosines_of_the_rank():
    values = np.random.default_rng(0).gamma(3, size=(5000, 1))
    scaled = np.hstack([values > 3, values])
    embedding = fit_embedding(scaled, {}, 4, "float64")
    extended, periodic = append_periodic_features(embedding, scaled, (), 3)
    features = embed_columns(np, scaled, scaled, extended, periodic=periodic)
    ranks, frequencies = scipy.stats.rankdata(values, axis=0) / 5000, np.arange(1, 4)
    expected = np.cos(np.pi * frequencies * ranks) / 2 / np.sqrt(frequencies)
    np.testing.assert_allclose(features[:, -3:], expected, atol=0.01)
    np.testing.assert_array_equal(features[:, :-3], embed_columns(np, scaled, scaled, embedding))
    outliers = np.array([[0, -1e30], [0, 1e30]])
    edges = embed_columns(np, outliers, outliers, extended, periodic=periodic)[:, -3:]
    np.testing.assert_allclose(edges, features[[values.argmin(), values.argmax()], -3:])
