"""Permutation importance (Breiman, 2001): the error that shuffling one column adds."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.inference.decisions import compute_scores, decide_labels
from ann.inference.explain.columns import ColumnLayout
from ann.inference.metrics import compute_log_likelihoods
from ann.inference.model import InferenceModel
from ann.preprocessing.targets import TargetScaler
from ann.utils.arrays import is_sparse
from ann.utils.errors import InputError

CELLS_PER_CHUNK = 2**21
# These are means over rows, so a row whose cell keeps its value needs no second prediction.
REGRESSION_METRICS, CLASSIFICATION_METRICS = ("rmse", "mae"), ("log_loss", "accuracy")

# Takes encoded rows, and the index of the row that each is a variant of. Returns their logits.
type Predictor = Callable[[Any, NDArray[np.intp]], NDArray[Any]]


def resolve_importance_metric(model: InferenceModel, metric: str | None) -> str:
    names = REGRESSION_METRICS if model.classes is None else CLASSIFICATION_METRICS
    if metric is not None and metric not in names:
        raise InputError(f"metric must be {' or '.join(names)} for this model, not {metric!r}.")
    return metric or names[0]


def compute_error_increases(
    model: InferenceModel,
    predict: Predictor,
    values: Any,
    y: NDArray[Any],
    metric: str,
    repeat_count: int,
    column_indices: NDArray[np.intp] | None = None,
) -> NDArray[np.float64]:
    """Return (repeats, used columns). A column that is not in `column_indices` gets 0.

    `values` holds encoded rows, as a NumPy or CSR matrix, and `y` their encoded targets.
    """
    layout, rng = ColumnLayout(model.input_encoder), np.random.default_rng(0)
    row_count, feature_count = values.shape
    row_width = 1 + values.nnz // row_count if is_sparse(values) else feature_count
    step = max(1, CELLS_PER_CHUNK // (row_width + model.architecture.widths[-1]))
    errors = _compute_row_errors(model, metric, predict(values, np.arange(row_count)), y)
    sums = np.full((repeat_count, layout.used_count), errors.sum())
    for repeat_sums in sums:
        donors = values[rng.permutation(row_count)]
        differs = values != donors if is_sparse(values) else layout.find_differences(values, donors)
        changes = np.array(differs.nonzero())
        if column_indices is not None:
            changes = changes[:, np.isin(changes[1], column_indices)]
        for start in range(0, changes.shape[1], step):
            rows, columns = changes[:, start : start + step]
            logits = predict(_replace_cells(layout, values, donors, rows, columns), rows)
            increases = _compute_row_errors(model, metric, logits, y[rows]) - errors[rows]
            repeat_sums += np.bincount(columns, increases, layout.used_count)
    exponent = 0.5 if metric == "rmse" else 1
    increases = (sums.clip(0) / row_count) ** exponent - (errors.sum() / row_count) ** exponent
    encoder = model.target_encoder
    return np.asarray(increases * (encoder.scale.max() if isinstance(encoder, TargetScaler) else 1))


def _replace_cells(
    layout: ColumnLayout,
    values: Any,
    donors: Any,
    rows: NDArray[np.intp],
    columns: NDArray[np.intp],
) -> Any:
    """Return `values[rows]`, in each of which one of `columns` is taken from `donors`."""
    if not is_sparse(values):
        return np.where(layout.column_by_feature == columns[:, None], donors[rows], values[rows])
    kept, donated = values[rows], donors[rows]
    kept.data[kept.indices == columns.repeat(np.diff(kept.indptr))] = 0
    donated.data[donated.indices != columns.repeat(np.diff(donated.indptr))] = 0
    return kept + donated


def _compute_row_errors(
    model: InferenceModel, metric: str, logits: NDArray[Any], y: NDArray[Any]
) -> NDArray[Any]:
    """Return the terms whose mean is the metric, its square for RMSE, or 1 - accuracy.

    Residuals are in units of the largest target scale.
    """
    encoder, loss = model.target_encoder, model.architecture.loss
    if isinstance(encoder, TargetScaler):
        unit = encoder.scale.max()  # the square of a scale may overflow
        residuals = (encoder.compute_encoded_values(logits) - y) * (encoder.scale / unit)
        return np.asarray(np.mean(residuals**2 if metric == "rmse" else np.abs(residuals), axis=1))
    is_multilabel = encoder.task == "multilabel"
    if metric == "accuracy":
        labels = decide_labels(loss, logits, is_multilabel, model.decision_threshold)
        return np.asarray(np.any(labels.reshape(y.shape) != y, axis=1), float)
    scores = compute_scores(loss, logits, is_multilabel)
    return np.asarray(-compute_log_likelihoods(scores, y, is_multilabel).mean(axis=1))
