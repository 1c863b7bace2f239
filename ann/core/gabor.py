"""Initial first-layer weights for images: a random Gabor filter for each unit.

The layer stays fully connected, and every weight trains. Independent random weights would have to
learn that neighbouring pixels belong together, which takes many rows and steps.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

from ann.core.arrays import Array, Namespace
from ann.core.network import Layer

if TYPE_CHECKING:
    from numpy.random import RandomState

MIN_FREQUENCY, MAX_FREQUENCY = 1.0, 2.2  # in radians per sigma
MIN_SIDE = 16  # a smaller image gets the filters of this side, so that each spans several pixels
GAIN, GAIN_SIDE = 5.0, 28  # the norm of a filter, which falls as larger images give larger sums


class FilterStyle(NamedTuple):
    min_sigma: float  # of the Gaussian envelope, as a fraction of the image's side
    max_sigma: float
    margin: float  # the fraction of each side that has no filter centres
    bias: float


# A negative bias ignores weak responses, which are noise beside a stroke but signal in a texture.
STROKE_FILTERS = FilterStyle(0.05, 0.1, margin=0.14, bias=-1.0)
TEXTURE_FILTERS = FilterStyle(0.035, 0.09, margin=0.07, bias=0.0)


def init_gabor(
    xp: Namespace,
    rng: "RandomState",
    shape: tuple[int, ...],
    unit_count: int,
    style: FilterStyle = STROKE_FILTERS,
) -> Layer:
    """Return the first layer for images of `shape`: (height, width[, channels])."""
    height, width, channel_count = (*shape, 1)[:3]

    def sample(low: float, high: float) -> Array:
        return xp.asarray(rng.uniform(low, high, unit_count))

    y = xp.reshape(xp.arange(height, dtype=xp.float64), (-1, 1, 1, 1))
    x = xp.reshape(xp.arange(width, dtype=xp.float64), (1, -1, 1, 1))
    side = max(math.sqrt(height * width), MIN_SIDE)
    sigma = sample(style.min_sigma, style.max_sigma) * side
    y = (y - (height - 1) * sample(style.margin, 1 - style.margin)) / sigma
    x = (x - (width - 1) * sample(style.margin, 1 - style.margin)) / sigma
    angle, frequency = sample(0, math.pi), sample(MIN_FREQUENCY, MAX_FREQUENCY)
    wave = xp.cos(frequency * (x * xp.cos(angle) + y * xp.sin(angle)) + sample(0, 2 * math.pi))
    envelope = xp.exp(-(x**2) / 2) * xp.exp(-(y**2) / 2)
    # A zero sum makes the response independent of the background level.
    mean = xp.sum(envelope * wave, axis=(0, 1)) / xp.sum(envelope, axis=(0, 1))
    filters = xp.where(envelope > 1e-6, envelope * (wave - mean), 0.0)  # no denormals
    colours = 1 + xp.asarray(rng.normal(0, 0.5 * (channel_count > 1), (channel_count, unit_count)))
    weights = xp.reshape(filters * colours, (-1, unit_count))
    norm = GAIN * min(1.0, GAIN_SIDE / side) / math.sqrt(channel_count)
    weights = norm * weights / xp.sqrt(xp.sum(weights**2, axis=0) + 1e-12)
    return Layer(weights, xp.full(unit_count, style.bias))
