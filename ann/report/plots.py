"""The registry of plots. A plot function yields nothing if it does not apply to the model."""

from collections.abc import Callable, Iterator

from ann.inference.model import InferenceModel, Predictions
from ann.report import (
    columns,
    heat_maps,
    history_plots,
    importance,
    interval_table,
    prediction_plots,
    probability_plots,
    sample_plots,
)
from ann.report.charts import Plot
from ann.utils.errors import InputError

MODEL_PLOTS: dict[str, Callable[[InferenceModel], Iterator[Plot]]] = {
    "loss": history_plots.plot_loss_curves,
    "score": history_plots.plot_score_curves,
    "weights": sample_plots.plot_first_layer_weights,
    "speeds": history_plots.plot_gradient_norms,
    "columns": columns.plot_column_encodings,
}
PREDICTION_PLOTS: dict[str, Callable[[Predictions], Iterator[Plot]]] = {
    "confusion": prediction_plots.plot_confusion_matrix,
    "classes": prediction_plots.plot_class_accuracy,
    "roc": probability_plots.plot_roc_curves,
    "precision_recall": probability_plots.plot_precision_recall_curves,
    "threshold": probability_plots.plot_threshold_curves,
    "calibration": probability_plots.plot_calibration_curve,
    "predicted": prediction_plots.plot_predicted_vs_actual,
    "residuals": prediction_plots.plot_residuals,
    "intervals": interval_table.plot_interval_coverage,
    "heat_maps": heat_maps.plot_heat_maps,
    "mistakes": sample_plots.plot_worst_errors,
    "samples": sample_plots.plot_sample_inputs,
    "importance": importance.plot_column_importance,
}
PLOT_NAMES = (  # in the order of the report
    *("loss", "score"),
    *("confusion", "classes", "roc", "precision_recall", "threshold", "calibration"),
    *("predicted", "residuals", "intervals", "mistakes", "samples", "heat_maps"),
    *("weights", "speeds", "importance", "columns"),
)


def build_plots(name: str, model: InferenceModel, predictions: Predictions | None) -> list[Plot]:
    """Return no plot if `name` does not apply, one per target for a scatter, or else one."""
    if name in MODEL_PLOTS:
        return list(MODEL_PLOTS[name](model))
    if name not in PREDICTION_PLOTS:
        raise InputError(f"Unknown plot name {name!r}. Choose from {', '.join(PLOT_NAMES)}, photo.")
    return list(PREDICTION_PLOTS[name](predictions)) if predictions else []
