"""Write a model's predictions as CSV."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ann.cli.csv_output import check_output_paths, format_csv, get_row_ids, write_csv
from ann.cli.data_options import (
    add_inference_options,
    add_model_argument,
    expand_wildcards,
    load_dataset,
    load_model,
)
from ann.utils.atomic_write import open_atomic
from ann.utils.errors import BlankImageError, InputError

if TYPE_CHECKING:
    from ann.data.dataset import Samples
    from ann.inference.intervals import IntervalPredictor
    from ann.model.model import Model

log = logging.getLogger("ann")

CELLS_PER_CHUNK = 500_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="data files, images or directories"
    )
    parser.add_argument("--out", metavar="FILE", help="output file (default: standard output)")
    parser.add_argument("--probabilities", action="store_true", help="add one column per class")
    parser.add_argument(
        "--interval",
        type=float,
        metavar="COVERAGE",
        help="for regression, add the columns lower and upper, at a coverage such as 0.9",
    )
    parser.add_argument(
        "--save-seen", metavar="PNG", help="save the preprocessed images as a contact sheet"
    )
    add_inference_options(parser)


def run(arguments: argparse.Namespace) -> None:
    arguments.inputs = [path for pattern in arguments.inputs for path in expand_wildcards(pattern)]
    model = load_model(arguments)
    _check_options(model, arguments)
    write_csv(_iter_csv_chunks(model, arguments), arguments.out)


def _iter_csv_chunks(model: "Model", arguments: argparse.Namespace) -> Iterator[str]:
    from ann.inference.intervals import IntervalPredictor

    intervals = None
    if arguments.interval is not None:
        calibration = model.interval_calibration
        intervals = IntervalPredictor(model.target_encoder, calibration, arguments.interval)
    yield format_csv([_make_header(model, arguments)])
    sheet = _ContactSheet(model) if arguments.save_seen else None
    for source, samples in _iter_inputs(model, arguments):
        for images, rows in _iter_prediction_rows(model, samples, source, intervals, arguments):
            if sheet:
                sheet.add(images, rows)
            yield format_csv(rows)
    if sheet:
        sheet.save(Path(arguments.save_seen))


def _check_options(model: "Model", arguments: argparse.Namespace) -> None:
    if arguments.probabilities and model.classes is None:
        raise InputError("--probabilities needs a classification model, not a regression model.")
    if arguments.save_seen and not model.input_encoder.image_stats:
        raise InputError("--save-seen needs a model that was trained on images.")
    check_output_paths([arguments.model, *arguments.inputs], [arguments.out, arguments.save_seen])


def _iter_inputs(model: "Model", arguments: argparse.Namespace) -> Iterator[tuple[str, "Samples"]]:
    """Yield (source, samples). A blank image is skipped, unless every input is blank."""
    blank_count = 0
    for source in arguments.inputs:
        try:
            data = load_dataset(source, arguments, model.get_input_schema(), labelled=False)
        except BlankImageError as error:
            if (blank_count := blank_count + 1) == len(arguments.inputs):
                raise
            log.warning("%s", error)
        else:
            yield source, data.evaluation_samples


def _make_header(model: "Model", arguments: argparse.Namespace) -> list[str]:
    if model.classes is None:
        suffixes = ["", *(f"_{number}" for number in range(2, model.architecture.widths[-1] + 1))]
        if isinstance(target := model.expected.target, list):
            suffixes = [f"_{name}" for name in target]
        stems = ["prediction"] if arguments.interval is None else ["prediction", "lower", "upper"]
        return ["input", *(stem + suffix for stem in stems for suffix in suffixes)]
    names = [f"probability_{label}" for label in model.classes] if arguments.probabilities else []
    if model.settings.task == "multilabel":
        return ["input", *(f"prediction_{label}" for label in model.classes), *names]
    return ["input", "prediction", "confidence", *names]


def _iter_prediction_rows(
    model: "Model",
    samples: "Samples",
    source: str,
    intervals: "IntervalPredictor | None",
    arguments: argparse.Namespace,
) -> Iterator[tuple[Any, list[list[Any]]]]:
    """Yield (encoded inputs, CSV rows), with at most `CELLS_PER_CHUNK` cells at a time."""
    prefix, row_offset = f"{source}:" if len(arguments.inputs) > 1 else "", 0
    max_rows = max(1, CELLS_PER_CHUNK // (model.architecture.widths[-1] + 3))
    for chunk, matrix in model.iter_encoded_chunks(samples, source):
        for part_span, part in model.iter_row_slices(matrix):
            logits = model.compute_logits(part, device=arguments.device)
            bounds = intervals.compute_bounds(part, logits) if intervals else None
            part_ids = None if chunk.ids is None else chunk.ids[part_span]
            for start in range(0, len(logits), max_rows):
                span = slice(start, min(start + max_rows, len(logits)))
                ids = get_row_ids(part_ids, span, row_offset, prefix)
                cells = _make_cells(model, logits[span], arguments.probabilities)
                if bounds is not None:
                    columns = zip(cells, *bounds[:, span].tolist(), strict=True)
                    cells = [row + lower + upper for row, lower, upper in columns]
                yield (
                    part.values[span],
                    [[name, *row] for name, row in zip(ids, cells, strict=True)],
                )
            row_offset += len(logits)


def _make_cells(model: "Model", logits: Any, include_probabilities: bool) -> list[list[Any]]:
    import numpy as np

    from ann.inference.decisions import compute_probabilities

    predictions = model.decode_logits(logits)
    rows: list[list[Any]] = predictions.reshape(len(logits), -1).tolist()
    if model.settings.task == "multilabel":
        if include_probabilities:
            outputs = model.architecture.loss.output(np, logits).astype(float).round(6)
            rows = [row + values for row, values in zip(rows, outputs.tolist(), strict=True)]
    elif model.classes is not None:
        probabilities = compute_probabilities(model.architecture.loss, logits)
        columns = probabilities.astype(float).round(6).tolist(), model.decide_labels(logits)
        for row, values, index in zip(rows, *columns, strict=True):
            row += [values[index], *(values if include_probabilities else [])]
    return rows


class _ContactSheet:
    """Collects the first preprocessed images and their predictions, for --save-seen."""

    def __init__(self, model: "Model") -> None:
        self._model, self._image_count = model, 0
        self._images: list[Any] = []
        self._captions: list[str] = []

    def add(self, images: Any, rows: list[list[Any]]) -> None:
        from ann.report.images import MAX_TILES

        capacity, self._image_count = MAX_TILES - len(self._images), self._image_count + len(rows)
        self._images += list(images[:capacity].copy())
        for name, prediction, *rest in rows[:capacity]:
            is_regression = self._model.classes is None
            label = f"{prediction:.5g}" if is_regression else f"{prediction} ({rest[0]:.0%})"
            if self._model.settings.task == "multilabel":
                label = "".join(
                    map(str, [prediction, *rest][: self._model.architecture.widths[-1]])
                )
            self._captions.append(f"{label}\n{Path(str(name)).name}")

    def save(self, path: Path) -> None:
        from ann.report.images import make_contact_sheet

        sheet = make_contact_sheet(self._images, self._captions, self._model.input_encoder)
        with open_atomic(path) as file:
            sheet.save(file, "PNG")
        log.info("Saved %d of %d input images in %s.", len(self._images), self._image_count, path)
