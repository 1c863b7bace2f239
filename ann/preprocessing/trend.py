"""Find the input columns along which a regression target extrapolates linearly."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.core.losses import Loss, RobustLoss
from ann.core.scaling import Scaling, scale_inputs
from ann.core.trend import Trend
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.linear_probe import (
    MAX_PROBE_ROWS,
    fit_ridge,
    fit_robust_ridge,
    rank_columns,
    read_dense_rows,
)
from ann.preprocessing.scaling import VALUES_PER_CHUNK
from ann.utils.arrays import FLOAT32_MAX, sample_indices
from ann.utils.formatting import format_list

log = logging.getLogger("ann")

MAX_TESTED_COLUMNS = 16
MIN_DISTINCT_VALUES = 10  # fewer may be category codes
HELD_OUT_FRACTION = 0.2  # at each end of a column
MIN_ERROR_REDUCTION = 0.5  # of the held-out squared error, relative to a flat continuation
MAX_SLOPE_ERROR = 0.15  # of the held-out slope, relative to the fitted one
MIN_TAIL_ROWS = 3
PENALTY = 1e-6


def fit_trend(
    encoder: InputEncoder,
    scaling: Scaling,
    matrix: FeatureMatrix,
    indices: NDArray[Any],
    y: NDArray[Any],
    dtype: str,
    loss: Loss,
) -> Trend | tuple[()]:
    """Test both ends of each column by holding out its extreme rows. `y` aligns with `indices`.

    The range covers that of `scaling.trend`, in which a starting model was trained.
    """
    column_count = encoder.feature_count
    rows_per_chunk = max(1, VALUES_PER_CHUNK // column_count)
    sampled = sample_indices(len(indices), min(MAX_PROBE_ROWS, rows_per_chunk))
    x, y = scale_inputs(np, read_dense_rows(matrix, indices[sampled]), scaling), y[sampled]
    x[:, encoder.text_features] = 0  # so that they rank last
    code_columns = {*encoder.category_counts, *encoder.text_features}
    columns = [index for index in rank_columns(x, y) if index not in code_columns]
    columns = columns[: len(x) // 5]  # so that the linear model is well determined
    x = x[:, columns]
    if isinstance(loss, RobustLoss):
        weights, intercepts = fit_robust_ridge(x, y, PENALTY, loss)
        y = _clip_outliers(y, x @ weights + intercepts)  # the tests below are by least squares
    else:
        weights, _ = fit_ridge(x, y, PENALTY)
    has_trend = np.zeros((2, column_count, y.shape[1]), bool)  # below and above the range
    for index, column in enumerate(columns[:MAX_TESTED_COLUMNS]):
        if len(np.unique(x[:, index])) >= MIN_DISTINCT_VALUES:
            has_trend[:, column] = [_test_upper_tail(sign * x, y, index) for sign in (-1, 1)]
    if not has_trend.any():
        return ()

    slopes = np.zeros(has_trend.shape[1:])
    slopes[columns] = weights
    chunks = np.split(indices, range(rows_per_chunk, len(indices), rows_per_chunk))
    rows = (scale_inputs(np, read_dense_rows(matrix, chunk), scaling) for chunk in chunks)
    extremes = [bound for chunk in rows for bound in (chunk.min(axis=0), chunk.max(axis=0))]
    if scaling.trend:
        extremes += [np.where(abs(each) < FLOAT32_MAX, each, np.nan) for each in scaling.trend[:2]]
    has_low, has_high = has_trend.any(axis=2)
    log.info(
        "Predictions extrapolate linearly beyond the training range of %s. "
        "Set extrapolate to change that.",
        _format_columns(encoder, np.flatnonzero(has_low | has_high)),
    )
    return Trend(
        low=np.where(has_low, np.nanmin(extremes, axis=0), -FLOAT32_MAX).astype(dtype),
        high=np.where(has_high, np.nanmax(extremes, axis=0), FLOAT32_MAX).astype(dtype),
        slopes=(slopes * has_trend.any(axis=0)).astype(dtype),
    )


def _clip_outliers(y: NDArray[Any], fitted: NDArray[Any]) -> NDArray[Any]:
    """Clip the residuals to Tukey's outer fences."""
    low, high = np.quantile(y - fitted, [0.25, 0.75], axis=0)
    return np.asarray(y.clip(fitted + low - 3 * (high - low), fitted + high + 3 * (high - low)))


def _test_upper_tail(x: NDArray[Any], y: NDArray[Any], column: int) -> NDArray[np.bool_]:
    """Return, per target, whether a linear fit of the other rows predicts the column's tail."""
    edge = np.quantile(x[:, column], 1 - HELD_OUT_FRACTION, method="lower")
    is_tail = x[:, column] > edge
    if is_tail.sum() < MIN_TAIL_ROWS:
        return np.zeros(y.shape[1], bool)
    weights, intercepts = fit_ridge(x[~is_tail], y[~is_tail], PENALTY)
    errors = y[is_tail] - x[is_tail] @ weights - intercepts
    trend = (x[is_tail, column, None] - edge) * weights[column]
    # The baseline is flat in every column, so that collinear columns cannot vouch for each other.
    clipped = x[is_tail].clip(x[~is_tail].min(axis=0), x[~is_tail].max(axis=0))
    flat_errors = y[is_tail] - clipped @ weights - intercepts
    linear_error, flat_error = (
        (each**2).sum(axis=0) for each in (flat_errors - trend, flat_errors)
    )
    has_same_slope = abs((errors * trend).sum(axis=0)) < MAX_SLOPE_ERROR * (trend**2).sum(axis=0)
    return np.asarray(has_same_slope & (linear_error < (1 - MIN_ERROR_REDUCTION) * flat_error))


def _format_columns(encoder: InputEncoder, indices: NDArray[np.intp]) -> str:
    if not encoder.table:
        return format_list(f"x[:, {index}]" for index in indices)
    names = [column.name for column in encoder.table.columns for _ in column.output_names]
    return format_list(dict.fromkeys(names[index] for index in indices))
