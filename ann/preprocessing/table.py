"""Encode a raw table as a numeric matrix, for training and prediction."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.data import cells
from ann.data.dataset import get_decimal_separators, get_table_origin
from ann.data.memory import check_byte_count, check_column_count
from ann.data.numbers import (
    get_missing_marks,
    is_numeric,
    parse_numbers,
    resolve_decimal_separators,
)
from ann.data.schema import ProbeTargets, TargetNames, get_target_names
from ann.preprocessing.column_types import INFERRED_REASONS, fit_column_encoders
from ann.preprocessing.columns import (
    COLUMN_ENCODERS,
    CategoricalEncoder,
    ColumnEncoder,
    DateEncoder,
    NumericEncoder,
)
from ann.preprocessing.lookup import MIN_LOOKUP_CATEGORIES, LookupSpan
from ann.preprocessing.text import TextEncoder
from ann.preprocessing.text_selection import UNINFORMATIVE, select_text_columns
from ann.utils.arrays import wrap_strings
from ann.utils.errors import InputError
from ann.utils.formatting import format_count, format_list

log = logging.getLogger("ann")


@dataclass(frozen=True)
class TableEncoder:
    columns: list[ColumnEncoder]
    dropped_columns: dict[str, str]  # column name -> reason
    header: list[str]  # of the training table, including the target if its file had one
    target: TargetNames = None
    decimal_separators: dict[str, str] | None = None  # of the columns parsed from text

    @classmethod
    def fit(
        cls,
        x: Any,
        settings: Settings | None = None,
        excluded: dict[str, str] | None = None,
        targets: ProbeTargets | None = None,
    ) -> "TableEncoder":
        table = convert_to_dataframe(x, "x")
        check_column_count("x", table.shape[1])
        if table.empty:
            raise InputError(f"x has no {'columns' if len(table) else 'rows'}.")
        header, target = get_table_origin(table)
        results = fit_column_encoders(table, settings or Settings(), target) | (excluded or {})
        results |= select_text_columns(table, results, targets)
        for name, marks in get_missing_marks(table).items():  # the reader replaced them with NaN
            if isinstance(result := results.get(name), NumericEncoder):
                results[name] = replace(result, missing_marks=tuple(marks))
        dropped = {name: result for name, result in results.items() if isinstance(result, str)}
        columns = [result for result in results.values() if not isinstance(result, str)]
        separators = _collect_decimal_separators(table, columns)
        encoder = cls(columns, dropped, header, target, separators)
        if not columns:
            raise InputError(f"All columns were dropped: {encoder._format_dropped_columns()}.")
        encoder._log_columns()
        return encoder

    @property
    def feature_count(self) -> int:
        return sum(len(column.output_names) for column in self.columns)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        has_one_hot = any(
            isinstance(column, CategoricalEncoder) and not column.is_ordinal
            for column in self.columns
        )
        return np.dtype(np.float32 if has_one_hot else float)

    @property
    def input_names(self) -> list[str]:
        return [name for name in self.header if name not in get_target_names(self.target)]

    @cached_property
    def categories(self) -> dict[str, list[str]]:
        return {
            column.name: column.keys
            for column in self.columns
            if isinstance(column, CategoricalEncoder)
        }

    def iter_spans(self) -> Iterator[tuple[ColumnEncoder, slice]]:
        """Yield each column encoder with the slice of the feature matrix that it fills."""
        start = 0
        for column in self.columns:
            yield column, slice(start, start := start + len(column.output_names))

    @property
    def category_counts(self) -> dict[int, int]:
        """The number of categories, by the index of each feature that holds category codes."""
        return {
            span.start: len(column.values)
            for column, span in self.iter_spans()
            if isinstance(column, CategoricalEncoder) and column.is_ordinal
        }

    @property
    def text_spans(self) -> list[LookupSpan]:
        return [
            LookupSpan(range(span.start, span.stop), len(column.hashes), True, column.is_primary)
            for column, span in self.iter_spans()
            if isinstance(column, TextEncoder)
        ]

    @property
    def lookup_spans(self) -> list[LookupSpan]:
        return self.text_spans + [
            LookupSpan(range(index, index + 1), count)
            for index, count in self.category_counts.items()
            if count >= MIN_LOOKUP_CATEGORIES
        ]

    def encode(self, x: Any, name: str) -> NDArray[Any]:
        if (row := self._encode_plain_record(x)) is not None:
            return row
        try:
            table = self._convert_to_table(x, name)
        except OverflowError:  # raised by pandas before 3.1
            raise InputError(f"{name} has an integer that is too large.") from None
        if not len(table):
            raise InputError(f"{name} has no rows.")
        by_name = self._match_columns(table, name)
        check_byte_count(f"{name}, encoded,", len(table) * self.feature_count * self.dtype.itemsize)
        matrix = np.zeros((len(table), self.feature_count), self.dtype)
        text_columns = {key: column for key, column in by_name.items() if not is_numeric(column)}
        separators = resolve_decimal_separators(text_columns, self.decimal_separators or {})
        for column, span in self.iter_spans():
            values, out = by_name[column.name], matrix[:, span]
            if isinstance(column, NumericEncoder):
                column.encode_into(values, out, separators.get(column.name))
            else:
                column.encode_into(values, out)
        return matrix

    def _encode_plain_record(self, x: Any) -> NDArray[Any] | None:
        """Encode a single record without pandas, which would dominate the latency; else None."""
        if isinstance(x, pd.DataFrame) and len(x) == 1 and x.columns.is_unique:
            x = dict(zip(x.columns.tolist(), x.to_numpy(object)[0], strict=True))
        if not isinstance(x, dict):
            return None
        row: list[float] = []
        for column in self.columns:
            if (outputs := column.encode_cell(x.get(column.name))) is None:
                return None
            row += outputs
        return np.array([row], self.dtype)

    def _convert_to_table(self, x: Any, name: str) -> pd.DataFrame:
        """Convert `x` to a DataFrame. Rows without column names are matched by position."""
        if len(names := self.input_names) == 1 and names[0] not in getattr(x, "axes", [()])[0]:
            column = wrap_strings(x)  # each string is a row
            x = x if column is x else column.set_axis(names, axis=1)
        if isinstance(x, pd.Series) or (isinstance(x, dict) and not any(map(np.ndim, x.values()))):
            x = [dict(x)]
        is_records = isinstance(x, list) and x and all(isinstance(row, dict) for row in x)
        if is_records or hasattr(x, "columns") or isinstance(x, dict):
            return convert_to_dataframe(x, name)
        rows = np.atleast_2d(x if isinstance(x, np.ndarray) else np.array(x, object))
        if rows.shape[1:] != (len(self.input_names),):
            raise InputError(
                f"{name} has the shape {rows.shape}, but the model expects rows of "
                f"{format_count(len(self.input_names), 'column')}: {format_list(self.input_names)}."
            )
        return pd.DataFrame(rows, columns=self.input_names).infer_objects()

    def _match_columns(self, table: pd.DataFrame, name: str) -> dict[str, pd.Series]:
        """Return the column of `table` for each encoder, by exact or else normalized name."""
        expected = [column.name for column in self.columns]
        exact = set(expected) & set(table.columns)
        by_key = {
            cells.make_name_key(label): label
            for label in table.columns
            if label not in exact and label not in self.dropped_columns
        }
        matches = {
            label: label if label in exact else by_key.get(cells.make_name_key(label))
            for label in expected
        }
        if missing := [repr(label) for label, match in matches.items() if not match]:
            raise InputError(
                f"{name} lacks the column{'s' * (len(missing) > 1)} {format_list(missing)}, "
                f"which the model was trained on. It has {format_list(table.columns)}."
            )
        return {label: table[match] for label, match in matches.items()}

    def _format_dropped_columns(self) -> str:
        return format_list(f"{name} ({reason})" for name, reason in self.dropped_columns.items())

    def _log_columns(self) -> None:
        numbers = [column for column in self.columns if isinstance(column, NumericEncoder)]
        imputed = [column.name for column in numbers if column.has_missing_indicator]
        lines = {
            "Numbers": [column.name for column in numbers if not column.has_missing_indicator],
            "Numbers with missing values, imputed with the median": imputed,
            "Categories": [f"{name} ({len(values)})" for name, values in self.categories.items()],
            "Dates": [column.name for column in self.columns if isinstance(column, DateEncoder)],
            "Text": [column.name for column in self.columns if isinstance(column, TextEncoder)],
        }
        for title, names in lines.items():
            if names:
                log.info("%s: %s.", title, format_list(names, 20))
        if self.dropped_columns:
            reasons = set(self.dropped_columns.values())
            hint = " To keep one, name it in categorical_columns, numeric_columns or text_columns."
            hint *= not reasons.isdisjoint((*INFERRED_REASONS, UNINFORMATIVE))
            log.warning("Dropped columns: %s.%s", self._format_dropped_columns(), hint)

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [column.to_json() | {"kind": column.kind} for column in self.columns],
            "left_out": self.dropped_columns,
            "header": self.header,
            "target": self.target,
            "decimals": self.decimal_separators,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TableEncoder":
        return cls(
            columns=[COLUMN_ENCODERS[item["kind"]].from_json(item) for item in stored["columns"]],
            dropped_columns=stored["left_out"],
            header=stored["header"],
            target=stored["target"],
            decimal_separators=stored.get("decimals"),
        )


def _collect_decimal_separators(
    table: pd.DataFrame, columns: list[ColumnEncoder]
) -> dict[str, str]:
    """Return the decimal separator of each numeric column that was or is stored as text."""
    separators = get_decimal_separators(table)
    for column in columns:
        if isinstance(column, NumericEncoder) and not column.is_time_of_day:
            values = table[column.name]
            if not is_numeric(values) and (separator := parse_numbers(values).decimal):
                separators[column.name] = separator
    return separators


def convert_to_dataframe(x: Any, name: str) -> pd.DataFrame:
    table = x.to_pandas() if hasattr(x, "to_pandas") else x  # from Polars or Arrow
    table = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
    table = table.set_axis([str(label) for label in table.columns], axis=1)
    if table.columns.has_duplicates:
        duplicate = table.columns[table.columns.duplicated()][0]
        raise InputError(f"{name} has two columns named {duplicate!r}. Rename one.")
    return table
