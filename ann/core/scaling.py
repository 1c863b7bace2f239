"""Input scaling, the first operation of both training and prediction."""

from typing import NamedTuple

from ann.core.arrays import Array, Namespace
from ann.core.embedding import Embedding
from ann.core.moments import MomentGrid
from ann.core.periodic import Periodic
from ann.core.target_statistics import TargetStatistics
from ann.core.trend import Trend

OUTLIER_BOUND = 5


class Scaling(NamedTuple):
    """The per-column map from x to (x - centre) * factor."""

    centre: Array  # (columns,)
    factor: Array  # (columns,)
    embedding: Embedding | tuple[()] = ()  # applied to the scaled columns
    trend: Trend | tuple[()] = ()  # of a regression, in the scaled columns
    statistics: TargetStatistics | tuple[()] = ()  # the first features of the embedding
    periodic: Periodic | tuple[()] = ()  # marks some features of the embedding as cosines
    grid: MomentGrid | tuple[()] = ()  # resamples the scaled images


def scale_inputs(xp: Namespace, x: Array, scaling: Scaling) -> Array:
    return (x - scaling.centre) * scaling.factor


def minmax_scale_rows(xp: Namespace, x: Array) -> Array:
    """Scale each row of `x` from its own minimum and maximum to [0, 1]."""
    row_min = xp.min(x, axis=1, keepdims=True)
    row_range = xp.max(x, axis=1, keepdims=True) - row_min
    return (x - row_min) / xp.where(row_range > 0, row_range, 1.0)


def apply_signed_sqrt(xp: Namespace, x: Array) -> Array:
    """Amplify small values, such as the texture of a dark object."""
    return xp.sign(x) * xp.sqrt(xp.abs(x))


def soft_clip(xp: Namespace, x: Array) -> Array:
    """Map `x` monotonically into ±OUTLIER_BOUND, almost unchanged near 0.

    This is the smooth clipping of Holzmüller et al. (2024).
    """
    x = xp.minimum(xp.maximum(x, -1e6), 1e6)  # so that the square cannot overflow
    return x / xp.sqrt(1 + (x / OUTLIER_BOUND) ** 2)


def make_identity_scaling(xp: Namespace, width: int) -> Scaling:
    return Scaling(xp.zeros(width, dtype=xp.float64), xp.ones(width, dtype=xp.float64))
