"""Write the report: one self-contained HTML page without scripts."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ann.config.metric_names import METRICS
from ann.inference.model import InferenceModel, Predictions
from ann.report import summary
from ann.report.charts import Plot, Table, format_number
from ann.report.html import render_section, render_warning
from ann.report.markup import Content, Markup, make_tag
from ann.report.plots import PLOT_NAMES, build_plots
from ann.utils.atomic_write import write_atomic

STYLESHEET_PATH = Path(__file__).with_name("page.css")
# Blocks scripts and network requests, whatever the page contains.
CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
HIDDEN_SETTINGS = ("out", "progress", "report", "compile", "variants")


def write_page(
    path: Path, model: InferenceModel, predictions: Predictions | None, command: str = ""
) -> None:
    """Without `predictions`, the page shows only the model's recorded history and metrics."""
    evaluation = summary.get_recorded_metrics(model)
    if predictions and predictions.split_name not in model.metrics:
        evaluation = predictions.split_name, predictions.metrics
    headline, detail, warning = "A trained network", "", ""
    if evaluation:
        headline, detail = summary.format_headline(model, *evaluation)
        warning = summary.format_warnings(model, *evaluation)
        if predictions and (row_count := len(predictions.row_indices)) < evaluation[1]["total"]:
            detail += f" The plots use {row_count:,} of these rows, chosen at random."
    head = [
        make_tag("meta", charset="utf-8"),
        make_tag("meta", http_equiv="Content-Security-Policy", content=CONTENT_SECURITY_POLICY),
        make_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        make_tag("title", f"ann: {headline}"),
        make_tag("link", rel="icon", href="data:,"),  # prevents a favicon request
        make_tag("style", Markup(STYLESHEET_PATH.read_text("utf-8"))),
    ]
    header = [
        make_tag("h1", headline),
        make_tag("p", detail) if detail else "",
        make_tag("p", summary.format_description(model)),
        render_warning(warning),
    ]
    plots = [plot for name in PLOT_NAMES for plot in build_plots(name, model, predictions)]
    sections = [*map(render_section, plots), _render_sweep(model), _render_variants(model)]
    sections.append(_render_settings(model))
    if command:
        sections.append(_render_wide_section("To reproduce this run", make_tag("pre", command)))
    body = make_tag("body", make_tag("header", header), make_tag("main", sections))
    page = make_tag("html", make_tag("head", head), body, lang="en")
    # A file name may contain undecodable bytes, which Python represents as surrogates.
    write_atomic(path, f"<!doctype html>\n{page}\n".encode(errors="replace"))


def _render_sweep(model: InferenceModel) -> Content:
    if not (trials := model.metrics.get("sweep")):
        return ""
    names = list(max(trials, key=len))
    rows = [[_format_value(trial.get(name)) for name in names] for trial in trials]
    table = Table([name.replace("_", " ") for name in names], rows)
    metric = model.settings.metric
    criterion = f"best validation {METRICS[metric].title}" if metric else "lowest validation loss"
    return render_section(Plot("Sweep", f"The trial with the {criterion} is chosen.", table))


def _render_variants(model: InferenceModel) -> Content:
    if not (variants := model.metrics.get("variants")):
        return ""
    rows = [
        [
            f"{variant['weight']:.0%}",
            str(variant["kept_epoch"] or "none"),
            str(variant["epochs"]),
            variant["options"] or "none",
        ]
        for variant in variants
    ]
    caption = "A variant's options override the settings below. One with a weight of 0 is dropped."
    table = Table(["weight", "kept epoch", "epochs", "options"], rows)
    return render_section(Plot("Variants", caption, table))


def _render_settings(model: InferenceModel) -> Markup:
    """Show the effective values, such as the device that ran, rather than the requested ones."""
    keys = ("device", "compiled", "compile_fallback", "ranks", "streamed", "stopped", "kept_epoch")
    values = asdict(model.settings) | {name: model.metrics.get(name) for name in keys}
    if values["precision"] == "bfloat16" and not model.metrics.get("bfloat16"):
        values["precision"] = "float32"
    entries = [
        make_tag(
            "div", make_tag("dt", name.replace("_", " ")), make_tag("dd", _format_value(value))
        )
        for name, value in values.items()
        if value is not None and name not in HIDDEN_SETTINGS
    ]
    return _render_wide_section("Settings and device", make_tag("dl", entries))


def _render_wide_section(title: str, content: Content) -> Markup:
    return make_tag("section", make_tag("h2", title), content, class_="wide")


def _format_value(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return "yes" if value else "no"
        case float():
            return format_number(value)
        case tuple():
            return ", ".join(map(_format_value, value)) or "none"
        case dict():
            return ", ".join(f"{key}={_format_value(entry)}" for key, entry in value.items())
    return str(value)
