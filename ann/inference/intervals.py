"""Conformal prediction intervals for regression, from held-out residuals.

A row's score is its residual divided by the size that a small network predicts for it. The interval
holds every target whose score would be below a quantile of the held-out scores.
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.inference.noise_inputs import NoiseInputs, compute_noise_inputs, fit_noise_inputs
from ann.inference.noise_network import (
    FOLD_COUNT,
    NoiseNetworks,
    fit_noise_networks,
    predict_log_scales,
)
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.targets import TargetEncoder, TargetScaler
from ann.utils.errors import InputError

MAX_CALIBRATION_ROWS, MAX_CALIBRATION_SCORES = 10_000, 2**17
ROWS_PER_CHUNK = 4096
MIN_SIZE = 0.01  # relative to the mean, so that exact predictions do not drive a scale to 0
SIDE_QUANTILE = 0.8
SIDE_PRIOR_ROWS = 50
# An out-of-fold residual includes the variance of the few members that predicted it, which the
# whole ensemble averages out. It inflates small residuals the most, so the log scales are spread,
# and all are then reduced by a share of the variance that `_estimate_ensemble_gain` finds.
OUT_OF_FOLD_CONTRAST, ENSEMBLE_GAIN_SHARE, ENSEMBLE_GAIN_ROWS = 1.08, 0.75, 500


class IntervalCalibration(NamedTuple):
    inputs: NoiseInputs
    networks: NoiseNetworks
    is_relative: NDArray[np.bool_]  # (targets,): whether residuals are differences of logarithms
    side_scales: NDArray[np.float64]  # (2, targets): below and above the prediction
    scores: NDArray[np.float32]  # (rows, targets), each column in ascending order


def fit_interval_calibration(
    input_encoder: InputEncoder,
    scaler: TargetScaler,
    matrix: FeatureMatrix,
    row_indices: NDArray[Any],
    logits: NDArray[Any],
    y: NDArray[Any],
    predict_with_all_folds: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
) -> IntervalCalibration | None:
    """Calibrate on held-out rows, with encoded targets `y`. Return None if there are too few.

    If `logits` are out-of-fold, `predict_with_all_folds` gives the model's own, by row index.
    """
    rng = np.random.default_rng(0)
    with np.errstate(over="ignore"):
        predictions = scaler.compute_encoded_values(logits).astype(float)
    usable = np.flatnonzero(np.isfinite(predictions).all(axis=1))  # a run may have diverged
    max_rows = np.clip(MAX_CALIBRATION_SCORES // y.shape[1], 100, MAX_CALIBRATION_ROWS)
    if not (fold_size := min(len(usable), max_rows) // FOLD_COUNT):
        return None
    selected = rng.permutation(usable)[: FOLD_COUNT * fold_size]
    logits, predictions, y = logits[selected], predictions[selected], y[selected]
    is_relative = scaler.has_log_link & (y > 0).all(axis=0) & (predictions > 0).all(axis=0)
    residuals = _compute_residuals(scaler, is_relative, logits, y)

    mean_sizes = np.abs(residuals).mean(axis=0)
    mean_sizes[mean_sizes == 0] = 1
    sizes = np.maximum(np.abs(residuals) / mean_sizes, MIN_SIZE)
    folds = np.arange(len(y)) // fold_size
    inputs, x = fit_noise_inputs(input_encoder, matrix, row_indices[selected], logits, sizes, folds)
    x, sizes = (array.reshape(FOLD_COUNT, fold_size, -1) for array in (x, sizes))
    networks = fit_noise_networks(x, sizes, rng)
    if predict_with_all_folds:
        networks.second_weights[:] *= OUT_OF_FOLD_CONTRAST
    # Each row is scored by the network that did not train on it.
    scales = np.exp(predict_log_scales(networks, x), dtype=float).reshape(y.shape) * mean_sizes
    normalized = residuals / scales
    side_scales = np.column_stack([_fit_side_scales(column) for column in normalized.T])
    scores = np.abs(normalized) / np.where(normalized < 0, *side_scales)
    if predict_with_all_folds:
        span = slice(ENSEMBLE_GAIN_ROWS)
        own_logits = predict_with_all_folds(row_indices[selected[span]])
        in_sample = _compute_residuals(scaler, is_relative, own_logits, y[span])
        scores *= _estimate_ensemble_gain(normalized[span], in_sample / scales[span])
    scores = np.sort(scores, axis=0).astype(np.float32)
    return IntervalCalibration(inputs, networks, is_relative, side_scales * mean_sizes, scores)


def _compute_residuals(
    scaler: TargetScaler, is_relative: NDArray[np.bool_], logits: NDArray[Any], y: NDArray[Any]
) -> NDArray[np.float64]:
    residuals: NDArray[np.float64] = y - scaler.compute_encoded_values(logits).astype(float)
    residuals[:, is_relative] = np.log(y[:, is_relative]) - logits[:, is_relative]
    return residuals


def _estimate_ensemble_gain(
    held_out: NDArray[np.float64], in_sample: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Estimate each target's ratio of the ensemble's error on new rows to the out-of-fold error.

    A held-out residual is the ensemble's error plus the deviation of one fold's members, and an
    in-sample one is that error times a factor, so their correlation is the ratio. The factor varies
    between rows that were memorized, so the estimate has less weight as `in_sample` gets smaller.
    """
    held_out_power, in_sample_power = (
        (each**2).sum(axis=0) + 1e-30 for each in (held_out, in_sample)
    )
    correlations = (held_out * in_sample).sum(axis=0) / np.sqrt(held_out_power * in_sample_power)
    exponents = ENSEMBLE_GAIN_SHARE * np.minimum(in_sample_power / held_out_power, 1)
    ratios = correlations.clip(0.5) ** exponents
    return np.asarray(np.fmin(ratios, 1))


