"""Two primitives that access only some rows of a table, which the Array API lacks.

`indices` and `weights`, both (batch, entries), are a sparse matrix X in the ELLPACK format, padded
with weights of 0. The tracer's namespace compiles both functions, and the code here is for NumPy
and CuPy.
"""

from collections.abc import Iterator

from ann.core.arrays import Array, Namespace

MAX_CHUNK_ELEMENTS = 2**20


def gather_sum(xp: Namespace, table: Array, indices: Array, weights: Array) -> Array:
    """Return X @ table: (batch, width)."""
    if hasattr(xp, "gather_sum"):
        return xp.gather_sum(table, indices, weights)
    indices = xp.clip(indices, 0, table.shape[0] - 1)
    chunks = _iter_chunks(table, indices)
    return xp.concat([(weights[rows, None] @ table[indices[rows]])[:, 0] for rows in chunks])


def scatter_add(
    xp: Namespace, table: Array, indices: Array, weights: Array, updates: Array
) -> Array:
    """Return table + X.mT @ updates, where `updates` is (batch, width).

    `table` is updated in place, so it must be part of a step's state, and not be read afterwards.
    """
    if hasattr(xp, "scatter_add"):
        return xp.scatter_add(table, indices, weights, updates)
    indices = xp.clip(indices, 0, table.shape[0] - 1)
    for rows in _iter_chunks(table, indices):
        xp.add.at(table, indices[rows], weights[rows, :, None] * updates[rows, None])
    return table


def _iter_chunks(table: Array, indices: Array) -> Iterator[slice]:
    """Split the batch, to bound the (rows, entries, width) temporaries."""
    step = max(1, MAX_CHUNK_ELEMENTS // (indices.shape[1] * table.shape[1]))
    return (slice(start, start + step) for start in range(0, indices.shape[0], step))
