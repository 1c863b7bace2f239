"""Classify a symbol under several normalizations, which are called its views."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ann.data.schema import Classifier, ImageStats
from ann.readers.images.binarize import Grayscale, Mask
from ann.readers.images.segment import WORKING_SIZE, Symbol, render_symbol


class View(NamedTuple):
    stroke_factor: float = 1.0  # multiplies the stroke width of the training images
    deslant: float = 0.0  # the fraction of the slant that is removed
    width_factor: float = 1.0


OTHER_VIEWS = (
    View(stroke_factor=0.75),
    View(stroke_factor=1.2),
    View(deslant=1.0),
    View(deslant=0.5, width_factor=0.8),
    View(deslant=0.5, width_factor=1.25),
)
MAX_ASPECT = 1.15  # width / height; a wider symbol is narrowed to this
MAX_SLANT = 0.7
CONCLUSIVE_CONFIDENCE = 0.995  # above it, the first view is the only one


class Reading(NamedTuple):
    foreground: Grayscale  # of the image shape, from 0 to 1
    confidence: float


class SymbolClassifier:
    """Renders and classifies symbols, each once. `classify` takes flat foregrounds."""

    def __init__(self, classify: Classifier, image_stats: ImageStats) -> None:
        self._classify, self._image_stats = classify, image_stats
        self._first_views: dict[Symbol, tuple[Grayscale, NDArray[Any]]] = {}

    @property
    def symbol_count(self) -> int:
        return len(self._first_views)

    def compute_confidences(self, symbols: Sequence[Symbol]) -> list[float]:
        """Return the highest class probability of the first view of each symbol."""
        if new_symbols := [symbol for symbol in symbols if symbol not in self._first_views]:
            images = np.array([self._render(symbol.mask, View()) for symbol in new_symbols])
            results = zip(images, self._classify(images), strict=True)
            self._first_views.update(zip(new_symbols, results, strict=True))
        return [float(self._first_views[symbol][1].max()) for symbol in symbols]

    def read_symbols(self, symbols: Sequence[Symbol]) -> list[Reading]:
        confidences = self.compute_confidences(symbols)
        return [
            Reading(self._first_views[symbol][0], confidence)
            if confidence > CONCLUSIVE_CONFIDENCE
            else self._select_view(symbol)
            for symbol, confidence in zip(symbols, confidences, strict=True)
        ]

    def _select_view(self, symbol: Symbol) -> Reading:
        """Return the view that best represents the mean probabilities of all views.

        A symbol thus stays one row, whose prediction an exported model reproduces.
        """
        other_images = [self._render(symbol.mask, view) for view in OTHER_VIEWS]
        images = np.array([self._first_views[symbol][0], *other_images])
        probabilities = self._classify(images)
        mean = probabilities.mean(axis=0)
        disagrees = probabilities.argmax(axis=1) != mean.argmax()
        index = np.lexsort([np.abs(probabilities - mean).sum(axis=1), disagrees])[0]
        return Reading(images[index], float(probabilities[index].max()))

    def _render(self, mask: Mask, view: View) -> Grayscale:
        stats = self._image_stats.stroke_stats
        assert stats
        stats = stats._replace(stroke=view.stroke_factor * stats.stroke)
        return render_symbol(_transform_mask(mask, view), stats, self._image_stats.shape[:2])


def estimate_slant(mask: Mask) -> float:
    """Return the slope of x against y, which is negative for a lean to the right."""
    rows, columns = np.nonzero(mask)
    slope = np.mean((rows - rows.mean()) * columns) / max(rows.var(), 1)
    return float(np.clip(slope, -MAX_SLANT, MAX_SLANT))


def _transform_mask(mask: Mask, view: View) -> Grayscale:
    """Return the sheared and stretched `mask`, cropped, with values from 0 to 1."""
    height, width = mask.shape
    # An upscaled image is sheared smoothly. Downscaling is left to `render_symbol`.
    scale = max(1.0, WORKING_SIZE / max(height, width))
    image = Image.fromarray(mask.astype(np.float32))
    image = image.resize((round(scale * width), round(scale * height)), Image.Resampling.BILINEAR)
    if view.deslant:
        slant = view.deslant * estimate_slant(mask)
        margin = math.ceil(abs(slant) * image.height)
        coefficients = (1, slant, -margin if slant > 0 else 0, 0, 1, 0)
        size = image.width + margin, image.height
        image = image.transform(size, Image.Transform.AFFINE, coefficients)
        image = image.crop(image.getbbox())
    new_width = math.ceil(view.width_factor * min(image.width, MAX_ASPECT * image.height))
    return np.asarray(image.resize((new_width, image.height), Image.Resampling.BILINEAR))
