"""Render plots as matplotlib figures."""

import io
import math
import textwrap
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis as MatplotlibAxis
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, NullFormatter

from ann.inference.model import InferenceModel, Predictions
from ann.report import charts
from ann.report.charts import BLUE, COLORS, EPOCH_AXIS, ORANGE, Plot, truncate_text
from ann.report.plots import PLOT_NAMES, PREDICTION_PLOTS, build_plots
from ann.utils.errors import InputError

WIDTH, HEIGHT, LINE_HEIGHT = 6.4, 3.8, 0.24  # inches
CHARACTER_WIDTH = 0.08  # inches, in a table
MAX_LINES = 40  # of bars or of a table
IMAGES_PER_ROW = 8
LEGEND_STYLE: dict[str, Any] = {
    "fontsize": "small",
    "frameon": False,
    "loc": "lower center",
    "bbox_to_anchor": (0.5, 1),
}


class NotebookFigure(Figure):
    """A figure that a notebook displays once, without pyplot's global figure registry."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png")
        return png.getvalue()


def build_figure(name: str, model: InferenceModel, predictions: Predictions | None) -> Figure:
    if name in PREDICTION_PLOTS and not predictions:
        raise InputError(f"Plot {name!r} needs labelled rows: call model.plot({name!r}, x, y).")
    if not (plots := build_plots(name, model, predictions)):
        names = ", ".join(other for other in PLOT_NAMES if build_plots(other, model, predictions))
        raise InputError(f"Plot {name!r} does not apply to this model. Choose from {names}.")
    return draw_figure(plots)


def use_figure_style(text: str) -> AbstractContextManager[None]:
    """Return a context in which matplotlib can draw the characters of `text`."""
    # parse_math would treat a label such as $5-$10 as a formula.
    return matplotlib.rc_context(
        {"text.parse_math": False, "font.family": _find_font_families(text)}
    )


def draw_figure(plots: list[Plot]) -> Figure:
    widths, heights = zip(*(_compute_size(plot.chart) for plot in plots), strict=True)
    with use_figure_style(repr(plots)):
        figure = NotebookFigure((max(widths), sum(heights)), layout="constrained")
        panels = figure.subfigures(len(plots), squeeze=False)[:, 0]
        for panel, plot in zip(panels, plots, strict=True):
            _draw_plot(panel, plot)
    return figure


def _compute_size(chart: charts.Chart) -> tuple[float, float]:
    """Return (width, height) in inches."""
    match chart:
        case charts.Bars():
            return WIDTH, 1.2 + LINE_HEIGHT * min(len(chart.labels), MAX_LINES)
        case charts.Table():
            width = CHARACTER_WIDTH * sum(_compute_column_widths(chart))
            return max(WIDTH, width), 1.2 + LINE_HEIGHT * min(len(chart.rows), MAX_LINES)
        case charts.ConfusionMatrix():
            label_width = CHARACTER_WIDTH * min(20, max(map(len, chart.labels)))
            side = max(3, 0.38 * len(chart.labels)) + label_width + 1
            return max(WIDTH, side), side
        case charts.ImageGrid():
            return 1.25 * WIDTH, 0.8 + 1.3 * math.ceil(len(chart.images) / IMAGES_PER_ROW)
    return WIDTH, HEIGHT + 0.6


def _draw_plot(panel: SubFigure, plot: Plot) -> None:
    panel.suptitle(plot.title)
    lines = [line for text in (plot.caption, plot.warning) for line in textwrap.wrap(text, 90)]
    panel.supxlabel("\n".join(lines), fontsize="small", color="dimgray")
    match plot.chart:
        case charts.Curves():
            _draw_curves(panel.subplots(), plot.chart)
        case charts.Lines():
            _draw_lines(panel.subplots(), plot.chart)
        case charts.Scatter():
            _draw_scatter(panel.subplots(), plot.chart)
        case charts.Bars():
            _draw_bars(panel.subplots(), plot.chart)
        case charts.ConfusionMatrix():
            _draw_confusion_matrix(panel.subplots(), plot.chart)
        case charts.ImageGrid():
            draw_images(panel, plot.chart)
        case charts.Table():
            _draw_table(panel.subplots(), plot.chart)


def _draw_curves(axes: Axes, chart: charts.Curves) -> None:
    marker = "." if len(chart.epochs) <= 30 else None
    for name, values in chart.series.items():
        axes.plot(chart.epochs, values, color=chart.colors[name], label=name, marker=marker)
    if chart.kept_epoch:
        axes.axvline(chart.kept_epoch, color="gray", linestyle=":", label="kept epoch")
    axes.set_yscale("log" if chart.axis.kind == "log" else "linear")
    _configure_axis(axes.xaxis, EPOCH_AXIS)
    _configure_axis(axes.yaxis, chart.axis)
    axes.legend(ncols=4, **LEGEND_STYLE)


def _draw_lines(axes: Axes, chart: charts.Lines) -> None:
    handles = []
    for line, color in zip(chart.lines, COLORS, strict=False):
        handles += axes.plot(line.x, line.y, color=color)
        if line.markers:
            axes.scatter(*line.markers, s=30, color=color, zorder=3)
    if chart.reference:
        axes.plot(*chart.reference, color="gray", linestyle="--", linewidth=1)
    _configure_axis(axes.xaxis, chart.x_axis)
    _configure_axis(axes.yaxis, chart.y_axis)
    # Explicit handles, because matplotlib otherwise omits a label that starts with an underscore.
    names = [line.name for line in chart.lines]
    axes.legend(handles, names, ncols=2 if max(map(len, names)) > 22 else 3, **LEGEND_STYLE)


def _draw_scatter(axes: Axes, chart: charts.Scatter) -> None:
    axes.scatter(chart.x, chart.y, s=12, color=BLUE, alpha=0.4, linewidths=0)
    x_limits = np.array([chart.x.min(), chart.x.max()])
    axes.plot(x_limits, chart.ideal_slope * x_limits, color=ORANGE)
    _configure_axis(axes.xaxis, chart.x_axis)
    _configure_axis(axes.yaxis, chart.y_axis)


def _configure_axis(target: MatplotlibAxis, axis: charts.Axis) -> None:
    target.set_label_text(axis.label)
    target.grid(alpha=0.25)
    target.set_major_formatter(lambda value, _: axis.format(value))
    target.set_minor_formatter(NullFormatter())
    if axis.kind == "log":  # whole decades, so that at least two ticks have labels
        low, high = np.log10(target.get_data_interval())
        target.axes.set_ylim(10 ** np.floor(low), 10 ** (np.floor(high) + 1))
    else:
        is_integer = axis.kind == "count"
        target.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=is_integer, min_n_ticks=1))


def _draw_bars(axes: Axes, chart: charts.Bars) -> None:
    indices = range(min(len(chart.labels), MAX_LINES))
    bars = axes.barh(indices, chart.lengths[:MAX_LINES], color=BLUE)
    axes.bar_label(bars, chart.notes[:MAX_LINES], padding=4, fontsize="small")
    axes.set_yticks(indices, [truncate_text(label, 30) for label in chart.labels[:MAX_LINES]])
    axes.set(xticks=[], xlim=(0, 1.25), ylim=(len(indices) - 0.5, -0.5), frame_on=False)
    _label_truncation(axes, len(chart.labels))


def _draw_confusion_matrix(axes: Axes, chart: charts.ConfusionMatrix) -> None:
    on_diagonal = np.eye(len(chart.labels), dtype=bool)[..., None]
    colors = np.where(on_diagonal, to_rgba(BLUE), to_rgba(ORANGE))
    colors[..., 3] = chart.opacities
    axes.imshow(colors)
    for row, column in np.argwhere(chart.counts).tolist():
        count = f"{chart.counts[row, column]:,}"
        axes.text(column, row, count, ha="center", va="center", fontsize="small")
    labels = [truncate_text(label, 20) for label in chart.labels]
    axes.set_xticks(range(len(labels)), labels, rotation=90 if max(map(len, labels)) > 3 else 0)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel="predicted", ylabel="actual")


def draw_images(panel: SubFigure, chart: charts.ImageGrid) -> None:
    column_count = min(len(chart.images), IMAGES_PER_ROW)
    grid = panel.add_gridspec(math.ceil(len(chart.images) / column_count), column_count)
    for index, (image, caption) in enumerate(zip(chart.images, chart.captions, strict=True)):
        axes = panel.add_subplot(grid[index])
        axes.imshow(np.asarray(image.convert("RGB")), interpolation="nearest")
        lines = [wrapped for line in caption.split("\n") for wrapped in textwrap.wrap(line, 13)[:3]]
        axes.set_title("\n".join(lines), fontsize="small")
        axes.set_axis_off()


def _draw_table(axes: Axes, chart: charts.Table) -> None:
    widths = _compute_column_widths(chart)
    rows = [chart.header, *chart.rows[:MAX_LINES]]
    table = axes.table(
        [[truncate_text(cell, 70) for cell in row] for row in rows],
        colWidths=[width / sum(widths) for width in widths],
        cellLoc="left",
        edges="B",
        loc="center",
    )
    table.auto_set_font_size(False)
    for (row, _), cell in table.get_celld().items():
        cell.PAD = 0
        cell.set(height=1 / len(rows), edgecolor="lightgray")
        cell.set_text_props(fontsize="small", fontweight="normal" if row else "bold")
    axes.set_axis_off()
    _label_truncation(axes, len(chart.rows))


def _compute_column_widths(chart: charts.Table) -> list[int]:
    """Return the width of each column in characters."""
    columns = zip(chart.header, *chart.rows[:MAX_LINES], strict=True)
    return [3 + min(70, max(map(len, column))) for column in columns]


def _label_truncation(axes: Axes, line_count: int) -> None:
    if line_count > MAX_LINES:
        axes.set_title(f"The first {MAX_LINES} of {line_count:,}", fontsize="small")


def _find_font_families(text: str) -> list[str]:
    """Return the default families, then fallbacks for the glyphs of `text` that they lack."""
    families = list(matplotlib.rcParams["font.family"])
    default_font = font_manager.findfont(font_manager.FontProperties())
    missing = set(map(ord, text)) - _get_code_points(default_font)
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: font.name):
        if not missing:
            break
        is_regular = (font.style, font.weight) == ("normal", 400) and "Last Resort" not in font.name
        if is_regular and (covered := missing & _get_code_points(font.fname)):
            families.append(font.name)
            missing -= covered
    return families


@cache
def _get_code_points(font_path: str) -> frozenset[int]:
    with suppress(OSError, RuntimeError):  # matplotlib's font cache may list a deleted file
        return frozenset(font_manager.get_font(font_path).get_charmap())
    return frozenset()
