"""Plots of predicted probabilities: ROC, precision-recall, threshold and calibration curves."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.inference.decisions import DEFAULT_THRESHOLD
from ann.inference.model import Predictions
from ann.inference.ranking import Ranking, compute_ranking_metrics
from ann.preprocessing.targets import TargetScaler
from ann.report.charts import Axis, Line, Lines, Plot, select_spaced_indices, truncate_text

MAX_CURVES = 5
MAX_THRESHOLDS_PER_CLASS = 100
MAX_BINS, MIN_ROWS_PER_BIN = 10, 20
MAX_NAME_LENGTH = 20
DIAGONAL = np.array([0.0, 1.0])


class ClassCurve(NamedTuple):
    """One class or label against the rest."""

    name: str
    ranking: Ranking
    roc_auc: float
    average_precision: float
    decision_threshold: float | None  # None if the prediction is the likeliest of many classes

    def sample_thresholds(self) -> NDArray[Any]:
        """Return descending thresholds, spaced evenly among the positives and the negatives."""
        samples = [
            scores.values[select_spaced_indices(len(scores.values), MAX_THRESHOLDS_PER_CLASS)]
            for scores in (self.ranking.positives, self.ranking.negatives)
        ]
        # The score above each one keeps the corners of the curve, where many scores are equal.
        thresholds = np.concatenate(samples)
        return np.union1d(thresholds, np.nextafter(thresholds, np.inf))[::-1]

    def compute_rates(self, thresholds: Any) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Return the false positive rate, the recall and the precision, which may be NaN."""
        ranking = self.ranking
        thresholds = np.asarray(thresholds, ranking.positives.values.dtype)
        true_positives, false_positives = ranking.count_predicted(thresholds)
        with np.errstate(invalid="ignore"):
            precision = true_positives / (true_positives + false_positives)
        recall = true_positives / ranking.positives.total
        return false_positives / ranking.negatives.total, recall, precision


def plot_roc_curves(predictions: Predictions) -> Iterator[Plot]:
    curves, note = _select_curves(predictions)
    lines = []
    for curve in curves:
        x, y, _ = curve.compute_rates(curve.sample_thresholds())
        marker = None
        if curve.decision_threshold is not None:
            marker = curve.compute_rates([curve.decision_threshold])[:2]
        lines.append(Line(f"{curve.name} (AUC {curve.roc_auc:.3f})", x, y, marker))
    if lines:
        axes = Axis("false positive rate", "percent"), Axis("true positive rate", "percent")
        caption = f"{note} Random scores lie on the dashed line."
        yield Plot("ROC curve", caption, Lines(*axes, lines, (DIAGONAL, DIAGONAL)))


def plot_precision_recall_curves(predictions: Predictions) -> Iterator[Plot]:
    curves, caption = _select_curves(predictions)
    lines, reference = [], None
    for curve in curves:
        _, recall, precision = curve.compute_rates(curve.sample_thresholds())
        # Steps, because a straight line between two points overstates the precision.
        x, y = np.repeat(recall, 2)[1:-1], np.repeat(precision[1:], 2)
        marker = None
        if curve.decision_threshold is not None:
            marker = curve.compute_rates([curve.decision_threshold])[1:]
            marker = marker if np.isfinite(marker[1]).all() else None
        name = f"{curve.name} (AP {curve.average_precision:.3f})"
        lines.append(Line(name, x, y, marker))
    if len(lines) == 1:
        reference = DIAGONAL, np.full(2, lines[0].y[-1])
        caption += " Random scores lie on the dashed line."
    if lines:
        chart = Lines(Axis("recall", "percent"), Axis("precision", "percent"), lines, reference)
        yield Plot("Precision-recall curve", caption, chart)


