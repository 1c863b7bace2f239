"""Metrics from logits of shape (rows, outputs)."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.metric_names import METRICS, RANKING_METRICS
from ann.core.losses import Loss
from ann.core.step import encode_one_hot
from ann.inference.decisions import (
    DecisionThreshold,
    compute_class_outputs,
    compute_scores,
    decide_labels,
    tune_threshold,
)
from ann.inference.ranking import compute_ranking_metrics
from ann.inference.score_store import ScoreStore
from ann.preprocessing.targets import LabelEncoder, MultilabelEncoder, TargetEncoder, TargetScaler

MIN_IMPROVEMENT = 0.02  # relative to the error of a constant prediction
LOGITS_PER_BLOCK = 2**20

# Warnings for a split that may overlap the training rows of the `start` model.
LEAKAGE_WARNINGS = {
    "validation": (
        "The starting model may have trained on the validation rows. If so, their score and the "
        "model's confidence are too high. Pass unseen rows as --validation."
    ),
    "test": (
        "The starting model may have trained on the test rows. If so, the test score is too high. "
        "Pass unseen rows as --test-data."
    ),
}


def get_metric_names(encoder: TargetEncoder) -> list[str]:
    """Return the keys of `METRICS` that apply to these targets."""
    names = [name for name, info in METRICS.items() if encoder.task in info.tasks]
    if isinstance(encoder, LabelEncoder) and len(encoder.classes) > 2:
        names.remove("average_precision")
    return names


def compute_metric_error(
    name: str,
    encoder: TargetEncoder,
    loss: Loss,
    logits: NDArray[Any],
    y: NDArray[Any],
    weights: NDArray[Any] | None = None,
    decision_threshold: DecisionThreshold | str | None = None,
) -> float:
    """Return the metric `name` as an error: 0 is perfect, and lower is better. `y` is encoded.

    Where the metric is undefined, as ROC AUC is for rows of one class, this is the log loss.
    """
    accumulator = MetricAccumulator(encoder, loss, None, [name], decision_threshold)
    accumulator.add(logits, y, weights)
    if (value := accumulator.compute_values()[name]) is None:
        return compute_metric_error("log_loss", encoder, loss, logits, y, weights)
    return METRICS[name].convert_to_error(value)


class MetricAccumulator:
    """Accumulate metrics over chunks of rows, in bounded memory.

    The metrics of probabilities are computed only if they are in `names`. A `decision_threshold`
    that names a metric is tuned on the first chunk. `threshold` is the option of that name.
    """

    def __init__(
        self,
        target_encoder: TargetEncoder,
        loss: Loss,
        threshold: float | None,
        names: Collection[str] = (),
        decision_threshold: DecisionThreshold | str | None = None,
    ) -> None:
        self._encoder, self._loss, self._threshold = target_encoder, loss, threshold
        self._names, self._decision_threshold = names, decision_threshold
        self._is_multilabel = isinstance(target_encoder, MultilabelEncoder)
        self._store = ScoreStore() if set(names) & set(RANKING_METRICS) else None
        self._total: float = 0  # the row count, or the sum of the weights
        self._hits: float = 0  # rows that are correct in every output
        self._log_loss_sum = 0.0
        self._sums: Any = 0

    def add(
        self, logits: NDArray[Any], y: NDArray[Any], weights: NDArray[Any] | None = None
    ) -> None:
        """Add a chunk of logits and encoded targets. Either all chunks have `weights`, or none."""
        weights = None if weights is None else np.asarray(weights, float)
        if isinstance(self._encoder, TargetScaler):
            if not self._total:
                self._shift = y[0].astype(float)  # shifting avoids cancellation in the variance
            errors = np.subtract(self._encoder.compute_encoded_values(logits), y, dtype=float)
            shifted = y - self._shift
            terms = (errors**2, np.abs(errors), shifted, shifted**2)
            sums = [_sum_rows(term, weights) for term in terms]
        else:
            sums = self._count_labels(logits, y, weights, len(self._encoder.classes))
            if self._store or "log_loss" in self._names:
                step = max(1, LOGITS_PER_BLOCK // logits.shape[1])
                for span in (slice(start, start + step) for start in range(0, len(y), step)):
                    block_weights = None if weights is None else weights[span]
                    self._add_probabilities(logits[span], y[span], block_weights)
        if self._threshold is not None:
            self._hits += _count_threshold_hits(self._loss, logits, y, self._threshold)
        self._total += len(y) if weights is None else float(weights.sum())
        self._sums = self._sums + np.array(sums)

    def _count_labels(
        self, logits: NDArray[Any], y: NDArray[Any], weights: NDArray[Any] | None, class_count: int
    ) -> list[NDArray[Any]]:
        """Return the true positives, actual positives and predicted positives of each class."""
        threshold = self._decision_threshold
        if isinstance(threshold, str):
            threshold = tune_threshold(threshold, self._loss, logits, y, weights)
            self._decision_threshold = threshold
        predicted = decide_labels(self._loss, logits, self._is_multilabel, threshold)
        if self._is_multilabel:
            actual, predicted = y > 0, predicted > 0
            self._hits += _sum_rows((actual == predicted).all(axis=1), weights).item()
            return [_sum_rows(mask, weights) for mask in (actual & predicted, actual, predicted)]
        is_correct = predicted == y[:, 0]
        correct = np.where(is_correct, predicted, class_count)  # errors: one more bin
        return [
            np.bincount(labels, weights, class_count)[:class_count]
            for labels in (correct, y[:, 0], predicted)
        ]

    def _add_probabilities(
        self, logits: NDArray[Any], y: NDArray[Any], weights: NDArray[Any] | None
    ) -> None:
        scores = compute_scores(self._loss, logits, self._is_multilabel)
        if "log_loss" in self._names:
            log_likelihoods = compute_log_likelihoods(scores, y, self._is_multilabel)
            self._log_loss_sum -= float(_sum_rows(log_likelihoods, weights).mean())
        if self._store and (self._is_multilabel or scores.shape[1] == 2):
            self._store.add(scores[:, -y.shape[1] :], y > 0, weights)
        elif self._store:
            self._store.add(scores, y, weights)

    def compute_values(self) -> dict[str, Any]:
        """Return the scalar metrics. One that is undefined for the rows is None."""
        if isinstance(self._encoder, TargetScaler):
            return _compute_regression_metrics(self._encoder, self._sums / self._total)
        correct, actual, predicted = self._sums
        f1_scores = _compute_f1_scores(self._sums)
        if self._is_multilabel:
            hits = self._hits
            balanced_accuracy = _average_recall(
                np.array([correct, self._total - actual - predicted + correct]),
                np.array([actual, self._total - actual]),
            )
        else:
            hits, f1_scores = correct.sum(), f1_scores[actual + predicted > 0]
            balanced_accuracy = _average_recall(correct, actual)
        values = {
            "accuracy": float(hits / self._total),
            "balanced_accuracy": balanced_accuracy,
            "f1": float(f1_scores.mean()),
        }
        if "log_loss" in self._names:
            values["log_loss"] = self._log_loss_sum / self._total
        return values | (_average_ranking_metrics(self._store, self._names) if self._store else {})

    def compute_metrics(self) -> dict[str, Any]:
        """Return the scalar metrics and the counts, as in metrics.json."""
        encoder, metrics = self._encoder, self.compute_values()
        if isinstance(encoder, TargetScaler):
            return metrics | {"total": self._total}
        correct_count = self._hits if self._is_multilabel else self._sums[0].sum().item()
        metrics |= {"correct": correct_count, "total": self._total}
        counts = [
            {"correct": correct, "total": total} for correct, total, _ in self._sums.T.tolist()
        ]
        if self._is_multilabel:
            columns = self._sums[2].tolist(), _compute_f1_scores(self._sums).tolist()
            for entry, predicted, f1 in zip(counts, *columns, strict=True):
                entry.update(predicted=predicted, f1=f1)
        key = "per_label" if self._is_multilabel else "per_class"
        metrics[key] = dict(zip(encoder.names, counts, strict=True))
        if "log_loss" in metrics:
            metrics["informative"] = _has_informative_probabilities(metrics, metrics["log_loss"])
        if self._threshold is not None:
            metrics["threshold"] = self._threshold
            metrics["threshold_accuracy"] = self._hits / self._total
        return metrics


def compute_log_likelihoods(
    scores: NDArray[Any], y: NDArray[Any], is_multilabel: bool
) -> NDArray[Any]:
    """Return (rows, 1), or for multilabel (rows, labels), whose mean is a row's value."""
    if is_multilabel:
        likelihoods = np.where(y > 0, scores, 1 - scores)
    else:
        likelihoods = np.take_along_axis(scores, y, axis=1)
    epsilon = np.finfo(scores.dtype).eps  # as in scikit-learn
    return np.asarray(np.log(np.clip(likelihoods, epsilon, 1 - epsilon), dtype=float))