def _fit_side_scales(residuals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the relative sizes of the negative and the positive residuals."""
    sides = [-residuals[residuals < 0], residuals[residuals > 0]]
    if not (min_count := min(map(len, sides))):
        return np.ones(2)
    below, above = (np.quantile(side, SIDE_QUANTILE) for side in sides)
    exponent = min_count / (min_count + SIDE_PRIOR_ROWS)  # few rows give a symmetric interval
    return np.array([1, (above / below) ** exponent])


class IntervalPredictor:
    """Computes intervals of one `coverage`. The constructor raises InputError if it cannot."""

    def __init__(
        self, encoder: TargetEncoder, calibration: IntervalCalibration | None, coverage: Any
    ) -> None:
        if not isinstance(encoder, TargetScaler):
            raise InputError(
                "Prediction intervals need a regression model. For classes, use the probabilities."
            )
        if not calibration:
            raise InputError(
                "This model has no calibration for prediction intervals: it had no validation "
                "rows, or is a checkpoint or from an older version. Train with validation=0.2, "
                "or call model.calibrate_intervals(x, y) with rows that it did not train on."
            )
        self._scaler, self._calibration = encoder, calibration
        score = calibration.scores[_compute_rank(calibration, coverage) - 1]
        self._offsets = calibration.side_scales * score * [[-1], [1]]

    def compute_bounds(
        self, matrix: FeatureMatrix, logits: NDArray[Any], row_indices: NDArray[Any] | None = None
    ) -> NDArray[np.float64]:
        """Return the bounds of `row_indices` (default: all) in target units: (2, rows, targets)."""
        scaler, (inputs, networks, is_relative, *_) = self._scaler, self._calibration
        row_indices = np.arange(len(logits)) if row_indices is None else row_indices
        log_scales = []
        for start in range(0, len(logits), ROWS_PER_CHUNK):
            span = slice(start, start + ROWS_PER_CHUNK)
            x = compute_noise_inputs(inputs, matrix, row_indices[span], logits[span])
            log_scales.append(predict_log_scales(networks, x).mean(axis=0))
        offsets = np.exp(np.concatenate(log_scales), dtype=float) * self._offsets[:, None]
        predictions = scaler.compute_values(np, logits)
        bounds: NDArray[np.float64] = predictions + offsets * scaler.scale
        bounds[..., is_relative] = predictions[:, is_relative] * np.exp(offsets[..., is_relative])
        if scaler.has_log_link:
            return np.maximum(bounds, 0)
        if scaler.is_nonnegative is not None:
            return np.maximum(bounds, np.where(scaler.is_nonnegative, 0, -np.inf))
        return bounds


def get_max_coverage(calibration: IntervalCalibration) -> float:
    """A higher coverage would need a score beyond the largest held-out one."""
    return len(calibration.scores) / (len(calibration.scores) + 1)


def _compute_rank(calibration: IntervalCalibration, coverage: Any) -> int:
    """Return the rank, from 1, of the score that a new row stays within at this `coverage`."""
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise InputError(f"coverage must be between 0 and 1, such as 0.9, not {coverage!r}.")
    row_count, max_coverage = len(calibration.scores), get_max_coverage(calibration)
    if float(coverage) > max_coverage:
        raise InputError(
            f"coverage={coverage} is too high for the {row_count:,} held-out rows that calibrated "
            f"this model. Pass a coverage of at most {math.floor(1e4 * max_coverage) / 1e4}."
        )
    return math.ceil((row_count + 1) * float(coverage) * (1 - 1e-12))  # despite rounding error
