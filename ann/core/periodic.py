"""Periodic features: cosines of a value's rank in its column.

They are nearly uncorrelated, unlike the piecewise-linear features, so the gates can learn which
frequencies a column needs.
"""

from typing import NamedTuple

from ann.core.arrays import Array, Namespace


class Periodic(NamedTuple):
    low: Array  # (columns,): the scaled value at the first grid point
    grid_factor: Array  # (columns,): grid points per scaled unit
    ranks: Array  # (grid points, columns): from 0 to 1
    amplitude: Array  # (dense features,): 0 for a feature that is not periodic


def compute_ranks(xp: Namespace, scaled: Array, periodic: Periodic) -> Array:
    """(batch, columns) -> (batch, columns), by linear interpolation on the grid."""
    last = periodic.ranks.shape[0] - 1
    position = (scaled - periodic.low) * periodic.grid_factor
    position = xp.where(position > 0, xp.minimum(position, last), 0.0)  # also for NaN
    start = xp.minimum(xp.floor(position), last - 1)
    indices = xp.astype(start, xp.int32)
    below = xp.take_along_axis(periodic.ranks, indices, axis=0)
    above = xp.take_along_axis(periodic.ranks, indices + 1, axis=0)
    return below + (position - start) * (above - below)
