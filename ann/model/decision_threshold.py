"""Change the decision threshold of a trained model."""

from dataclasses import replace

from ann.config.settings import parse_options
from ann.inference.decisions import check_threshold_support, log_tuned_threshold, tune_threshold
from ann.inference.model import InferenceModel, Predictions
from ann.utils.errors import InputError

THRESHOLD_DEPENDENT_KEYS = ("decision_threshold", "validation", "test")  # of metrics.json


def replace_decision_threshold[M: InferenceModel](
    model: M, requested: float | str, predictions: Predictions | None
) -> M:
    """Return a copy of `model`. If `requested` names a metric, tune it on `predictions`."""
    value = parse_options({"decision_threshold": requested}).get("decision_threshold")
    loss = model.architecture.loss
    check_threshold_support(model.target_encoder, loss)
    metrics = {
        key: entry for key, entry in model.metrics.items() if key not in THRESHOLD_DEPENDENT_KEYS
    }
    if isinstance(value, str):
        if not predictions:
            raise InputError(f"decision_threshold={value!r} needs labelled rows: pass x and y.")
        threshold = tune_threshold(value, loss, predictions.logits, predictions.y, None)
        log_tuned_threshold(threshold, value, predictions.y, predictions.split_name)
        metrics["decision_threshold"] = threshold
    return replace(
        model, settings=replace(model.settings, decision_threshold=value), metrics=metrics
    )
