"""The background of an explanation: synthetic rows that summarize the training inputs.

No training row is stored. The rows are clustered, and each cluster gives one synthetic row whose
cells are quantiles of their columns, in the rank order of a different member for each column. This
keeps each column's distribution and the main correlations between columns.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.core.scaling import Scaling
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.utils.arrays import is_sparse, sample_indices, to_numpy, use_array_device

MAX_BACKGROUND_ROWS, MIN_BACKGROUND_ROWS = 64, 8
MAX_BACKGROUND_CELLS = 2**13
MIN_ROWS_PER_CLUSTER = 8
MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 2048, 2**18
POWER_ITERATIONS = 4


class Background(NamedTuple):
    feature_indices: NDArray[np.int32]  # into an encoded row; its other features are 0
    values: NDArray[np.float64]  # (rows, len(feature_indices))


def fit_background(
    encoder: InputEncoder, matrix: FeatureMatrix, row_indices: NDArray[Any]
) -> Background:
    """Summarize the rows at `row_indices`.

    Images and wide arrays get their mean. Sparse arrays and free text get zeros.
    """
    if is_sparse(matrix.values) and not encoder.table:
        return Background(np.zeros(0, np.int32), np.zeros((1, 0)))
    feature_indices, starts = _select_features(encoder)
    max_rows = MAX_SAMPLE_CELLS // max(len(feature_indices), 1)
    max_rows = int(np.clip(max_rows, MIN_BACKGROUND_ROWS * MIN_ROWS_PER_CLUSTER, MAX_SAMPLE_ROWS))
    row_indices = row_indices[sample_indices(len(row_indices), max_rows)]
    sample = read_features(matrix, row_indices, feature_indices)
    is_wide = len(feature_indices) * MAX_BACKGROUND_ROWS > MAX_BACKGROUND_CELLS
    if not len(starts) or (not encoder.table and (encoder.image_shape or is_wide)):
        return Background(feature_indices, sample.mean(axis=0, keepdims=True))
    holds_codes = np.isin(feature_indices[starts], list(encoder.category_counts))
    return Background(feature_indices, _synthesize_rows(sample, starts, holds_codes))


def expand_background(
    encoder: InputEncoder, scaling: Scaling, background: Background | None
) -> NDArray[np.float64]:
    """Return whole encoded rows. A model with no `background` gets the centre of its scaling."""
    if not background:
        row = scaling.centre.astype(float)
        row[list(encoder.category_counts)] = 0  # the most frequent category
        return np.array([row])
    rows = np.zeros((len(background.values), encoder.feature_count))
    rows[:, background.feature_indices] = background.values
    return rows


def read_features(
    matrix: FeatureMatrix, row_indices: NDArray[Any], feature_indices: NDArray[Any]
) -> NDArray[np.float64]:
    """Return a dense host copy of some features of some rows, with `matrix.scale` applied."""
    with use_array_device(matrix.values):
        if is_sparse(matrix.values):
            values = matrix.values[row_indices][:, feature_indices].toarray()
        else:
            values = to_numpy(matrix.values[row_indices[:, None], feature_indices])
    dense: NDArray[np.float64] = values.astype(float)
    return dense * matrix.scale


def list_dense_spans(encoder: InputEncoder) -> list[slice]:
    """Return the span of each input column that is not free text."""
    if not encoder.table:
        return [slice(index, index + 1) for index in range(encoder.feature_count)]
    return [span for column, span in encoder.table.iter_spans() if column.kind != "text"]


def _select_features(encoder: InputEncoder) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Return the indices of the stored features, and the offset of each column among them."""
    spans = list_dense_spans(encoder)
    indices = [index for span in spans for index in range(span.start, span.stop)]
    feature_indices = np.array(indices, np.int32)
    return feature_indices, np.searchsorted(feature_indices, [span.start for span in spans])


def _synthesize_rows(
    sample: NDArray[np.float64], starts: NDArray[np.intp], holds_codes: NDArray[np.bool_]
) -> NDArray[np.float64]:
    max_rows = np.clip(
        MAX_BACKGROUND_CELLS // sample.shape[1], MIN_BACKGROUND_ROWS, MAX_BACKGROUND_ROWS
    )
    level_count = int(np.log2(np.clip(len(sample) // MIN_ROWS_PER_CLUSTER, 1, max_rows)))
    row_count, rng = 2**level_count, np.random.default_rng(0)
    sample = rng.permutation(sample)[: len(sample) // row_count * row_count]
    columns = np.split(sample, starts[1:], axis=1)
    # Ties are in random order, so that they add no correlation between columns.
    orders = np.column_stack(
        [np.lexsort([rng.random(len(sample)), *column.T[::-1]]) for column in columns]
    )
    ranks = np.argsort(orders, axis=0)
    clusters = _cluster_rows(ranks / len(sample), level_count, rng)
    synthetic = []
    for index, column in enumerate(columns):
        strata = column[orders[:, index]].reshape(row_count, -1, column.shape[1])
        cells = strata[:, strata.shape[1] // 2]
        if column.shape[1] == 1 and not holds_codes[index] and len(np.unique(column)) > row_count:
            cells = strata.mean(axis=1)  # unlike quantiles, these have the mean of the column
        members = clusters[np.arange(row_count), rng.integers(clusters.shape[1], size=row_count)]
        synthetic.append(cells[np.argsort(np.argsort(ranks[members, index]))])
    return np.hstack(synthetic)


def _cluster_rows(
    x: NDArray[np.float64], level_count: int, rng: np.random.Generator
) -> NDArray[np.intp]:
    """Halve each cluster along its principal axis, `level_count` times: (clusters, row indices)."""
    clusters = np.arange(len(x))[None]
    for _ in range(level_count):
        centred = x[clusters] - x[clusters].mean(axis=1, keepdims=True)
        projections = rng.standard_normal((*clusters.shape, 1))
        for _ in range(POWER_ITERATIONS):
            projections = centred @ (centred.mT @ projections)
        order = np.argsort(projections[:, :, 0], axis=1)
        clusters = np.take_along_axis(clusters, order, axis=1).reshape(2 * len(clusters), -1)
    return clusters
