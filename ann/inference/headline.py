"""Order and format the metrics of a split, for the command's summary and the report."""

from typing import Any

from ann.config.metric_names import METRICS
from ann.config.settings import Settings
from ann.utils.formatting import format_list

MAX_BALANCED_RATIO = 1.5  # of the largest class's row count to the mean of the other classes
MAX_RARE_FRACTION = 0.05  # below it, a high ROC AUC can hide mostly false alarms


def order_metrics(scores: dict[str, Any], settings: Settings) -> list[str]:
    """Return the names of the defined metrics in `scores`, the most relevant first."""
    requested = [settings.metric, settings.decision_threshold]
    names = dict.fromkeys([*requested, *_choose_default_metrics(scores), *METRICS])
    return [name for name in names if isinstance(name, str) and scores.get(name) is not None]


def _choose_default_metrics(scores: dict[str, Any]) -> list[str]:
    """Accuracy comes first only for balanced classes: otherwise a constant prediction has much."""
    if "per_class" not in scores:
        return ["f1"] if "per_label" in scores else []
    counts = [entry["total"] for entry in scores["per_class"].values()]
    other_count = sum(map(bool, counts)) - 1
    if max(counts) * other_count <= MAX_BALANCED_RATIO * (sum(counts) - max(counts)):
        return ["accuracy"]
    if len(counts) > 2:
        return ["balanced_accuracy"]
    is_rare = counts[1] < MAX_RARE_FRACTION * sum(counts)
    return ["average_precision", "roc_auc"] if is_rare else ["roc_auc", "average_precision"]


def format_label_metrics(scores: dict[str, Any], names: list[str]) -> str:
    """Format metrics of classes or labels, such as "ROC AUC 0.8451, accuracy 80.12%"."""
    return ", ".join(
        f"{METRICS[name].title} {scores[name]:{'.2%' if name.endswith('accuracy') else '.4f'}}"
        for name in names
    )


def format_decision_threshold(threshold: float | list[float]) -> str:
    values = threshold if isinstance(threshold, list) else [threshold]
    return f"Decision threshold: {format_list(f'{value:.4g}' for value in values)}"
