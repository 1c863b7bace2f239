"""Encoders of numeric, categorical and date columns."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ann.data import cells, dates
from ann.data.numbers import (
    ParsedColumn,
    factorize_column,
    find_marks,
    parse_numbers,
    warn_missing_marks,
    warn_unparsed_cells,
)
from ann.preprocessing.text import TextEncoder
from ann.utils.arrays import FLOAT32_MAX
from ann.utils.errors import InputError
from ann.utils.formatting import format_count, format_list

log = logging.getLogger("ann")

DATE_DESCRIPTION = "a date such as 2024-01-31"
CYCLE_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}
# In a shorter span, a phase only duplicates the day offset, and later dates have unseen phases.
MIN_CYCLE_FRACTION = 0.85


@dataclass(frozen=True)
class NumericEncoder:
    """Encode numbers and booleans. Impute the median; add an indicator if training had NaN."""

    kind: ClassVar[str] = "number"
    name: str
    median: float
    has_missing_indicator: bool
    is_time_of_day: bool = False  # if so, cells become seconds since midnight
    missing_marks: tuple[str, ...] = ()  # the text that training read as missing

    @classmethod
    def fit(cls, column: pd.Series, is_time_of_day: bool = False) -> "NumericEncoder":
        parsed = dates.parse_times(column) if is_time_of_day else parse_numbers(column)
        is_missing = np.isnan(parsed.values)
        if is_missing.all():
            raise InputError(f"Column {column.name!r} is in numeric_columns, but has no number.")
        warn_missing_marks(column, parsed)
        median, has_missing = float(np.nanmedian(parsed.values)), bool(is_missing.any())
        return cls(str(column.name), median, has_missing, is_time_of_day, parsed.marks)

    @property
    def output_names(self) -> list[str]:
        return ["value"] + ["missing"] * self.has_missing_indicator

    def encode_into(self, column: pd.Series, out: NDArray[Any], decimal: str | None = None) -> None:
        is_time = self.is_time_of_day
        parsed = dates.parse_times(column) if is_time else parse_numbers(column, decimal)
        if self.missing_marks and parsed.is_unparsed.any():
            is_mark = find_marks(column, self.missing_marks)
            parsed = parsed._replace(is_unparsed=parsed.is_unparsed & ~is_mark)
        _validate_values(column, parsed, "a time such as 18:30" if is_time else "a number")
        type_name = "times" if is_time else "numbers"
        warn_unparsed_cells(column, parsed.is_unparsed, type_name)
        is_missing = np.isnan(parsed.values)
        out[:, 0] = np.where(is_missing, self.median, parsed.values)
        if self.has_missing_indicator:
            out[:, 1] = is_missing
        elif is_missing.any():
            description = format_count(int(is_missing.sum()), "missing value")
            log.info("Column %r: imputed %s with the training median.", self.name, description)

    def encode_cell(self, cell: Any) -> list[float] | None:
        """Encode one cell without pandas, or return None if it needs `encode_into`."""
        if self.is_time_of_day or not (isinstance(cell, int | float) and abs(cell) <= FLOAT32_MAX):
            return None
        return [float(cell)] + [0] * self.has_missing_indicator

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "median": self.median,
            "flags_missing": self.has_missing_indicator,
            "clock": self.is_time_of_day,
            "missing_marks": list(self.missing_marks),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "NumericEncoder":
        name, median = stored["name"], stored["median"]
        marks = tuple(stored.get("missing_marks", ()))
        return cls(name, median, stored["flags_missing"], stored.get("clock", False), marks)


@dataclass(frozen=True)
class CategoricalEncoder:
    """Encode a category as its code, which the embedding expands. Rare or unseen ones are -1."""

    kind: ClassVar[str] = "category"
    name: str
    values: list[str]  # most frequent first
    is_ordinal: bool = False  # false in format version 1, which one-hot encodes
    has_spellings: bool = False  # false before format version 3, whose `values` are the `keys`

    @property
    def output_names(self) -> list[str]:
        return ["code"] if self.is_ordinal else self.values

    def compute_codes(self, column: pd.Series) -> NDArray[np.intp]:
        """Return each row's index in `values`, or -1."""
        codes, uniques = factorize_column(column)
        return np.array([self._find_code(cell) for cell in uniques])[codes]

    @cached_property
    def keys(self) -> list[str]:
        """The result of `cells.normalize_category` for each value."""
        if not self.has_spellings:
            return self.values
        return [cells.normalize_category(value) for value in self.values]

    @cached_property
    def code_by_key(self) -> dict[str, int]:
        """Of the values that share a key, such as `Mb` and `MB`, this has the most frequent."""
        codes: dict[str, int] = {}
        for code, key in enumerate(self.keys):
            codes.setdefault(key, code)
        return codes

    @cached_property
    def _code_by_value(self) -> dict[str, int]:
        return {value: code for code, value in enumerate(self.values)}

    def _find_code(self, cell: Any) -> int:
        if self.has_spellings:
            cell = cells.format_cell(cell)
            if cell in self._code_by_value:
                return self._code_by_value[cell]
        return self.code_by_key.get(cells.normalize_category(cell), -1)

    def encode_cell(self, cell: Any) -> list[float] | None:
        if not isinstance(cell, str):
            return None
        code = self._find_code(cell)
        return [code] if self.is_ordinal else [code == other for other in range(len(self.values))]

    def encode_into(self, column: pd.Series, out: NDArray[Any]) -> None:
        codes = self.compute_codes(column)
        known_indices = np.flatnonzero(codes >= 0)
        if self.is_ordinal:
            out[:, 0] = codes
        else:
            out[known_indices, codes[known_indices]] = 1
        if len(codes) > 1 and not len(known_indices) and column.count():
            log.warning(
                "Column %r has none of the values seen in training (%s), but %s.",
                self.name,
                format_list(map(repr, self.values), 3),
                format_list(column.unique(), 3),
            )

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "values": self.values,
            "coded": self.is_ordinal,
            "spellings": self.has_spellings,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "CategoricalEncoder":
        is_ordinal, has_spellings = stored.get("coded", False), stored.get("spellings", False)
        return cls(stored["name"], stored["values"], is_ordinal, has_spellings)


