"""Muon against a singular value decomposition, and weight averaging against its closed form."""

import numpy as np
import pytest

from ann.core.averaging import update_average
from ann.core.network import Layer
from ann.core.optimizers import OPTIMIZERS, Hyperparameters, orthogonalize


@pytest.mark.parametrize("shape", [(40, 8), (8, 40), (5, 1)])
def test_orthogonalize_keeps_singular_vectors_and_equalizes_singular_values(shape):
    matrix = np.random.default_rng(0).normal(size=shape) * 1e-3
    u, _, vh = np.linalg.svd(matrix, full_matrices=False)
    core = u.T @ orthogonalize(np, matrix) @ vh.T
    np.testing.assert_allclose(core, np.diag(np.diag(core)), atol=1e-9)
    assert (np.abs(np.diag(core) - 0.95) < 0.3).all()


def test_muon_step_size_does_not_depend_on_gradient_scale():
    gradient, zeros = np.random.default_rng(0).normal(size=(30, 10)), np.zeros((30, 10))
    hyperparameters = Hyperparameters(0.01, 1, 0.9, 0.99, 1e-8, 0)
    update = OPTIMIZERS["muon"].for_hidden_weights.update
    small, large, none = (
        update(np, zeros, scale * gradient, (zeros, zeros), hyperparameters)[0]
        for scale in (1e-3, 1e3, 0)
    )
    np.testing.assert_allclose(small, large, atol=1e-9)
    assert np.sqrt(np.mean(large**2)) == pytest.approx(0.002, rel=0.3) and not none.any()
    assert np.sum(large * gradient) < 0


def test_average_with_fraction_one_half_weights_steps_linearly():
    values = np.random.default_rng(0).normal(size=(9, 3))
    average = [Layer(np.full(3, 7.0), np.zeros(3))]
    for step_number, value in enumerate(values, start=1):
        average = update_average(average, [Layer(value, value)], 0.5, step_number)
    np.testing.assert_allclose(average[0].weights, np.average(values, 0, np.arange(1, 10)))
