"""Write each input column's contribution to a model's predictions: CSV, or a PNG plot."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ann.cli.csv_output import check_output_paths, format_csv, get_row_ids, write_csv
from ann.cli.data_options import add_inference_options, add_model_argument, load_dataset, load_model
from ann.utils.atomic_write import open_atomic
from ann.utils.errors import InputError

if TYPE_CHECKING:
    from ann.data.dataset import Samples
    from ann.inference.explain.explainer import Explainer

log = logging.getLogger("ann")

DEFAULT_HEAT_MAP_FILE = "heat-maps.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add = parser.add_argument
    add("input", metavar="INPUT", help="a data file, an image or a directory")
    add(
        "--out",
        metavar="FILE",
        help="a .csv file, or a .png file for a plot "
        f"(default: CSV on standard output, or for images {DEFAULT_HEAT_MAP_FILE})",
    )
    add("--row", type=int, metavar="N", help="the row to plot, counted from 1")
    add(
        "--label",
        help="the class to explain (default: the predicted one), or which of several targets",
    )
    add("--background", metavar="DATA", help="rows to compare with (default: the training inputs)")
    add("--samples", type=int, metavar="N", help="comparisons per row (default: 4 to 64)")
    add_inference_options(parser)


def run(arguments: argparse.Namespace) -> None:
    model = load_model(arguments)
    check_output_paths([arguments.model, arguments.input, arguments.background], [arguments.out])
    output_path = arguments.out
    if not output_path and model.input_encoder.image_stats:
        output_path = DEFAULT_HEAT_MAP_FILE
        if Path(output_path).exists():
            raise InputError(f"{output_path} exists. Pass --out, to replace it or to name another.")
    is_plot = bool(output_path) and Path(output_path).suffix.lower() == ".png"
    if arguments.row is not None and not (is_plot and arguments.row > 0):
        raise InputError("--row needs a row number from 1, and a .png file as --out.")

    def load_inputs(source: str) -> "Samples":
        schema = model.get_input_schema()
        return load_dataset(source, arguments, schema, labelled=False).evaluation_samples

    label, target = (None, arguments.label) if model.classes is None else (arguments.label, None)
    if model.classes is None and target is None and model.architecture.widths[-1] > 1:
        raise InputError("The model has several targets. Pass the name or index of one as --label.")
    background = arguments.background and load_inputs(arguments.background).sample().x
    explainer = model.create_explainer(
        label, target, background, arguments.samples, arguments.device
    )
    samples = load_inputs(arguments.input)
    if not is_plot:
        write_csv(_iter_csv_chunks(explainer, samples, arguments.input), output_path)
        return
    from ann.report.explanation_figure import build_explanation_figure

    figure = build_explanation_figure(explainer, samples, arguments.row and arguments.row - 1)
    with open_atomic(Path(output_path)) as file:
        figure.savefig(file, format="png")
    log.info("Saved the plot in %s. Pass --row to plot another row.", output_path)


def _iter_csv_chunks(explainer: "Explainer", samples: "Samples", source: str) -> Iterator[str]:
    import numpy as np

    from ann.inference.explain.outputs import get_output_names

    model, row_offset = explainer.model, 0
    leading_names = ["input"] if model.classes is None else ["input", "label"]
    yield format_csv([leading_names + explainer.get_column_names(leading_names)])
    output_names = get_output_names(model)
    for chunk, matrix in model.iter_encoded_chunks(samples, source):
        start = 0
        for contributions, baselines, output_indices in explainer.iter_explanations(matrix):
            span = slice(start, start := start + len(baselines))
            ids = get_row_ids(chunk.ids, span, row_offset)
            values = np.column_stack([contributions, baselines]).tolist()
            yield format_csv(
                [
                    [*[name, output_names[index]][: len(leading_names)], *row]
                    for name, index, row in zip(ids, output_indices, values, strict=True)
                ]
            )
        row_offset += start
