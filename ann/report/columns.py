"""The input columns of a model, and the plot of their encodings."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.data.schema import get_target_names
from ann.inference.model import InferenceModel
from ann.preprocessing.inputs import InputEncoder
from ann.report.charts import Plot, Table, format_number

MAX_LISTED_COLUMNS = 1000


class InputColumn(NamedTuple):
    name: str
    span: slice  # of an encoded row
    format_cell: Callable[[NDArray[Any]], str]  # decodes `row[span]`


def get_input_columns(input_encoder: InputEncoder) -> list[InputColumn]:
    if not (table := input_encoder.table):
        return [
            InputColumn(f"x[{index}]", slice(index, index + 1), _format_numeric_cell)
            for index in range(input_encoder.feature_count)
        ]
    from ann.report.column_text import format_cell

    return [InputColumn(c.name, span, partial(format_cell, c)) for c, span in table.iter_spans()]


def _format_numeric_cell(values: NDArray[Any]) -> str:
    return format_number(values[0], digits=6)


def plot_column_encodings(model: InferenceModel) -> Iterator[Plot]:
    if not (table := model.input_encoder.table):
        return
    from ann.report.column_text import format_column

    embedding = model.scaling.embedding
    input_counts = np.bincount(embedding.column) if embedding else np.ones(table.feature_count, int)
    cells = {name: [f"dropped: {reason}", ""] for name, reason in table.dropped_columns.items()}
    for column, span in table.iter_spans():
        cells[column.name] = [
            f"{column.kind}: {format_column(column)}",
            f"{input_counts[span].sum():,}",
        ]
    for name in get_target_names(table.target):
        cells[name] = [f"the target, for {model.target_encoder.task}", ""]
    rows = [[name, *cells[name]] for name in table.header[:MAX_LISTED_COLUMNS] if name in cells]
    caption = "Prediction applies the same encoding."
    if embedding:
        caption += " The first layer has one input per category, bin, cosine and target statistic."
    if len(rows) < len(cells):
        caption += f" These are the first {len(rows):,} of {len(cells):,}."
    yield Plot("Column encodings", caption, Table(["column", "encoding", "inputs"], rows))
