"""The input columns of a model, as spans of its encoded rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.preprocessing.inputs import InputEncoder


class ColumnLayout:
    """The used columns are those that the model reads. `names` also has the dropped ones."""

    def __init__(self, encoder: InputEncoder) -> None:
        self._table, self._feature_count = encoder.table, encoder.feature_count
        # For each used column: its first feature, and its index in `names`.
        self.starts = self.name_indices = np.arange(encoder.feature_count)
        if self._table:
            index_by_name = {name: index for index, name in enumerate(self.names)}
            self.starts = np.array([span.start for _, span in self._table.iter_spans()])
            self.name_indices = np.array([index_by_name[each.name] for each in self._table.columns])
        widths = np.diff(self.starts, append=encoder.feature_count)
        self.used_count = len(self.starts)
        self.column_by_feature = np.arange(self.used_count, dtype=np.int32).repeat(widths)

    @property
    def names(self) -> list[str]:
        if self._table:
            return self._table.input_names
        return [f"x[{index}]" for index in range(self._feature_count)]

    def find_differences(self, left: NDArray[Any], right: NDArray[Any]) -> NDArray[np.bool_]:
        """Compare two sets of dense encoded rows: (rows, used columns)."""
        differs: NDArray[np.bool_] = left != right
        if self.used_count == self._feature_count:
            return differs
        return np.logical_or.reduceat(differs, self.starts, axis=1)

    def add_dropped_columns(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """(rows, used columns) -> (rows, len(names)), with 0 for each dropped column."""
        if not self._table:
            return values
        expanded = np.zeros((len(values), len(self.names)))
        expanded[:, self.name_indices] = values
        return expanded
