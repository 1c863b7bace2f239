"""Convert an image to rows of pixels that match the statistics of the training images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ann.data.image_stats import CORNER_INDICES, convert_foreground_to_rows
from ann.data.schema import MAX_PIXEL_VALUE, Classifier, ImageStats, InputSchema
from ann.utils.errors import BlankImageError, InputError

MAX_SINGLE_SYMBOL_SIDE = 48  # a near-square image this small contains one symbol

type Box = tuple[float, float, float, float]  # left, top, right and bottom, in pixels


class ImageRows(NamedTuple):
    pixels: NDArray[np.uint8]  # (n_rows, n_pixels)
    boxes: list[Box]  # the region of the image that each row shows
    omitted_boxes: Sequence[Box] = ()  # of marks that may be symbols, but have no row


def convert_image_to_rows(
    image: Image.Image,
    image_stats: ImageStats,
    name: str,
    single_symbol: bool,
    classify: Classifier | None = None,
) -> ImageRows:
    """Return one row per symbol for a handwriting model, otherwise one row.

    `image` is in mode L or RGB. A blank page gives no rows. `name` is for messages. With
    `classify`, the model's confidence chooses among segmentations and normalizations.
    """
    stroke_stats = image_stats.stroke_stats
    if not stroke_stats or _is_normalized(image, image_stats):
        return ImageRows(_resize_image(image, image_stats).reshape(1, -1), [(0, 0, *image.size)])

    from ann.readers.images.binarize import estimate_foreground, extract_stroke_mask
    from ann.readers.images.guided_reading import read_by_confidence
    from ann.readers.images.refine import extract_refined_mask
    from ann.readers.images.segment import Symbol, find_symbols, render_symbol

    single_symbol |= max(image.size) <= min(MAX_SINGLE_SYMBOL_SIDE, 1.3 * min(image.size))
    if image_stats.refines_strokes:
        mask = extract_refined_mask(image)
    else:
        mask = extract_stroke_mask(estimate_foreground(image))
    if classify:
        symbols, foregrounds, omitted = read_by_confidence(
            image, mask, image_stats, name, single_symbol, classify
        )
    else:
        symbols, omitted = find_symbols(mask, single_symbol, name), []
        foregrounds = [render_symbol(s.mask, stroke_stats, image_stats.shape[:2]) for s in symbols]

    def get_box(symbol: Symbol) -> Box:
        top, left, bottom, right = (side * image.height / len(mask) for side in symbol.box)
        return left, top, right, bottom

    pixels = convert_foreground_to_rows(np.array(foregrounds), image_stats)
    return ImageRows(pixels, list(map(get_box, symbols)), list(map(get_box, omitted)))


def _resize_image(image: Image.Image, image_stats: ImageStats) -> NDArray[np.uint8]:
    mode = {2: "LA", 3: "RGB", 4: "RGBA"}.get(math.prod(image_stats.shape[2:]), "L")
    size = image_stats.shape[1], image_stats.shape[0]
    image = image if image.mode == mode else image.convert(mode)
    if image.size == size:
        return np.asarray(image)
    pixels = np.asarray(image.resize(size, Image.Resampling.BILINEAR))
    if image_stats.background is None:
        return pixels
    # Match the polarity: Fashion-MNIST has a black background, product photos a white one.
    corner_level = np.median(pixels[CORNER_INDICES]) / MAX_PIXEL_VALUE
    return MAX_PIXEL_VALUE - pixels if abs(corner_level - image_stats.background) > 0.6 else pixels


def _is_normalized(image: Image.Image, image_stats: ImageStats) -> bool:
    """An image that matches the training images must predict the same as its array."""
    if not image_stats.stroke_stats or image.size != (image_stats.shape[1], image_stats.shape[0]):
        return False
    foreground = np.asarray(image.convert("L")) / MAX_PIXEL_VALUE
    foreground = 1 - foreground if image_stats.background else foreground
    if np.median(foreground) > 0.05 or foreground.max() < 0.5:
        return False
    coordinates = np.nonzero(foreground > 0.1)
    size = max(np.ptp(indices) + 1 for indices in coordinates)
    centre = [np.average(indices, weights=foreground[coordinates]) for indices in coordinates]
    offset = np.abs(np.array(centre) - np.array(foreground.shape) / 2).max()
    is_centred = offset <= max(foreground.shape) / 14
    symbol_size = image_stats.stroke_stats.size
    fills_frame = symbol_size >= 0.9 * max(foreground.shape)  # no margin remains for centring
    return bool(fills_frame or (is_centred and size <= 1.1 * symbol_size))


def require_image_stats(source: object, expected: InputSchema) -> ImageStats:
    if not expected.image_stats:
        raise InputError(
            f"{source} is an image, but the model was not trained on images. "
            "If its rows were images, train it again with image_shape."
        )
    return expected.image_stats


def make_blank_error(source: object) -> BlankImageError:
    return BlankImageError(f"{source} is blank: no writing found. Use a darker pen, or crop it.")
