"""`partial_fit`, which runs its steps without a `Trainer`."""

import numpy as np
import pytest

import ann
from ann.estimators import stochastic
from tests.datasets import make_blobs

X, Y = make_blobs(230)


def fit_once(x=X, **options):
    mlp = ann.MLPClassifier((7,), batch_size=32, random_state=0, **options)
    return mlp.partial_fit(x, Y, classes=[0, 1, 2])


def test_result_does_not_depend_on_steps_per_call(monkeypatch):
    expected = fit_once(dropout=0.2)
    monkeypatch.setattr(stochastic, "FLOPS_PER_CALL", 1)
    actual = fit_once(dropout=0.2)
    assert actual.loss_ == expected.loss_ != fit_once().loss_
    np.testing.assert_array_equal(actual.coefs_[0], expected.coefs_[0])


def test_interrupt_warns_and_keeps_completed_steps(monkeypatch):
    run = stochastic.StepRunner.run

    def run_then_interrupt(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    expected = fit_once()
    monkeypatch.setattr(stochastic.StepRunner, "run", run_then_interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        actual = fit_once()
    assert actual.n_iter_ == 0
    np.testing.assert_array_equal(actual.coefs_[0], expected.coefs_[0])


def test_divergence_raises():
    with pytest.raises(ValueError, match="non-finite"):
        fit_once(X * 1e20, solver="sgd", learning_rate_init=1e20)
