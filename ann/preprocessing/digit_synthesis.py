"""Render random digits from the pen paths of `digit_forms`, to match the training images."""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.data.image_stats import convert_foreground_to_rows, rescale_pixels
from ann.data.schema import ImageStats
from ann.preprocessing.digit_forms import DIGIT_FORMS
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder

type Floats = NDArray[np.float32]

# In the units of a path, whose box is 6 wide and 10 tall.
POINT_NOISE, BOX_CENTRE = 0.22, (3, 5)
MAX_WAVE_HEIGHT, WAVE_FREQUENCY = 0.7, 0.3
MIN_SLANT, MAX_SLANT = -0.2, 0.4  # handwriting usually leans to the right
ROTATION_STD, LOG_WIDTH_MEAN, LOG_WIDTH_STD = 0.08, 0.08, 0.24
LOG_STROKE_STD = 0.17
MIN_PAIR_GAP, MAX_PAIR_GAP = -1.8, 2.5
STROKE_WIDTH_IN_SIGMAS = 2.7
MAX_POINTS, VALUES_PER_CHUNK = 400, 2**18


class Polylines(NamedTuple):
    points: Floats  # (images, points, 2): x and y
    is_drawn: NDArray[np.bool_]  # (images, points - 1): False where the pen is lifted


def synthesize_digits(
    digits: NDArray[Any], image_stats: ImageStats, rng: np.random.Generator
) -> Floats:
    """Return (len(digits), pixels), with foreground 1 and background 0."""
    return _render(_sample_polylines(digits, image_stats, rng), image_stats, rng)


def synthesize_digit_pairs(count: int, image_stats: ImageStats, rng: np.random.Generator) -> Floats:
    """Return images of two adjacent digits, as segmentation sees them if it omits a cut."""
    left, right = (_sample_polylines(rng.integers(10, size=count), image_stats, rng) for _ in "lr")
    gap = rng.triangular(MIN_PAIR_GAP, 0, MAX_PAIR_GAP, count)
    x_offset = left.points[..., 0].max(axis=1) - right.points[..., 0].min(axis=1) + gap
    offset = np.column_stack([x_offset, rng.normal(0, 0.8, count)]).astype(np.float32)
    points = np.concatenate([left.points, right.points + offset[:, None]], axis=1)
    width, height = np.ptp(points, axis=1).T
    points[..., 0] *= np.minimum(1, rng.uniform(0.75, 1.3, count) * height / width)[:, None]
    is_drawn = np.hstack([left.is_drawn, np.zeros((count, 1), bool), right.is_drawn])
    return _render(Polylines(points, is_drawn), image_stats, rng)


def encode_foreground(
    foreground: Floats, encoder: InputEncoder, matrix: FeatureMatrix
) -> NDArray[Any]:
    """Return the images in the polarity, range and dtype of `matrix.values`."""
    assert encoder.image_stats
    pixels = convert_foreground_to_rows(foreground, encoder.image_stats)
    values, scale = encoder.encode(rescale_pixels(pixels, encoder.image_stats))
    if scale != matrix.scale:
        values = values * np.float32(scale / matrix.scale)
    return np.asarray(
        values.round() if matrix.values.dtype == np.uint8 else values, matrix.values.dtype
    )


def _sample_polylines(
    digits: NDArray[Any], image_stats: ImageStats, rng: np.random.Generator
) -> Polylines:
    assert image_stats.stroke_stats
    size, stroke_width = image_stats.stroke_stats
    point_count = min(math.ceil(6 * size / stroke_width), MAX_POINTS)  # no gaps in a long path
    points = np.empty((len(digits), point_count, 2), np.float32)
    is_drawn = np.empty((len(digits), point_count - 1), bool)
    for digit in range(10):
        paths, weights = zip(*_expand_forms(digit), strict=True)
        rows = np.flatnonzero(digits == digit)
        choices = rng.choice(len(paths), len(rows), p=np.divide(weights, sum(weights)))
        for choice in np.unique(choices):
            selected = rows[choices == choice]
            lines = _sample_path(paths[choice], len(selected), point_count, rng)
            points[selected], is_drawn[selected] = lines
    return Polylines(_distort_points(points - np.float32(BOX_CENTRE), rng), is_drawn)


def _expand_forms(digit: int) -> list[tuple[str, float]]:
    """Return (path, weight) for each combination of alternatives."""
    weighted_paths = []
    for weight, *parts in DIGIT_FORMS[digit]:
        paths = list(product(*((part,) if isinstance(part, str) else part for part in parts)))
        weighted_paths += [(" ".join(path), weight / len(paths)) for path in paths]
    return weighted_paths


