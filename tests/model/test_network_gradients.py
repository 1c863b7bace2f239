"""`Network.gradients` on the paths that are specific to NumPy."""

import array_api_strict
import numpy as np
import pytest

import ann
from ann.model import network_gradients
from tests.steps import assert_close


def compute_reference_gradients(network, x, targets):
    layers = network.gradients(*map(array_api_strict.asarray, (x, targets)))
    return [[np.from_dlpack(array) for array in layer] for layer in layers]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_compiled_gradients_follow_edits_of_weights_and_inputs(dtype, monkeypatch):
    monkeypatch.setattr(network_gradients, "CALLS_BEFORE_COMPILING", 1)
    monkeypatch.setattr(network_gradients, "_idle_scans", {})
    rng, network = np.random.default_rng(0), ann.Network([4, 20, 3], "tanh", loss="cross-entropy")
    x = np.asfortranarray(rng.normal(size=(90, 4)), dtype)
    targets = np.eye(3)[rng.integers(3, size=90)]
    results, expected = [], []
    for _ in range(3):
        results.append([list(layer) for layer in network.gradients(x, targets)])
        expected.append(compute_reference_gradients(network, x, targets))
        network.weights[0] *= 0.5
        x += 1
    assert len(network_gradients._idle_scans) == 1
    assert_close(results, expected)


def test_gradient_of_one_sample_matches_reference():
    network, x, targets = ann.Network([4, 5, 3]), np.arange(4.0), np.array([0.0, 1, 0])
    actual = [list(layer) for layer in network.gradients(x, targets)]
    assert_close(actual, compute_reference_gradients(network, x, targets))
