"""Sample Shapley values by replacing a reference row's columns, one at a time, with a row's.

The model is a black box here, so a column may be a category, a date or free text.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.inference.explain.columns import ColumnLayout


def compute_walk_contributions(
    predict: Callable[[NDArray[Any], NDArray[np.intp]], NDArray[np.float64]],
    layout: ColumnLayout,
    rows: NDArray[Any],
    references: NDArray[Any],
    orders: NDArray[np.intp],
    output_indices: NDArray[np.intp],
    total_changes: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Return each column's change of the outputs, averaged over its order and the reverse.

    That average is the exact Shapley value of a function whose columns interact at most in pairs.
    `orders` is (walks, columns). `output_indices` and `total_changes`, the differences between the
    outputs of `rows` and `references`, are (walks, outputs). Returns (walks, columns, outputs).
    """
    walk_count, column_count = orders.shape
    positions = np.argsort(orders, axis=1).astype(np.int32)
    differs = np.take_along_axis(layout.find_differences(rows, references), orders, axis=1)
    # A column that is equal in both rows is no step of the walk, and needs no evaluation.
    step_counts = np.cumsum(differs, axis=1)
    is_inner = differs & (step_counts < step_counts[:, -1:])
    walks, steps = np.nonzero(is_inner)
    is_replaced = positions[:, layout.column_by_feature][walks] <= steps[:, None].astype(np.int32)
    inner_rows, inner_references = rows[walks], references[walks]
    blends = [
        np.where(is_replaced, inner_rows, inner_references),
        np.where(is_replaced, inner_references, inner_rows),  # the reverse order, from its end
    ]
    forward, backward = np.split(
        predict(np.concatenate(blends), output_indices[np.tile(walks, 2)]), 2
    )

    # The steps of `forward - backward` are the sums of each column's change in both orders.
    path = np.repeat(total_changes[:, None], column_count + 1, axis=1)
    path[:, 0] = -total_changes
    path[walks, step_counts[walks, steps]] = forward - backward
    changes = np.diff(path, axis=1) / 2
    walk_indices = np.arange(walk_count)[:, None]
    by_position = np.where(differs[..., None], changes[walk_indices, step_counts - 1], 0)
    return by_position[walk_indices, positions]
