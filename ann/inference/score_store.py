"""Keep the scores of any number of rows in temporary files, and rank them in bounded memory."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from tempfile import SpooledTemporaryFile
from typing import Any
from weakref import finalize

import numpy as np
from numpy.typing import NDArray

from ann.inference.ranking import Ranking, SortedScores

MAX_BUFFER_BYTES = 2**21
MAX_SORT_ROWS = 2**17  # more rows take an external merge sort
INDEX_STRIDE = 256  # the index of a sorted run has one score in this many
MAX_SCORE_COUNT = 2**30  # rows times columns, which limits the size of the temporary file


class _ArrayFile:
    """Arrays of one dtype, which stay in memory until they exceed `MAX_BUFFER_BYTES`."""

    def __init__(self) -> None:
        # Reads are short and scattered, so a larger buffer would mostly be read in vain.
        self._file = SpooledTemporaryFile(MAX_BUFFER_BYTES, buffering=4096)  # noqa: SIM115
        finalize(self, self._file.close)
        self._locations: list[tuple[int, tuple[int, ...]]] = []  # (file offset, shape)

    def append(self, array: NDArray[Any]) -> None:
        self._dtype = array.dtype
        self._locations.append((self._file.seek(0, os.SEEK_END), array.shape))
        self._file.write(array.tobytes())

    def read(self, array_index: int, span: slice) -> NDArray[Any]:
        """Return `array[span]`, for a `span` without a step."""
        offset, (length, *item_shape) = self._locations[array_index]
        start, stop, _ = span.indices(length)
        item_bytes = self._dtype.itemsize * (item_shape[0] if item_shape else 1)
        self._file.seek(offset + start * item_bytes)
        data = self._file.read((stop - start) * item_bytes)
        return np.frombuffer(data, self._dtype).reshape(-1, *item_shape)


class _SortedRuns:
    """The runs of an external merge sort. Each has distinct scores, with their total weights."""

    def __init__(self) -> None:
        self._scores, self._weights = _ArrayFile(), _ArrayFile()
        self.indices: list[NDArray[Any]] = []

    def append(self, run: SortedScores) -> None:
        starts = np.flatnonzero(np.diff(run.values, prepend=-np.inf))
        weights = np.ones(len(run.values)) if run.weights is None else run.weights
        self._scores.append(run.values[starts])
        self._weights.append(np.add.reduceat(weights, starts))
        self.indices.append(run.values[starts[::INDEX_STRIDE]])

    def read_range(self, low: float, high: float) -> SortedScores:
        """Merge the scores of every run that are at least `low` and below `high`."""
        all_scores, all_weights = [], []
        for number, index in enumerate(self.indices):
            start, stop = index.searchsorted([low, high]).tolist()
            span = slice(max(start - 1, 0) * INDEX_STRIDE, stop * INDEX_STRIDE)
            scores = self._scores.read(number, span)
            selected = slice(*scores.searchsorted([low, high]))
            all_scores.append(scores[selected])
            all_weights.append(self._weights.read(number, span)[selected])
        return SortedScores(np.concatenate(all_scores), np.concatenate(all_weights))


def _merge_rankings(rankings: Iterable[Ranking]) -> Iterator[Ranking]:
    """Regroup the rankings of disjoint rows into disjoint ranges of scores, the highest first."""
    positives, negatives = _SortedRuns(), _SortedRuns()
    for ranking in rankings:
        positives.append(ranking.positives)
        negatives.append(ranking.negatives)
    sample = np.sort(np.concatenate(positives.indices + negatives.indices))
    bounds = np.unique(sample[:: MAX_SORT_ROWS // INDEX_STRIDE]).tolist()
    for high, low in pairwise([np.inf, *reversed(bounds)]):
        yield Ranking(positives.read_range(low, high), negatives.read_range(low, high))


class ScoreStore:
    """Collects chunks of scores, because an exact ranking needs all of them."""

    def __init__(self) -> None:
        # Blocks of rows, transposed so that a column is contiguous.
        self._scores, self._targets, self._weights = _ArrayFile(), _ArrayFile(), _ArrayFile()
        self._block_offsets: list[int] = []  # the first row of each block
        self._row_count = self._column_count = 0

    def add(self, scores: NDArray[Any], y: NDArray[Any], weights: NDArray[Any] | None) -> None:
        """`y` has the column index of each row's class, or else a boolean for each score."""
        self._column_count, self._itemsize = scores.shape[1], scores.itemsize
        self._has_masks, self._has_weights = y.dtype == bool, weights is not None
        row_offset, self._row_count = self._row_count, self._row_count + len(scores)
        if self._is_over_limit():
            return
        for start in range(0, len(scores), MAX_SORT_ROWS):
            span = slice(start, start + MAX_SORT_ROWS)
            self._block_offsets.append(row_offset + start)
            self._scores.append(scores[span].T)
            self._targets.append(y[span].T)
            if weights is not None:
                self._weights.append(weights[None, span])

    def iter_columns(self) -> Iterator[Iterable[Ranking]]:
        """Yield the argument of `compute_ranking_metrics` for each column.

        Yield nothing if there are several columns and over `MAX_SCORE_COUNT` scores.
        """
        if self._is_over_limit():
            return
        blocks = range(len(self._block_offsets))
        pairs = groupby(blocks, lambda block: self._block_offsets[block] // MAX_SORT_ROWS)
        groups = [list(group) for _, group in pairs]
        if len(groups) > 1:
            for index in range(self._column_count):
                column = slice(index, index + 1)
                yield _merge_rankings(next(self._iter_rankings(group, column)) for group in groups)
            return
        step = max(1, MAX_BUFFER_BYTES // (self._row_count * self._itemsize))
        for start in range(0, self._column_count, step):
            for ranking in self._iter_rankings(groups[0], slice(start, start + step)):
                yield [ranking]

    def _is_over_limit(self) -> bool:
        return self._column_count > 1 and self._row_count * self._column_count > MAX_SCORE_COUNT

    def _iter_rankings(self, blocks: list[int], columns: slice) -> Iterator[Ranking]:
        def read_blocks(file: _ArrayFile, span: slice) -> NDArray[Any]:
            return np.concatenate([file.read(block, span) for block in blocks], axis=1)

        targets = read_blocks(self._targets, columns if self._has_masks else slice(1))
        weights = read_blocks(self._weights, slice(1))[0] if self._has_weights else None
        for offset, scores in enumerate(read_blocks(self._scores, columns)):
            mask = targets[offset] if self._has_masks else targets[0] == columns.start + offset
            yield Ranking.from_scores(scores, mask, weights)
