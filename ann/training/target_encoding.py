"""Add the target encoding to a plan, with no leakage of targets.

A training row's statistics come from the other inner folds. With bagging, those of each member also
exclude its validation fold, so the validation scores are those of unseen rows.
"""

import logging
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.embedding import embed_columns
from ann.core.scaling import Scaling, scale_inputs, soft_clip
from ann.core.target_statistics import TargetStatistics, compute_codes
from ann.inference.background import list_dense_spans
from ann.preprocessing.inputs import InputEncoder
from ann.preprocessing.scaling import fit_embedding
from ann.preprocessing.target_keys import INNER_FOLD_COUNT, Key, KeySample, select_keys
from ann.preprocessing.target_statistics import (
    LabelledRows,
    add_keys,
    compute_out_of_fold,
    fit_codes,
    fit_table,
    prepend_features,
)
from ann.preprocessing.targets import LabelEncoder, TargetEncoder, count_outputs
from ann.training.rng import RandomStream, make_rng
from ann.training.sources.base import DataSource
from ann.training.sources.memory import MemorySource
from ann.utils.arrays import is_sparse, sample_indices, to_numpy, use_array_device
from ann.utils.formatting import format_list

MIN_ROWS, MAX_OUTPUTS, MAX_COLUMNS = 200, 15, 500
MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 30_000, 2**23  # for choosing the keys
ADDITIVE_BIN_COUNT, MAX_ADDITIVE_CATEGORIES, MAX_ADDITIVE_FEATURES = 8, 64, 600
# If all validation folds hold less than this fraction of the rows, every member excludes them all.
MAX_SHARED_EXCLUSION = 0.2
MIN_REFIT_FRACTION = 0.5
CHUNK_ROWS = 128  # so that NumPy's temporary arrays stay in the processor's cache

log = logging.getLogger("ann")


