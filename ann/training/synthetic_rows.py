"""Add synthetic digits to the rows that batches are sampled from. No split includes them."""

from dataclasses import replace

import numpy as np
from array_api_compat import array_namespace

from ann.config.settings import Settings
from ann.core.step import encode_one_hot
from ann.preprocessing.digit_synthesis import (
    encode_foreground,
    synthesize_digit_pairs,
    synthesize_digits,
)
from ann.preprocessing.handwriting import DIGIT_NAMES
from ann.preprocessing.inputs import InputEncoder
from ann.preprocessing.targets import LabelEncoder, TargetEncoder
from ann.training.rng import RandomStream, make_rng
from ann.training.sources.base import DataSource, EncodedRows
from ann.training.sources.memory import MemorySource
from ann.utils.arrays import use_array_device
from ann.utils.errors import InputError

PAIR_FRACTION = 0.15


def check_synthetic_digits(
    input_encoder: InputEncoder, target_encoder: TargetEncoder, is_streamed: bool
) -> None:
    image_stats = input_encoder.image_stats
    if not (isinstance(target_encoder, LabelEncoder) and target_encoder.names == DIGIT_NAMES):
        requirement = "the ten classes 0 to 9"
    elif not (image_stats and image_stats.stroke_stats):
        requirement = "greyscale images of pen strokes, cropped to one size as in MNIST"
    elif is_streamed:
        requirement = "training data in memory, but this data is streamed"
    else:
        return
    raise InputError(f"synthetic_digits needs {requirement}. Set synthetic_digits to 0.")


def append_synthetic_digits(
    source: DataSource, input_encoder: InputEncoder, settings: Settings
) -> DataSource:
    """Return `source` with `settings.synthetic_digits` more rows at the end of its matrix.

    Some show two digits and have a uniform target. They teach the network low confidence where
    segmentation must cut.
    """
    if not (count := settings.synthetic_digits):
        return source
    assert isinstance(source, MemorySource) and input_encoder.image_stats
    rows, image_stats = source.rows, input_encoder.image_stats
    rng = make_rng(settings.seed, RandomStream.SYNTHETIC_DIGITS)
    # Each takes the label and weight of a training row, which preserves the class balance.
    donors = rng.integers(rows.row_count, size=count)
    indices = np.concatenate([np.arange(rows.row_count), donors])
    pair_count = int(PAIR_FRACTION * count)
    images = [synthesize_digit_pairs(pair_count, image_stats, rng)] if pair_count else []
    images.append(synthesize_digits(rows.y[donors[pair_count:], 0], image_stats, rng))
    values, xp = rows.matrix.values, array_namespace(rows.matrix.values)
    with use_array_device(values):
        pixels = xp.asarray(encode_foreground(np.concatenate(images), input_encoder, rows.matrix))
        matrix = rows.matrix._replace(values=xp.concat([values, pixels]))
    smoothing = np.full((rows.row_count + count, 1), settings.label_smoothing, settings.dtype)
    smoothing[rows.row_count : rows.row_count + pair_count] = 1
    extended = EncodedRows(
        matrix,
        np.concatenate([rows.row_indices, len(values) + np.arange(count)]),
        encode_one_hot(np, rows.y[indices], len(DIGIT_NAMES), smoothing),
        None if rows.weights is None else rows.weights[indices],
    )
    return replace(source, rows=extended)
