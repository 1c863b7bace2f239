"""Read an image with the model's help, and warn about what remains uncertain."""

import logging
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ann.data.image_stats import convert_foreground_to_rows, rescale_pixels
from ann.data.schema import Classifier, ImageStats
from ann.readers.images.binarize import Grayscale, Mask, threshold_flat_background
from ann.readers.images.guided_segment import find_symbols_by_confidence
from ann.readers.images.segment import Symbol, find_symbols
from ann.readers.images.views import SymbolClassifier
from ann.utils.formatting import format_count, format_list

log = logging.getLogger("ann")

LOW_CONFIDENCE = 0.8
MAX_COVERAGE = 0.75  # a mask that covers more of the plain threshold has lost no stroke
# Stroke widths, as fractions of a symbol's side. A solid rectangle, such as a page, has over 0.5.
MAX_THIN_STROKE, MAX_THICK_STROKE = 0.2, 0.48


class PageReading(NamedTuple):
    symbols: list[Symbol]
    foregrounds: list[Grayscale]  # one per symbol, of the model's image shape
    omitted: list[Symbol]


def read_by_confidence(
    image: Image.Image,
    mask: Mask,
    image_stats: ImageStats,
    name: str,
    single_symbol: bool,
    classify: Classifier,
) -> PageReading:
    """Read the stroke `mask` of `image`, or a plain threshold if that is more legible."""

    def classify_foregrounds(foregrounds: Grayscale) -> Any:
        pixels = convert_foreground_to_rows(foregrounds, image_stats)
        return classify(rescale_pixels(pixels, image_stats))

    classifier = SymbolClassifier(classify_foregrounds, image_stats)

    def segment_mask(mask: Mask) -> tuple[list[Symbol], list[Symbol]]:
        if single_symbol:
            return find_symbols(mask, True, name), []
        return find_symbols_by_confidence(mask, classifier, name)

    symbols, omitted = segment_mask(mask)
    if not _are_legible(symbols, classifier, MAX_THIN_STROKE):
        flat_mask = threshold_flat_background(image, mask.shape)
        if flat_mask is not None and (flat_mask & mask).sum() < MAX_COVERAGE * flat_mask.sum():
            flat_symbols, flat_omitted = segment_mask(flat_mask)
            is_hollow = all(s.stroke_width < MAX_THICK_STROKE * s.width for s in flat_symbols)
            if is_hollow and _are_legible(flat_symbols, classifier, MAX_THICK_STROKE):
                symbols, omitted = flat_symbols, flat_omitted
    readings = classifier.read_symbols(symbols)
    _warn_if_uncertain(name, [reading.confidence for reading in readings], len(omitted))
    return PageReading(symbols, [reading.foreground for reading in readings], omitted)


def _are_legible(symbols: list[Symbol], classifier: SymbolClassifier, max_stroke: float) -> bool:
    has_strokes = any(symbol.stroke_width < max_stroke * symbol.height for symbol in symbols)
    return has_strokes and bool(np.mean(classifier.compute_confidences(symbols)) >= LOW_CONFIDENCE)


def _warn_if_uncertain(name: str, confidences: list[float], omitted_count: int) -> None:
    uncertain = [
        f"{number} of {len(confidences)} ({confidence:.0%})"
        for number, confidence in enumerate(confidences, start=1)
        if confidence < LOW_CONFIDENCE
    ]
    if uncertain:
        log.warning("%s: low confidence in digit %s.", name, format_list(uncertain))
    if omitted_count and confidences:
        marks = format_count(omitted_count, "small mark")
        log.warning("%s: skipped %s that the model did not recognize.", name, marks)
