"""Format a table's columns and cells. This module loads pandas, so it is imported lazily."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.preprocessing.columns import CategoricalEncoder, ColumnEncoder, DateEncoder
from ann.preprocessing.text import TextEncoder
from ann.report.charts import format_number, truncate_text
from ann.utils.formatting import format_count, format_list

MINUTES_PER_DAY = 1440


def format_column(column: ColumnEncoder) -> str:
    """Describe the parameters that `column` fitted on the training rows."""
    if isinstance(column, CategoricalEncoder):
        return format_list((truncate_text(value, 40) or "(missing)" for value in column.values), 6)
    if isinstance(column, TextEncoder):
        return f"{len(column.hashes):,} hashed word and character n-grams"
    imputation = ", imputed for missing values" * column.has_missing_indicator
    if isinstance(column, DateEncoder):
        cycles = f"; also its phase in the {' and the '.join(column.cycles)}" * bool(column.cycles)
        return f"median {_format_date(column.median)}{imputation}{cycles}"
    return f"median {format_number(column.median, digits=6)}{imputation}"


def format_cell(column: ColumnEncoder, features: NDArray[Any]) -> str:
    """Decode one cell from the `features` that `column` encoded it as."""
    if isinstance(column, CategoricalEncoder):
        code = int(features[0]) if column.is_ordinal else next(iter(np.flatnonzero(features)), -1)
        return "rare or unseen" if code < 0 else column.values[code] or "missing"
    if isinstance(column, TextEncoder):  # hashes cannot be decoded
        return f"text with {format_count(int(np.count_nonzero(features)), 'known n-gram')}"
    if column.has_missing_indicator and features[-1]:
        return "missing"
    if isinstance(column, DateEncoder):
        return _format_date(float(features[0]) + column.median)
    return format_number(features[0], digits=6)


def _format_date(days: float) -> str:
    minute = np.datetime64(round(days * MINUTES_PER_DAY), "m")
    return str(minute).removesuffix("T00:00").replace("T", " ")
