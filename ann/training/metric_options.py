"""The options `metric` and `decision_threshold`, which both use the validation rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.metric_names import METRICS
from ann.config.settings import Settings
from ann.core.losses import Loss
from ann.inference.decisions import check_threshold_support, log_tuned_threshold, tune_threshold
from ann.inference.metrics import MetricAccumulator, get_metric_names
from ann.preprocessing.targets import TargetEncoder
from ann.training.plan import TrainingPlan
from ann.training.sources.base import EncodedRows
from ann.utils.errors import InputError

TIE_BREAK_WEIGHT = 1e-9  # of the loss; a score of counts is often equal in several epochs


def check_metric_options(plan: TrainingPlan) -> None:
    """Raise InputError if an option does not apply to the targets, or lacks validation rows."""
    settings, names = plan.settings, get_metric_names(plan.target_encoder)
    if settings.metric and settings.metric not in names:
        targets = "over two classes" if settings.task in METRICS[settings.metric].tasks else None
        raise InputError(
            f"metric={settings.metric!r} does not apply to {targets or settings.task}. "
            f"Use one of {', '.join(names)}."
        )
    if settings.decision_threshold:
        check_threshold_support(plan.target_encoder, plan.architecture.loss)
    for name in ("metric", "decision_threshold"):
        if isinstance(value := getattr(settings, name), str) and not plan.splits.validation:
            raise InputError(
                f"{name}={value!r} needs validation rows, and there are none. "
                "Set validation to a larger fraction, or pass validation data."
            )


class SelectionMetric:
    """Accumulates the option `metric` over the validation rows, with their weights."""

    def __init__(self, settings: Settings, encoder: TargetEncoder, loss: Loss) -> None:
        self._name, self._accumulator = settings.metric or "", None
        if self._name:
            threshold = settings.decision_threshold
            self._accumulator = MetricAccumulator(encoder, loss, None, [self._name], threshold)
        self._has_rows = False

    def add(self, logits: NDArray[Any], y: NDArray[Any], weights: NDArray[Any] | None) -> None:
        if self._accumulator and np.isfinite(logits).all():  # the loss reports divergence
            self._accumulator.add(logits, y, weights)
            self._has_rows = True

    def compute_record(self) -> dict[str, float]:
        """Return the metric by its name, or nothing if it is unset or undefined for the rows."""
        if not (self._accumulator and self._has_rows):
            return {}
        value = self._accumulator.compute_values()[self._name]
        return {} if value is None else {self._name: value}


def get_selection_error(metric: str | None, record: dict[str, Any], loss: float) -> float:
    """Return what early stopping minimizes: `metric` as an error if `record` has it, or `loss`."""
    if not metric or (value := record.get(f"validation_{metric}")) is None:
        return loss
    info = METRICS[metric]
    return info.convert_to_error(value) + TIE_BREAK_WEIGHT * loss * info.is_score


def fit_decision_threshold(
    plan: TrainingPlan, logits: NDArray[Any], validation: EncodedRows
) -> dict[str, Any]:
    """Return the tuned threshold as an entry of metrics.json, if the option names a metric."""
    metric, y, weights = plan.settings.decision_threshold, validation.y, validation.weights
    if not isinstance(metric, str):
        return {}
    if weights is not None and plan.settings.class_weight:
        # Restore the class frequencies, because the reported metrics have no class weights.
        labels = y[:, 0]
        means = np.bincount(labels, weights) / np.maximum(np.bincount(labels), 1)
        weights = weights / np.where(means > 0, means, 1)[labels]
    threshold = tune_threshold(metric, plan.architecture.loss, logits, y, weights)
    log_tuned_threshold(threshold, metric, y, "validation")
    return {"decision_threshold": threshold}
