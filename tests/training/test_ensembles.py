"""Ensembles and sweeps: several members in one run."""

import operator

import numpy as np
import pytest

import ann
from tests.datasets import SMALL_OPTIONS, assert_same_weights, make_blobs
from tests.examples import assert_same_metrics

X, Y = make_blobs(spread=2)
HELD_OUT = make_blobs(seed=1, spread=2)


@pytest.mark.parametrize("compile", [True, False])
def test_ensemble_averages_distinct_members_and_saves_one_file(compile, tmp_path):
    model = ann.train(
        X, Y, **SMALL_OPTIONS, ensemble=3, compile=compile, out=tmp_path, test_data=HELD_OUT
    )
    assert_same_weights(model, ann.train(X, Y, **SMALL_OPTIONS, compile=compile))
    assert len({layers[0].weights.tobytes() for layers in model.members}) == 3

    logits = np.mean([np.maximum(X @ w + b, 0) @ v + c for (w, b), (v, c) in model.members], axis=0)
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(ann.load(tmp_path).predict_proba(X), expected, atol=1e-5)
    assert_same_metrics(model.metrics["test"], model.evaluate(*HELD_OUT))


def test_sweep_matches_single_runs_and_selects_best():
    learning_rates, seeds = (1e-5, 0.01), (3, 4)
    options = SMALL_OPTIONS | {"validation": HELD_OUT, "ensemble": 2}
    model = ann.train(X, Y, **options | {"learning_rate": learning_rates}, seed=seeds)
    single_runs = [
        ann.train(X, Y, **options | {"learning_rate": r}, seed=s)
        for r in learning_rates
        for s in seeds
    ]
    losses = [min(record["validation_loss"] for record in run.history) for run in single_runs]
    sweep, best = model.metrics["sweep"], single_runs[np.argmin(losses)]
    assert [row["validation_loss"] for row in sweep] == losses
    assert [row["chosen"] for row in sweep] == [run is best for run in single_runs]
    assert (model.settings.learning_rate, model.settings.seed) == (0.01, best.settings.seed)
    assert_same_weights(model, best)


def test_sweep_adds_validation_split_and_survives_divergence():
    model = ann.train(X, Y, **SMALL_OPTIONS | {"learning_rate": [1e30, 0.01]})
    assert [row["stopped"] for row in model.metrics["sweep"]] == ["diverged", "epochs"]
    assert model.metrics["validation"]["total"] == 30
    assert model.settings.learning_rate == 0.01


def test_editing_ensemble_weights_raises_and_names_members():
    model = ann.train(X, Y, **SMALL_OPTIONS, compile=False, ensemble=2)
    expected = model.predict_proba(X)
    for edit in (
        lambda: operator.setitem(model.weights, 0, 0),
        lambda: operator.setitem(model.biases[-1], slice(None), 0),
        lambda: operator.setitem(model.weights[0][1], 0, 0),
        lambda: operator.imul(model.weights[0], 2),
        lambda: model.weights[0].fill(0),
    ):
        with pytest.raises(ann.InputError, match=r"model\.members"):
            edit()
    model.weights[0].copy()[:] = 0
    np.testing.assert_array_equal(model.predict_proba(X), expected)
    np.testing.assert_array_equal(X @ model.weights[0], X @ model.members[0][0].weights)
    for layers in model.members:
        layers[-1].weights[:] = layers[-1].biases[:] = 0
    np.testing.assert_allclose(model.predict_proba(X), 1 / 3)