def _describe_date(date_format: str | None) -> str:
    return f"a date in date_format {date_format!r}" if date_format else DATE_DESCRIPTION


@dataclass(frozen=True)
class DateEncoder:
    """Encode a date as a day offset, for trends, and a sine and cosine for each cycle."""

    kind: ClassVar[str] = "date"
    name: str
    median: float  # in days since 1970
    has_missing_indicator: bool
    cycles: list[str]
    day_first: bool | None
    is_order_fixed: bool = False  # `day_first` is the user's option
    time_zone: str | None = None  # of the training dates: "" if naive, None if mixed or unknown
    date_format: str | None = None  # the user's option, if this column has that format

    @classmethod
    def fit(
        cls, column: pd.Series, day_first: bool | None = None, date_format: str | None = None
    ) -> "DateEncoder":
        is_order_fixed = day_first is not None
        day_first = day_first if is_order_fixed else dates.detect_day_first(column)
        parsed = dates.parse_dates(column, day_first, is_order_fixed, date_format)
        days = _validate_values(column, parsed, _describe_date(date_format))
        present = days[~np.isnan(days)]
        cycles = [
            name
            for name, length in CYCLE_DAYS.items()
            if np.ptp(present) >= MIN_CYCLE_FRACTION * length and np.ptp(present % length) > 0
        ]
        median, has_missing = float(np.median(present)), len(present) < len(days)
        zones = dates.find_time_zones(column)
        zone = None if "" in zones and len(zones) > 1 else min(zones, default=None)
        name = str(column.name)
        return cls(name, median, has_missing, cycles, day_first, is_order_fixed, zone, date_format)

    def _check_time_zone(self, column: pd.Series) -> None:
        """A naive time and an aware one cannot be compared without guessing a time zone."""
        for zone in () if self.time_zone is None else sorted(dates.find_time_zones(column)):
            if self.time_zone and not zone:
                raise InputError(
                    f"Column {self.name!r} has dates with no time zone, but had the time zone "
                    f"{self.time_zone} in training. Add the time zone or the UTC offset."
                )
            if zone and not self.time_zone:
                raise InputError(
                    f"Column {self.name!r} has the time zone {zone}, but had none in training. "
                    "Pass local times with no time zone, as from .dt.tz_localize(None)."
                )

    @property
    def output_names(self) -> list[str]:
        names = [f"{name} of {cycle}" for cycle in self.cycles for name in ("sine", "cosine")]
        return ["days", *names] + ["missing"] * self.has_missing_indicator

    def encode_into(self, column: pd.Series, out: NDArray[Any]) -> None:
        parsed = dates.parse_dates(column, self.day_first, self.is_order_fixed, self.date_format)
        self._check_time_zone(column)
        is_missing = np.isnan(_validate_values(column, parsed, _describe_date(self.date_format)))
        warn_unparsed_cells(column, parsed.is_unparsed, "dates")
        days = np.where(is_missing, self.median, parsed.values)
        angles = [2 * np.pi * (days / CYCLE_DAYS[cycle] % 1) for cycle in self.cycles]
        cyclic_features = [function(angle) for angle in angles for function in (np.sin, np.cos)]
        indicator = [is_missing] * self.has_missing_indicator
        out[:] = np.column_stack([days - self.median, *cyclic_features, *indicator])

    def encode_cell(self, cell: Any) -> list[float] | None:
        return None

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "median": self.median,
            "flags_missing": self.has_missing_indicator,
            "cycles": self.cycles,
            "day_first": self.day_first,
            "order_fixed": self.is_order_fixed,
            "time_zone": self.time_zone,
            "date_format": self.date_format,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "DateEncoder":
        return cls(
            name=stored["name"],
            median=stored["median"],
            has_missing_indicator=stored["flags_missing"],
            cycles=stored["cycles"],
            day_first=stored["day_first"],
            is_order_fixed=stored.get("order_fixed", False),
            time_zone=stored.get("time_zone"),
            date_format=stored.get("date_format"),
        )


type ColumnEncoder = NumericEncoder | CategoricalEncoder | DateEncoder | TextEncoder
COLUMN_ENCODERS: dict[str, type[ColumnEncoder]] = {
    encoder.kind: encoder
    for encoder in (NumericEncoder, CategoricalEncoder, DateEncoder, TextEncoder)
}


def _validate_values(column: pd.Series, parsed: ParsedColumn, expected: str) -> NDArray[np.float64]:
    """Return the values. Raise if one overflows float32, or if most cells are unparsed."""
    values, is_invalid = parsed.values, parsed.is_unparsed
    reason = f"which is not {expected}"
    if is_invalid.sum() <= len(values) / 2:
        is_invalid, reason = np.abs(values) > FLOAT32_MAX, "which is too large"
    if is_invalid.any():
        index = is_invalid.argmax()
        cell = "infinity" if np.isinf(values[index]) else repr(str(column.iloc[index]))
        raise InputError(
            f"Column {column.name!r} has {cell} in row {column.index[index]}, {reason}. "
            "Correct the cell, or leave it empty."
        )
    return values
