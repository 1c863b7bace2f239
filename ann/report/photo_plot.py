"""Plot a photo, the box of each symbol in it, and what the network receives and predicts."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from ann.data.image_stats import rescale_pixels
from ann.inference.decisions import compute_probabilities
from ann.inference.model import InferenceModel
from ann.readers.images.guided_reading import LOW_CONFIDENCE
from ann.readers.images.normalize import (
    Box,
    convert_image_to_rows,
    make_blank_error,
    require_image_stats,
)
from ann.readers.images.reader import normalize_image_mode, open_image
from ann.report.charts import BLUE, ORANGE, ImageGrid
from ann.report.figures import IMAGES_PER_ROW, NotebookFigure, draw_images, use_figure_style
from ann.report.images import convert_row_to_image
from ann.utils.errors import InputError

WIDTH, MAX_PHOTO_HEIGHT, TILE_HEIGHT = 8, 5, 1.3  # inches
MAX_TILES = 48


def build_photo_figure(model: InferenceModel, source: Any) -> Figure:
    name, image = _load_image(source)
    schema = model.get_input_schema()
    image_stats = require_image_stats(name, schema)
    if model.settings.task != "classification":
        raise InputError(f"Plot 'photo' needs classification, not {model.settings.task}.")
    pixels, boxes, omitted = convert_image_to_rows(image, image_stats, name, False, schema.classify)
    if not boxes:
        raise make_blank_error(name)
    matrix = model.input_encoder.encode(rescale_pixels(pixels, image_stats))
    logits = model.compute_logits(matrix)
    labels = list(map(str, model.decode_logits(logits)))
    probabilities = compute_probabilities(model.architecture.loss, logits)
    confidences = probabilities[np.arange(len(logits)), model.decide_labels(logits)]

    shown = np.sort(np.argsort(confidences, kind="stable")[:MAX_TILES])
    tiles = ImageGrid(
        [convert_row_to_image(matrix.values[index], model.input_encoder) for index in shown],
        [f"#{index + 1}\n{labels[index]} ({confidences[index]:.0%})" for index in shown],
    )
    caption = f"Orange: confidence below {LOW_CONFIDENCE:.0%}."
    caption += " Grey: not recognized, and skipped." * bool(omitted)
    caption += f" Tiles: the {MAX_TILES} least confident." * (len(boxes) > MAX_TILES)
    photo_height = min(MAX_PHOTO_HEIGHT, WIDTH * image.height / image.width) + 0.5
    heights = photo_height, TILE_HEIGHT * math.ceil(len(shown) / IMAGES_PER_ROW) + 0.4
    with use_figure_style("".join(labels)):
        figure = NotebookFigure((WIDTH, sum(heights)), layout="constrained")
        photo_panel, tile_panel = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
        axes = photo_panel.subplots()
        axes.imshow(np.asarray(image.convert("RGB")))
        axes.set_axis_off()
        for box, label, confidence in zip(boxes, labels, confidences, strict=True):
            _draw_box(axes, box, label, ORANGE if confidence < LOW_CONFIDENCE else BLUE)
        for box in omitted:
            _draw_box(axes, box, "", "gray")
        draw_images(tile_panel, tiles)
        tile_panel.supxlabel(caption, fontsize="small", color="dimgray")
    return figure


def _load_image(source: Any) -> tuple[str, Image.Image]:
    if isinstance(source, Image.Image):
        return "The image", normalize_image_mode(source.copy())
    if isinstance(source, str | os.PathLike) and (path := Path(source).expanduser()).is_file():
        return str(path), open_image(path)
    raise InputError(
        f"Plot 'photo' needs x to be an image file or Pillow image, not {source!r:.60}."
    )


def _draw_box(axes: Axes, box: Box, label: str, color: str) -> None:
    left, top, right, bottom = (side - 0.5 for side in box)  # imshow centres pixels on integers
    axes.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=color))
    axes.text(left, top, label, color=color, fontweight="bold", va="bottom")
