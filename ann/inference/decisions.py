"""Probabilities and class decisions from logits of shape (rows, outputs)."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.core.losses import Loss, Perceptron
from ann.inference.headline import format_decision_threshold
from ann.inference.ranking import Ranking
from ann.preprocessing.targets import LabelEncoder, TargetEncoder, TargetScaler
from ann.utils.errors import InputError
from ann.utils.formatting import format_count

DEFAULT_THRESHOLD = 0.5

type DecisionThreshold = float | list[float]  # multilabel may have one per label

log = logging.getLogger("ann")


def predict_class_indices(logits: NDArray[Any]) -> NDArray[np.intp]:
    if logits.shape[1] == 2 and len(logits) > 100:  # argmax is slow along an axis of length 2
        logits = logits[:, 1:] - logits[:, :1]
    if logits.shape[1] == 1:
        return (logits[:, 0] > 0).astype(np.intp)
    indices: NDArray[np.intp] = logits.argmax(1)
    return indices


def compute_class_outputs(loss: Loss, logits: NDArray[Any]) -> NDArray[Any]:
    """Return one output per class. A single binary output p becomes (1 - p, p)."""
    return _expand_single_output(loss.output(np, logits))


def compute_probabilities(loss: Loss, logits: NDArray[Any]) -> NDArray[Any]:
    return normalize_outputs(loss.output(np, logits), logits)


def normalize_outputs(outputs: NDArray[Any], logits: NDArray[Any]) -> NDArray[Any]:
    """Scale each row to sum to 1. An all-zero row gets 1 for its predicted class."""
    outputs = _expand_single_output(outputs)
    totals = outputs.sum(axis=1, keepdims=True)
    if np.count_nonzero(totals) < len(totals):
        zero_indices = np.flatnonzero(totals == 0)
        outputs[zero_indices, predict_class_indices(logits[zero_indices])] = totals[
            zero_indices
        ] = 1
    outputs /= totals
    return outputs


def _expand_single_output(outputs: NDArray[Any]) -> NDArray[Any]:
    return outputs if outputs.shape[1] > 1 else np.concatenate([1 - outputs, outputs], axis=1)


def compute_scores(loss: Loss, logits: NDArray[Any], is_multilabel: bool) -> NDArray[Any]:
    """Return the probabilities of `predict_proba`, in any memory order."""
    if is_multilabel:
        return np.asarray(loss.output(np, logits))
    is_narrow = logits.shape[1] < 8  # NumPy reduces a short contiguous axis slowly
    return compute_probabilities(loss, np.asfortranarray(logits) if is_narrow else logits)


def predict_likeliest_labels(logits: NDArray[Any], is_multilabel: bool) -> NDArray[Any]:
    return (logits > 0).astype(np.int64) if is_multilabel else predict_class_indices(logits)


def decide_labels(
    loss: Loss, logits: NDArray[Any], is_multilabel: bool, threshold: DecisionThreshold | None
) -> NDArray[Any]:
    """Return (rows,) class indices, or for multilabel (rows, labels) of 0 and 1."""
    if threshold is None:
        return predict_likeliest_labels(logits, is_multilabel)
    return apply_threshold(compute_scores(loss, logits, is_multilabel), is_multilabel, threshold)


def apply_threshold(
    scores: NDArray[Any], is_multilabel: bool, threshold: DecisionThreshold
) -> NDArray[Any]:
    scores = scores if is_multilabel else scores[:, 1]
    return (scores >= np.asarray(threshold, scores.dtype)).astype(np.int64)


def check_threshold_support(encoder: TargetEncoder, loss: Loss) -> None:
    if isinstance(encoder, TargetScaler):
        reason = "the task is regression"
    elif isinstance(encoder, LabelEncoder) and len(encoder.classes) > 2:
        reason = f"there are {len(encoder.classes):,} classes. Use class_weight to favour a class"
    elif isinstance(loss, Perceptron):
        reason = "loss='perceptron' gives no probabilities"
    else:
        return
    raise InputError(f"decision_threshold is for two classes or multilabel, but {reason}.")


def tune_threshold(
    metric: str, loss: Loss, logits: NDArray[Any], y: NDArray[Any], weights: NDArray[Any] | None
) -> DecisionThreshold:
    """Return the threshold that maximizes `metric`, or for multilabel that of each label."""
    is_multilabel = y.dtype.kind != "i"
    scores = compute_scores(loss, logits, is_multilabel)[:, -y.shape[1] :]
    thresholds = [
        _find_best_threshold(
            metric, Ranking.from_scores(column, targets > 0, weights), is_multilabel
        )
        for column, targets in zip(scores.T, y.T, strict=True)
    ]
    return thresholds if is_multilabel else thresholds[0]


def log_tuned_threshold(
    threshold: DecisionThreshold, metric: str, y: NDArray[Any], split_name: str
) -> None:
    rows = format_count(len(y), f"{split_name} row")
    log.info("%s, for the best %s on %s.", format_decision_threshold(threshold), metric, rows)
    if np.any(y.min(axis=0) == y.max(axis=0)):
        log.warning("A class has no %s rows, so its decision_threshold stays at 0.5.", split_name)


def _find_best_threshold(metric: str, ranking: Ranking, is_multilabel: bool) -> float:
    if not ranking.has_both_classes:
        return DEFAULT_THRESHOLD
    scores = ranking.get_thresholds()
    true_positives, false_positives = ranking.count_predicted(scores)
    positives, negatives = ranking.positives.total, ranking.negatives.total
    true_negatives = negatives - false_positives
    error_count = false_positives + positives - true_positives
    if metric == "balanced_accuracy":
        values = true_positives / positives + true_negatives / negatives
    else:
        values = true_positives / (2 * true_positives + error_count)
        if not is_multilabel:  # the macro average also has the F1 of the negative class
            values += true_negatives / (2 * true_negatives + error_count)
    # A midpoint is robust to rounding. Between adjacent floats, it must not equal the lower one.
    lower_scores = np.append(scores[1:], scores.dtype.type(0))
    midpoints = (scores + lower_scores) / 2
    candidates = np.where(midpoints > lower_scores, midpoints, scores)[values == values.max()]
    return float(candidates[np.abs(candidates - DEFAULT_THRESHOLD).argmin()])
