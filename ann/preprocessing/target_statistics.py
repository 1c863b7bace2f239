"""Fit the target encoding, and compute its values for training rows without their own targets."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.core.embedding import Embedding
from ann.core.target_statistics import TargetStatistics, compute_codes, compute_slots
from ann.preprocessing.target_keys import INNER_FOLD_COUNT, PRIOR_ROW_COUNT, FoldSums, Key
from ann.utils.arrays import FLOAT32_MAX

MAX_STATISTICS, MAX_TABLE_SIZE = 128, 2**23
SLOTS_PER_KEY = 4  # of a hash table, so that most unseen keys find an empty slot
MIN_SLOT_COUNT = 256
MAX_CODE = 2**24  # float32 holds every integer up to this
DECIMAL_SCALES = (1, 10, 100)
MIN_ROWS_PER_VALUE = 4  # on average, for a numeric column to count as discrete
MEAN_FACTOR = 2  # a mean's deviation is well below that of the standardized targets
MAX_STANDARD_SCORE = 5
GOLDEN_FRACTION = (math.sqrt(5) - 1) / 2


class LabelledRows(NamedTuple):
    raw: NDArray[Any]  # (rows, columns), encoded and unscaled
    targets: NDArray[np.float64]  # (rows, outputs)
    weights: NDArray[np.float64]  # with the mean 1
    folds: NDArray[np.intp]  # the inner fold of each row

    def standardize_targets(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        centred = self.targets - np.average(self.targets, 0, weights)
        variances = np.average(centred**2, 0, weights)
        scores = centred / np.sqrt(variances).clip(1e-12)
        scores = scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)
        return np.asarray(scores - np.average(scores, 0, weights), np.float64)


def fit_codes(
    raw: NDArray[Any], category_counts: dict[int, int], columns: Sequence[int]
) -> TargetStatistics:
    """Return the coding of those `columns` that are discrete, with no keys yet.

    The scale of any other column is 0. The lowest and the highest code are for unseen values.
    """
    scale, offset, max_code = np.zeros((3, raw.shape[1]))
    for column in columns:
        if column in category_counts:
            scale[column], offset[column], max_code[column] = 1, -1, category_counts[column]
            continue
        values = np.unique(raw[:, column]).astype(np.float64)
        for factor in DECIMAL_SCALES if 1 < len(values) <= len(raw) / MIN_ROWS_PER_VALUE else ():
            codes = np.round(values * factor)
            if np.abs(codes).max() < MAX_CODE and np.abs(values * factor - codes).max() < 0.01:
                scale[column], offset[column] = factor, codes[0] - 1
                max_code[column] = codes[-1] - codes[0] + 2
                break
    return TargetStatistics(scale, offset, max_code, *[np.zeros(0)] * 7)._replace(
        row_count=np.zeros(1)
    )


def add_keys(
    statistics: TargetStatistics, keys: list[Key], rows: LabelledRows, dtype: str
) -> TargetStatistics:
    """Lay out the first `keys` that fit the size limits: each has its means, and then a count."""
    width = rows.targets.shape[1] + 1
    entries: list[tuple[int, int, int, int]] = []
    for key in keys[: MAX_STATISTICS // width]:
        columns = list(key)
        coding = _select_columns(statistics, columns)
        codes = compute_codes(np, rows.raw[:, columns], coding)
        stride = int(coding.max_code[-1]) + 1 if len(key) == 2 else 0
        slot_count = math.prod(int(max_code) + 1 for max_code in coding.max_code)
        key_count = len(np.unique(codes[:, 0] * stride + codes[:, -1]))
        if slot_count > (max_slots := max(SLOTS_PER_KEY * key_count, MIN_SLOT_COUNT)):
            slot_count = _find_next_prime(max_slots)
            stride = stride and round(GOLDEN_FRACTION * slot_count)
        if sum(entry[3] for entry in entries) + width * slot_count <= MAX_TABLE_SIZE:
            entries += [(key[0], key[-1], stride, slot_count)] * width
    first_column, second_column, strides, slot_counts = np.array(entries).reshape(-1, 4).T
    return statistics._replace(
        first_column=first_column.astype(np.int32),
        second_column=second_column.astype(np.int32),
        stride=strides.astype(np.float64),
        slot_count=slot_counts.astype(np.float64),
        first_slot=(np.cumsum(slot_counts) - slot_counts).astype(np.int32),
        table=np.zeros(int(slot_counts.sum()), dtype),
    )


def _select_columns(statistics: TargetStatistics, columns: list[int]) -> TargetStatistics:
    scale, offset, max_code = (array[columns] for array in statistics[:3])
    return statistics._replace(scale=scale, offset=offset, max_code=max_code)


def _find_next_prime(minimum: int) -> int:
    return next(n for n in count(minimum) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def fit_table(
    statistics: TargetStatistics, rows: LabelledRows, excluded: NDArray[np.intp] | None = None
) -> TargetStatistics:
    """Return `statistics` with the table of all `rows`, except those at the indices `excluded`."""
    table = np.empty_like(statistics.table)
    weighted = _WeightedTargets(rows, excluded)
    for span, slots in _iter_key_slots(statistics, rows):
        slot_count, first_slot = (int(each[span.start]) for each in statistics[6:8])
        sums = [np.bincount(slots, column, slot_count) for column in weighted.columns]
        values = weighted.compute_statistics(sums, _compute_count_scaling(slots, rows))
        table[first_slot : first_slot + values.size] = values.ravel()
    return statistics._replace(table=table, row_count=np.array([len(rows.raw)], np.float64))


def compute_out_of_fold(
    statistics: TargetStatistics, rows: LabelledRows, exclusions: Sequence[NDArray[np.intp] | None]
) -> NDArray[Any]:
    """Return (exclusions, rows, statistics), from neither a row's inner fold nor excluded rows."""
    shape = (len(exclusions), len(statistics.stride), len(rows.raw))
    result = np.empty(shape, statistics.table.dtype)
    versions = [_WeightedTargets(rows, each, 1 - 1 / INNER_FOLD_COUNT) for each in exclusions]
    for span, slots in _iter_key_slots(statistics, rows):
        fold_sums, count_scaling = FoldSums(slots, rows.folds), _compute_count_scaling(slots, rows)
        for values, weighted in zip(result, versions, strict=True):
            sums = [fold_sums.sum_other_folds(column) for column in weighted.columns]
            values[span] = weighted.compute_statistics(sums, count_scaling)
    return result.mT


