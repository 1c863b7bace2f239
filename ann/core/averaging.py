"""Weight averaging, which removes the noise of a high learning rate at any step of a run."""

from collections.abc import Sequence

from ann.core.arrays import Array
from ann.core.network import Layer


def update_average(
    average: Sequence[Layer], layers: list[Layer], fraction: Array, step_number: Array
) -> list[Layer]:
    """Return a moving average whose time constant is `fraction` of the steps so far.

    This is the polynomial-decay averaging of Shamir and Zhang (2013).
    """
    rate = 1 / (fraction * (step_number - 1) + 1)
    return [
        Layer(*(mean + rate * (value - mean) for mean, value in zip(old, new, strict=True)))
        for old, new in zip(average, layers, strict=True)
    ]