def _sample_path(path: str, count: int, point_count: int, rng: np.random.Generator) -> Polylines:
    """Sample the control points of `path`, and interpolate them with a cardinal spline."""
    strokes = [stroke.split() for stroke in path.split("/")]
    tokens = [token for stroke in strokes for token in stroke]
    stroke_ids = np.repeat(np.arange(len(strokes)), list(map(len, strokes)))
    ranges = [[text.split(":") for text in token.rstrip("!").split(",")] for token in tokens]
    low, high = (np.array([[x[end], y[end]] for x, y in ranges], float) for end in (0, -1))
    controls = rng.uniform(low, high, (count, *low.shape))
    controls += rng.normal(0, POINT_NOISE, controls.shape)

    # Space the points evenly along the drawn segments.
    is_segment_drawn = np.diff(stroke_ids) == 0
    lengths = np.hypot(*np.diff(low + high, axis=0).T) * is_segment_drawn
    ends = np.cumsum(lengths)
    distances = np.linspace(0, ends[-1], point_count)
    segment = np.searchsorted(ends, distances)
    t = (1 - (ends[segment] - distances) / lengths[segment])[:, None]

    # A tangent is parallel to the chord between the neighbours, except at a corner or an end.
    is_smooth = np.array([not token.endswith("!") for token in tokens])
    is_smooth &= np.r_[False, is_segment_drawn] & np.r_[is_segment_drawn, False]
    spans = np.r_[0, lengths] + np.r_[lengths, 0]
    tangents = (np.roll(controls, -1, axis=1) - np.roll(controls, 1, axis=1)) / spans[:, None]
    start, chord = controls[:, segment], np.diff(controls, axis=1)[:, segment]
    start_bend, end_bend = (
        (tangents[:, index] * lengths[segment, None] - chord) * is_smooth[index, None]
        for index in (segment, segment + 1)
    )
    roundness = rng.uniform(0.5, 1.5, (count, 1, 1))
    points = start + t * chord + roundness * t * (1 - t) * ((1 - t) * start_bend - t * end_bend)
    return Polylines(points, np.diff(stroke_ids[segment]) == 0)


def _distort_points(points: Floats, rng: np.random.Generator) -> Floats:
    """Apply a smooth wave, then a random width, slant and rotation."""
    count = len(points)
    frequencies = rng.normal(0, WAVE_FREQUENCY, (count, 2, 2)).astype(np.float32)
    phases = rng.uniform(0, 2 * np.pi, (count, 1, 2)).astype(np.float32)
    heights = rng.uniform(0, MAX_WAVE_HEIGHT, (count, 1, 2)).astype(np.float32)
    points = points + heights * np.sin(points @ frequencies + phases)
    width = rng.lognormal(LOG_WIDTH_MEAN, LOG_WIDTH_STD, count)
    angle = rng.normal(0, ROTATION_STD, count)
    slant = rng.triangular(MIN_SLANT, 0, MAX_SLANT, count)
    transforms = np.stack([width, width * angle, -slant - angle, np.ones(count)], axis=1)
    return np.asarray(points @ transforms.reshape(count, 2, 2).astype(np.float32))


def _render(lines: Polylines, image_stats: ImageStats, rng: np.random.Generator) -> Floats:
    """Scale to the training size, centre by mass, and draw with a Gaussian pen."""
    assert image_stats.stroke_stats
    (height, width), (size, stroke_width) = image_stats.shape[:2], image_stats.stroke_stats
    count, frame = len(lines.points), np.array([[width], [height]], np.float32)
    stroke_widths = stroke_width * rng.lognormal(0, LOG_STROKE_STD, (count, 1, 1))
    points = np.ascontiguousarray(lines.points.swapaxes(1, 2))  # (images, 2, points)
    extent = np.ptp(points, axis=2, keepdims=True).max(axis=1, keepdims=True)
    points *= (min(size, height, width) - 1.1 * stroke_widths) / extent
    lengths = np.hypot(*np.diff(points).swapaxes(0, 1))[:, None] * lines.is_drawn[:, None]
    centres = (points[..., 1:] + points[..., :-1]) / 2
    mass_centre = (centres * lengths).sum(2, keepdims=True) / lengths.sum(2, keepdims=True)
    min_shift, max_shift = -points.min(2, keepdims=True), frame - 1 - points.max(2, keepdims=True)
    centres += np.clip(frame / 2 - mass_centre, min_shift, max_shift)

    # A Gaussian is separable, so the sum over the points of an image is one matmul.
    sigma = (stroke_widths / STROKE_WIDTH_IN_SIGMAS).astype(np.float32)
    weights = lengths / (sigma * math.sqrt(2 * math.pi))
    pixel_indices = np.arange(max(height, width), dtype=np.float32)[:, None]
    images = np.empty((count, height, width), np.float32)
    step = max(1, VALUES_PER_CHUNK // (len(pixel_indices) * centres[0].size))
    for rows in (slice(start, start + step) for start in range(0, count, step)):
        exponents = np.square(centres[rows, :, None] - pixel_indices) / (
            -2 * sigma[rows, None] ** 2
        )
        profiles = np.exp(np.maximum(exponents, -20))  # denormal products would be slow
        images[rows] = (profiles[:, 1, :height] * weights[rows]) @ profiles[:, 0, :width].mT
    return (1.5 * images.reshape(count, -1) - 0.12).clip(0, 1)
