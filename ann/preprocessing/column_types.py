"""Choose the encoder of each column, from the options, its dtype and its values."""

import logging
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from ann.config.settings import COLUMN_TYPE_OPTIONS, Settings
from ann.data import cells, dates, numbers
from ann.data.schema import TargetNames, get_target_names
from ann.data.spellings import MIN_CATEGORY_ROWS, log_merged_variants, merge_variants
from ann.preprocessing.columns import CategoricalEncoder, ColumnEncoder, DateEncoder, NumericEncoder
from ann.preprocessing.text import TextEncoder
from ann.utils.arrays import are_integers
from ann.utils.errors import InputError
from ann.utils.formatting import format_list

log = logging.getLogger("ann")

MAX_UNFILTERED_CATEGORIES = 32  # with more categories than this, rare ones are dropped
MAX_CATEGORIES = 50_000  # each adds a row to the weights of the first layer
MIN_ROW_NUMBER_ROWS = 20
MAX_FIRST_ROW_NUMBER = 5  # the first rows may be held out
MIN_SERIAL_NUMBER = 100  # a lower start, other than 0 or 1, suggests ages or temperatures
YEARS = range(1500, 2200)
FREE_TEXT, ROW_NUMBER, COMMENTS = "too few rows per value", "a row number", "free text"
INFERRED_REASONS = (FREE_TEXT, ROW_NUMBER, "an id", COMMENTS)  # for dropping a column
COMMENT_COLUMN_NAME = re.compile(r"(comment|note|remark|description)s?", re.IGNORECASE)


def fit_column_encoders(
    table: pd.DataFrame, settings: Settings, target: TargetNames
) -> dict[str, ColumnEncoder | str]:
    """Return the fitted encoder of each column, or the reason for dropping it as a string."""
    options = _match_type_options(table.columns.tolist(), settings, target)
    results = {
        name: _fit_column_encoder(column, options.get(name), settings)
        for name, column in table.items()
    }
    time_column = settings.time_column and cells.find_name(list(results), settings.time_column)
    if time_column and results[time_column] in (ROW_NUMBER, "an id"):  # such as day 1, 2, 3
        results[time_column] = NumericEncoder.fit(table[time_column])
    if settings.date_format and not any(
        dates.matches_date_format(column, settings.date_format) for _, column in table.items()
    ):
        first_row = format_list(repr(str(cell)) for cell in table.iloc[0])
        raise InputError(
            f"No text or integer column matches date_format {settings.date_format!r}. "
            f"One row has {first_row}."
        )
    if all(isinstance(result, str) for result in results.values()):  # as in a fit of y = f(n)
        counters = [name for name, result in results.items() if result == ROW_NUMBER]
        results |= {name: NumericEncoder.fit(table[name]) for name in counters}
    return results


def _match_type_options(
    names: list[str], settings: Settings, target: TargetNames
) -> dict[str, str]:
    """Map each column that an option names to that option."""
    options: dict[str, str] = {}
    for option in COLUMN_TYPE_OPTIONS:
        for requested in getattr(settings, option):
            if not (name := cells.find_name([*names, *get_target_names(target)], requested)):
                raise InputError(
                    f"{option} names {requested!r}, but the columns are {format_list(names, 40)}."
                )
            if options.setdefault(name, option) != option:
                raise InputError(f"Column {name!r} is in both {options[name]} and {option}.")
            if name not in names and option != "categorical_columns":
                raise InputError(f"{option} names the target {name!r}. Set task instead.")
    return options


def _fit_column_encoder(
    column: pd.Series, option: str | None, settings: Settings
) -> ColumnEncoder | str:
    if option == "drop_columns":
        return "in drop_columns"
    if option == "text_columns":
        return TextEncoder.fit(column)
    if not column.count():
        return "empty"
    if option == "numeric_columns":
        return NumericEncoder.fit(column, dates.is_time_column(column))
    if option == "categorical_columns":
        return _fit_categories(column, _count_categories(column))
    if dates.matches_date_format(column, settings.date_format):
        is_constant = column.nunique(dropna=False) == 1
        return "constant" if is_constant else DateEncoder.fit(column, None, settings.date_format)
    if column.dtype == "category":
        if _has_repeated_values(column) and not dates.is_date_column(column):
            return _fit_categories(column, _count_categories(column))
        column = column.astype(object).infer_objects()
    return _infer_encoder(column, settings.day_first)


def _has_repeated_values(column: pd.Series) -> bool:
    """Return whether most rows share their value. The code of a unique value cannot generalize."""
    return bool(2 * column.dropna().duplicated(keep=False).sum() > column.count())


