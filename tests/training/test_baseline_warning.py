"""The warning that a model is no better than a constant prediction."""

import numpy as np
import pytest

import ann

WARNING = "no better than a constant"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_well_ranked_rare_class_has_no_warning(rng, caplog):
    x = rng.normal(size=(1000, 3))
    model = ann.train(x, rng.random(1000) < 1 / (1 + np.exp(4 - 1.2 * x[:, 0])))
    assert model.metrics["validation"]["informative"]
    assert WARNING not in caplog.text


def test_nearly_constant_outputs_cause_no_warning(rng, caplog):
    x = rng.normal(size=(300, 2))
    y = np.column_stack([x, 1e-6 * rng.normal(size=(300, 6))])
    model = ann.train(x, y, preset="plain", epochs=100, validation=0.2)
    assert model.metrics["validation"]["r2"] < 0 < model.metrics["validation"]["weighted_r2"]
    assert WARNING not in caplog.text


def test_constant_target_is_named_and_predicted_exactly(rng, caplog):
    x = rng.normal(size=(200, 3))
    model = ann.train(x, np.full(200, 2.5), epochs=1, compile=False)
    assert model.predict(x[:2]).tolist() == [2.5, 2.5]
    assert "The target is constant (2.5)" in caplog.text
    assert WARNING not in caplog.text


@pytest.mark.parametrize("shape", [(600,), (600, 3)])
def test_random_labels_get_warning(rng, caplog, shape):
    ann.train(rng.normal(size=(600, 3)), rng.random(shape) < 0.5, epochs=10)
    assert WARNING in caplog.text
