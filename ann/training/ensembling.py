"""Weight the variants of an ensemble on their validation logits.

The members are ordered fold by fold, so those of variant `v` are `members[v::variant_count]`.
"""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.core.network import Layer
from ann.training.calibration import apply_temperature

WEIGHT_UNITS = 20  # or the next multiple of the variant count
MIN_RELATIVE_WEIGHT = 0.3  # of an equal weight, if no variant may be dropped


def fit_variant_weights(
    logits: NDArray[Any], compute_error: Callable[[NDArray[Any]], float], may_drop: bool
) -> list[float]:
    """Return the weights of `logits` (variants, rows, outputs). They sum to 1.

    From equal weights, one unit at a time moves between the two variants where that lowers the
    error most. This is greedy selection with replacement (Caruana et al., 2004), with removal.
    """
    variant_count = len(logits)
    equal_units = -(-WEIGHT_UNITS // variant_count)
    min_units = 0 if may_drop else max(1, round(MIN_RELATIVE_WEIGHT * equal_units))
    units = np.full(variant_count, equal_units)
    unit_logits = logits.astype(np.float64) / units.sum()
    blended = np.tensordot(units, unit_logits, 1)
    error = compute_error(blended)
    while True:
        errors = {
            (source, destination): compute_error(
                blended - unit_logits[source] + unit_logits[destination]
            )
            for source, destination in permutations(range(variant_count), 2)
            if units[source] > min_units
        }
        source, destination = move = min(errors, key=errors.__getitem__, default=(0, 0))
        if not errors.get(move, error) < error:
            return list(map(float, units / units.sum()))
        units[[source, destination]] += -1, 1
        blended, error = np.tensordot(units, unit_logits, 1), errors[move]


def apply_variant_weights(
    members: list[list[Layer]], weights: Sequence[float]
) -> list[list[Layer]]:
    """Scale the last layers, so that the mean logits are a weighted mean. Drop weights of 0."""
    kept_count = np.count_nonzero(weights)
    return [
        apply_temperature(layers, 1 / (weight * int(kept_count)))
        for index, layers in enumerate(members)
        if (weight := weights[index % len(weights)])
    ]


def remove_variant_weights(
    members: list[list[Layer]], weights: Sequence[float]
) -> list[list[Layer]]:
    """Invert `apply_variant_weights`, given the weights that are not 0."""
    return [
        apply_temperature(layers, weights[index % len(weights)] * len(weights))
        for index, layers in enumerate(members)
    ]
