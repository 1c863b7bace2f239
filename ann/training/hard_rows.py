"""Sample hard images more often, because most steps on easy ones have almost no gradient.

A fast probe ranks the rows once, before training. The sampling therefore has no state to save in a
checkpoint or to share between ranks.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.gabor import init_gabor
from ann.data.schema import ImageStats
from ann.training.sources.base import DataSource, EncodedRows
from ann.training.sources.memory import MemorySource
from ann.utils.arrays import sample_indices, to_numpy
from ann.utils.errors import InputError

RANK_SCALE = 0.2  # the extra frequency falls by a factor of e over this fraction of the rows
PROBE_SIDE, MAX_PROBE_UNITS, ROWS_PER_UNIT, RIDGE = 14, 512, 20, 1e-3
ROWS_PER_CHUNK = 500


def check_hard_fraction(
    settings: Settings, image_stats: ImageStats | None, is_streamed: bool
) -> None:
    if settings.task != "classification" or not image_stats or len(image_stats.shape) < 2:
        requirement = "images with one class each"
    elif is_streamed:
        requirement = "training data in memory, but this data is streamed"
    else:
        return
    raise InputError(f"hard_fraction needs {requirement}. Set hard_fraction to 0.")


def add_row_frequencies(
    source: DataSource, image_stats: ImageStats | None, settings: Settings
) -> DataSource:
    """Return `source` with the relative frequency at which each row is sampled."""
    if not (fraction := settings.hard_fraction):
        return source
    assert isinstance(source, MemorySource) and image_stats
    rows = source.rows
    labels = rows.y[:, 0]
    if rows.y.shape[1] > 1:  # with synthetic digits, whose pairs count as one more class
        labels = np.where(np.ptp(rows.y, axis=1), rows.y.argmax(axis=1), rows.y.shape[1])
    margins = _compute_probe_margins(_read_small_images(rows, image_stats.shape), labels)
    # A large negative margin often means a wrong label, which must not be repeated.
    order = np.argsort(np.abs(margins), kind="stable")
    extra = np.empty(rows.row_count)
    extra[order] = np.exp(-np.arange(rows.row_count) / (RANK_SCALE * rows.row_count))
    extra *= np.bincount(labels)[labels] / np.bincount(labels, extra)[labels]  # keep class priors
    return replace(source, rows=replace(rows, frequencies=1 - fraction + fraction * extra))


def _compute_probe_margins(images: NDArray[np.float32], labels: NDArray[Any]) -> NDArray[Any]:
    """Fit ridge regression on Gabor features. Return each row's score minus the best other.

    Every matmul is of small integers, and so is exact. Otherwise, the ranking would depend on the
    BLAS kernel and its thread count.
    """
    unit_count = min(MAX_PROBE_UNITS, math.ceil(len(images) / ROWS_PER_UNIT))
    filters = init_gabor(np, np.random.RandomState(0), images.shape[1:], unit_count).weights
    filters, images = _quantize(filters.astype(np.float32), 127), images.reshape(len(images), -1)
    images = _quantize(images, 127)

    def compute_features(indices: Any) -> NDArray[np.float64]:
        return np.asarray(np.rint(np.sqrt(np.maximum(images[indices] @ filters, 0))), float)

    sample = sample_indices(len(images), ROWS_PER_UNIT * MAX_PROBE_UNITS)
    features, classes = compute_features(sample), np.arange(max(labels.max() + 1, 2))
    gram = features.T @ features
    gram += (RIDGE * gram.diagonal().mean() + 1e-9) * np.eye(unit_count)
    weights = np.linalg.solve(gram, features.T @ (labels[sample, None] == classes))
    weights, margins = _quantize(weights, 2**14), []
    for start in range(0, len(images), ROWS_PER_CHUNK):
        chunk = slice(start, start + ROWS_PER_CHUNK)
        scores = compute_features(chunk) @ weights
        is_label = labels[chunk, None] == classes
        margins.append(scores[is_label] - np.where(is_label, -np.inf, scores).max(axis=1))
    return np.concatenate(margins)


def _quantize(array: NDArray[Any], limit: int) -> NDArray[Any]:
    """Scale `array` in place, and round it to integers within ±`limit`."""
    array *= limit / (max(array.max(), -array.min()) or 1)
    return np.asarray(np.rint(array, out=array))


def _read_small_images(rows: EncodedRows, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return (rows, height, width), summed over the channels and over square blocks."""
    factor = max(1, min(shape[:2]) // PROBE_SIDE)
    height, width = (side // factor for side in shape[:2])
    small = np.zeros((rows.row_count, height, width), np.float32)
    for start in range(0, rows.row_count, ROWS_PER_CHUNK):
        chunk = slice(start, start + ROWS_PER_CHUNK)
        images = to_numpy(rows.matrix.values[rows.row_indices[chunk]])
        images = images.reshape(len(images), *shape[:2], -1)
        for y, x, channel in np.ndindex(factor, factor, images.shape[3]):
            small[chunk] += images[:, y::factor, x::factor, channel][:, :height, :width]
    return small
