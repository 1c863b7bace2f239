"""Fit the scaler of regression targets: their transform, scale and bounds."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.custom import CustomLoss
from ann.core.losses import RobustLoss
from ann.core.scaling import soft_clip
from ann.preprocessing.inputs import FeatureMatrix
from ann.preprocessing.linear_probe import (
    MAX_PROBE_ROWS,
    fit_ridge,
    rank_columns,
    read_dense_rows,
    standardize_columns,
)
from ann.preprocessing.scaling import VALUES_PER_CHUNK
from ann.preprocessing.targets import TargetScaler, convert_to_float_columns
from ann.utils.arrays import sample_indices
from ann.utils.errors import InputError

log = logging.getLogger("ann")

MIN_SKEWNESS = 1.0
WINSORIZED_FRACTION = 0.05  # at each end
MIN_PROBE_ROWS, FOLD_COUNT = 30, 5
MAX_ERROR_RATIO = 0.9  # a network gains less from the logarithm than a linear model does


class ProbeInputs(NamedTuple):
    """The training rows on which the transforms are compared."""

    matrix: FeatureMatrix
    indices: NDArray[Any]
    y: NDArray[Any]  # of all rows of `matrix`, not encoded


def fit_target_scaler(settings: Settings, y: NDArray[Any], inputs: ProbeInputs) -> TargetScaler:
    columns = convert_to_float_columns(y, "y")
    _check_domain(settings, columns)
    is_constant = (columns == columns[0]).all(axis=0)
    if is_constant.all():
        log.warning("The target is constant (%g), so there is nothing to learn.", columns[0, 0])
    if settings.loss == "poisson" or settings.target_transform == "log":
        return _fit_scaler(settings, columns, has_log_link=True)
    if settings.preprocess not in ("auto", "standard", "robust", "sqrt"):
        return TargetScaler(np.zeros(columns.shape[1]), np.ones(columns.shape[1]))
    if settings.target_transform == "none":
        return _fit_scaler(settings, columns, has_log_link=False)
    is_builtin = not isinstance(settings.loss, CustomLoss)  # the probe assumes a built-in loss
    if is_builtin and _is_positive_and_skewed(columns) and _has_lower_error_with_log(inputs):
        log.info("The targets are fitted on a log scale. Set target_transform to change that.")
        return _fit_scaler(settings, columns, has_log_link=True)
    # Repeated zeros show a boundary. Targets that are merely positive may continue below 0.
    is_nonnegative = (columns >= 0).all(axis=0) & ((columns == 0).sum(axis=0) > 1)
    if is_nonnegative.any():
        log.info("Predictions are clipped at 0. Set target_transform to none to change that.")
    scaler = _fit_scaler(settings, columns, has_log_link=False)
    return _set_bounds(scaler, is_nonnegative, is_constant)


def _fit_scaler(
    settings: Settings, columns: NDArray[np.float64], has_log_link: bool
) -> TargetScaler:
    """For a robust loss, a logit of 0 is the best constant, and outliers do not set the scale."""
    scaler, loss = TargetScaler.fit(columns, has_log_link), settings.build_loss()
    if not isinstance(loss, RobustLoss):
        return scaler
    tail = min(WINSORIZED_FRACTION, loss.quantile, 1 - loss.quantile)
    low, centre, high = np.quantile(columns, [tail, loss.quantile, 1 - tail], axis=0)
    if has_log_link:
        return replace(scaler, scale=centre)
    winsorized = TargetScaler.fit(columns.clip(low, high), has_log_link)
    return TargetScaler(centre, np.where(low < high, winsorized.scale, scaler.scale))


def adapt_target_scaler(scaler: TargetScaler, settings: Settings, y: NDArray[Any]) -> TargetScaler:
    """Return a starting model's scaler, without the bounds that the new targets `y` violate."""
    y = y[: settings.limit]
    encoded, columns = scaler.encode(y), convert_to_float_columns(y, "y")
    _check_domain(settings, columns)
    return _set_bounds(
        scaler,
        scaler.is_nonnegative is not None and scaler.is_nonnegative & (columns >= 0).all(axis=0),
        scaler.is_constant is not None and scaler.is_constant & ~encoded.any(axis=0),
    )


def _set_bounds(scaler: TargetScaler, is_nonnegative: Any, is_constant: Any) -> TargetScaler:
    return replace(
        scaler,
        is_nonnegative=is_nonnegative if np.any(is_nonnegative) else None,
        is_constant=is_constant if np.any(is_constant) else None,
    )


def _check_domain(settings: Settings, columns: NDArray[np.float64]) -> None:
    minimum = columns.min()
    if isinstance(settings.loss, CustomLoss):  # only its predictions are on the log scale
        return
    if settings.loss == "poisson" and minimum < 0:
        raise InputError(f"loss='poisson' needs targets of at least 0, but y has {minimum:g}.")
    if settings.loss != "poisson" and settings.target_transform == "log" and minimum <= 0:
        raise InputError(
            f"target_transform='log' needs positive targets, but y has {minimum:g}. "
            "For targets that include 0, set loss to poisson."
        )


def _is_positive_and_skewed(columns: NDArray[np.float64]) -> bool:
    if columns.min() <= 0:
        return False
    return bool(np.all((standardize_columns(columns) ** 3).mean(axis=0) > MIN_SKEWNESS))


def _has_lower_error_with_log(inputs: ProbeInputs) -> bool:
    """Cross-validate linear models of y and of log(y), by their errors in the units of y."""
    matrix, indices, y = inputs
    max_rows = min(MAX_PROBE_ROWS, 1 + 4 * VALUES_PER_CHUNK // matrix.values.shape[1])
    indices = indices[sample_indices(len(indices), max_rows)]
    y = convert_to_float_columns(y[indices], "y")
    is_positive = (y > 0).all(axis=1)  # rows of weight 0 may hold placeholders
    if is_positive.sum() < MIN_PROBE_ROWS:
        return False
    x, y = read_dense_rows(matrix, indices[is_positive]), y[is_positive] / y.max(axis=0)
    x = soft_clip(np, standardize_columns(x[:, rank_columns(x, np.log(y))]))
    folds = np.random.default_rng(0).permutation(len(y)) % FOLD_COUNT
    errors = np.zeros((2, *y.shape))
    for fold in range(FOLD_COUNT):
        is_training = folds != fold
        weights, intercepts = fit_ridge(x[is_training], np.hstack([y, np.log(y)])[is_training], 1)
        linear, logarithms = np.hsplit(x @ weights + intercepts, 2)
        exponentials = np.exp(logarithms)
        # Duan's smearing estimate, which turns a median into a mean.
        exponentials *= (y / exponentials)[is_training].mean(axis=0)
        errors[:, ~is_training] = [(values - y)[~is_training] for values in (linear, exponentials)]
    mae, mse = np.abs(errors).mean(axis=1), (errors**2).mean(axis=1)
    return bool(np.all(mae[1] < MAX_ERROR_RATIO * mae[0]) and np.all(mse[1] < mse[0]))
