"""Detect handwriting and digits, and how much distortion the labels of images tolerate."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.presets import JITTER, is_greyscale_image
from ann.config.validators import format_label
from ann.core.augmentation import distort_images, make_warp, shift_images
from ann.core.random import make_row_seeds
from ann.preprocessing.digit_synthesis import encode_foreground, synthesize_digits
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.utils.arrays import to_numpy

MAX_SAMPLE_IMAGES, MAX_SAMPLE_PIXELS = 300, 2**20
MIN_ACCURACY_RATIO = 0.68  # distorted to undistorted; handwritten digits reach about 0.78
TOLERANCE_IMAGES = 6  # allows for sampling noise in a small sample
MIN_JITTER_ACCURACY_RATIO, MIN_ACCURACY_GAIN = 0.88, 0.25
DIGIT_NAMES = list("0123456789")
REFERENCES_PER_DIGIT = 40
MIN_DIGIT_ACCURACY = 0.45  # to synthetic digits, by nearest neighbour; chance is 0.1


def is_handwriting(
    encoder: InputEncoder, matrix: FeatureMatrix, indices: NDArray[Any], y: NDArray[Any]
) -> bool:
    """Return whether the images are pen strokes whose labels are invariant to distortion."""
    if not (encoder.image_stats and encoder.image_stats.stroke_stats):
        return False
    images, labels = _sample_images(matrix, indices, y)
    shape, seeds = encoder.image_stats.shape, make_row_seeds(np, np.uint32(0), len(images))
    queries = distort_images(np, images, shape, make_warp(np, shape, np.float32), seeds, 1.0)
    accuracy, distorted = (_compute_accuracy(each, images, labels) for each in (images, queries))
    return distorted >= (MIN_ACCURACY_RATIO - TOLERANCE_IMAGES / len(images)) * accuracy


def tolerates_jitter(
    encoder: InputEncoder, matrix: FeatureMatrix, indices: NDArray[Any], y: NDArray[Any]
) -> bool:
    """Return whether the labels of images other than pen strokes follow their coarse shapes."""
    if (
        not (stats := encoder.image_stats)
        or stats.stroke_stats
        or not is_greyscale_image(stats.shape)
    ):
        return False
    images, labels = _sample_images(matrix, indices, y)
    seeds = make_row_seeds(np, np.uint32(0), len(images))
    queries = shift_images(np, images, stats.shape, seeds, np.float32(JITTER))
    accuracy, shifted = (_compute_accuracy(each, images, labels) for each in (images, queries))
    majority_fraction = np.unique(labels, return_counts=True)[1].max() / len(labels)
    is_informative = accuracy >= majority_fraction + MIN_ACCURACY_GAIN
    return bool(is_informative and shifted >= MIN_JITTER_ACCURACY_RATIO * accuracy)


def _compute_accuracy(queries: NDArray[Any], images: NDArray[Any], labels: NDArray[Any]) -> float:
    """Return the leave-one-out nearest-neighbour accuracy. Each query is a variant of its image."""
    similarity = _compute_similarity(queries, images)
    np.fill_diagonal(similarity, -np.inf)
    return float(np.mean(labels[similarity.argmax(axis=1)] == labels))


def are_digits(
    encoder: InputEncoder,
    matrix: FeatureMatrix,
    indices: NDArray[Any],
    y: NDArray[Any],
    all_labels: NDArray[Any],
) -> bool:
    """Return whether each class of the handwriting looks like the digit that is its label.

    The labels 0 to 9 do not suffice: they may number letters, or the digits of another script.
    """
    assert encoder.image_stats
    classes = np.unique(all_labels)
    if list(map(format_label, classes.tolist())) != DIGIT_NAMES:
        return False
    images, labels = _sample_images(matrix, indices, y)
    digits = np.repeat(np.arange(10), REFERENCES_PER_DIGIT)
    foreground = synthesize_digits(digits, encoder.image_stats, np.random.default_rng(0))
    references = encode_foreground(foreground, encoder, matrix).astype(np.float32)
    nearest = digits[_compute_similarity(images, references).argmax(axis=1)]
    counts = np.zeros((10, 10))
    np.add.at(counts, (np.searchsorted(classes, labels), nearest), 1)
    matches = counts.diagonal()
    has_swapped_labels = np.any(counts + counts.T > matches + matches[:, None])
    return bool(matches.sum() >= MIN_DIGIT_ACCURACY * len(images) and not has_swapped_labels)


def _sample_images(
    matrix: FeatureMatrix, indices: NDArray[Any], y: NDArray[Any]
) -> tuple[NDArray[np.float32], NDArray[Any]]:
    max_images = min(MAX_SAMPLE_IMAGES, max(50, MAX_SAMPLE_PIXELS // matrix.values.shape[1]))
    sample = np.random.default_rng(0).choice(indices, min(len(indices), max_images), replace=False)
    return to_numpy(matrix.values[sample]).astype(np.float32), y[sample]


def _compute_similarity(queries: NDArray[Any], images: NDArray[Any]) -> NDArray[Any]:
    """Return (queries, images) negated squared distances, up to a constant in each row."""
    similarity: NDArray[Any] = 2 * queries @ images.T - np.sum(images**2, axis=1)
    return similarity
