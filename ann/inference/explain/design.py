"""Choose balanced reference rows and column orders, which have less error than random ones."""

import numpy as np
from numpy.typing import NDArray

MAX_BALANCED_FEATURES = 256
SWAP_PASSES = 3


def select_references(background: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Return `count` row indices, in which each feature is distributed as in all of `background`.

    Greedy swaps minimize the energy distance between the ranks, summed over the features.
    """
    row_count = len(background)
    whole_passes = np.tile(np.arange(row_count), count // row_count)
    if not (remainder := count % row_count):
        return whole_passes
    distances = np.zeros((row_count, row_count))
    for column in background.T[:MAX_BALANCED_FEATURES]:
        ordered = np.sort(column)
        ranks = np.searchsorted(ordered, column) + np.searchsorted(ordered, column, "right")
        distances += np.abs(ranks[:, None] - ranks)
    selected = np.arange(remainder) * row_count // remainder
    for slot in np.tile(np.arange(remainder), SWAP_PASSES):
        others = np.delete(selected, slot)
        costs = remainder * distances.mean(axis=1) - distances[others].sum(axis=0)
        costs[others] = np.inf
        selected[slot] = costs.argmin()
    return np.concatenate([whole_passes, selected])


def make_column_orders(column_count: int, order_count: int) -> NDArray[np.intp]:
    """Return (orders, columns), from Latin squares: each column takes each position in turn."""
    rng = np.random.default_rng(0)
    squares = []
    for start in range(0, order_count, column_count):
        shifts = rng.permutation(column_count)[: order_count - start, None]
        labels, positions = rng.permutation(column_count), rng.permutation(column_count)
        squares.append(labels[(positions + shifts) % column_count])
    return np.concatenate(squares)