def _sum_rows(values: NDArray[Any], weights: NDArray[Any] | None) -> Any:
    return values.sum(axis=0) if weights is None else weights @ values


def _compute_f1_scores(sums: NDArray[Any]) -> NDArray[Any]:
    correct, actual, predicted = sums
    return np.asarray(2 * correct / np.where(actual + predicted > 0, actual + predicted, 1))


def _average_recall(correct: NDArray[Any], totals: NDArray[Any]) -> float:
    """Average over the classes that occur, along axis 0, and then over the labels."""
    occurs = totals > 1e-12 * totals.sum(axis=0)  # a difference of weights has rounding error
    recalls = correct / np.where(occurs, totals, 1)
    return float(recalls.mean(axis=0, where=occurs).mean())


def _average_ranking_metrics(store: ScoreStore, names: Collection[str]) -> dict[str, float | None]:
    """Average each metric over the columns for which it is defined."""
    values: dict[str, list[float]] = {name: [] for name in RANKING_METRICS if name in names}
    for parts in store.iter_columns():
        metrics = compute_ranking_metrics(parts)
        for name in values.keys() & metrics.keys():
            values[name].append(metrics[name])
    return {name: float(np.mean(column)) if column else None for name, column in values.items()}


def _count_threshold_hits(
    loss: Loss, logits: NDArray[Any], y: NDArray[Any], threshold: float
) -> int:
    """Count the rows in which the true class's output, and no other, exceeds `threshold`."""
    is_above = compute_class_outputs(loss, logits) > threshold
    return int(np.all(is_above == (y == np.arange(is_above.shape[1])), axis=1).sum())


