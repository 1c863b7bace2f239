"""Statistics of the training images, which new images are normalized to match."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.data.schema import MAX_PIXEL_VALUE, ImageStats, StrokeStats
from ann.utils.arrays import to_numpy

CORNER_INDICES = ([0, 0, -1, -1], [0, -1, 0, -1])  # (row indices, column indices)
IMAGE_SAMPLE_ROWS = 200


def estimate_stroke_width(foreground: NDArray[Any]) -> Any:
    """Return 2 * area / perimeter for each image. `foreground` is (..., height, width)."""
    padded = np.pad(foreground, [(0, 0)] * (foreground.ndim - 2) + [(1, 1), (1, 1)])
    dy, dx = np.diff(padded, axis=-2)[..., 1:], np.diff(padded, axis=-1)[..., 1:, :]
    perimeter = np.hypot(dy, dx).sum(axis=(-2, -1))
    return 2 * foreground.sum(axis=(-2, -1)) / np.maximum(perimeter, 1e-9)


def compute_image_stats(rows: Any, shape: tuple[int, ...]) -> ImageStats:
    sample = sample_strided_rows(rows)[: max(8, 2**22 // rows.shape[1])]
    sample = np.asarray(to_numpy(sample), np.float64)
    low, high = float(sample.min()), float(sample.max())
    if low >= 0 and 32 < high <= 255:
        low, high = 0.0, 255.0
    elif low >= 0 and high <= 1:
        low, high = 0.0, 1.0
    if shape[2:] not in ((), (1,)) or len(shape) < 2 or not 0 < high - low < np.inf:
        return ImageStats(shape, low, high)
    images = (sample.reshape(-1, *shape[:2]) - low) / (high - low)
    corners = np.median(images[:, *CORNER_INDICES], axis=1)
    background = round(float(np.median(corners)))
    if np.mean(np.abs(corners - background) < 0.15) < 0.9:
        return ImageStats(shape, low, high)
    stroke_stats = _compute_stroke_stats(np.abs(images - background))
    return ImageStats(shape, low, high, background, stroke_stats, refines_strokes=True)


def _compute_stroke_stats(foreground: NDArray[Any]) -> StrokeStats | None:
    foreground = foreground[foreground.max(axis=(1, 2)) > 0.5]
    if len(foreground) < 2:
        return None
    mask = foreground > 0.2
    sizes = np.maximum(_measure_extent(mask.any(axis=1)), _measure_extent(mask.any(axis=2)))
    size, stroke = float(np.median(sizes)), float(np.median(estimate_stroke_width(foreground)))
    is_size_normalized = np.mean(np.abs(sizes - size) <= 0.12 * size) > 0.8
    is_solid = np.quantile(estimate_stroke_width(mask.astype(np.float32)), 0.75) > 0.235 * size
    return StrokeStats(size, round(stroke, 2)) if is_size_normalized and not is_solid else None


def _measure_extent(mask: NDArray[np.bool_]) -> Any:
    return mask.shape[1] - mask.argmax(axis=1) - mask[:, ::-1].argmax(axis=1)


def sample_strided_rows(rows: Any) -> Any:
    """Return a strided sample, since rows are often sorted by class."""
    return rows[:: max(1, len(rows) // IMAGE_SAMPLE_ROWS)]


def convert_foreground_to_rows(foreground: NDArray[Any], image_stats: ImageStats) -> NDArray[Any]:
    """Convert images with foreground 1 and background 0 to uint8 rows of the training polarity."""
    brightness = 1 - foreground if image_stats.background else foreground
    pixels = (MAX_PIXEL_VALUE * brightness).round().astype(np.uint8)
    return pixels.reshape(len(pixels), math.prod(image_stats.shape))


def rescale_pixels(pixels: NDArray[np.uint8], image_stats: ImageStats) -> NDArray[Any]:
    if (image_stats.low, image_stats.high) == (0, MAX_PIXEL_VALUE):
        return pixels
    scale = (image_stats.high - image_stats.low) / MAX_PIXEL_VALUE
    return image_stats.low + pixels.astype(np.float32) * scale
