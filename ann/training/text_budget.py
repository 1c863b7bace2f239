"""Under `time_limit`, choose a sample of a table whose free text would take too long to encode."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from ann.data.dataset import Samples
from ann.preprocessing.ngrams import iter_ngram_counts
from ann.preprocessing.table import convert_to_dataframe
from ann.preprocessing.text_selection import has_several_words
from ann.training.time_limit import Deadline
from ann.utils.arrays import sample_indices, to_numpy
from ann.utils.errors import InputError

MIN_ROWS, TIMED_TEXTS = 2000, 300
ENCODING_COST_RATIO = 5  # of fitting and applying the encoder, to counting the n-grams once
MAX_ENCODING_FRACTION = 0.4  # of the remaining time

log = logging.getLogger("ann")


def count_affordable_rows(x: Any, dropped_columns: Any, deadline: Deadline) -> int | None:
    """Return how many rows of the table `x` can be encoded in time, or None for all."""
    table, seconds = convert_to_dataframe(x, "x"), 0.0
    for name, column in table.items():
        if name in dropped_columns or not pd.api.types.is_string_dtype(column.dtype):
            continue
        texts = column.dropna().astype(str).unique()
        if len(texts) <= MIN_ROWS or not has_several_words(texts):
            continue
        sample = list(texts[sample_indices(len(texts), TIMED_TEXTS)])
        list(iter_ngram_counts(sample))  # imports scikit-learn, and caches the words
        before = deadline.get_remaining_seconds()
        list(iter_ngram_counts(sample))
        seconds += (before - deadline.get_remaining_seconds()) * len(texts) / len(sample)
    seconds *= ENCODING_COST_RATIO
    available = MAX_ENCODING_FRACTION * max(deadline.get_remaining_seconds(), 0)
    if seconds <= available:
        return None
    row_count = max(MIN_ROWS, int(len(table) * available / seconds))
    log.warning(
        "Encoding the text of %d rows would take about %.0f s, so time_limit=%g allows only a "
        "random sample of %d rows.",
        *(len(table), seconds, deadline.time_limit, row_count),
    )
    return row_count


def sample_rows(
    samples: Samples, sample_weight: Any, groups: Any, row_count: int
) -> tuple[Samples, Any, Any]:
    """Return `row_count` random rows and one of each class, with their weights and groups."""
    table = convert_to_dataframe(samples.x, "x")

    def convert_to_rows(values: Any, name: str) -> Any:
        rows = values if hasattr(values, "iloc") else np.asarray(to_numpy(values))
        if rows.shape[:1] != (len(table),):
            raise InputError(f"{name} has the shape {rows.shape}, but x has {len(table)} rows.")
        return getattr(rows, "iloc", rows)

    y, indices = convert_to_rows(samples.y, "y"), sample_indices(len(table), row_count)
    labels = pd.DataFrame(np.asarray(y[:]).reshape(len(table), -1))
    if 2 * len(first_indices := np.flatnonzero(~labels.duplicated())) < row_count:
        indices = np.union1d(indices, first_indices)
    sample_weight, groups = (
        None if values is None else convert_to_rows(values, name)[indices]
        for values, name in ((sample_weight, "sample_weight"), (groups, "groups"))
    )
    return Samples(table.iloc[indices], y[indices]), sample_weight, groups
