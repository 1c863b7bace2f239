"""Summarize a model, for the report's header and for notebook output."""

from typing import Any

from ann.inference.headline import format_decision_threshold, format_label_metrics, order_metrics
from ann.inference.metrics import LEAKAGE_WARNINGS, is_at_baseline
from ann.inference.model import InferenceModel
from ann.report.charts import capitalize_first, format_number
from ann.report.history_plots import BAGGING_NOTE, plot_loss_curves, plot_score_curves
from ann.report.html import render_chart
from ann.report.markup import Markup, make_tag
from ann.utils.formatting import format_count

STOP_WARNINGS = {
    "interrupted": "Training was interrupted.",
    "time_limit": "time_limit shortened the training.",
    "diverged": "Training diverged, so these are the last finite weights. Lower learning_rate.",
}


def get_recorded_metrics(model: InferenceModel) -> tuple[str, dict[str, Any]] | None:
    """Return (split name, metrics) of the test split, or else of the validation split."""
    names = [name for name in ("test", "validation") if name in model.metrics]
    return (names[0], model.metrics[names[0]]) if names else None


def format_headline(
    model: InferenceModel, split_name: str, scores: dict[str, Any]
) -> tuple[str, str]:
    """Return (headline, detail)."""
    headline, detail = _format_scores(model, split_name, scores)
    if split_name == "validation" and model.metrics.get("bagged"):
        detail += f" {BAGGING_NOTE} The full ensemble usually scores better."
    if split_name == "validation" and model.metrics.get("refit_epochs"):
        detail += " These are the latest rows. The model was then refitted with them."
    return headline, detail


def _format_scores(
    model: InferenceModel, split_name: str, scores: dict[str, Any]
) -> tuple[str, str]:
    rows = format_count(scores["total"], f"{split_name} row")
    if "pinball_loss" in scores:
        headline = f"Quantile {scores['quantile']:g} covers {scores['coverage']:.1%} of the targets"
        return headline, f"On {rows}, the pinball loss is {format_number(scores['pinball_loss'])}."
    lead, *others = order_metrics(scores, model.settings)
    if "rmse" in scores:
        rmse, mae = format_number(scores["rmse"]), format_number(scores["mae"])
        r2 = f"R² {scores['r2']:.3f}"
        if lead == "mae":
            return f"MAE {mae}, {r2}", f"On {rows}, the RMSE is {rmse}."
        headline = f"{r2}, RMSE {rmse}" if lead == "r2" else f"RMSE {rmse}, {r2}"
        return headline, f"On {rows}, the mean absolute error is {mae}."
    if "per_label" in scores:
        detail = f"{scores['correct']:,} of {rows} have every label correct."
    else:
        baseline = max(counts["total"] for counts in scores["per_class"].values()) / scores["total"]
        detail = (
            f"{scores['correct']:,} of {rows} are correct. "
            f"The majority-class baseline is {baseline:.1%}."
        )
    if "threshold" in scores:
        detail += f" At threshold {scores['threshold']:g}: {scores['threshold_accuracy']:.2%}."
    shown = [lead, "roc_auc"] if lead == "average_precision" and "roc_auc" in others else [lead]
    if others := [name for name in others if name not in shown]:
        detail += f" {capitalize_first(format_label_metrics(scores, others))}."
    if threshold := model.decision_threshold:
        detail += f" {format_decision_threshold(threshold)}."
    if lead == "accuracy":
        return f"{scores['accuracy']:.2%} accuracy", detail
    return capitalize_first(format_label_metrics(scores, shown)), detail


def format_warnings(model: InferenceModel, split_name: str, scores: dict[str, Any]) -> str:
    warnings = [STOP_WARNINGS.get(model.metrics.get("stopped", ""), "")]
    if is_at_baseline(scores):
        warnings.append("This model is no better than a constant prediction.")
    if split_name in model.maybe_seen:
        warnings.append(LEAKAGE_WARNINGS[split_name])
    if split_name == "training":
        warnings.append("No rows were held out, so expect worse results on new data.")
    elif split_name == "validation":
        warnings.append(
            "There is no test split. The validation rows were used for model selection."
        )
    return " ".join(filter(None, warnings))


def format_description(model: InferenceModel) -> str:
    architecture, member_count = model.architecture, len(model.members)
    shapes = dict.fromkeys(
        "-".join(map(str, [len(layers[0].weights), *(len(layer.biases) for layer in layers)]))
        for layers in model.members
    )
    shape = " or ".join(shapes)
    names = ", ".join(dict.fromkeys(map(str, model.settings.activation)))
    activations = f" ({names})" if architecture.activations else ""
    text = f"A {shape} network{activations}"
    if member_count > 1:
        text = f"An ensemble of {member_count} networks, each {shape}{activations},"
    sizes = (array.size for layers in model.members for layer in layers for array in layer)
    text += f" with {sum(sizes):,} parameters"
    if model.history:
        text += f", trained for {format_count(len(model.history), 'epoch')}"
    if seconds := model.metrics.get("seconds"):
        text += f" in {seconds:,.1f} s on {model.metrics['device']}"
    encoder, input_count = model.input_encoder, architecture.widths[0]
    column_count = len(encoder.table.columns) if encoder.table else encoder.feature_count
    if column_count != input_count:
        text += f". It encodes {format_count(column_count, 'column')} as {input_count:,} inputs"
    return text + "."


def render_card(model: InferenceModel) -> Markup:
    """Render the notebook output. Styles are inline, since a stylesheet would affect all cells."""
    lines = []
    if recorded := get_recorded_metrics(model):
        split_name, scores = recorded
        headline, detail = format_headline(model, split_name, scores)
        if split_name in model.maybe_seen:
            detail += f" {LEAKAGE_WARNINGS[split_name]}"
        title = make_tag("div", make_tag("b", headline), style="font-size:1.4em")
        lines = [title, make_tag("div", detail)]
    curves = [
        make_tag("div", render_chart(plot), style="flex:0 1 360px")
        for plot in (*plot_loss_curves(model), *plot_score_curves(model))
    ]
    charts = make_tag("div", curves, style="display:flex;flex-wrap:wrap;gap:1em")
    return make_tag("div", lines, make_tag("div", format_description(model)), charts)
