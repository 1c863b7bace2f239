"""Activation functions and their derivatives."""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

from ann.core.arrays import Array, Namespace


class Activation(Protocol):
    init: ClassVar[str] = "xavier"  # its default key in INITIALIZERS

    def value(self, xp: Namespace, z: Array) -> Array:
        """Return the activation `a` of the pre-activation `z`, elementwise."""

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        """Return da/dz elementwise, given both `z` and `a = value(z)`."""


@dataclass(frozen=True)
class Sigmoid(Activation):
    def value(self, xp: Namespace, z: Array) -> Array:
        decay = xp.exp(-xp.abs(z))  # unlike exp(-z), this cannot overflow
        return xp.where(z >= 0, 1.0, decay) / (1 + decay)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return a * (1 - a)


@dataclass(frozen=True)
class Tanh(Activation):
    def value(self, xp: Namespace, z: Array) -> Array:
        return xp.tanh(z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return 1 - a * a


@dataclass(frozen=True)
class Relu(Activation):
    init = "he"

    def value(self, xp: Namespace, z: Array) -> Array:
        return xp.maximum(z, 0.0)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.astype(a > 0, a.dtype)


@dataclass(frozen=True)
class Silu(Activation):
    """z * sigmoid(z), a smooth approximation of relu."""

    init = "he"

    def value(self, xp: Namespace, z: Array) -> Array:
        return z * Sigmoid().value(xp, z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return a + Sigmoid().value(xp, z) * (1 - a)


@dataclass(frozen=True)
class LeakyRelu(Activation):
    init = "he"
    NEGATIVE_SLOPE = 0.01

    def value(self, xp: Namespace, z: Array) -> Array:
        return xp.maximum(z, self.NEGATIVE_SLOPE * z)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.maximum(xp.astype(a > 0, a.dtype), self.NEGATIVE_SLOPE)


@dataclass(frozen=True)
class Gelu(Activation):
    """The tanh form of GELU, computed as z * sigmoid(LINEAR * z + CUBIC * z**3)."""

    init = "he"
    LINEAR = math.sqrt(8 / math.pi)
    CUBIC = 0.044715 * LINEAR
    SATURATION = 8.0  # beyond this |z|, the gate is within 1e-21 of 0 or 1

    def value(self, xp: Namespace, z: Array) -> Array:
        return xp.maximum(z, -self.SATURATION) * self._compute_terms(xp, z)[1]

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        square, gate = self._compute_terms(xp, z)
        return gate + a * (1 - gate) * (self.LINEAR + 3 * self.CUBIC * square)

    def _compute_terms(self, xp: Namespace, z: Array) -> tuple[Array, Array]:
        clipped = xp.minimum(xp.maximum(z, -self.SATURATION), self.SATURATION)
        square = clipped * clipped
        return square, 1 / (1 + xp.exp(clipped * (-self.LINEAR - self.CUBIC * square)))


@dataclass(frozen=True)
class Mish(Activation):
    """z * tanh(softplus(z)). With e = exp(z), the gate is e * (e + 2) / (e * (e + 2) + 2)."""

    init = "he"
    SATURATION = 20.0  # above this z, the gate rounds to 1 in float64

    def value(self, xp: Namespace, z: Array) -> Array:
        return z * self._compute_terms(xp, z)[0]

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return self._compute_terms(xp, z)[1]

    def _compute_terms(self, xp: Namespace, z: Array) -> tuple[Array, Array]:
        """Return the gate and da/dz, which share one exponential and one division."""
        clipped = xp.minimum(z, self.SATURATION)
        e = xp.exp(clipped)
        reciprocal = 1 / (e * (e + 2) + 2)
        ratio = e * reciprocal
        gate = (e + 2) * ratio
        return gate, gate + clipped * ratio * (4 * (e + 1) * reciprocal)


@dataclass(frozen=True)
class Selu(Activation):
    """Klambauer et al. (2017): with LeCun weights, it preserves a mean of 0 and a variance of 1."""

    init = "lecun"
    SCALE = 1.0507009873554805
    NEGATIVE_SCALE = 1.6732632423543772 * SCALE

    def value(self, xp: Namespace, z: Array) -> Array:
        negative = self.NEGATIVE_SCALE * (xp.exp(xp.minimum(z, 0.0)) - 1)
        return self.SCALE * xp.maximum(z, 0.0) + negative

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.where(a > 0, self.SCALE, a + self.NEGATIVE_SCALE)


@dataclass(frozen=True)
class Identity(Activation):
    def value(self, xp: Namespace, z: Array) -> Array:
        return z

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.ones_like(z)


ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": Sigmoid(),
    "tanh": Tanh(),
    "relu": Relu(),
    "leaky-relu": LeakyRelu(),
    "silu": Silu(),
    "gelu": Gelu(),
    "mish": Mish(),
    "selu": Selu(),
    "identity": Identity(),
}