def _infer_encoder(column: pd.Series, day_first: bool | None) -> ColumnEncoder | str:
    if cells.is_id_name(column.name) and not dates.is_date_column(column):
        threshold = max(len(column) / 3, min(MAX_UNFILTERED_CATEGORIES, len(column) - 1))
        return "an id" if column.nunique() > threshold else _infer_categories(column)
    if parsed := numbers.try_parse_numbers(column, keep_codes=False):
        is_code = numbers.has_numeric_codes(column)
        values = pd.Series(parsed.values, column.index)
    elif numbers.is_numeric(column):
        is_code = column.dtype.kind in "iu" and max(-int(column.min()), column.max()) >= 10**15
        values = column
    else:
        return _infer_non_numeric_encoder(column, day_first)
    # Codes that rarely repeat, such as the times 0930 and 1745, are more useful as numbers.
    if is_code and (codes := _infer_categories(column, min_coverage=0.5)) != FREE_TEXT:
        return codes
    if values.min() == values.max() and not values.hasnans:
        return "constant"
    return ROW_NUMBER if _is_row_number(values) else NumericEncoder.fit(column)


def _infer_non_numeric_encoder(column: pd.Series, day_first: bool | None) -> ColumnEncoder | str:
    if dates.is_date_column(column):
        is_constant = column.nunique(dropna=False) == 1
        return "constant" if is_constant else DateEncoder.fit(column, day_first)
    is_time = dates.is_time_column(column)
    if is_time and column.nunique() > MAX_UNFILTERED_CATEGORIES:
        return NumericEncoder.fit(column, is_time_of_day=True)
    encoder = _infer_categories(column)
    if is_time and encoder == FREE_TEXT:
        return NumericEncoder.fit(column, is_time_of_day=True)
    return encoder


def _is_row_number(column: pd.Series) -> bool:
    """Detect a counter of rows. `column` may be shuffled, or a sample of the rows."""
    if len(column) < MIN_ROW_NUMBER_ROWS or column.hasnans:
        return False
    values = column.to_numpy(np.float64)
    if not are_integers(values):
        return False
    low, high = values.min(), values.max()
    is_serial = low >= MIN_SERIAL_NUMBER and not (low in YEARS and high in YEARS)
    is_dense = high - low < 2 * len(values)
    starts_at_one = 0 <= low <= MAX_FIRST_ROW_NUMBER
    is_counter = is_dense and (starts_at_one or (is_serial and column.is_monotonic_increasing))
    if not is_counter and column.index.dtype.kind in "iu":  # a sample keeps the row indices
        offsets = values - column.index.to_numpy()
        is_counter = np.ptp(offsets) == 0 and (abs(offsets[0]) <= 1 or is_serial)
    return bool(is_counter and column.is_unique)


def _count_categories(column: pd.Series) -> Counter[str]:
    spellings = numbers.count_column_spellings(column)
    counts: Counter[str] = Counter()
    for spelling, value in merge_variants(spellings, cells.normalize_category).items():
        counts[value] += spellings[spelling]
    return counts


def _infer_categories(column: pd.Series, min_coverage: float = 0.2) -> CategoricalEncoder | str:
    """`min_coverage` is the fraction of the rows that must have a frequent category."""
    counts = _count_categories(column)
    present = {value: count for value, count in counts.items() if not cells.is_missing(value)}
    present_count = sum(present.values())
    is_comment = COMMENT_COLUMN_NAME.fullmatch(str(column.name))
    if is_comment and len(counts) > 1 and sum(len(v.split()) for v in present) > 3 * len(present):
        return COMMENTS
    if len(present) == present_count > MIN_CATEGORY_ROWS:
        return FREE_TEXT
    if len(counts) <= MAX_UNFILTERED_CATEGORIES:
        return _fit_categories(column, counts)
    frequent = {v for v, count in counts.most_common(MAX_CATEGORIES) if count >= MIN_CATEGORY_ROWS}
    if sum(present.get(value, 0) for value in frequent) < min_coverage * present_count:
        return FREE_TEXT
    return _drop_rare_categories(_fit_categories(column, counts), frequent)


def _fit_categories(column: pd.Series, counts: Counter[str]) -> CategoricalEncoder | str:
    if len(counts) == 1:
        return "empty" if cells.is_missing(*counts) else "constant"
    variants = merge_variants(numbers.count_column_spellings(column), cells.normalize_category)
    variants = {text: value for text, value in variants.items() if not cells.is_missing(text)}
    log_merged_variants(f"Some values of {column.name!r} are", variants)
    ranked = sorted(counts, key=lambda v: (-counts[v], cells.normalize_category(v), v))
    return CategoricalEncoder(str(column.name), ranked, is_ordinal=True, has_spellings=True)


def _drop_rare_categories(
    encoder: CategoricalEncoder | str, frequent: Collection[str]
) -> CategoricalEncoder | str:
    if isinstance(encoder, str) or len(frequent) == len(encoder.values):
        return encoder
    # Without its own code, a rare `Mb` would be matched to a frequent `MB`.
    keys = set(map(cells.normalize_category, frequent))
    values = [value for value in encoder.values if cells.normalize_category(value) in keys]
    log.info(
        "Column %r: the rarest %s of %s values have no code. To code all, set categorical_columns.",
        *(encoder.name, f"{len(encoder.values) - len(values):,}", f"{len(encoder.values):,}"),
    )
    return replace(encoder, values=values)
