"""Random image distortion: each image is resampled along its own smooth displacement field.

A field is a random linear combination of fixed basis fields, so a batch of fields is one matmul.
The first basis fields span affine maps, and the rest are Gaussian bumps for elastic distortion.
"""

from typing import NamedTuple

from ann.core.arrays import Array, Namespace
from ann.core.random import sample_uniform

# The maximum displacement of each basis field, as a fraction of half the image's side.
MAX_SHIFT, MAX_SCALE, MAX_X_SHEAR, MAX_Y_SHEAR, MAX_BUMP = 0.06, 0.11, 0.19, 0.11, 0.1
BUMPS_PER_SIDE = 3
STREAMS = (1 << 30, 1 << 31)  # random streams of the two axes; dropout uses 1, 2, ...
SHIFT_STREAMS = (1 << 29, 3 << 29)


class WarpAxis(NamedTuple):
    coordinate: Array  # (features,): each feature's pixel coordinate on this axis
    basis: Array  # (basis fields, features): displacements on this axis, in pixels


class Warp(NamedTuple):
    vertical: WarpAxis
    horizontal: WarpAxis
    channel: Array  # (features,)


def make_warp(xp: Namespace, shape: tuple[int, ...], dtype: object) -> Warp:
    """Return the basis fields for flattened images of `shape`: (height, width[, channels])."""
    height, width, channels = (*shape, 1)[:3]
    index = xp.arange(height * width * channels)
    row, column = index // (width * channels), index // channels % width
    row, column, channel = (xp.astype(array, dtype) for array in (row, column, index % channels))
    v, u = 2 * row / (height - 1) - 1, 2 * column / (width - 1) - 1  # from -1 to 1

    spacing = 2 / BUMPS_PER_SIDE
    centres = [spacing * (i + 0.5) - 1 for i in range(BUMPS_PER_SIDE)]
    bumps = [
        MAX_BUMP * xp.exp(-((u - a) ** 2 + (v - b) ** 2) / spacing**2)
        for a in centres
        for b in centres
    ]
    shift = xp.full_like(u, MAX_SHIFT)
    vertical = xp.stack([shift, MAX_SCALE * v, MAX_Y_SHEAR * u, *bumps]) * (height / 2)
    horizontal = xp.stack([shift, MAX_SCALE * u, MAX_X_SHEAR * v, *bumps]) * (width / 2)
    return Warp(WarpAxis(row, vertical), WarpAxis(column, horizontal), channel)


def distort_images(
    xp: Namespace, images: Array, shape: tuple[int, ...], warp: Warp, seeds: Array, strength: Array
) -> Array:
    """Resample `images` (batch, features) bilinearly, with one field per row of `seeds`."""
    height, width, channels = (*shape, 1)[:3]
    rows, columns = sample_displaced_coordinates(xp, warp, seeds, strength)
    return interpolate_pixels(xp, images, rows, columns, height, width, channels, warp.channel)


def shift_images(
    xp: Namespace, images: Array, shape: tuple[int, ...], seeds: Array, probability: Array
) -> Array:
    """Shift each image by one pixel, with `probability` on each axis."""
    height, width, channel_count = (*shape, 1)[:3]
    index = xp.arange(height * width * channel_count, dtype=probability.dtype)
    source = index
    for stream, size, stride in zip(
        SHIFT_STREAMS, (height, width), (width * channel_count, channel_count), strict=True
    ):
        line = xp.floor((index + 0.5) / stride)
        coordinate = line - size * xp.floor((line + 0.5) / size)
        uniform = sample_uniform(xp, seeds, stream, 1, probability.dtype)
        shift = xp.where(uniform < probability, xp.sign(2 * uniform - probability), 0.0)
        source = source + stride * xp.clip(shift, -coordinate, size - 1 - coordinate)
    return xp.take_along_axis(images, xp.astype(source, xp.int32), axis=1)


def sample_displaced_coordinates(
    xp: Namespace, warp: Warp, seeds: Array, strength: Array
) -> tuple[Array, Array]:
    """Return the row and the column that each feature reads: (batch, features)."""
    return (
        _sample_source_coordinates(xp, warp.vertical, seeds, STREAMS[0], strength),
        _sample_source_coordinates(xp, warp.horizontal, seeds, STREAMS[1], strength),
    )


def interpolate_pixels(
    xp: Namespace,
    images: Array,
    rows: Array,
    columns: Array,
    height: Array,
    width: Array,
    channel_count: int = 1,
    channel: Array = 0,
) -> Array:
    """Read each flattened image bilinearly at its `rows` and `columns`, clamped to its edges."""
    top, y_fraction = _split_coordinate(xp, rows, height)
    left, x_fraction = _split_coordinate(xp, columns, width)

    def interpolate_row(row: Array) -> Array:
        start = xp.astype((row * width + left) * channel_count + channel, xp.int32)
        left_value = xp.take_along_axis(images, start, axis=1)
        right_value = xp.take_along_axis(images, start + channel_count, axis=1)
        return left_value + x_fraction * (right_value - left_value)

    upper = interpolate_row(top)
    return upper + y_fraction * (interpolate_row(top + 1) - upper)


def _sample_source_coordinates(
    xp: Namespace, axis: WarpAxis, seeds: Array, stream: int, strength: Array
) -> Array:
    coefficients = 2 * sample_uniform(xp, seeds, stream, axis.basis.shape[0], axis.basis.dtype) - 1
    return axis.coordinate + (strength * coefficients) @ axis.basis


def _split_coordinate(xp: Namespace, coordinate: Array, size: Array) -> tuple[Array, Array]:
    """Return the integer and fractional parts of `coordinate`, clamped to an axis of `size`."""
    coordinate = xp.minimum(xp.maximum(coordinate, 0.0), size - 1.0)
    pixel = xp.minimum(xp.floor(coordinate), size - 2.0)
    return pixel, coordinate - pixel
