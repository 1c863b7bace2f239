"""Exact metrics of the order of scores: ROC AUC, average precision and their curves."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class SortedScores:
    """The scores of one class's rows, in ascending order."""

    def __init__(self, scores: NDArray[Any], weights: NDArray[Any] | None) -> None:
        """Without `weights`, `scores` is sorted in place."""
        self.values, self.weights, self.total = scores, weights, float(len(scores))
        if weights is None:
            scores.sort()
        else:
            order = np.argsort(scores)
            self.values, self.weights = scores[order], weights[order]
            self._cumulative = np.append(0, np.cumsum(self.weights, dtype=float))
            self.total = float(self._cumulative[-1])

    def count_above(self, thresholds: NDArray[Any], is_inclusive: bool = True) -> NDArray[Any]:
        """Return the total weight of the scores above each threshold."""
        indices = self.values.searchsorted(thresholds, "left" if is_inclusive else "right")
        below = indices if self.weights is None else self._cumulative[indices]
        return np.asarray(self.total - below)


class Ranking(NamedTuple):
    """The scores of one class or label against the rest."""

    positives: SortedScores
    negatives: SortedScores

    @classmethod
    def from_scores(
        cls, scores: NDArray[Any], is_positive: NDArray[Any], weights: NDArray[Any] | None = None
    ) -> "Ranking":
        """Each array is (rows,)."""
        positives, negatives = (
            SortedScores(scores.compress(mask), None if weights is None else weights.compress(mask))
            for mask in (is_positive, ~is_positive)
        )
        return cls(positives, negatives)

    @property
    def has_both_classes(self) -> bool:
        return bool(self.positives.total and self.negatives.total)

    def get_thresholds(self) -> NDArray[Any]:
        """Return the distinct scores, in descending order."""
        return np.union1d(self.positives.values, self.negatives.values)[::-1]

    def count_predicted(self, thresholds: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the true and the false positives of `score >= threshold`, for each threshold."""
        return self.positives.count_above(thresholds), self.negatives.count_above(thresholds)


def compute_ranking_metrics(parts: Iterable[Ranking]) -> dict[str, float]:
    """`parts` are one ranking's disjoint ranges of scores, the highest first.

    ROC AUC is the probability that a positive outranks a negative, with a tie as half, and is left
    out unless both occur. Average precision is the mean precision at the score of each positive.
    """
    positive_total = negative_total = inversions = precision_sum = 0.0  # of the parts so far
    for part in parts:
        scores, weights = part.positives.values, part.positives.weights
        weights = np.ones(len(scores)) if weights is None else weights
        true_positives = positive_total + part.positives.count_above(scores)
        false_positives = negative_total + part.negatives.count_above(scores)
        higher_negatives = negative_total + part.negatives.count_above(scores, is_inclusive=False)
        inversions += float(np.sum(weights * (false_positives + higher_negatives))) / 2
        predicted = np.maximum(true_positives + false_positives, np.finfo(float).tiny)
        precision_sum += float(np.sum(weights * true_positives / predicted))
        positive_total += part.positives.total
        negative_total += part.negatives.total
    metrics = {"average_precision": precision_sum / (positive_total or 1)}
    if positive_total and negative_total:
        metrics["roc_auc"] = 1 - inversions / (positive_total * negative_total)
    return metrics
