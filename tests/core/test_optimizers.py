"""Optimizers and schedules, compared with their published definitions in plain floats."""

import math

import numpy as np
import pytest

from ann.core.optimizers import OPTIMIZERS, Hyperparameters
from ann.core.schedules import SCHEDULES, compute_lr_factor

GRADIENTS = [0.5, -1.25, 2.0, 0.125]
LEARNING_RATE, MOMENTUM, BETA2, DECAY = 0.1, 0.8, 0.95, 0.3


def run_momentum(momentum, nesterov=False):
    w, total = 1.0, 0.0
    for gradient in GRADIENTS:
        gradient += DECAY * w
        total = momentum * total + gradient
        w -= LEARNING_RATE * (gradient + momentum * total if nesterov else total)
    return w


def run_adam(decoupled):
    w, m, v = 1.0, 0.0, 0.0
    for t, gradient in enumerate(GRADIENTS, start=1):
        gradient += 0 if decoupled else DECAY * w
        m, v = MOMENTUM * m + (1 - MOMENTUM) * gradient, BETA2 * v + (1 - BETA2) * gradient**2
        unbiased_m, unbiased_v = m / (1 - MOMENTUM**t), v / (1 - BETA2**t)
        w -= LEARNING_RATE * (unbiased_m / math.sqrt(unbiased_v) + (DECAY * w if decoupled else 0))
    return w


EXPECTED = {
    "sgd": run_momentum(0),
    "momentum": run_momentum(MOMENTUM),
    "nesterov": run_momentum(MOMENTUM, nesterov=True),
    "adam": run_adam(decoupled=False),
    "adamw": run_adam(decoupled=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_definition(name):
    optimizer = OPTIMIZERS[name]
    w, slots = np.ones(1), (np.zeros(1),) * optimizer.slot_count
    for step_number, gradient in enumerate(GRADIENTS, start=1):
        hyperparameters = Hyperparameters(LEARNING_RATE, step_number, MOMENTUM, BETA2, 0.0, DECAY)
        w, slots = optimizer.update(np, w, np.array([gradient]), slots, hyperparameters)
    assert w[0] == pytest.approx(EXPECTED["adamw" if name == "muon" else name], rel=1e-12)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedule_warms_up_and_then_never_increases(schedule):
    factors = compute_lr_factor(np, schedule, np.arange(100.0), 100, warmup=0.1)
    assert np.all(np.diff(factors[:11]) > 0)
    assert factors[10] == 1
    assert np.all(np.diff(factors[10:]) <= 0)
    assert factors[-1] > 0


def test_schedule_midpoints_match_definitions():
    halfway = {name: compute_lr_factor(np, name, np.array(50.0), 100, 0) for name in SCHEDULES}
    assert halfway == pytest.approx(
        {"constant": 1, "linear": 0.5, "cosine": 0.5, "exponential": 0.1}
    )