class FoldStatistics(NamedTuple):
    """The statistics of each row of the training matrix, which replace those of the table."""

    training: NDArray[Any]  # (versions, matrix rows, statistics): one version, or one per fold
    validation: (
        NDArray[Any] | None
    )  # (1, matrix rows, statistics): from the version of a row's fold

    def get_first_row(self, settings: Settings, member: int) -> int:
        """Return where the version of `member` starts, among the rows of all versions."""
        version_count, row_count, _ = self.training.shape
        return int(member * version_count // settings.ensemble * row_count)


def add_target_encoding(
    settings: Settings,
    input_encoder: InputEncoder,
    scaling: Scaling,
    target_encoder: TargetEncoder,
    source: DataSource,
) -> Scaling:
    """Choose the keys, and return `scaling` with their features. Its table is not yet fitted."""
    columns = [i for span in list_dense_spans(input_encoder) for i in range(span.start, span.stop)]
    columns = [i for i in columns if scaling.factor[i]]
    if (
        not (settings.target_encoding and scaling.embedding and isinstance(source, MemorySource))
        or is_sparse(source.rows.matrix.values)
        or input_encoder.image_shape
        or source.row_count < MIN_ROWS
        or count_outputs(target_encoder) > MAX_OUTPUTS
        or not 0 < len(columns) <= MAX_COLUMNS
    ):
        return scaling
    rows, categories = _label_rows(source, target_encoder, settings), input_encoder.category_counts
    statistics = fit_codes(rows.raw, categories, columns)
    if not (discrete := np.flatnonzero(statistics.scale).tolist()):
        return scaling
    feature_count = min(len(scaling.embedding.column), MAX_ADDITIVE_FEATURES)
    max_rows = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // max(feature_count, rows.raw.shape[1]))
    indices = sample_indices(len(rows.raw), max_rows)
    raw, targets = rows.raw[indices], rows.standardize_targets(rows.weights)[indices]
    codes = compute_codes(np, raw, statistics).astype(np.int64)
    sample = KeySample(codes, rows.folds[indices], targets - targets.mean(axis=0))
    features = _make_additive_features(raw, scaling, categories, columns)
    keys = select_keys(sample, features, discrete, categories)
    statistics = add_keys(statistics, keys, rows, settings.dtype)
    if not len(statistics.stride):
        return scaling
    _log_keys(statistics, input_encoder)
    embedding = prepend_features(scaling.embedding, statistics)
    if periodic := scaling.periodic:
        amplitude = np.pad(periodic.amplitude, (len(statistics.stride), 0))
        scaling = scaling._replace(periodic=periodic._replace(amplitude=amplitude))
    return scaling._replace(embedding=embedding, statistics=statistics)


def fit_statistics(
    settings: Settings, scaling: Scaling, target_encoder: TargetEncoder, source: DataSource
) -> tuple[Scaling, FoldStatistics | None]:
    """Return `scaling` with the table of all rows of `source`, and the values to train on."""
    if not (scaling.statistics and isinstance(source, MemorySource)):
        return scaling, None
    if source.row_count < MIN_REFIT_FRACTION * scaling.statistics.row_count[0]:
        return scaling, None  # a refit would lose most of what the start model's table holds
    rows, row_indices = _label_rows(source, target_encoder, settings), source.rows.row_indices
    exclusions: list[Any] = source.get_held_out_indices() or [None]
    if len(exclusions) > 1 and sum(map(len, exclusions)) < MAX_SHARED_EXCLUSION * len(row_indices):
        exclusions = [np.concatenate(exclusions)]
    values = compute_out_of_fold(scaling.statistics, rows, exclusions)
    shape = (len(values), source.rows.matrix.values.shape[0], values.shape[2])
    training, validation = np.zeros(shape, values.dtype), None
    training[:, row_indices] = values
    if source.folds is not None:
        validation = np.zeros((1, *shape[1:]), values.dtype)
        for index, fold in enumerate(source.folds):
            validation[0, row_indices[fold]] = values[index % len(values), fold]
    scaling = scaling._replace(statistics=fit_table(scaling.statistics, rows))
    return scaling, FoldStatistics(training, validation)


def exclude_fold(
    settings: Settings,
    scaling: Scaling,
    target_encoder: TargetEncoder,
    source: DataSource,
    fold: int,
) -> Scaling:
    """Return `scaling` with a table that has not seen the targets of one validation fold."""
    if not (scaling.statistics and isinstance(source, MemorySource)):
        return scaling
    rows, held_out = _label_rows(source, target_encoder, settings), source.get_held_out_indices()
    return scaling._replace(statistics=fit_table(scaling.statistics, rows, held_out[fold]))


def _label_rows(source: MemorySource, encoder: TargetEncoder, settings: Settings) -> LabelledRows:
    rows, (groups, times) = source.rows, source.keys
    with use_array_device(rows.matrix.values):
        raw = to_numpy(rows.matrix.values[rows.row_indices])
    targets = rows.y
    if isinstance(encoder, LabelEncoder):  # one of two classes determines the other
        class_count = len(encoder.classes)
        targets = targets == np.arange(int(class_count == 2), class_count)
    weights = np.ones(len(raw)) if rows.weights is None else rows.weights / rows.weights.mean()
    # Related rows share an inner fold, since a new row has no such relatives in the table.
    if times is not None:
        folds = np.searchsorted(np.sort(times), times) * INNER_FOLD_COUNT // len(times)
    else:
        units = np.arange(len(raw)) if groups is None else np.unique(groups, return_inverse=True)[1]
        rng = make_rng(settings.seed, RandomStream.TARGET_ENCODING)
        folds = rng.permutation(units.max() + 1)[units] % INNER_FOLD_COUNT
    raw = raw if rows.matrix.scale == 1 else raw * rows.matrix.scale
    return LabelledRows(raw, targets.astype(np.float64), weights, folds)


def _make_additive_features(
    raw: NDArray[Any], scaling: Scaling, category_counts: dict[int, int], columns: list[int]
) -> NDArray[Any]:
    """Return a coarse embedding of `columns`, with at most about `MAX_ADDITIVE_FEATURES`."""
    scaled = soft_clip(np, scale_inputs(np, raw, scaling))[:, columns]
    max_features = MAX_ADDITIVE_FEATURES // len(columns)
    counts = {
        index: min(category_counts[column], MAX_ADDITIVE_CATEGORIES, 2 * max_features)
        for index, column in enumerate(columns)
        if column in category_counts
    }
    embedding = fit_embedding(scaled, counts, min(ADDITIVE_BIN_COUNT, max_features), "float32")
    features, raw = np.empty((len(raw), len(embedding.column)), np.float32), raw[:, columns]
    for start in range(0, len(raw), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        features[rows] = embed_columns(np, raw[rows], scaled[rows], embedding)
    return features


def _log_keys(statistics: TargetStatistics, encoder: InputEncoder) -> None:
    names = [f"x[:, {index}]" for index in range(encoder.feature_count)]
    for column, span in encoder.table.iter_spans() if encoder.table else ():
        names[span] = [column.name] * (span.stop - span.start)
    keys: list[Key] = list(zip(statistics.first_column, statistics.second_column, strict=True))
    labels = (" with ".join(dict.fromkeys(names[column] for column in key)) for key in keys)
    log.info("Target encodings: %s.", format_list(dict.fromkeys(labels)))
