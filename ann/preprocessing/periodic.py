"""Fit the periodic features of the numeric columns."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.core.embedding import Embedding
from ann.core.periodic import Periodic

GRID_POINT_COUNT = 256
FIRST_AMPLITUDE = 0.5  # it falls with the square root of the frequency, to favour smooth functions
MIN_RANGE = 1e-6


def append_periodic_features(
    embedding: Embedding, scaled: NDArray[Any], code_columns: Collection[int], count: int
) -> tuple[Embedding, Periodic | tuple[()]]:
    """Add up to `count` cosines for each numeric column of a sample of `scaled` rows."""
    if not count:
        return embedding, ()
    dtype, column_count = embedding.low.dtype, scaled.shape[1]
    low, grid_factor = np.zeros((2, column_count), dtype)
    ranks = np.zeros((GRID_POINT_COUNT, column_count), dtype)
    waves: list[tuple[int, int]] = []
    for column in range(column_count):
        values, counts = np.unique(scaled[:, column], return_counts=True)
        if column in code_columns or len(values) <= 2 or np.ptp(values) < MIN_RANGE:
            continue
        grid = np.linspace(values[0], values[-1], GRID_POINT_COUNT)
        ranks[:, column] = np.interp(grid, values, (np.cumsum(counts) - counts / 2) / len(scaled))
        low[column], grid_factor[column] = grid[0], (GRID_POINT_COUNT - 1) / np.ptp(values)
        waves += [(column, frequency + 1) for frequency in range(min(count, len(values) - 1))]
    if not waves:
        return embedding, ()
    columns, frequencies = np.array(waves).T
    # A feature's angle is a bin over all ranks.
    new = (columns, np.zeros(len(waves)), np.ones(len(waves)), np.pi * frequencies)
    feature_columns, *bins = (
        np.concatenate([old, array.astype(old.dtype)])
        for old, array in zip(embedding[1:5], new, strict=True)
    )
    amplitude = np.pad(FIRST_AMPLITUDE / np.sqrt(frequencies), (len(embedding.column), 0))
    embedding = Embedding(embedding.holds_codes, feature_columns, bins[0], bins[1], bins[2])
    return embedding, Periodic(low, grid_factor, ranks, amplitude.astype(dtype))


def check_periodic(periodic: Periodic, embedding: Embedding | tuple[()]) -> None:
    """Raise ValueError unless a stored `periodic` fits the columns and features of `embedding`."""
    if not embedding:
        raise ValueError("there are periodic features, but no embedding")
    dense, columns = embedding.lookup.dense if embedding.lookup else embedding, embedding[0].shape
    expected = [columns, columns, (max(len(periodic.ranks), 2), *columns), dense.column.shape]
    if [array.shape for array in periodic] != expected:
        raise ValueError("the periodic features do not match the embedding")
