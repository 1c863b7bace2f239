"""Infer the columns of a table that constrain its splits, or that leak its target."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.data import cells, dates
from ann.data.numbers import factorize_column, parse_numbers
from ann.training.target_features import MIN_ROWS_TO_MATCH_TARGET, TARGET_TOLERANCE
from ann.utils.errors import InputError

MIN_GROUPS = 33  # an id with fewer values is a feature
MIN_REPEATED_ROWS = 10
MIN_GROUP_SIMILARITY, MIN_TARGET_SIMILARITY, MIN_ATTRIBUTE_SIMILARITY = 0.5, 0.95, 0.999
MIN_DISTINCT_TIMES = 10
MAX_TIED_FRACTION = 0.25  # of the rows at one time, which no split can divide
MIN_SORTED_FRACTION = 0.95  # of the changes between consecutive rows
DRIFT_BINS, MIN_DRIFT_VARIANCE, MIN_DRIFT_CHI_SQUARE = 5, 0.15, 30
MAX_DRIFT_TARGETS = 20
MAX_IRREGULAR_SPAN_DAYS = 3653  # irregular dates over decades are attributes, such as hire dates
SUBJECTS = "patient|subject|participant|person|speaker"
SUBJECT_NAME = re.compile(rf"({SUBJECTS})(id|no|nr|num|number)?")
PERSON_NAME = re.compile(rf"{SUBJECTS}|user|customer|client|member|student|employee|account")
BIRTH_NAME = re.compile(r"birth|born|^dob|dob$|bday|geburt|naissance|nacimiento|出生|生日|生年")


def find_target_columns(table: pd.DataFrame, y: NDArray[Any]) -> list[str]:
    """Return the columns that equal a target. If all do, the model is an autoencoder."""
    targets = y.reshape(len(y), -1)
    if len(y) < MIN_ROWS_TO_MATCH_TARGET or targets.shape[1] >= table.shape[1]:
        return []
    return [str(name) for name, column in table.items() if _equals_any_target(column, targets)]


def _equals_any_target(column: pd.Series, targets: NDArray[Any]) -> bool:
    for stop in (MIN_ROWS_TO_MATCH_TARGET, None):  # the first rows reject nearly all columns
        values, rows = column.iloc[:stop], targets[:stop]
        if rows.dtype.kind not in "biuf":
            is_equal = np.array(list(map(str, values)))[:, None] == rows.astype(str)
        elif values.dtype.kind in "biuf" or values.dtype == "category":
            numbers = pd.to_numeric(values, errors="coerce").to_numpy(float, na_value=np.nan)
            is_equal = np.isclose(numbers[:, None], rows, rtol=TARGET_TOLERANCE, atol=0)
        else:
            return False
        targets = targets[:, is_equal.all(axis=0)]
        if not targets.size:
            return False
    return bool(np.any(targets != targets[0]))


def find_row_id_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that number the rows, in which otherwise duplicate rows differ."""

    def is_row_id(column: pd.Series) -> bool:
        is_integer = column.dtype.kind in "iu" and not column.hasnans
        is_dense = is_integer and int(column.max()) - int(column.min()) < 2 * len(column)
        return (is_dense or cells.is_id_name(column.name)) and column.is_unique

    return [str(name) for name, column in table.items() if is_row_id(column)]


def encode_groups(values: Any) -> NDArray[np.intp]:
    """Return a group index for each row. A row with a missing value is a group of its own."""
    codes, uniques = factorize_column(pd.Series(values))
    return np.where(codes < 0, len(uniques) + np.arange(len(codes)), codes)


def infer_group_column(table: pd.DataFrame, y: NDArray[Any], excluded: set[str]) -> str | None:
    """Return an id column whose repeated values mark rows of the same subject."""
    ids = {
        name: repeated
        for name, column in table.items()
        if (_is_subject_name(name) or cells.is_id_name(name)) and (repeated := _pair_rows(column))
    }
    candidates, target = [], pd.Series(y.reshape(len(y), -1)[:, 0])
    for name, repeated in ids.items():
        if name in excluded or table[name].dtype == "category":
            continue
        is_subject, is_id, pairs = _is_subject_name(name), cells.is_id_name(name), repeated.pairs
        others = [column for other, column in table.items() if other != name]
        similarities = [_compute_similarity(column, *pairs) for column in others]
        similarities = [each for each in similarities if not np.isnan(each)]
        if not similarities:  # without other features, the id is all there is to learn from
            continue
        target_similarity = _compute_similarity(target, *pairs)
        is_item = not PERSON_NAME.search(cells.make_name_key(name)) and any(
            repeated.varies_within(other) and other.varies_within(repeated)
            for other in ids.values()
        )
        if is_item and target_similarity <= MIN_GROUP_SIMILARITY:
            # An item's attributes, such as a film's year, repeat in rows that are independent.
            similarities = [each for each in similarities if each < MIN_ATTRIBUTE_SIMILARITY]
        if (
            (is_subject and is_id)
            or np.mean(similarities or 0) > MIN_GROUP_SIMILARITY
            or (is_id and target_similarity > MIN_TARGET_SIMILARITY)
        ):
            candidates.append((not is_subject, -len(pairs[0]), name))
    return min(candidates)[2] if candidates else None  # of nested ids, the outer one


