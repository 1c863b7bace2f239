"""Moment normalization (Casey, 1970): resample a symbol to a standard position, slant and size.

It has no learned or fitted value. Model files store only the grid's side, so the constants are part
of the file format.
"""

import math
from typing import NamedTuple

from ann.core.arrays import Array, Namespace
from ann.core.augmentation import interpolate_pixels

# The extent of the grid, in standard deviations of the foreground. The width's is the geometric
# mean of both axes, so that a narrow symbol, such as a 1, stays narrower than the others.
GRID_HEIGHT, GRID_WIDTH = 4.3, 5.5
MIN_VARIANCE = 0.1  # of one pixel


class MomentGrid(NamedTuple):
    monomials: Array  # (pixels, 6): 1, y, x, y², xy and x², from the centre of the image
    height: Array  # (1,): of the image
    width: Array
    rows: Array  # (points,) or, if distorted, (batch, points): from 0 to the grid's side - 1
    columns: Array

    @property
    def shape(self) -> tuple[int, int]:
        side = math.isqrt(self.rows.shape[-1])
        return side, side


def make_moment_grid(xp: Namespace, shape: tuple[int, ...], side: int, dtype: object) -> MomentGrid:
    """Return a grid of `side` x `side` points, for greyscale images of `shape`."""
    height, width = shape[:2]
    pixels, points = xp.arange(height * width, dtype=dtype), xp.arange(side * side, dtype=dtype)
    y, x = pixels // width - (height - 1) / 2, pixels % width - (width - 1) / 2
    return MomentGrid(
        xp.stack([xp.ones_like(y), y, x, y * y, x * y, x * x], axis=1),
        xp.full(1, height, dtype=dtype),
        xp.full(1, width, dtype=dtype),
        points // side,
        points % side,
    )


def normalize_moments(xp: Namespace, images: Array, grid: MomentGrid) -> Array:
    """(batch, pixels) -> (batch, points). The background is 0, also outside the image."""
    images = xp.astype(xp.maximum(images, 0.0), grid.monomials.dtype)
    rows, columns = locate_grid_points(xp, images, grid)
    values = interpolate_pixels(xp, images, rows, columns, grid.height, grid.width)
    y_margin = xp.minimum(rows + 1, grid.height - rows)
    x_margin = xp.minimum(columns + 1, grid.width - columns)
    return values * xp.minimum(xp.maximum(xp.minimum(y_margin, x_margin), 0.0), 1.0)


def locate_grid_points(xp: Namespace, images: Array, grid: MomentGrid) -> tuple[Array, Array]:
    """Return the row and the column, in each image, of each point of the grid."""
    sums = images @ grid.monomials
    mass, *moments = (xp.take(sums, xp.arange(i, i + 1), axis=1) for i in range(6))
    y, x, yy, xy, xx = (moment / (mass + 1e-6) for moment in moments)
    y_variance, covariance = xp.maximum(yy - y * y, 0.0) + MIN_VARIANCE, xy - x * y
    slant = covariance / y_variance
    x_variance = xp.maximum(xx - x * x - slant * covariance, 0.0) + MIN_VARIANCE

    side = grid.shape[0]
    y_step = GRID_HEIGHT / side * xp.sqrt(y_variance)
    x_step = GRID_WIDTH / side * xp.sqrt(xp.sqrt(x_variance * y_variance))
    y_offset = (grid.rows - (side - 1) / 2) * y_step
    x_offset = (grid.columns - (side - 1) / 2) * x_step + slant * y_offset
    return y_offset + (y + (grid.height - 1) / 2), x_offset + (x + (grid.width - 1) / 2)
