"""Embeddings that expand an input column into several first-layer features.

A numeric column gets a piecewise-linear embedding (Gorishniy et al., 2022): one feature per bin,
which rises linearly across that bin. A category is a bin of zero width with a 0/1 indicator
feature, so its row of first-layer weights is that category's embedding.
"""

from typing import NamedTuple

from ann.core.arrays import Array, Namespace
from ann.core.periodic import Periodic, compute_ranks


class Lookup(NamedTuple):
    """The columns whose codes select rows of a table: see `ann.core.lookup`."""

    dense: "Embedding"  # the features that precede those of the table
    column: Array  # (entries,): the index of each column
    first_code: Array  # (entries,): its lowest code that has a row
    first_row: Array  # (entries,): the table row of that code
    row_count: Array  # (entries,): its number of codes
    scale: Array  # (entries,): a factor on the value of its features


class Embedding(NamedTuple):
    holds_codes: Array  # (columns,) booleans: whether the column holds category codes
    column: Array  # (features,): the index of each feature's input column
    low: Array  # (features,): the edges of its bin
    high: Array
    steepness: Array  # (features,): its slope within the bin
    lookup: Lookup | tuple[()] = ()


def add_lookup(
    embedding: Embedding,
    column: Array,
    first_code: Array,
    first_row: Array,
    row_count: Array,
    scale: Array,
) -> Embedding:
    """Return `embedding` with a lookup, whose table is its last features."""
    dense_count = embedding.column.shape[0] - int((first_row + row_count).max())
    dense = Embedding(embedding.holds_codes, *(array[:dense_count] for array in embedding[1:5]))
    return embedding._replace(lookup=Lookup(dense, column, first_code, first_row, row_count, scale))


def embed_columns(
    xp: Namespace,
    raw: Array,
    scaled: Array,
    embedding: Embedding,
    statistics: Array = None,
    periodic: Periodic | tuple[()] = (),
) -> Array:
    """(batch, columns) -> (batch, features). Read codes from `raw`, and numbers from `scaled`.

    The first features read `statistics` (batch, statistics) instead of their columns. A `periodic`
    feature reads its column's rank, and its bin gives the angle of a cosine.
    """
    x = xp.astype(xp.where(embedding.holds_codes, raw, scaled), embedding.low.dtype)
    sources = embedding.column
    if periodic:
        sources = xp.where(periodic.amplitude > 0, sources + x.shape[1], sources)
        x = _concat_columns(xp, x, compute_ranks(xp, x, periodic))
    if statistics is not None:
        features = xp.arange(sources.shape[0], dtype=sources.dtype)
        sources = xp.where(features < statistics.shape[1], features + x.shape[1], sources)
        x = _concat_columns(xp, x, statistics)
    x = xp.take(x, sources, axis=1)
    low, high = embedding.low, embedding.high

    def clip_to_bin(value: Array) -> Array:
        return xp.minimum(xp.maximum(low, value), high)

    # Relative to the typical value 0, most features are 0, which the compiled matmul skips.
    piecewise_linear = (clip_to_bin(x) - clip_to_bin(0.0)) * embedding.steepness
    if periodic:
        waves = periodic.amplitude * xp.cos(piecewise_linear)
        piecewise_linear = xp.where(periodic.amplitude > 0, waves, piecewise_linear)
    return xp.where(low == high, xp.astype(x == low, x.dtype), piecewise_linear)


def _concat_columns(xp: Namespace, left: Array, right: Array) -> Array:
    """`xp.concat` along axis 1, from functions that compile."""
    width = left.shape[1]
    columns = xp.arange(width + right.shape[1], dtype=xp.int32)
    from_left = xp.take(left, xp.minimum(columns, width - 1), axis=1)
    from_right = xp.take(right, xp.maximum(columns - width, 0), axis=1)
    return xp.where(columns < width, from_left, from_right)
