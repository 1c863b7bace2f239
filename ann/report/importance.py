"""Permutation importance of the input columns."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.core.step import add_trend
from ann.inference.explain.importance import compute_error_increases
from ann.inference.headline import order_metrics
from ann.inference.model import InferenceModel, Predictions
from ann.preprocessing.inputs import FeatureMatrix
from ann.preprocessing.lookup import compute_feature_variances
from ann.report.charts import Bars, Plot, format_number
from ann.report.columns import InputColumn, get_input_columns
from ann.utils.arrays import is_sparse, sample_indices

MAX_PERMUTED_COLUMNS = 50
MIN_ROWS, MAX_ROWS = 200, 2000  # per column
MAX_FLOPS = 6e9  # for all columns: a fraction of a second


def plot_column_importance(predictions: Predictions) -> Iterator[Plot]:
    """Permutation importance (Breiman, 2001), on as many rows as `MAX_FLOPS` allows."""
    model, row_count = predictions.model, len(predictions.row_indices)
    if model.input_encoder.image_stats or is_sparse(predictions.matrix.values) or row_count < 2:
        return
    if predictions.split_name == "training":  # memorized noise would look important
        return
    columns = get_input_columns(model.input_encoder)
    architecture = model.architecture.exclude_unused_rows(model.scaling)
    # Copying and scaling one feature takes about as long as 100 FLOPs of a matmul.
    row_flops = 2 * len(model.members) * architecture.parameter_count + 100 * architecture.widths[0]
    row_budget = int(MAX_FLOPS / row_flops)
    column_count = int(np.clip(row_budget // MIN_ROWS, 1, min(len(columns), MAX_PERMUTED_COLUMNS)))
    sample_size = int(np.clip(row_budget // (column_count + 1), 2, MAX_ROWS))
    # The rows of a small table are repeated, which reduces the variance of the estimate.
    indices = np.resize(sample_indices(row_count, sample_size), sample_size)
    sample, y = predictions.take_inputs(indices), predictions.y[indices]
    selected = _rank_by_variance(model, sample, columns)[:column_count]
    folds = [
        (fold_model, np.isin(indices, held_out))
        for fold_model, held_out in predictions.fold_models or [(model, indices)]
    ]
    metric = _choose_metric(predictions)
    increases = compute_error_increases(
        model,
        partial(_predict_held_out, folds, sample.scale),
        sample.values,
        y,
        metric,
        repeat_count=1,
        column_indices=selected,
    )[0, selected]

    if metric == "accuracy":
        change, notes = "drop in accuracy, in points,", [f"{100 * each:.1f}" for each in increases]
    elif metric == "log_loss":
        change, notes = "increase in log loss", [f"{each:.4f}" for each in increases]
    else:
        change, notes = "increase in RMSE", [format_number(each, 3) for each in increases]
    caption = (
        f"The {change} when a column is permuted across {min(sample_size, row_count):,} "
        f"{predictions.split_name} rows. Correlated columns can mask each other."
    )
    if predictions.split_name == "validation" and model.metrics.get("bagged"):
        caption += " Each row is scored by the members that held it out."
    if column_count < len(columns):
        caption += (
            f" Of {len(columns):,} columns, the {column_count} that contribute "
            "the most variance to the first layer are shown."
        )
    order = np.argsort(np.negative(increases), kind="stable")
    lengths = (np.maximum(increases, 0) / (max(*increases, 0) or 1))[order].tolist()
    chart = Bars([columns[selected[i]].name for i in order], lengths, [notes[i] for i in order])
    yield Plot("Permutation importance", caption, chart)


def _choose_metric(predictions: Predictions) -> str:
    """With a rare class, a column can decide the ranking and yet change no predicted label."""
    model, scores = predictions.model, predictions.metrics
    if model.classes is None:
        return "rmse"
    is_balanced = order_metrics(scores, model.settings)[0] == "accuracy"
    return "accuracy" if is_balanced or scores.get("log_loss") is None else "log_loss"


def _rank_by_variance(
    model: InferenceModel, sample: FeatureMatrix, columns: list[InputColumn]
) -> NDArray[np.intp]:
    """Return the indices of `columns`, by descending variance contributed to the first layer."""
    weights = model.weights[0]
    variances = compute_feature_variances(
        next(model.iter_forward_caches(sample)).inputs[0], len(weights)
    )
    contributions = variances * np.einsum("iu,iu->i", weights, weights)
    if embedding := model.scaling.embedding:
        contributions = np.bincount(embedding.column, contributions, len(embedding.holds_codes))
    totals = np.add.reduceat(contributions, [column.span.start for column in columns])
    return np.argsort(-totals, kind="stable")


def _predict_held_out(
    folds: list[tuple[InferenceModel, NDArray[np.bool_]]],
    scale: float,
    values: NDArray[Any],
    source_indices: NDArray[np.intp],
) -> NDArray[Any]:
    """Each model of `folds` predicts the variants of the sample rows in its mask, in NumPy."""
    logits = np.zeros((len(values), folds[0][0].architecture.widths[-1]))
    for model, is_held_out in folds:
        if len(rows := values[is_held_out[source_indices]]):
            caches = model.iter_forward_caches(FeatureMatrix(rows, scale))
            mean_logits = np.mean([cache.z[-1] for cache in caches], 0)
            mean_logits = add_trend(np, mean_logits, rows * scale, model.scaling)
            logits[is_held_out[source_indices]] = mean_logits
    return logits
