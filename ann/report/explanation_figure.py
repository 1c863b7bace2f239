"""Draw explanations: a waterfall for one row, and heat maps for images."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from ann.data.dataset import Samples
from ann.inference.explain.explainer import Explainer, Explanation
from ann.inference.explain.outputs import get_output_names
from ann.inference.model import InferenceModel
from ann.preprocessing.inputs import FeatureMatrix
from ann.report.charts import BLUE, ORANGE, Axis, format_number, truncate_text
from ann.report.columns import get_input_columns
from ann.report.figures import NotebookFigure, draw_figure, use_figure_style
from ann.report.heat_maps import MAX_HEAT_MAPS, build_heat_map_plot
from ann.utils.arrays import is_sparse, to_numpy, use_array_device
from ann.utils.errors import InputError
from ann.utils.formatting import format_count

MAX_BARS = 12
WIDTH, MARGIN_HEIGHT, BAR_HEIGHT = 8.0, 1.5, 0.32  # inches


def build_explanation_figure(explainer: Explainer, samples: Samples, row: int | None) -> Figure:
    """Draw the row at index `row`. None selects the first row, or the first images."""
    model = explainer.model
    has_images = bool(model.input_encoder.image_stats)
    row_count = MAX_HEAT_MAPS if has_images and row is None else 1
    matrix, names = read_rows(model, samples, row or 0, row_count)
    if has_images:
        return draw_figure([build_heat_map_plot(explainer, matrix, names)])
    [explanation] = explainer.iter_explanations(matrix)
    return _draw_waterfall(explainer, matrix.values[0], explanation)


def read_rows(
    model: InferenceModel, samples: Samples, start: int, row_count: int
) -> tuple[FeatureMatrix, list[str]]:
    """Return dense rows from index `start`, to the end of its chunk at most, and their names."""
    offset = 0
    for chunk, matrix in model.iter_encoded_chunks(samples, "x"):
        if start < offset + matrix.values.shape[0]:
            span = slice(start - offset, start - offset + row_count)
            with use_array_device(matrix.values):
                values = to_numpy(matrix.values[span])
            values = values.toarray() if is_sparse(values) else values
            ids = [""] * len(values) if chunk.ids is None else chunk.ids[span].tolist()
            return FeatureMatrix(values, matrix.scale), [Path(str(name)).name for name in ids]
        offset += matrix.values.shape[0]
    raise InputError(f"row is out of range: the input has {format_count(offset, 'row')}.")


def _draw_waterfall(explainer: Explainer, row: NDArray[Any], explanation: Explanation) -> Figure:
    model = explainer.model
    [contributions], [baseline], [output_index] = explanation
    contributions = contributions[explainer.layout.name_indices]
    order = np.argsort(-np.abs(contributions), kind="stable")
    shown = order if len(order) <= MAX_BARS else order[: MAX_BARS - 1]
    columns = get_input_columns(model.input_encoder)
    labels = [
        f"{truncate_text(name, 28)} = {truncate_text(format_cell(row[span]), 28)}"
        for name, span, format_cell in (columns[index] for index in shown)
    ]
    steps = contributions[shown]
    if len(shown) < len(order):
        labels.append(f"{len(order) - len(shown):,} other columns")
        steps = np.append(steps, contributions[order[len(shown) :]].sum())

    name, is_regression = get_output_names(model)[output_index], model.classes is None
    quantity = f"Probability of {truncate_text(name, 40)}"
    if is_regression:
        is_unnamed = name == str(output_index)
        quantity = "Prediction" if is_unnamed else f"Predicted {truncate_text(name, 40)}"
    axis = Axis(quantity, "number" if is_regression else "percent")
    with use_figure_style(repr([labels, quantity])):
        height = MARGIN_HEIGHT + BAR_HEIGHT * len(steps)
        figure = NotebookFigure((WIDTH, height), layout="constrained")
        _draw_steps(figure.subplots(), labels, steps, baseline, axis)
    return figure


def _draw_steps(
    axes: Axes, labels: list[str], steps: NDArray[np.float64], baseline: float, axis: Axis
) -> None:
    """The bars lead from `baseline`, at the top, to the prediction, at the bottom."""

    def format_value(value: float, digits: int) -> str:
        return f"{value:.1%}" if axis.kind == "percent" else format_number(value, digits)

    totals, indices = baseline + np.cumsum([0, *steps]), np.arange(len(steps))
    lefts = np.minimum(totals[:-1], totals[1:])
    colors = [BLUE if step >= 0 else ORANGE for step in steps]
    bars = axes.barh(indices, np.abs(steps), 0.7, lefts, color=colors)
    notes = [
        ("+" if step >= 0 else "\N{MINUS SIGN}") + format_value(abs(step), 3) for step in steps
    ]
    axes.bar_label(bars, notes, padding=4, fontsize="small")
    axes.vlines(
        totals, np.arange(len(totals)) - 1.35, np.arange(len(totals)) + 0.35, "gray", lw=0.6
    )
    for total, position, name in (
        (baseline, -1, "baseline"),
        (totals[-1], len(steps), "prediction"),
    ):
        axes.plot(total, position, "o", color="black", markersize=5)
        text = format_value(total, 4)
        axes.annotate(text, (total, position), (6, 0), textcoords="offset points", va="center")
        labels = [name, *labels] if position < 0 else [*labels, name]
    axes.set_yticks(range(-1, len(steps) + 1), labels)
    spread = np.ptp(totals) or 1
    axes.set_xlim(totals.min() - 0.04 * spread, totals.max() + 0.2 * spread)
    axes.set_ylim(len(steps) + 0.6, -1.6)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5]))
    axes.xaxis.set_major_formatter(lambda value, _: axis.format(value))
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.grid(axis="x", alpha=0.25)
    axes.set_axisbelow(True)
    axes.set_title(f"{axis.label}: {format_value(totals[-1], 4)}")
