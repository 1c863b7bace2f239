"""Loss functions of the last pre-activation `z`, from which they can avoid overflow."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Protocol

from ann.core.activations import Activation, Identity, Sigmoid
from ann.core.arrays import Array, Namespace


class Loss(Protocol):
    """`z` and `targets` are (batch, outputs)."""

    def output(self, xp: Namespace, z: Array) -> Array:
        """Return the network's outputs: (batch, outputs)."""

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        """Return the loss of each row: (batch, 1)."""

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        """Return the derivative of each row's loss with respect to `z`: (batch, outputs)."""


@dataclass(frozen=True)
class Quadratic(Loss):
    """Half the squared distance between the outputs and the targets."""

    activation: Activation

    def output(self, xp: Namespace, z: Array) -> Array:
        return self.activation.value(xp, z)

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        error = self.output(xp, z) - targets
        return 0.5 * xp.sum(error * error, axis=1, keepdims=True)

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        a = self.output(xp, z)
        return (a - targets) * self.activation.derivative(xp, z, a)


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Softmax outputs, scored against targets that sum to 1 in each row."""

    def output(self, xp: Namespace, z: Array) -> Array:
        _, exponentials, total = self._compute_softmax_terms(xp, z)
        return exponentials / total

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        shifted, _, total = self._compute_softmax_terms(xp, z)
        return xp.log(total) - xp.sum(targets * shifted, axis=1, keepdims=True)

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return self.output(xp, z) - targets  # the derivatives of softmax and log cancel

    def _compute_softmax_terms(self, xp: Namespace, z: Array) -> tuple[Array, Array, Array]:
        shifted = z - xp.max(z, axis=1, keepdims=True)
        exponentials = xp.exp(shifted)
        return shifted, exponentials, xp.sum(exponentials, axis=1, keepdims=True)


@dataclass(frozen=True)
class BinaryCrossEntropy(Loss):
    """Each output is its own sigmoid, scored against a target from 0 to 1."""

    def output(self, xp: Namespace, z: Array) -> Array:
        return Sigmoid().value(xp, z)

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return xp.sum(self.compute_elementwise_loss(xp, z, targets), axis=1, keepdims=True)

    def compute_elementwise_loss(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return xp.maximum(z, 0.0) - targets * z + xp.log(1 + xp.exp(-xp.abs(z)))

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return self.output(xp, z) - targets


@dataclass(frozen=True)
class Perceptron(Loss):
    """Threshold outputs (1 if z > 0). Gradient descent on this loss is the perceptron rule."""

    def output(self, xp: Namespace, z: Array) -> Array:
        return xp.astype(z > 0, z.dtype)

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return xp.sum(z * self.delta(xp, z, targets), axis=1, keepdims=True)

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return self.output(xp, z) - targets


def _exp_without_overflow(xp: Namespace, z: Array) -> Array:
    return xp.exp(xp.minimum(z, 0.9 * math.log(xp.finfo(z.dtype).max)))


def _log_targets(xp: Namespace, targets: Array) -> Array:
    """A row of weight 0 may hold a placeholder that has no logarithm."""
    return xp.log(xp.where(targets > 0, targets, 1.0))


@dataclass(frozen=True)
class Poisson(Loss):
    """Half the Poisson deviance, of counts whose mean is exp(z)."""

    def output(self, xp: Namespace, z: Array) -> Array:
        return _exp_without_overflow(xp, z)

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        log_targets = _log_targets(xp, targets)
        return xp.sum(targets * (log_targets - z - 1) + self.output(xp, z), axis=1, keepdims=True)

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return self.output(xp, z) - targets


@dataclass(frozen=True)
class GammaDeviance(Loss):
    """Half the gamma deviance, of positive targets whose mean is exp(z).

    To second order, it is the quadratic loss of log(targets). Unlike that loss, its minimum is at
    the mean of the targets, so predictions sum to the total without a correction.
    """

    def output(self, xp: Namespace, z: Array) -> Array:
        return _exp_without_overflow(xp, z)

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        log_targets = _log_targets(xp, targets)
        return xp.sum(targets * self.output(xp, -z) + z - log_targets - 1, axis=1, keepdims=True)

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return 1 - targets * self.output(xp, -z)


@dataclass(frozen=True)
class RobustLoss(Loss):
    """A loss of the error z - targets whose derivative is bounded, so outliers have little effect.

    With a log link, the error is z - log(targets). A quantile of the logarithms is the logarithm of
    that quantile, so exp(z) needs no correction.
    """

    has_log_link: bool = False
    quantile: float = 0.5  # of the targets, at which the loss is least if they are symmetric

    def output(self, xp: Namespace, z: Array) -> Array:
        return _exp_without_overflow(xp, z) if self.has_log_link else z

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        losses = self.compute_error_loss(xp, self.compute_error(xp, z, targets))
        return xp.sum(losses, axis=1, keepdims=True)

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return self.compute_slope(xp, self.compute_error(xp, z, targets))

    def compute_error(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return z - (_log_targets(xp, targets) if self.has_log_link else targets)

    def compute_error_loss(self, xp: Namespace, error: Array) -> Array:
        """Return the elementwise loss. This default suits one that is linear on each side of 0."""
        return error * self.compute_slope(xp, error)

    @abstractmethod
    def compute_slope(self, xp: Namespace, error: Array) -> Array:
        """Return the derivative of `compute_error_loss`."""


@dataclass(frozen=True)
class Absolute(RobustLoss):
    def compute_slope(self, xp: Namespace, error: Array) -> Array:
        return xp.sign(error)


@dataclass(frozen=True)
class Quantile(RobustLoss):
    """The pinball loss, which is least at the `quantile` of the targets."""

    quantile: float = 0.9

    def compute_slope(self, xp: Namespace, error: Array) -> Array:
        return xp.astype(error > 0, error.dtype) - self.quantile


@dataclass(frozen=True)
class Huber(RobustLoss):
    """Quadratic for errors up to `threshold`, and linear beyond it."""

    threshold: float = 1.0

    def compute_error_loss(self, xp: Namespace, error: Array) -> Array:
        slope = self.compute_slope(xp, error)
        return slope * (error - 0.5 * slope)

    def compute_slope(self, xp: Namespace, error: Array) -> Array:
        return xp.minimum(xp.maximum(error, -self.threshold), self.threshold)


# The first loss of each task is its default.
LOSSES: dict[str, dict[str, Loss]] = {
    "classification": {
        "cross-entropy": CrossEntropy(),
        "binary-cross-entropy": BinaryCrossEntropy(),
        "quadratic": Quadratic(Sigmoid()),
        "perceptron": Perceptron(),
    },
    "regression": {
        "quadratic": Quadratic(Identity()),
        "absolute": Absolute(),
        "huber": Huber(),
        "quantile": Quantile(),
        "poisson": Poisson(),
    },
    "multilabel": {"binary-cross-entropy": BinaryCrossEntropy(), "quadratic": Quadratic(Sigmoid())},
}


def get_loss(
    task: str, name: str, target_transform: str, quantile: float | None, huber_delta: float | None
) -> Loss:
    loss, has_log_link = LOSSES[task][name], target_transform == "log"
    if isinstance(loss, Huber):
        return Huber(has_log_link, threshold=huber_delta or loss.threshold)
    if isinstance(loss, RobustLoss):
        return replace(loss, has_log_link=has_log_link, quantile=quantile or loss.quantile)
    return GammaDeviance() if name == "quadratic" and has_log_link else loss


def _clip_log_loss(xp: Namespace, loss: Array) -> Array:
    """Clip `loss` as if every probability were at least the dtype's machine epsilon."""
    return xp.minimum(loss, -math.log(xp.finfo(loss.dtype).eps))


@dataclass(frozen=True)
class LogLoss(CrossEntropy):
    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return _clip_log_loss(xp, super().value(xp, z, targets))


@dataclass(frozen=True)
class BinaryLogLoss(BinaryCrossEntropy):
    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        losses = _clip_log_loss(xp, self.compute_elementwise_loss(xp, z, targets))
        return xp.sum(losses, axis=1, keepdims=True)


@dataclass(frozen=True)
class SquaredError(Quadratic):
    """As in scikit-learn, `value` is a mean over the outputs, but `delta` is that of the sum."""

    activation: Identity = Identity()

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        return super().value(xp, z, targets) / z.shape[1]