def plot_threshold_curves(predictions: Predictions) -> Iterator[Plot]:
    if len(predictions.class_names) != 2 or not (curves := _select_curves(predictions)[0]):
        return
    [curve] = curves
    thresholds = np.linspace(0, 1, 2 * MAX_THRESHOLDS_PER_CLASS + 1)
    false_positive_rate, recall, precision = curve.compute_rates(thresholds)
    is_defined = np.isfinite(precision)
    lines = [
        Line("precision", thresholds[is_defined], precision[is_defined]),
        Line("recall", thresholds, recall),
        Line("false positive rate", thresholds, false_positive_rate),
    ]
    caption = (
        f"For the class {curve.name}. The dashed line is the model's threshold, "
        f"{curve.decision_threshold:.3g}. The option decision_threshold sets or tunes it."
    )
    reference = np.full(2, curve.decision_threshold), DIAGONAL
    chart = Lines(Axis("decision threshold"), Axis("rate", "percent"), lines, reference)
    yield Plot("Decision threshold", caption, chart)


def plot_calibration_curve(predictions: Predictions) -> Iterator[Plot]:
    if not _has_probabilities(predictions):
        return
    scores, actual, names = predictions.probabilities, predictions.actual, predictions.class_names
    if len(names) > 2:
        name, scores, is_correct = "likeliest class", scores.max(1), predictions.predicted == actual
    elif names:
        name, scores, is_correct = truncate_text(names[1], MAX_NAME_LENGTH), scores[:, 1], actual
    else:
        name, scores, is_correct = "all labels", scores.ravel(), actual.ravel()
    bin_count = int(np.clip(len(scores) // MIN_ROWS_PER_BIN, 2, MAX_BINS))
    bins = np.searchsorted(np.quantile(scores, np.linspace(0, 1, bin_count + 1)[1:-1]), scores)
    counts = np.bincount(bins)
    x, y = (
        np.bincount(bins, values)[counts > 0] / counts[counts > 0]
        for values in (scores, is_correct)
    )
    caption = (
        "Each point is one quantile of the probabilities. "
        "Below the dashed line they are too high, and above it too low."
    )
    axes = Axis("predicted probability", "percent"), Axis("observed frequency", "percent")
    ends = np.array([min(x.min(), y.min()), max(x.max(), y.max())])
    yield Plot("Calibration", caption, Lines(*axes, [Line(name, x, y, (x, y))], (ends, ends)))


def _has_probabilities(predictions: Predictions) -> bool:
    model = predictions.model
    return model.classes is not None and model.settings.loss != "perceptron"


def _select_curves(predictions: Predictions) -> tuple[list[ClassCurve], str]:
    """Return the classes or labels with the lowest ROC AUC, and a caption that describes them."""
    model, class_count = predictions.model, len(predictions.class_names)
    encoder, actual = model.target_encoder, predictions.actual
    if isinstance(encoder, TargetScaler) or not _has_probabilities(predictions):
        return [], ""
    names = [truncate_text(name, MAX_NAME_LENGTH) for name in encoder.names]
    thresholds = np.broadcast_to(model.decision_threshold or DEFAULT_THRESHOLD, len(names)).tolist()
    curves = []
    for index in [1] if class_count == 2 else range(len(names)):
        is_positive = actual == index if class_count else actual[:, index] > 0
        ranking = Ranking.from_scores(predictions.probabilities[:, index], is_positive)
        if ranking.has_both_classes:
            metrics = compute_ranking_metrics([ranking])
            threshold = None if class_count > 2 else thresholds[index]
            curves.append(
                ClassCurve(names[index], ranking, decision_threshold=threshold, **metrics)
            )
    if class_count == 2:
        return curves, "The dot is at the decision threshold."
    note = "Each class against the rest." if class_count else "Each dot is a decision threshold."
    if len(curves) > MAX_CURVES:
        note += f" Of {len(curves):,}, these {MAX_CURVES} have the lowest ROC AUC."
    return sorted(curves, key=lambda curve: curve.roc_auc)[:MAX_CURVES], note
