"""The metrics that the options `metric` and `decision_threshold` can name."""

from contextlib import suppress
from typing import Any, NamedTuple

from ann.config.validators import make_choice_parser, make_float_parser

LABEL_TASKS = ("classification", "multilabel")


class MetricInfo(NamedTuple):
    title: str
    tasks: tuple[str, ...]
    is_score: bool  # higher is better, and 1 is perfect

    def convert_to_error(self, value: float) -> float:
        """Return a non-negative value for which lower is better."""
        return 1 - value if self.is_score else value


METRICS = {
    "accuracy": MetricInfo("accuracy", LABEL_TASKS, is_score=True),
    "balanced_accuracy": MetricInfo("balanced accuracy", LABEL_TASKS, is_score=True),
    "f1": MetricInfo("macro F1", LABEL_TASKS, is_score=True),
    "roc_auc": MetricInfo("ROC AUC", LABEL_TASKS, is_score=True),
    "average_precision": MetricInfo("average precision", LABEL_TASKS, is_score=True),
    "log_loss": MetricInfo("log loss", LABEL_TASKS, is_score=False),
    "rmse": MetricInfo("RMSE", ("regression",), is_score=False),
    "mae": MetricInfo("MAE", ("regression",), is_score=False),
    "r2": MetricInfo("R²", ("regression",), is_score=True),
}
RANKING_METRICS = ("roc_auc", "average_precision")
THRESHOLD_METRICS = ("f1", "balanced_accuracy")


def parse_decision_threshold(value: Any) -> Any:
    with suppress(ValueError):
        return make_choice_parser(THRESHOLD_METRICS)(value)
    expected = f"a probability above 0 and below 1, or one of {', '.join(THRESHOLD_METRICS)}"
    return make_float_parser(expected, lambda number: 0 < number < 1)(value)