def compute_mean_loss(
    loss: Loss,
    logits: NDArray[Any],
    y: NDArray[Any],
    smoothing: float,
    weights: NDArray[Any] | None,
) -> float:
    if y.dtype.kind == "i":
        y = encode_one_hot(np, y, logits.shape[1], np.asarray(smoothing, logits.dtype))
    return float(np.average(loss.value(np, logits, y)[:, 0], weights=weights))


def is_at_baseline(metrics: dict[str, Any]) -> bool:
    """Return whether no metric is better than that of a constant prediction."""
    if metrics.get("informative"):
        return False
    if "r2" in metrics:
        return bool(max(metrics["r2"], metrics.get("weighted_r2", 0)) < MIN_IMPROVEMENT)
    if "per_label" in metrics:
        return True
    classes = [counts for counts in metrics["per_class"].values() if counts["total"]]
    majority_count = max(counts["total"] for counts in classes)
    errors = metrics["total"] - metrics["correct"]
    baseline_errors = metrics["total"] - majority_count
    # A model may trade accuracy for rare-class recall. That is noisier, so its margin is 20%.
    miss_rate = np.mean([1 - counts["correct"] / counts["total"] for counts in classes])
    baseline_miss_rate = 1 - 1 / len(classes)
    standard_error = np.sqrt(baseline_errors * majority_count / metrics["total"])
    margin = max(MIN_IMPROVEMENT * baseline_errors, 2 * standard_error)
    is_inaccurate = errors and errors >= baseline_errors - margin
    return bool(is_inaccurate and miss_rate >= 0.8 * baseline_miss_rate)


def _has_informative_probabilities(metrics: dict[str, Any], log_loss: float) -> bool:
    """Compare with the log loss of the class frequencies. Accuracy is blind to a rare class."""
    labels, row_count = metrics.get("per_label") or metrics["per_class"], metrics["total"]
    frequencies = np.array([counts["total"] for counts in labels.values()]) / row_count
    is_multilabel = "per_label" in metrics
    if is_multilabel:
        frequencies = np.concatenate([frequencies, 1 - frequencies])
    frequencies = frequencies[frequencies > 0]
    entropy = -frequencies @ np.log(frequencies) / (len(labels) if is_multilabel else 1)
    chance_gain = 2 / row_count  # about the 5% level of a likelihood-ratio test
    return bool(log_loss < entropy - max(MIN_IMPROVEMENT * entropy, chance_gain))


def _compute_regression_metrics(scaler: TargetScaler, means: NDArray[Any]) -> dict[str, Any]:
    mse, mae, mean, mean_square = means
    variance = mean_square - mean**2
    unexplained = np.divide(mse, variance, out=np.sign(mse), where=variance > 0)
    unit = scaler.scale.max()  # the square of a scale may overflow or underflow
    weights = (scaler.scale / unit) ** 2
    metrics = {
        "rmse": float(np.sqrt(np.mean(mse * weights)) * unit),
        "mae": float(np.mean(mae * scaler.scale)),
        "r2": float(1 - unexplained.mean()),
    }
    if len(mse) > 1 and (total_variance := variance @ weights) > 0:
        metrics["weighted_r2"] = float(1 - (mse * (variance > 0)) @ weights / total_variance)
    return metrics
