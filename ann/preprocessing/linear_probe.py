"""A linear model on a sample of the training rows, as a cheap proxy for held-out experiments."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.core.losses import RobustLoss
from ann.preprocessing.inputs import FeatureMatrix
from ann.utils.arrays import is_sparse, to_numpy

MAX_PROBE_ROWS, MAX_PROBE_COLUMNS = 4000, 200
REWEIGHTING_STEPS = 25
MIN_RELATIVE_ERROR = 0.01  # of the median error; it bounds the weight of a row


def read_dense_rows(matrix: FeatureMatrix, indices: NDArray[Any]) -> NDArray[np.float64]:
    rows = to_numpy(matrix.values[indices])
    dense: NDArray[np.float64] = (rows.toarray() if is_sparse(rows) else rows).astype(np.float64)
    return dense * matrix.scale


def standardize_columns(x: NDArray[Any]) -> NDArray[np.float64]:
    """A constant column becomes 0."""
    x = x / np.maximum(np.abs(x).max(axis=0), np.finfo(float).tiny)  # the variance may overflow
    standardized: NDArray[np.float64] = (x - x.mean(axis=0)) / np.where(np.ptp(x, 0), x.std(0), 1)
    return standardized


def rank_columns(x: NDArray[Any], y: NDArray[Any]) -> NDArray[np.intp]:
    """Return the indices of the columns of `x` that correlate most with a column of `y`."""
    correlations = np.abs(standardize_columns(x).T @ standardize_columns(y)).max(axis=1)
    return np.argsort(-correlations, kind="stable")[:MAX_PROBE_COLUMNS]


def fit_ridge(x: NDArray[Any], y: NDArray[Any], penalty: float) -> tuple[Any, Any]:
    """Return the weights (columns, targets) and the intercepts (targets,)."""
    x_mean, y_mean = x.mean(axis=0), y.mean(axis=0)
    centred = x - x_mean
    gram = centred.T @ centred + penalty * np.eye(x.shape[1])
    weights = np.linalg.solve(gram, centred.T @ (y - y_mean))
    return weights, y_mean - x_mean @ weights


def fit_robust_ridge(
    x: NDArray[Any], y: NDArray[Any], penalty: float, loss: RobustLoss
) -> tuple[Any, Any]:
    """`fit_ridge` under `loss`, by iteratively reweighted least squares."""
    design = np.hstack([x, np.ones((len(x), 1))])
    regularizer = penalty * np.eye(design.shape[1])
    solutions = []
    for targets in y.T:
        errors = np.quantile(targets, loss.quantile) - targets
        for _ in range(REWEIGHTING_STEPS):
            floor = max(MIN_RELATIVE_ERROR * np.median(abs(errors)), np.finfo(np.float32).eps)
            errors = np.copysign(np.maximum(abs(errors), floor), errors)
            row_weights = loss.compute_slope(np, errors) / errors
            weighted = design.T * (row_weights / row_weights.mean())
            solution = np.linalg.solve(weighted @ design + regularizer, weighted @ targets)
            errors = design @ solution - targets
        solutions.append(solution)
    coefficients = np.column_stack(solutions)
    return coefficients[:-1], coefficients[-1]