class RepeatedId(NamedTuple):
    groups: NDArray[np.intp]
    pairs: tuple[NDArray[np.intp], NDArray[np.intp]]  # row indices with equal `groups`

    def varies_within(self, other: "RepeatedId") -> bool:
        """Return whether most rows repeat a value of `other`, with a different value of this id."""
        first, second = other.pairs
        return 2 * int(np.sum(self.groups[first] != self.groups[second])) > len(self.groups)


def _is_subject_name(name: Any) -> bool:
    return bool(SUBJECT_NAME.fullmatch(cells.make_name_key(name)))


def _pair_rows(column: pd.Series) -> RepeatedId | None:
    """Pair each row with the next of equal value. Return None for too few values or pairs."""
    groups = encode_groups(column)
    order = np.argsort(groups, stable=True)
    is_same = np.diff(groups[order]) == 0
    if column.nunique() < MIN_GROUPS or is_same.sum() < MIN_REPEATED_ROWS:
        return None
    return RepeatedId(groups, (order[:-1][is_same], order[1:][is_same]))


def _compute_similarity(column: pd.Series, first: NDArray[Any], second: NDArray[Any]) -> float:
    """Return 1 if the rows of each pair are equal, 0 if they are independent, NaN if constant."""
    if column.dtype.kind in "iufM":
        ranks = column.rank(na_option="top").to_numpy(float)
        distance, baseline = np.mean((ranks[first] - ranks[second]) ** 2), 2 * ranks.var()
    else:
        codes = factorize_column(column)[0] + 1
        distance = np.mean(codes[first] != codes[second])
        baseline = 1 - np.sum((np.bincount(codes) / len(codes)) ** 2)
    return float(1 - distance / baseline) if baseline > 0 else np.nan


def detect_date_order(column: pd.Series, day_first: bool | None) -> bool:
    return bool(dates.detect_day_first(column)) if day_first is None else day_first


def get_date_format(column: pd.Series, settings: Settings) -> str | None:
    return settings.date_format if dates.matches_date_format(column, settings.date_format) else None


def parse_time_column(
    column: pd.Series, day_first: bool, date_format: str | None
) -> NDArray[np.float64]:
    """Return dates or numbers in time order. A missing time is -inf, so it is never held out."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    elif column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if date_format or (column.dtype.kind not in "biuf" and dates.is_date_column(column)):
        parsed = dates.parse_dates(column, day_first, date_format=date_format)
    else:
        parsed = parse_numbers(column)
    if parsed.is_unparsed.mean() > 0.5:
        cell = str(column.iloc[int(parsed.is_unparsed.argmax())])
        raise InputError(f"time_column {column.name!r} needs dates or numbers, but has {cell!r}.")
    return np.where(np.isnan(parsed.values), -np.inf, parsed.values)


def infer_time_column(
    table: pd.DataFrame, y: NDArray[Any], task: str, excluded: set[str], settings: Settings
) -> tuple[str, str] | None:
    """Return a date column that orders the rows in time, and the evidence for that."""
    drifting = None
    for name, column in table.items():
        is_birth_date = BIRTH_NAME.search(cells.make_name_key(name))
        if name in excluded or is_birth_date:
            continue
        date_format = get_date_format(column, settings)
        if not date_format and (column.dtype.kind in "biuf" or not dates.is_date_column(column)):
            continue
        day_first = detect_date_order(column, settings.day_first)
        times = dates.parse_dates(column, day_first, date_format=date_format).values
        is_present = ~np.isnan(times)
        times = times[is_present]
        counts = np.unique(times, return_counts=True)[1]
        if is_present.mean() < 0.9 or len(counts) < MIN_DISTINCT_TIMES:
            continue
        if counts.max() > MAX_TIED_FRACTION * len(times):
            continue
        steps = np.diff(times)
        if max(np.sum(steps > 0), np.sum(steps < 0)) >= MIN_SORTED_FRACTION * np.sum(steps != 0):
            return str(name), "the rows are sorted by it"
        if not drifting and _is_timeline(times) and _has_drift(times, y[is_present], task):
            drifting = str(name), "the target drifts with it"
    return drifting


def _is_timeline(days: NDArray[np.float64]) -> bool:
    gaps = np.diff(np.unique(days))
    is_regular = np.mean(np.abs(gaps / np.median(gaps) - 1) < 0.15) > 0.75
    return bool(is_regular or np.ptp(days) <= MAX_IRREGULAR_SPAN_DAYS)


def _has_drift(times: NDArray[np.float64], y: NDArray[Any], task: str) -> bool:
    """Return whether the time's quintile explains a significant part of the targets' variance."""
    if task == "classification" and y.ndim == 1:
        labels = pd.Series(y).value_counts().index[:MAX_DRIFT_TARGETS].to_numpy()
        targets = pd.DataFrame(y[:, None] == labels, dtype=float)
    else:
        targets = pd.DataFrame(y.reshape(len(y), -1)[:, :MAX_DRIFT_TARGETS]).rank()
    bins = (pd.Series(times).rank(method="min").to_numpy() - 1) * DRIFT_BINS // len(times)
    explained = targets.groupby(bins).transform("mean").var().sum()
    threshold = max(MIN_DRIFT_VARIANCE, MIN_DRIFT_CHI_SQUARE / len(times))
    return bool(explained > threshold * targets.var().sum())
