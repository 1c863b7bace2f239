"""Option parsers. Each takes a Python value or command-line text, and returns a valid value."""

import csv
import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

# A parser raises ValueError with a description of the expected value, to follow "must be".
type OptionParser = Callable[[Any], Any]


def parse_flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def parse_date_format(value: Any) -> str:
    if not isinstance(value, str) or "%" not in value:
        raise ValueError("a strptime format, such as %d/%m/%Y")
    return value


def parse_text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a string")
    return value.strip().lower()


def parse_column_name(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or value == "":
        raise ValueError("a column name or none")
    return str(value)


def parse_path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    return str(value)


def make_choice_parser(names: Collection[str]) -> OptionParser:
    def parse_value(value: Any) -> str:
        text = value.strip().lower() if isinstance(value, str) else ""
        for name in (text.replace("_", "-"), text.replace("-", "_")):
            if name in names:
                return name
        raise ValueError(f"one of {', '.join(names)}")

    return parse_value


def make_integer_parser(minimum: int, maximum: int = 2**31 - 1) -> OptionParser:
    def parse_value(value: Any) -> int:
        number = _to_float(value)
        if not (minimum <= number <= maximum and number.is_integer()):
            raise ValueError(f"an integer from {minimum} to {maximum:,}")
        return int(number)

    return parse_value


def make_float_parser(expected: str, is_valid: Callable[[float], bool]) -> OptionParser:
    def parse_value(value: Any) -> float:
        number = _to_float(value)
        if not (math.isfinite(number) and is_valid(number)):
            raise ValueError(expected)
        return number

    return parse_value


parse_count = make_integer_parser(1)
parse_positive = make_float_parser("a number above 0", lambda number: number > 0)
parse_non_negative = make_float_parser("a number, 0 or more", lambda number: number >= 0)
parse_fraction = make_float_parser("a fraction in [0, 1)", lambda number: 0 <= number < 1)


def make_keyword_parser(keyword: str, parser: OptionParser) -> OptionParser:
    def parse_value(value: Any) -> Any:
        try:
            is_keyword = isinstance(value, str) and parse_text(value) == keyword
            return keyword if is_keyword else parser(value)
        except ValueError as error:
            raise ValueError(f"'{keyword}' or {error}") from None

    return parse_value


def make_list_parser(parser: OptionParser) -> OptionParser:
    """Accept an iterable, a single value or comma-separated text. "none" is the empty tuple."""

    def parse_value(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [] if parse_text(value) in ("", "none") else value.strip("()[], ").split(",")
        try:
            return tuple(map(parser, value if isinstance(value, Iterable) else [value]))
        except ValueError as error:
            raise ValueError(f"a list in which each item is {error}") from None

    return parse_value


def parse_column_names(value: Any) -> tuple[str, ...]:
    """Accept an iterable, a single name, or text in CSV syntax, such as `a,"b, c"`."""
    if isinstance(value, str):
        rows = csv.reader([] if value == "none" else value.splitlines(), skipinitialspace=True)
        return tuple(name.strip() for row in rows for name in row)
    return tuple(map(str, value if isinstance(value, Iterable) else [value]))


def make_sweep_parser(parser: OptionParser) -> OptionParser:
    """Accept one value, which stays a scalar, or several, which become a tuple."""

    def parse_value(value: Any) -> Any:
        is_list = "," in value if isinstance(value, str) else isinstance(value, Iterable)
        if not is_list:
            return parser(value)
        values = tuple(dict.fromkeys(make_list_parser(parser)(value)))
        if not values:
            raise ValueError("one value or more")
        return values if len(values) > 1 else values[0]

    return parse_value


def format_label(value: Any) -> str:
    """Return the canonical name of a label, which is equal for 3, 3.0 and "3"."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return str(int(float(value)) if float(value).is_integer() else value)
    return str(value).strip()


def parse_label_weights(value: Any) -> dict[str, float]:
    try:
        if not isinstance(value, Mapping):
            value = dict(pair.rsplit("=", 1) for pair in _split_label_weights(value))
        return {format_label(name): parse_non_negative(weight) for name, weight in value.items()}
    except (AttributeError, ValueError):
        raise ValueError("a weight of 0 or more for each label, such as cat=1,dog=2.5") from None


def _split_label_weights(text: str) -> list[str]:
    """Split at each comma that follows `=number`. Any other comma is part of a label."""
    pairs = [""]
    for part in text.split(","):
        pairs[-1] += part
        if "=" in part and not math.isnan(_to_float(part.rpartition("=")[2])):
            pairs.append("")
        else:
            pairs[-1] += ","
    return pairs if pairs[-1] else pairs[:-1]


def _to_float(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (OverflowError, TypeError, ValueError):
        return math.nan