class _WeightedTargets:
    """`columns` has the weighted targets, and then the weights. Their sums give the statistics."""

    def __init__(
        self, rows: LabelledRows, excluded: NDArray[np.intp] | None, summed_fraction: float = 1
    ) -> None:
        weights = rows.weights.copy()
        if excluded is not None:
            weights[excluded] = 0
        self.columns = np.vstack([rows.standardize_targets(weights).T * weights, weights])
        # So that a count has the same expected value in training as in prediction.
        self._count_factor = 1 / (weights.mean() * summed_fraction)

    def compute_statistics(
        self, sums: list[NDArray[Any]], count_scaling: tuple[float, float]
    ) -> NDArray[np.float64]:
        counts = np.maximum(sums[-1], 0)  # a difference of sums may round below 0
        means = [MEAN_FACTOR * each / (counts + PRIOR_ROW_COUNT) for each in sums[:-1]]
        log_counts = (np.log1p(counts * self._count_factor) - count_scaling[0]) / count_scaling[1]
        return np.array([*means, log_counts])


def _compute_count_scaling(slots: NDArray[np.int64], rows: LabelledRows) -> tuple[float, float]:
    log_counts = np.log1p(np.bincount(slots, rows.weights)[slots] - rows.weights)
    return float(log_counts.mean()), max(float(log_counts.std()), 1.0)


def _iter_key_slots(
    statistics: TargetStatistics, rows: LabelledRows
) -> Iterator[tuple[slice, NDArray[np.int64]]]:
    """Yield each key's slice of the statistics, and each row's slot within the key's table."""
    width = rows.targets.shape[1] + 1
    for start in range(0, len(statistics.stride), width):
        columns = [statistics.first_column[start], statistics.second_column[start]]
        one_key = _select_columns(statistics, columns)._replace(
            first_column=np.array([0]),
            second_column=np.array([1]),
            stride=statistics.stride[start],
            slot_count=statistics.slot_count[start],
            first_slot=0,
        )
        slots = compute_slots(np, rows.raw[:, columns], one_key)
        yield slice(start, start + width), slots[:, 0].astype(np.int64)


def prepend_features(embedding: Embedding, statistics: TargetStatistics) -> Embedding:
    """Return `embedding` with an identity feature for each statistic, under its first column."""
    ones = np.ones(len(statistics.stride), embedding.low.dtype)
    new = (statistics.first_column, -FLOAT32_MAX * ones, FLOAT32_MAX * ones, ones)
    column, low, high, steepness = map(np.concatenate, zip(new, embedding[1:5], strict=True))
    lookup = embedding.lookup
    lookup = lookup and lookup._replace(dense=prepend_features(lookup.dense, statistics))
    return Embedding(embedding.holds_codes, column, low, high, steepness, lookup)


def check_statistics(statistics: TargetStatistics, column_count: int) -> None:
    """Raise ValueError unless stored `statistics` index only their own table and the columns."""
    shapes = (
        [(column_count,)] * 3 + [statistics.stride.shape] * 5 + [(statistics.table.size,), (1,)]
    )
    columns = np.concatenate([statistics.first_column, statistics.second_column])
    if (
        [array.shape for array in statistics] != shapes
        or not np.isin(columns, np.arange(column_count)).all()
        or min(statistics.slot_count.min() - 1, statistics.first_slot.min()) < 0
        or (statistics.first_slot + statistics.slot_count).max() > statistics.table.size
    ):
        raise ValueError("the target statistics do not match their table and the columns")
