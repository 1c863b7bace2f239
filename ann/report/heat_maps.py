"""Heat maps of each pixel's contribution to a prediction."""

from collections.abc import Iterator, Sequence

from ann.inference.explain.explainer import Explainer
from ann.inference.explain.outputs import get_output_names
from ann.inference.model import Predictions
from ann.preprocessing.inputs import FeatureMatrix
from ann.report.charts import ImageGrid, Plot, format_number
from ann.report.images import convert_row_to_image, make_thumbnail, render_signed_values
from ann.utils.arrays import sample_indices

MAX_HEAT_MAPS, REPORT_HEAT_MAPS = 24, 6


def plot_heat_maps(predictions: Predictions) -> Iterator[Plot]:
    model = predictions.model
    if not model.input_encoder.image_stats:
        return
    matrix = predictions.take_inputs(sample_indices(len(predictions.row_indices), REPORT_HEAT_MAPS))
    explainer = Explainer(model, 0 if model.classes is None else None, device="cpu")
    yield build_heat_map_plot(explainer, matrix, [""] * len(matrix.values))


def build_heat_map_plot(explainer: Explainer, matrix: FeatureMatrix, names: Sequence[str]) -> Plot:
    """Show each image, under its name, beside its heat map."""
    model, encoder = explainer.model, explainer.model.input_encoder
    assert encoder.image_shape
    rows = (row for part in explainer.iter_explanations(matrix) for row in zip(*part, strict=True))
    images, captions, output_names = [], [], get_output_names(model)
    for pixels, name, (contributions, baseline, index) in zip(
        matrix.values, names, rows, strict=True
    ):
        total = baseline + contributions.sum()
        images += [
            make_thumbnail(convert_row_to_image(pixels, encoder)),
            render_signed_values(contributions, encoder.image_shape),
        ]
        is_regression = model.classes is None
        result = (
            format_number(total) if is_regression else f"{output_names[index]} ({abs(total):.0%})"
        )
        captions += [name, result]
    caption = (
        "Each image is followed by its heat map. Blue pixels raise the prediction in the caption, "
        "relative to the background, and orange pixels lower it."
    )
    return Plot("Heat maps", caption, ImageGrid(images, captions))
