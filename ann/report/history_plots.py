"""Plots of the training history."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.metric_names import METRICS
from ann.inference.model import InferenceModel
from ann.report.charts import (
    COLORS,
    SPLIT_NAMES,
    Axis,
    Curves,
    Plot,
    capitalize_first,
    select_spaced_indices,
)

MAX_POINTS = 400
VANISHING_RATIO = 10  # normally the hidden layers' gradient norms differ by a smaller factor
BAGGING_NOTE = "Each validation row is predicted only by the members that did not train on it."


def plot_loss_curves(model: InferenceModel) -> Iterator[Plot]:
    if series := _get_series(model, {"loss": "training", "validation_loss": "validation"}):
        losses = np.concatenate(list(series.values()))
        axis = Axis("loss", "log" if 0 < 30 * losses.min() < losses.max() else "number")
        caption = "The objective that training minimizes."
        if "validation" in series:
            caption += " Falling training loss with rising validation loss indicates overfitting."
        if len({variant["epochs"] for variant in model.metrics.get("variants", ())}) > 1:
            caption += " The training loss jumps where a variant stops, and leaves its mean."
        yield Plot("Loss", caption, _make_curves(model, axis, series))


def plot_score_curves(model: InferenceModel) -> Iterator[Plot]:
    for score in dict.fromkeys(filter(None, (model.settings.metric, "accuracy", "rmse"))):
        title = METRICS[score].title
        axis = Axis(title, "percent" if score.endswith("accuracy") else "number")
        names = {f"{key}_{score}": split_name for key, split_name in SPLIT_NAMES.items()}
        if series := _get_series(model, names):
            caption = "After each epoch."
            if model.metrics.get("refit_epochs"):
                caption = "After each epoch, before the refit with the latest training rows."
            if model.metrics.get("bagged"):
                caption += f" {BAGGING_NOTE}"
            if model.metrics.get("variants"):
                caption += " The variants have equal weights here, unlike in the final model."
            if score == "accuracy" != model.settings.metric and model.decision_threshold:
                caption += " The decision threshold is not applied."
            if "test" in series:
                caption += " The test rows do not affect training."
            yield Plot(capitalize_first(title), caption, _make_curves(model, axis, series))


def plot_gradient_norms(model: InferenceModel) -> Iterator[Plot]:
    if not model.history:
        return
    norms = np.array([record["learning_speeds"] for record in model.history])  # (epochs, layers)
    names = [*(f"hidden {number}" for number in range(1, norms.shape[1])), "output"]
    indices = select_spaced_indices(len(names), len(COLORS))
    positive_norms = np.where(norms > 0, norms, np.nan)  # a log scale cannot show zero
    series = {names[index]: positive_norms[:, index] for index in indices}
    if np.isfinite(positive_norms[:, indices]).any():
        yield Plot(
            "Gradient norm by layer",
            "The norm of each layer's bias gradient. A layer far below the others barely trains.",
            _make_curves(model, Axis("gradient norm", "log"), series),
            _format_vanishing_warning(norms[:, :-1], model),
        )


def _format_vanishing_warning(norms: NDArray[Any], model: InferenceModel) -> str:
    """`norms` is (epochs, hidden layers): the output layer's norm has a different scale."""
    if norms.shape[1] < 2:
        return ""
    first, last = norms[:, 0], norms[:, -1]
    is_vanishing = first * VANISHING_RATIO < last
    if not is_vanishing[0] and is_vanishing.mean() < 0.5:
        return ""
    index = int(is_vanishing.argmax())
    ratio = f"1/{last[index] / first[index]:,.0f} of the last one's" if first[index] else "0"
    warning = (
        f"Gradients vanish: in epoch {model.history[index]['epoch']}, "
        f"the first hidden layer's gradient norm was {ratio}."
    )
    if not is_vanishing[-1]:
        warning += " It had recovered by the last epoch."
    saturates = {"sigmoid", "tanh"} & set(model.settings.activation)
    return f"{warning} Try {'activation=relu' if saturates else 'init=he'}, or fewer layers."


def _get_series(model: InferenceModel, names: dict[str, str]) -> dict[str, NDArray[Any]]:
    """Return the recorded values by series name. `names` maps history keys to series names."""
    return {
        name: np.array([record.get(key, np.nan) for record in model.history])
        for key, name in names.items()
        if model.history and key in model.history[-1]
    }


def _make_curves(model: InferenceModel, axis: Axis, series: dict[str, NDArray[Any]]) -> Curves:
    epochs = np.array([record["epoch"] for record in model.history])
    indices = select_spaced_indices(len(epochs), MAX_POINTS)
    kept_epoch = model.metrics.get("kept_epoch")
    marked_epoch = None if kept_epoch == epochs[-1] else kept_epoch
    subsampled = {name: values[indices] for name, values in series.items()}
    return Curves(axis, epochs[indices], subsampled, marked_epoch)
