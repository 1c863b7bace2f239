"""Render a plot as HTML."""

import base64
import io

from ann.report import charts
from ann.report.charts import BLUE, ORANGE, Plot, truncate_text
from ann.report.markup import Content, Markup, join_markup, make_tag
from ann.report.svg import draw_curves, draw_lines, draw_scatter

MAX_EXPANDED_ROWS = 30
COLLAPSED_ROW_COUNT = 15
MAX_HALF_WIDTH_CLASSES = 12  # a larger matrix gets the page's whole width
MAX_HORIZONTAL_LABEL_LENGTH = 3  # longer column labels are rotated


def render_section(plot: Plot) -> Markup:
    chart = plot.chart
    is_wide = isinstance(chart, charts.ImageGrid | charts.Table) or (
        isinstance(chart, charts.ConfusionMatrix) and len(chart.labels) > MAX_HALF_WIDTH_CLASSES
    )
    return make_tag(
        "section",
        make_tag("h2", plot.title),
        make_tag("p", plot.caption),
        render_warning(plot.warning),
        render_chart(plot),
        class_="wide" if is_wide else None,
    )


def render_warning(text: str) -> Content:
    return make_tag("p", text, class_="warning") if text else ""


def render_chart(plot: Plot) -> Markup:
    match plot.chart:
        case charts.Curves():
            return draw_curves(plot.chart, plot.title)
        case charts.Lines():
            return draw_lines(plot.chart, plot.title)
        case charts.Scatter():
            return draw_scatter(plot.chart, plot.title)
        case charts.Bars():
            return _render_bars(plot.chart)
        case charts.ConfusionMatrix():
            return _render_confusion_matrix(plot.chart)
        case charts.ImageGrid():
            return _render_images(plot.chart)
        case charts.Table():
            return _render_table(plot.chart)


def _render_bars(chart: charts.Bars) -> Markup:
    rows = [
        make_tag(
            "tr",
            make_tag("th", _render_label(label, 60)),
            make_tag("td", make_tag("div", style=f"width:{length:.1%};background:{BLUE}")),
            make_tag("td", note),
        )
        for label, length, note in zip(chart.labels, chart.lengths, chart.notes, strict=True)
    ]
    return _render_collapsible("", rows, "bars")


def _render_confusion_matrix(chart: charts.ConfusionMatrix) -> Markup:
    css_class = "rotated" if max(map(len, chart.labels)) > MAX_HORIZONTAL_LABEL_LENGTH else None
    headers = [make_tag("th", _render_label(label, 20), class_=css_class) for label in chart.labels]
    rows = [make_tag("tr", make_tag("td", "actual ↓\npredicted →", class_="corner"), headers)]
    for actual, label in enumerate(chart.labels):
        cells = [make_tag("th", _render_label(label, 20))]
        for predicted, count in enumerate(chart.counts[actual]):
            opacity = int(255 * chart.opacities[actual, predicted])
            color = f"{BLUE if actual == predicted else ORANGE}{opacity:02x}"
            text = f"{count:,}" if count else ""
            cells.append(make_tag("td", text, style=f"background:{color}"))
        rows.append(make_tag("tr", cells))
    return _render_scrollable(rows, "confusion")


def _render_images(chart: charts.ImageGrid) -> Markup:
    figures = []
    for image, caption in zip(chart.images, chart.captions, strict=True):
        png = io.BytesIO()
        image.save(png, "PNG")
        source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        # The arrow must point from actual to predicted, also between right-to-left labels.
        text = caption.replace("→", "\N{LEFT-TO-RIGHT MARK}→")
        image_tag = make_tag("img", src=source, alt="")
        figures.append(make_tag("figure", image_tag, make_tag("figcaption", text)))
    return make_tag("div", figures, class_="images")


def _render_table(chart: charts.Table) -> Markup:
    header = make_tag("tr", (make_tag("th", _render_label(text, 40)) for text in chart.header))
    rows = [
        make_tag("tr", (make_tag("td", _render_label(text, 300)) for text in row))
        for row in chart.rows
    ]
    return _render_collapsible(header, rows, "rows")


def _render_label(text: str, max_length: int) -> Markup:
    """Isolate the text's direction with <bdi>. The tooltip of truncated text has all of it."""
    truncated = truncate_text(text, max_length)
    return make_tag("bdi", truncated, title=text if truncated != text else None)


def _render_collapsible(header: Content, rows: list[Markup], css_class: str) -> Markup:
    if len(rows) <= MAX_EXPANDED_ROWS:
        return _render_scrollable([header, rows], css_class)
    first, rest = rows[:COLLAPSED_ROW_COUNT], rows[COLLAPSED_ROW_COUNT:]
    summary = make_tag("summary", f"{len(rest):,} more")
    details = make_tag("details", summary, _render_scrollable([header, rest], css_class))
    return join_markup([_render_scrollable([header, first], css_class), details])


def _render_scrollable(rows: Content, css_class: str) -> Markup:
    """Wrap a table so that it scrolls horizontally on a narrow screen, rather than the page."""
    return make_tag("div", make_tag("table", rows, class_=css_class), class_="scrollable")
