"""Plots of individual rows and units: worst errors, sample inputs and first-layer weights."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.inference import decisions
from ann.inference.model import InferenceModel, Predictions
from ann.preprocessing.inputs import InputEncoder
from ann.preprocessing.scaling import get_layer_image_shape
from ann.preprocessing.targets import MultilabelEncoder, TargetScaler
from ann.report.charts import ImageGrid, Plot, Table, format_number
from ann.report.columns import get_input_columns
from ann.report.images import convert_row_to_image, make_thumbnail, render_signed_values
from ann.utils.arrays import is_sparse, sample_indices
from ann.utils.formatting import format_list

MAX_IMAGES, MAX_ROWS, MAX_COLUMNS, MAX_NONZEROS = 24, 8, 16, 3
MAX_UNITS = 48


def plot_worst_errors(predictions: Predictions) -> Iterator[Plot]:
    model, actual, predicted = predictions.model, predictions.actual, predictions.predicted
    max_rows, confidence_column = _get_max_rows(model), {}
    if isinstance(encoder := model.target_encoder, MultilabelEncoder):
        threshold = np.asarray(model.decision_threshold or decisions.DEFAULT_THRESHOLD)
        margins = predictions.probabilities - threshold
        errors = np.abs(margins * (actual != predicted)).sum(axis=1)
        if not len(indices := np.argsort(-errors)[: min(max_rows, np.count_nonzero(errors))]):
            return
        title, caption = "Most confident errors", "These often include mislabelled rows."
    elif isinstance(encoder, TargetScaler):
        errors = np.abs(encoder.compute_encoded_values(predictions.logits) - predictions.y).sum(1)
        indices = np.argsort(-errors, kind="stable")[:max_rows]
        title, caption = "Largest errors", "The rows with the largest absolute error."
    elif len(error_indices := np.flatnonzero(actual != predicted)):
        confidence = predictions.probabilities[error_indices, predicted[error_indices]]
        order = np.argsort(-confidence, kind="stable")[:max_rows]
        indices = error_indices[order]
        confidence_column["confidence"] = [f"{value:.0%}" for value in confidence[order]]
        title, caption = "Most confident errors", "These often include mislabelled rows."
        if len(error_indices) > max_rows:
            caption += f" Showing {max_rows} of {len(error_indices):,}."
        if model.input_encoder.image_stats:
            caption += " Each caption is actual → predicted, then the confidence."
    else:
        return
    annotations = {
        "actual": _format_targets(predictions, actual[indices]),
        "predicted": _format_targets(predictions, predicted[indices]),
    }
    chart = _make_row_chart(predictions, indices, annotations | confidence_column)
    yield Plot(title, caption, chart)


def plot_sample_inputs(predictions: Predictions) -> Iterator[Plot]:
    indices = sample_indices(len(predictions.row_indices), _get_max_rows(predictions.model))
    caption = f"Random {predictions.split_name} rows, as loaded."
    if predictions.model.input_encoder.image_stats:
        caption += " If the images are transposed, load the data with transpose_images."
    annotations = {"actual": _format_targets(predictions, predictions.actual[indices])}
    yield Plot("Sample inputs", caption, _make_row_chart(predictions, indices, annotations))


def plot_first_layer_weights(model: InferenceModel) -> Iterator[Plot]:
    shape = get_layer_image_shape(model.input_encoder, model.scaling)
    if not shape or model.scaling.embedding:  # an embedded pixel has one weight per bin
        return
    weights = model.weights[0]
    units = np.arange(weights.shape[1])
    caption = "Each unit's weight per pixel: positive in blue, negative in orange."
    if len(units) > MAX_UNITS:
        units = np.argsort(-np.einsum("iu,iu->u", weights, weights), kind="stable")[:MAX_UNITS]
        caption += f" These {MAX_UNITS} of {weights.shape[1]:,} units have the largest weights."
    captions = [f"unit {unit}" for unit in units]
    if not model.settings.hidden and model.classes is not None:
        labels = model.classes[-weights.shape[1] :]  # a single output is the second class
        captions = [str(labels[unit]) for unit in units]
    images = [render_signed_values(weights[:, unit], shape) for unit in units]
    yield Plot("First-layer weights", caption, ImageGrid(images, captions))


def _get_max_rows(model: InferenceModel) -> int:
    return MAX_IMAGES if model.input_encoder.image_stats else MAX_ROWS


def _format_targets(predictions: Predictions, values: NDArray[Any]) -> list[str]:
    """Format class indices, label sets or regression values."""
    if predictions.class_names:
        return [predictions.class_names[index] for index in values]
    if (labels := predictions.model.classes) is not None:
        return [format_list(labels[row > 0], 3) or "(none)" for row in values]
    return ["; ".join(map(format_number, row[:3])) + "; …" * (len(row) > 3) for row in values]


def _make_row_chart(
    predictions: Predictions, indices: NDArray[Any], annotations: dict[str, list[str]]
) -> ImageGrid | Table:
    """`annotations` maps a heading to one text per index in `indices`."""
    values = predictions.take_inputs(indices).values
    if (encoder := predictions.model.input_encoder).image_stats:
        images = [make_thumbnail(convert_row_to_image(row, encoder)) for row in values]
        rows = zip(*annotations.values(), strict=True)
        return ImageGrid(images, ["\n".join([" → ".join(row[:2]), *row[2:]]) for row in rows])
    if is_sparse(predictions.matrix.values):  # the first columns would show only zeros
        columns = [("nonzero values", [_format_nonzeros(row) for row in values])]
    else:
        columns = list(_iter_dense_columns(values, predictions.model.input_encoder))
    header, cells = zip(*annotations.items(), *columns, strict=True)
    return Table(list(header), [list(row) for row in zip(*cells, strict=True)])


def _iter_dense_columns(
    values: NDArray[Any], input_encoder: InputEncoder
) -> Iterator[tuple[str, list[str]]]:
    """Yield (heading, one text per row) for the first `MAX_COLUMNS` columns."""
    columns = get_input_columns(input_encoder)
    for column in columns[:MAX_COLUMNS]:
        yield column.name, [column.format_cell(row[column.span]) for row in values]
    if len(columns) > MAX_COLUMNS:
        yield f"{len(columns) - MAX_COLUMNS:,} more", ["…"] * len(values)


def _format_nonzeros(row: NDArray[Any]) -> str:
    entries = [f"x[{index}] = {format_number(row[index])}" for index in np.flatnonzero(row)]
    return format_list(entries, MAX_NONZEROS)
