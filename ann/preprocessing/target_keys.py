"""Choose the keys of the target encoding: columns and pairs whose mean target tells something new.

A candidate is scored by how well its out-of-fold means predict the residuals of an additive model.
"""

from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

INNER_FOLD_COUNT = 10
PRIOR_ROW_COUNT = 10  # a key's mean is shrunk as if it had this many more rows at the global mean
MIN_CATEGORIES = 11  # with fewer, one-hot features learn the means as well
# In standard errors. It is high, so that choosing among hundreds cannot flatter validation scores.
MIN_SCORE = 4.0
MAX_PAIRED_COLUMNS, MAX_PAIRS = 20, 36
RIDGE_PENALTY = 1.0

type Key = tuple[int, ...]  # one or two column indices


class FoldSums:
    """Sums values over the rows that share a row's key, except those in that row's fold."""

    def __init__(self, keys: NDArray[np.int64], folds: NDArray[np.intp]) -> None:
        cells, self._row_cells = np.unique(keys * INNER_FOLD_COUNT + folds, return_inverse=True)
        self._cell_keys = np.cumsum(np.diff(cells // INNER_FOLD_COUNT, prepend=-1) > 0) - 1

    def sum_other_folds(self, values: NDArray[Any]) -> NDArray[np.float64]:
        cell_sums = np.bincount(self._row_cells, values)
        other_sums = np.bincount(self._cell_keys, cell_sums)[self._cell_keys] - cell_sums
        return np.asarray(other_sums[self._row_cells], np.float64)


class KeySample(NamedTuple):
    codes: NDArray[np.int64]  # (rows, columns)
    folds: NDArray[np.intp]  # the inner fold of each row
    targets: NDArray[np.float64]  # (rows, outputs), centred

    def compute_means(self, key: Key, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return the out-of-fold means of `values` (rows, outputs) under `key`."""
        codes = self.codes[:, key[-1]]
        if len(key) == 2:
            codes = codes + self.codes[:, key[0]] * (codes.max() + 1)
        sums = FoldSums(codes, self.folds)
        counts = sums.sum_other_folds(np.ones(len(codes))) + PRIOR_ROW_COUNT
        return np.column_stack([sums.sum_other_folds(column) / counts for column in values.T])

    def score_key(self, key: Key, residuals: NDArray[np.float64]) -> float:
        """Return the covariance of `residuals` and their means, in standard errors."""
        products = self.compute_means(key, residuals) * residuals
        return float(products.sum() / np.sqrt(2 * np.square(products).sum() + 1e-9))

    def compute_residuals(self, features: NDArray[Any]) -> NDArray[np.float64]:
        """Return the residuals of a ridge regression of the targets."""
        x = features - features.mean(axis=0)
        gram = x.T @ x + RIDGE_PENALTY * np.eye(x.shape[1])
        coefficients = np.linalg.solve(gram, x.T @ self.targets.astype(x.dtype))
        return np.asarray(self.targets - x @ coefficients.astype(x.dtype))


def select_keys(
    sample: KeySample,
    features: NDArray[Any],
    columns: list[int],
    category_counts: dict[int, int],
) -> list[Key]:
    """Return keys among `columns`, the most useful first. `features` are the additive model's."""
    residuals = sample.compute_residuals(features)
    relevance = {column: sample.score_key((column,), sample.targets) for column in columns}
    ranked = sorted(columns, key=lambda column: -relevance[column])
    singles: list[Key] = [
        (column,)
        for column in ranked
        if category_counts.get(column, 0) >= MIN_CATEGORIES
        or (column not in category_counts and sample.score_key((column,), residuals) > MIN_SCORE)
    ]
    if singles:
        means = [sample.compute_means(key, sample.targets) for key in singles[:MAX_PAIRED_COLUMNS]]
        residuals = sample.compute_residuals(np.hstack([features, *means], dtype=features.dtype))
    pairs = combinations(ranked[:MAX_PAIRED_COLUMNS], 2)
    scores: dict[Key, float] = {pair: sample.score_key(pair, residuals) for pair in pairs}
    best_pairs = sorted(scores, key=lambda pair: -scores[pair])[:MAX_PAIRS]
    return singles + [pair for pair in best_pairs if scores[pair] > MIN_SCORE]
