"""Fit feature scaling and the piecewise-linear embedding on the training rows."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.embedding import Embedding
from ann.core.moments import make_moment_grid
from ann.core.scaling import Scaling, make_identity_scaling
from ann.core.step import transform_inputs
from ann.data.schema import MAX_PIXEL_VALUE
from ann.preprocessing.digit_synthesis import encode_foreground
from ann.preprocessing.input_scale import MIN_8_BIT_PEAK, MIN_IMAGE_COLUMNS
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.lookup import append_lookup_features
from ann.preprocessing.periodic import append_periodic_features
from ann.utils.arrays import FLOAT32_MAX, is_sparse, sample_indices, to_numpy
from ann.utils.errors import InputError

VALUES_PER_CHUNK = 2**20
MIN_QUARTILE_SAMPLE_ROWS = 500
NORMAL_IQR = 1.349  # in standard deviations
# A smaller range counts as constant, since its reciprocal would overflow.
FLOAT32_MIN_RANGE, FLOAT64_MIN_RANGE = 1e-35, 1e-150
MIN_BRIGHT_COLUMN_FRACTION = 2 / 3

RAMP_HEIGHT = 1.0  # output range of each piecewise-linear feature
MIN_BIN_WIDTH = 1e-6  # as a fraction of the column's range


class ColumnStats(NamedTuple):
    low: NDArray[np.float64]
    high: NDArray[np.float64]
    mean: NDArray[np.float64]
    std: NDArray[np.float64]


def fit_scaling(
    settings: Settings,
    encoder: InputEncoder,
    matrix: FeatureMatrix,
    indices: NDArray[Any],
    dropped_features: tuple[int, ...],
) -> tuple[str, Scaling]:
    """Return `preprocess`, which is "robust" if "auto" resolves to that, and the scaling.

    `dropped_features` get the factor 0, so that inputs keep their width.
    """
    if settings.moment_grid:
        return settings.preprocess, _fit_moment_scaling(settings, encoder, matrix)
    if is_sparse(matrix.values):
        preprocess, scaling = settings.preprocess, _fit_sparse_scaling(settings, matrix, indices)
    else:
        preprocess, scaling = _fit_dense_scaling(settings.preprocess, encoder, matrix, indices)
    scaling.factor[list(dropped_features)] = 0
    uses_statistics = settings.target_encoding and not is_sparse(matrix.values)
    has_codes = encoder.category_counts or encoder.text_features
    if settings.embedding or settings.periodic or uses_statistics or has_codes:
        resolved = replace(settings, preprocess=preprocess)
        architecture = resolved.build_architecture(encoder.feature_count, 1)
        scaled = transform_inputs(np, architecture, _sample_rows(matrix, indices), scaling)
        spans = encoder.table.lookup_spans if encoder.table else []
        code_counts = encoder.category_counts | {i: 0 for span in spans for i in span.columns}
        embedding = fit_embedding(scaled, code_counts, settings.embedding, architecture.precision)
        embedding, periodic = append_periodic_features(
            embedding, scaled, code_counts, settings.periodic
        )
        embedding = append_lookup_features(embedding, spans, settings)
        scaling = scaling._replace(embedding=embedding, periodic=periodic)
    return preprocess, scaling


def get_layer_image_shape(encoder: InputEncoder, scaling: Scaling) -> tuple[int, ...] | None:
    """Return the shape of the images that the first layer receives."""
    return scaling.grid.shape if scaling.grid else encoder.image_shape


def are_flattened_images(
    encoder: InputEncoder, matrix: FeatureMatrix, indices: NDArray[Any]
) -> bool:
    """Detect flattened images: many columns with minimum 0, most with a similar maximum."""
    if encoder.feature_count < MIN_IMAGE_COLUMNS or is_sparse(matrix.values):
        return False
    if encoder.table and any(column.kind != "number" for column in encoder.table.columns):
        return False
    sample = _sample_rows(matrix, indices)
    low, high = sample.min(axis=0), sample.max(axis=0)
    starts_at_zero = low.min() == 0 and np.mean(low == 0) > 0.9
    return bool(starts_at_zero and np.mean(high > high.max() / 2) > MIN_BRIGHT_COLUMN_FRACTION)


def _fit_moment_scaling(
    settings: Settings, encoder: InputEncoder, matrix: FeatureMatrix
) -> Scaling:
    if not (stats := encoder.image_stats) or stats.background is None or min(stats.shape[:2]) < 2:
        raise InputError(
            "moment_grid needs greyscale images with a black or white background. Set it to 0."
        )
    grid = make_moment_grid(np, stats.shape, settings.moment_grid, settings.dtype)
    return _fit_foreground_scaling(encoder, matrix)._replace(grid=grid)


def _fit_foreground_scaling(encoder: InputEncoder, matrix: FeatureMatrix) -> Scaling:
    """Scale a black or white background to 0, and the opposite level to 1."""
    levels = np.repeat(np.float32([[0], [1]]), encoder.feature_count, axis=1)
    background, foreground = encode_foreground(levels, encoder, matrix).astype(float) * matrix.scale
    return Scaling(background, 1 / (foreground - background))


def _fit_sparse_scaling(
    settings: Settings, matrix: FeatureMatrix, indices: NDArray[Any]
) -> Scaling:
    if settings.periodic:
        raise InputError(f"periodic={settings.periodic} would make a sparse x dense. Set it to 0.")
    if settings.embedding or settings.preprocess not in ("auto", "none"):
        raise InputError(
            f"embedding={settings.embedding} with preprocess={settings.preprocess!r} would make a "
            "sparse x dense. Set embedding to 0, and preprocess to auto or none."
        )
    identity = make_identity_scaling(np, matrix.values.shape[1])
    if settings.preprocess == "none":
        return identity
    max_abs = abs(matrix.values[indices]).max(axis=0).toarray().ravel().astype(float)
    factor = (max_abs > FLOAT32_MIN_RANGE) / np.maximum(max_abs, FLOAT32_MIN_RANGE)
    return identity._replace(factor=factor)


def _fit_dense_scaling(
    preprocess: str, encoder: InputEncoder, matrix: FeatureMatrix, indices: NDArray[Any]
) -> tuple[str, Scaling]:
    identity = make_identity_scaling(np, encoder.feature_count)
    is_unscaled_uint8 = matrix.values.dtype == np.uint8 and matrix.scale == 1
    # Small values, such as one-hot columns and counts, are already of a size that trains well.
    if preprocess == "none" and is_unscaled_uint8 and matrix.values.max() > MIN_8_BIT_PEAK:
        return preprocess, identity._replace(factor=identity.factor / MAX_PIXEL_VALUE)
    if preprocess == "sqrt" and encoder.image_stats and encoder.image_stats.background is not None:
        return preprocess, _fit_foreground_scaling(encoder, matrix)
    has_images = bool(encoder.image_shape)
    # uint8 pixels that reach 255 are already in [0, 1], and need no pass over the data.
    already_scaled = has_images and matrix.scale * float(matrix.values[indices[:100]].max()) == 1
    if preprocess in ("none", "minmax-row") or (preprocess == "auto" and already_scaled):
        return preprocess, identity

    stats = _compute_column_stats(matrix, indices)
    if preprocess == "sqrt" or (
        preprocess == "auto" and (has_images or are_flattened_images(encoder, matrix, indices))
    ):
        # Standardizing would amplify rarely non-zero pixels, and destroy sparsity.
        max_abs = max(stats.high.max(), -stats.low.min()) or 1
        return preprocess, identity._replace(factor=identity.factor / max_abs)
    min_range = FLOAT64_MIN_RANGE if matrix.values.dtype == np.float64 else FLOAT32_MIN_RANGE
    varies = stats.high - stats.low > min_range
    if preprocess == "standard":
        return preprocess, Scaling(stats.mean, 1 / np.where(varies, stats.std, 1))

    lower, median, upper = np.quantile(_sample_rows(matrix, indices), [0.25, 0.5, 0.75], axis=0)
    spread = np.where(upper - lower > min_range, (upper - lower) / NORMAL_IQR, stats.std)
    spread[(stats.low == 0) & (stats.high == 1)] = 1  # do not amplify a rare binary feature
    # A constant column gets the factor 0, since its weights are untrained.
    return "robust", Scaling(median, varies / np.where(varies, spread, 1))


def _sample_rows(matrix: FeatureMatrix, indices: NDArray[Any]) -> NDArray[np.float64]:
    max_rows = max(MIN_QUARTILE_SAMPLE_ROWS, VALUES_PER_CHUNK // matrix.values.shape[1])
    sampled = indices[sample_indices(len(indices), max_rows)]
    sample: NDArray[np.float64] = to_numpy(matrix.values[sampled]).astype(np.float64)
    return sample * matrix.scale


def _compute_column_stats(matrix: FeatureMatrix, indices: NDArray[Any]) -> ColumnStats:
    """Compute the statistics chunk by chunk, to avoid a copy of the data."""
    rows_per_chunk = max(1, VALUES_PER_CHUNK // matrix.values.shape[1])
    chunks = np.array_split(indices, math.ceil(len(indices) / rows_per_chunk))
    chunk_stats = []
    for chunk in chunks:
        values = to_numpy(matrix.values[chunk]).astype(np.float64)
        chunk_stats.append([values.min(0), values.max(0), values.mean(0), values.std(0)])
    lows, highs, means, stds = np.array(chunk_stats).swapaxes(0, 1) * matrix.scale
    sizes = [len(chunk) for chunk in chunks]
    mean = np.average(means, axis=0, weights=sizes)
    variance = np.average(stds**2 + (means - mean) ** 2, axis=0, weights=sizes)
    return ColumnStats(lows.min(axis=0), highs.max(axis=0), mean, np.sqrt(variance))


def fit_embedding(
    scaled: NDArray[Any], category_counts: dict[int, int], bin_count: int, dtype: str
) -> Embedding:
    """Fit on a sample of scaled rows. `category_counts` is keyed by column index."""
    features: list[tuple[int, float, float, float]] = []
    for column, values in enumerate(scaled.astype(dtype).T):
        if column in category_counts:
            features += [(column, code, code, 0) for code in range(category_counts[column])]
            continue
        features.append((column, -FLOAT32_MAX, FLOAT32_MAX, 1))  # identity feature
        edges = _compute_bin_edges(values, bin_count).tolist()
        features += [
            (column, low, high, min(RAMP_HEIGHT / (high - low), FLOAT32_MAX))
            for low, high in pairwise(edges)
        ]
    # A matmul needs one feature, even if the lookup has all the columns. This one is always 0.
    columns, *numbers = zip(*features or [(0, 0, 1, 0)], strict=True)
    is_categorical = np.isin(np.arange(scaled.shape[1]), list(category_counts))
    return Embedding(is_categorical, np.array(columns, np.int32), *np.array(numbers, dtype))


def _compute_bin_edges(values: NDArray[Any], bin_count: int) -> NDArray[Any]:
    """Return bin edges, at quantiles of the mean of the row rank and the unique-value rank.

    Row quantiles alone would put all non-zero values of a mostly zero column in one bin.
    """
    uniques, counts = np.unique(values, return_counts=True)
    if len(uniques) <= 2 or bin_count < 2:
        return uniques[:0]
    row_rank = (np.cumsum(counts) - counts / 2) / len(values)
    rank = (row_rank + np.arange(len(uniques)) / len(uniques)) / 2
    inner = np.searchsorted(rank, np.arange(1, bin_count) / bin_count).clip(max=len(uniques) - 1)
    edges: NDArray[Any] = uniques[np.unique([0, *inner, len(uniques) - 1])]
    # Drop bins between values that differ only by rounding, such as the sines of dates.
    widths = np.diff(edges.astype(float), prepend=-np.inf)
    return edges.compress(widths > MIN_BIN_WIDTH * widths[1:].sum())
