"""Render line and scatter charts as inline SVG, which avoids the slow import of matplotlib."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.report.charts import BLUE, COLORS, EPOCH_AXIS, ORANGE, Axis, Curves, Lines, Scatter
from ann.report.markup import Content, Markup, make_tag

WIDTH, HEIGHT = 420, 270
TOP, BOTTOM, RIGHT = 10, HEIGHT - 40, WIDTH - 14
FONT_SIZE, CHARACTER_WIDTH = 13, 7.6
MAX_TICK_INTERVALS = 6
MAX_MARKED_POINTS = 30  # a longer curve has no markers


@dataclass(frozen=True)
class Scale:
    """Maps values in [low, high] to pixels in [start, end]."""

    axis: Axis
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def fit(cls, axis: Axis, values: NDArray[Any], start: float, end: float) -> "Scale":
        values = values[np.isfinite(values)]
        low, high = float(values.min()), float(values.max())
        if axis.kind == "log":
            low, high = 10.0 ** math.floor(math.log10(low)), 10.0 ** (math.log10(high) // 1 + 1)
            return cls(axis, low, high, start, end)
        is_flat = math.isclose(low, high, rel_tol=1e-6)
        margin = (abs(high) / 20 or 1) if is_flat else (high - low) / 25
        return cls(axis, low - margin, high + margin, start, end)

    def to_pixels(self, values: Any) -> Any:
        transform = np.log10 if self.axis.kind == "log" else np.asarray
        ends = transform([self.low, self.high])
        return np.interp(transform(values), ends, (self.start, self.end)).round(1)

    def get_ticks(self, max_intervals: int = MAX_TICK_INTERVALS) -> dict[float, str]:
        """Return the label of each tick value."""
        if self.axis.kind == "log":
            first, last = round(math.log10(self.low)), round(math.log10(self.high))
            powers = range(first, last + 1, math.ceil((last - first) / max_intervals))
            return {10.0**power: self.axis.format(10.0**power) for power in powers}
        min_step = max((self.high - self.low) / max_intervals, self.axis.kind == "count")
        decade = 10.0 ** math.floor(math.log10(min_step))
        step = next(size * decade for size in (1, 2, 5, 10) if size * decade >= min_step)
        multiples = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return {step * multiple: self.axis.format(step * multiple) for multiple in multiples}


def draw_curves(chart: Curves, title: str) -> Markup:
    all_values = np.concatenate(list(chart.series.values()))
    x, y = _fit_scales(EPOCH_AXIS, chart.epochs, chart.axis, all_values)
    marks, legend_entries = [], []
    for name, values in chart.series.items():
        color, is_finite = chart.colors[name], np.isfinite(values)
        points = _format_points(x, chart.epochs[is_finite], y, values[is_finite])
        marks.append(_draw_line(points, color))
        if len(points) <= MAX_MARKED_POINTS:
            marks.append(_draw_dots(points, color, size=5))
        legend_entries.append(_make_legend_entry(name, color))
    if chart.kept_epoch:
        line = f"M{x.to_pixels(chart.kept_epoch)},{TOP}V{BOTTOM}"
        marks.append(_draw_dashed_path(line))
        legend_entries.append(["┊\N{NO-BREAK SPACE}", f"kept epoch {chart.kept_epoch:,}"])
    return _add_legend(_draw_axes(title, x, y, marks), legend_entries)


def draw_lines(chart: Lines, title: str) -> Markup:
    paths = [(line.x, line.y) for line in chart.lines] + [chart.reference or ((), ())]
    xs, ys = (np.concatenate(values) for values in zip(*paths, strict=True))
    x, y = _fit_scales(chart.x_axis, xs, chart.y_axis, ys)
    marks, legend_entries = [], []
    if chart.reference:
        points = _format_points(x, chart.reference[0], y, chart.reference[1])
        marks.append(_draw_dashed_path(f"M{'L'.join(points)}"))
    for line, color in zip(chart.lines, COLORS, strict=False):
        points = _format_points(x, line.x, y, line.y)
        marks.append(_draw_line([point for point, _ in groupby(points)], color))
        if line.markers:
            points = _format_points(x, line.markers[0], y, line.markers[1])
            marks.append(_draw_dots(points, color, size=8))
        legend_entries.append(_make_legend_entry(make_tag("bdi", line.name), color))
    return _add_legend(_draw_axes(title, x, y, marks), legend_entries)


def _make_legend_entry(name: Content, color: str) -> list[Content]:
    return [make_tag("b", "━\N{NO-BREAK SPACE}", style=f"color:{color}"), name]


def _add_legend(svg: Markup, entries: list[list[Content]]) -> Markup:
    spans = [
        make_tag("span", entry, style="display:inline-block;margin:0 .5em") for entry in entries
    ]
    return make_tag("div", svg, make_tag("div", spans, style="text-align:center;font-size:13px"))


def draw_scatter(chart: Scatter, title: str) -> Markup:
    ideal = chart.ideal_slope * chart.x
    x, y = _fit_scales(chart.x_axis, chart.x, chart.y_axis, np.concatenate([chart.y, ideal]))
    ends = [chart.x.argmin(), chart.x.argmax()]
    line = _draw_line(_format_points(x, chart.x[ends], y, ideal[ends]), ORANGE)
    dots = make_tag(
        "g", _draw_dots(_format_points(x, chart.x, y, chart.y), BLUE, size=4), stroke_opacity=0.4
    )
    return _draw_axes(title, x, y, [dots, line])


def _fit_scales(
    x_axis: Axis, xs: NDArray[Any], y_axis: Axis, ys: NDArray[Any]
) -> tuple[Scale, Scale]:
    y = Scale.fit(y_axis, ys, BOTTOM, TOP)
    return Scale.fit(x_axis, xs, 34 + _get_max_label_width(y), RIGHT), y


def _get_max_label_width(scale: Scale) -> float:
    return round(CHARACTER_WIDTH * max(map(len, scale.get_ticks().values()), default=1))


def _draw_axes(title: str, x: Scale, y: Scale, marks: Content) -> Markup:
    max_intervals = int((x.end - x.start) / (_get_max_label_width(x) + 10))
    grid, labels = [], []
    for value, text in x.get_ticks(int(np.clip(max_intervals, 2, MAX_TICK_INTERVALS))).items():
        grid.append(f"M{x.to_pixels(value)},{TOP}V{BOTTOM}")
        labels.append(make_tag("text", text, x=x.to_pixels(value), y=BOTTOM + 17))
    for value, text in y.get_ticks().items():
        pixel = y.to_pixels(value)
        grid.append(f"M{x.start},{pixel}H{x.end}")
        labels.append(make_tag("text", text, x=x.start - 6, y=pixel, dy=4, text_anchor="end"))
    labels.append(make_tag("text", x.axis.label, x=(x.start + x.end) / 2, y=HEIGHT - 5))
    labels.append(
        make_tag("text", y.axis.label, x=-(TOP + BOTTOM) / 2, y=13, transform="rotate(-90)")
    )
    return make_tag(
        "svg",
        make_tag("path", d="".join(grid), stroke_opacity=0.25, **_make_stroke("gray", 1)),
        make_tag("g", labels, fill="currentColor", font_size=FONT_SIZE, text_anchor="middle"),
        marks,
        viewBox=f"0 0 {WIDTH} {HEIGHT}",
        role="img",
        aria_label=title,
        style="width:100%;overflow:visible",
    )


def _format_points(x: Scale, xs: NDArray[Any], y: Scale, ys: NDArray[Any]) -> list[str]:
    return [f"{a:g},{b:g}" for a, b in zip(x.to_pixels(xs), y.to_pixels(ys), strict=True)]


def _draw_line(points: list[str], color: str) -> Markup:
    return make_tag(
        "polyline", points=" ".join(points), stroke_linejoin="round", **_make_stroke(color, 2)
    )


def _draw_dashed_path(path: str) -> Markup:
    return make_tag("path", d=path, stroke_dasharray="3 4", **_make_stroke("gray", 1))


def _draw_dots(points: list[str], color: str, size: float) -> Markup:
    """Draw each point as a zero-length path with round caps."""
    dots = (make_tag("path", d=f"M{point}h0") for point in points)
    return make_tag("g", dots, **_make_stroke(color, size))


def _make_stroke(color: str, width: float) -> dict[str, object]:
    return {"fill": "none", "stroke": color, "stroke_width": width, "stroke_linecap": "round"}
