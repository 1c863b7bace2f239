"""Lay out the table of the embedding lookup, as the last features of the first layer."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.embedding import Embedding, add_lookup
from ann.core.lookup import MixedFeatures
from ann.core.optimizers import OPTIMIZERS, Adam

MIN_LOOKUP_CATEGORIES = 128  # a column with fewer has one-hot features, each with its own gate
PRIMARY_TEXT_LIMIT, SECONDARY_TEXT_LIMIT = 6e-3, 8e-5  # on the learning rate times the epochs
MAX_EXPECTED_EPOCHS = 100  # a longer run usually stops early


class LookupSpan(NamedTuple):
    """Encoded columns that share a range of table rows: one for a category, several for text."""

    columns: range
    row_count: int
    is_text: bool = False  # if so, the code 0 is padding
    is_primary: bool = False  # as in `TextEncoder`


def append_lookup_features(
    embedding: Embedding, spans: list[LookupSpan], settings: Settings
) -> Embedding:
    """Return `embedding` with one feature per table row, which belongs to a span's first column."""
    if not spans:
        return embedding
    row_counts = np.array([span.row_count for span in spans], np.int32)
    first_columns = np.array([span.columns[0] for span in spans], np.int32)
    codes = np.concatenate([np.arange(count, dtype=embedding.low.dtype) for count in row_counts])
    table_features = (np.repeat(first_columns, row_counts), codes, codes, np.zeros_like(codes))
    column, low, high, steepness = map(np.hstack, zip(embedding[1:5], table_features, strict=True))
    widths = [len(span.columns) for span in spans]
    return add_lookup(
        Embedding(embedding.holds_codes, column, low, high, steepness),
        column=np.concatenate([span.columns for span in spans], dtype=np.int32),
        first_code=np.repeat(np.array([span.is_text for span in spans], np.int32), widths),
        first_row=np.repeat(np.cumsum(row_counts, dtype=np.int32) - row_counts, widths),
        row_count=np.repeat(row_counts, widths),
        scale=np.repeat([_choose_scale(span, settings) for span in spans], widths).astype(
            low.dtype
        ),
    )


def _choose_scale(span: LookupSpan, settings: Settings) -> float:
    """Return the factor on the weights of `span`. Under Adam, it multiplies their learning rate.

    The n-grams of a text can memorize its target in a few epochs, before the other columns are
    fitted. Their total learning rate is therefore limited, most where those columns matter.
    """
    if not span.is_text or not isinstance(OPTIMIZERS[settings.optimizer], Adam):
        return 1
    assert settings.learning_rate
    limit = PRIMARY_TEXT_LIMIT if span.is_primary else SECONDARY_TEXT_LIMIT
    return min(1, limit / (settings.learning_rate * min(settings.epochs, MAX_EXPECTED_EPOCHS)))


def compute_feature_variances(x: Any, feature_count: int) -> NDArray[np.float64]:
    """Return the variance of each first-layer feature. `x` is a result of `transform_inputs`."""
    if not isinstance(x, MixedFeatures):
        return np.asarray(x.var(axis=0, dtype=float))
    (row_count, dense_count), indices = x.dense.shape, x.sparse.indices.ravel()
    mean, mean_square = (
        np.bincount(indices, x.sparse.weights.ravel() ** power, feature_count - dense_count)
        / row_count
        for power in (1, 2)
    )
    return np.concatenate([x.dense.var(axis=0, dtype=float), mean_square - mean**2])


def check_lookup(embedding: Embedding) -> None:
    """Raise ValueError unless the lookup of a stored `embedding` fits its columns and features."""
    assert embedding.lookup
    dense, *arrays, scale = embedding.lookup
    column, _, first_row, row_count = arrays
    if (
        any((array.dtype, array.shape) != (np.int32, (column.size,)) for array in arrays)
        or scale.shape != column.shape
        or min(array.min() for array in arrays) < 0
        or column.max() >= len(embedding.holds_codes)
        or len(dense.column) + (first_row + row_count).max() != len(embedding.column)
    ):
        raise ValueError("the lookup does not match the columns and features of the embedding")
