"""Optimizers: pure functions that update a parameter from its gradient."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from ann.core.arrays import Array, Namespace

NEWTON_SCHULZ_STEPS, NEWTON_SCHULZ_COEFFICIENTS = 4, (3.4445, -4.775, 2.0315)
MUON_UPDATE_RMS = 0.2  # about that of AdamW, so that they share learning rates (Liu et al., 2025)

type OptimizerSlots = tuple[Array, ...]  # arrays shaped like the parameter, zero at the start


class Hyperparameters(NamedTuple):
    """Scalar inputs of an optimizer. They are arrays, so a change needs no recompilation."""

    learning_rate: Array
    step_number: Array  # counted from 1
    momentum: Array
    beta2: Array
    epsilon: Array
    weight_decay: Array


class Optimizer(Protocol):
    """An optional attribute `for_hidden_weights` is another optimizer, for those matrices."""

    slot_count: ClassVar[int]  # the length of its `OptimizerSlots`
    default_learning_rate: ClassVar[float]

    def update(
        self,
        xp: Namespace,
        parameter: Array,
        gradient: Array,
        slots: OptimizerSlots,
        hyperparameters: Hyperparameters,
    ) -> tuple[Array, OptimizerSlots]:
        """Return the updated `parameter` and `slots`."""


@dataclass(frozen=True)
class GradientDescent(Optimizer):
    slot_count = 0
    default_learning_rate = 0.1

    def update(
        self,
        xp: Namespace,
        parameter: Array,
        gradient: Array,
        slots: OptimizerSlots,
        hyperparameters: Hyperparameters,
    ) -> tuple[Array, OptimizerSlots]:
        gradient = gradient + hyperparameters.weight_decay * parameter
        return parameter - hyperparameters.learning_rate * gradient, ()


@dataclass(frozen=True)
class Momentum(Optimizer):
    """Polyak (1964), or Nesterov's look-ahead in the form of Sutskever et al. (2013)."""

    slot_count = 1
    default_learning_rate = 0.01
    nesterov: bool = False

    def update(
        self,
        xp: Namespace,
        parameter: Array,
        gradient: Array,
        slots: OptimizerSlots,
        hyperparameters: Hyperparameters,
    ) -> tuple[Array, OptimizerSlots]:
        gradient = gradient + hyperparameters.weight_decay * parameter
        descent = hyperparameters.learning_rate * gradient
        velocity = hyperparameters.momentum * slots[0] - descent
        update = hyperparameters.momentum * velocity - descent if self.nesterov else velocity
        return parameter + update, (velocity,)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Kingma and Ba (2015), with the bias corrections folded into the learning rate.

    `decoupled` is AdamW (Loshchilov and Hutter, 2019): decay bypasses the moments.
    """

    slot_count = 2
    default_learning_rate = 0.001
    decoupled: bool = False

    def update(
        self,
        xp: Namespace,
        parameter: Array,
        gradient: Array,
        slots: OptimizerSlots,
        hyperparameters: Hyperparameters,
    ) -> tuple[Array, OptimizerSlots]:
        rate, t, beta1, beta2, epsilon, weight_decay = hyperparameters
        if self.decoupled:
            parameter = parameter * (1 - rate * weight_decay)
        else:
            gradient = gradient + weight_decay * parameter
        m = beta1 * slots[0] + (1 - beta1) * gradient
        v = beta2 * slots[1] + (1 - beta2) * gradient * gradient
        step_size = rate * xp.sqrt(1 - beta2**t) / (1 - beta1**t)
        return parameter - step_size * m / (xp.sqrt(v) + epsilon), (m, v)


@dataclass(frozen=True)
class OrthogonalMomentum(Optimizer):
    """Nesterov momentum whose matrix is orthogonalized, so that weak directions learn as fast."""

    slot_count = Adam.slot_count  # it leaves the second unused
    default_learning_rate = Adam.default_learning_rate

    def update(
        self,
        xp: Namespace,
        parameter: Array,
        gradient: Array,
        slots: OptimizerSlots,
        hyperparameters: Hyperparameters,
    ) -> tuple[Array, OptimizerSlots]:
        rate, momentum = hyperparameters.learning_rate, hyperparameters.momentum
        velocity = momentum * slots[0] + gradient
        direction = orthogonalize(xp, gradient + momentum * velocity)
        step_size = rate * MUON_UPDATE_RMS * math.sqrt(max(parameter.shape))
        parameter = parameter * (1 - rate * hyperparameters.weight_decay)
        return parameter - step_size * direction, (velocity, slots[1])


def orthogonalize(xp: Namespace, matrix: Array) -> Array:
    """Move all but the smallest singular values to about 1, by Newton-Schulz iterations."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x = matrix / (xp.sqrt(xp.sum(matrix * matrix)) + 1e-12)
    is_tall = x.shape[0] >= x.shape[1]
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if is_tall else x @ x.mT  # the smaller one
        polynomial = cubic * gram + quintic * (gram @ gram)
        x = linear * x + (x @ polynomial if is_tall else polynomial @ x)
    return x


@dataclass(frozen=True)
class Muon(Adam):
    """Jordan et al. (2024): `OrthogonalMomentum` for hidden weights, and AdamW for the rest."""

    decoupled: bool = True

    @property
    def for_hidden_weights(self) -> Optimizer:
        return OrthogonalMomentum()


OPTIMIZERS: dict[str, Optimizer] = {
    "sgd": GradientDescent(),
    "momentum": Momentum(),
    "nesterov": Momentum(nesterov=True),
    "adam": Adam(),
    "adamw": Adam(decoupled=True),
    "muon": Muon(),
}
