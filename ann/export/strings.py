"""Match categories and parse dates in ONNX, whose regular expressions use RE2 syntax."""

import re
import unicodedata
from collections import defaultdict
from functools import cache
from itertools import chain

import numpy as np

from ann.backends.compiler.tracer import Tracer
from ann.data import cells
from ann.export.builder import GraphBuilder
from ann.export.tracing import xp
from ann.preprocessing.columns import DateEncoder
from ann.utils.errors import InputError

SPACE = r"[\s\pZ\x0b\x1c-\x1f\x85]"
# Latin, Greek and Cyrillic letters, and East Asia's wide and narrow forms.
NORMALIZED_CODE_POINTS = (range(0xA1, 0x530), range(0xFF01, 0xFFEF))
BOOLEAN_SPELLINGS = {"0": "false", "1": "true"}

DAY, MONTH, SEPARATOR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:0?[1-9]|1[0-2])", "[-/.]"
YEAR_FIRST = rf"[12]\d{{3}}(?:{SEPARATOR}{MONTH}{SEPARATOR}{DAY}|-{MONTH}|年{MONTH}月(?:{DAY}日)?)"
TIME, TIME_ZONE = r"[T ]+\d\d?:\d\d(?::\d\d(?:\.\d+)?)?", r"(?:Z|[-+]\d\d:\d\d)"
DAYS_PER_UNIT = np.array([[1 / 24], [1 / 1440], [1 / 86_400]])  # hour, minute, second


def build_category_pattern(*values: str) -> str:
    """Return a pattern for the cells that `cells.normalize_category` maps to any of `values`."""
    spellings = "|".join(chain.from_iterable(map(_build_spelling_patterns, values)))
    return f"(?i){SPACE}*(?:{spellings}){SPACE}*"


def build_exact_pattern(value: str) -> str:
    """Return a pattern for the cells that `cells.format_cell` maps to `value`."""
    forms = sorted({value, unicodedata.normalize("NFD", value)})
    spellings = (f"{SPACE}+".join(map(_escape_literal, form.split(" "))) for form in forms)
    return f"{SPACE}*(?:{'|'.join(spellings)}){SPACE}*"


def _build_spelling_patterns(value: str) -> list[str]:
    candidates = {value, f"{value}.", BOOLEAN_SPELLINGS.get(value, value)}
    candidates.update(() if value else cells.MISSING_VALUES)
    texts = [text for text in sorted(candidates) if cells.normalize_category(text) == value]
    spellings = [_build_text_pattern(text.casefold()) for text in texts]
    number = cells.parse_number(value) if value else None
    if number is not None and np.isfinite(number):
        plain = np.format_float_positional(number, trim="-")
        if cells.normalize_category(plain) == value:
            spellings.append(_build_number_pattern(plain))
    return spellings


def _build_number_pattern(number: str) -> str:
    """Allow leading and trailing zeros: 07 and 7.0 for 7, and 7.50 for 7.5."""
    sign, digits = "-" * number.startswith("-"), number.removeprefix("-")
    zeros = "0*" if "." in number else f"(?:{_build_text_pattern('.')}0+)?"
    return f"{sign}0*{_build_text_pattern(digits)}{zeros}"


def _build_text_pattern(text: str) -> str:
    return "".join(map(_build_token_pattern, _get_tokenizer().findall(text)))


def _build_token_pattern(text: str) -> str:
    if text == " ":
        return f"{SPACE}+"
    plain = "".join(map(_build_token_pattern, text)) if len(text) > 1 else _escape_literal(text)
    decomposed = {unicodedata.normalize("NFD", text)} - {text}
    alternatives = sorted({*_get_variants().get(text, ()), *decomposed})
    union = "|".join([plain, *map(_escape_literal, alternatives)])
    return f"(?:{union})" if alternatives else plain


def _escape_literal(text: str) -> str:
    return "".join(c if c.isalnum() else f"\\x{{{ord(c):x}}}" for c in text)


@cache
def _get_variants() -> dict[str, list[str]]:
    """Map a normalized text to the characters that normalize to it, other than by case (ß, ss)."""
    variants = defaultdict(list)
    for character in map(chr, chain(*NORMALIZED_CODE_POINTS)):
        # A spacing accent normalizes to a space and a combining mark. At the start of a cell the
        # space is stripped, so both positions are tried.
        for normalized in {
            cells.normalize_text(character).casefold(),
            cells.normalize_text(f"0{character}").casefold()[1:],
        }:
            if normalized and (normalized != character.lower() or len(normalized) > 1):
                variants[normalized].append(character)
    return variants


@cache
def _get_tokenizer() -> re.Pattern[str]:
    """Split text into characters, keeping together each sequence that has a variant."""
    sequences = [re.escape(text) for text in _get_variants() if len(text) > 1]
    return re.compile("|".join([*sequences, "."]))


def build_date_parser(graph: GraphBuilder, column: DateEncoder, text: str) -> Tracer:
    """(rows,) text -> (rows, 1) days, with NaN where a cell is missing."""
    if column.date_format:
        raise InputError(
            f"ONNX cannot parse column {column.name!r} with date_format {column.date_format!r}. "
            "To export, write its dates as 2024-01-31 and train without date_format."
        )
    text = graph.add_op("Unsqueeze", text, [1])
    is_missing = graph.add_op("RegexFullMatch", text, pattern=build_category_pattern(""))
    text = graph.add_op(
        "Where", is_missing, ["1970-01-01" + " 00:00Z" * bool(column.time_zone)], text
    )
    text = _validate_date_format(graph, column, text)

    date, time = _split_fields(graph, _replace_with_space(graph, text, "T"), 2)
    for delimiter in "--//..年月日":
        date = _replace_with_space(graph, date, delimiter)
    first, second, third = _parse_numbers(graph, date)
    day, month = (first, second) if column.day_first else (second, first)
    century = xp.where(third >= 100, 0.0, xp.where(third >= 69, 1900.0, 2000.0))
    days = xp.where(
        first > 31,
        _compute_epoch_days(first, second, xp.maximum(third, 1.0)),
        _compute_epoch_days(third + century, month, day),
    )

    time, _ = _split_fields(graph, time, 2, "Z")
    time, positive_offset = _split_fields(graph, time, 2, "+")
    time, negative_offset = _split_fields(graph, time, 2, "-")
    days = days + _parse_duration(graph, time) - _parse_duration(graph, positive_offset)
    days = days + _parse_duration(graph, negative_offset)
    return xp.where(graph.make_tracer(is_missing, bool), np.nan, days)


def _validate_date_format(graph: GraphBuilder, column: DateEncoder, text: str) -> str:
    patterns = [YEAR_FIRST]
    if column.day_first is not None:
        order = SEPARATOR.join((DAY, MONTH) if column.day_first else (MONTH, DAY))
        patterns.append(rf"{order}{SEPARATOR}(?:[12]\d)?\d\d")
    time, example = f"(?:{TIME}{TIME_ZONE}?)?", "2024-01-31 or 2024-01-31 18:30"
    if column.time_zone:
        time, example = TIME + TIME_ZONE, "2024-01-31 18:30+01:00, with a UTC offset"
    elif column.time_zone is not None:
        time, example = f"(?:{TIME})?", f"{example}, with no UTC offset"
    is_valid = graph.add_op("RegexFullMatch", text, pattern=rf" *(?:{'|'.join(patterns)}){time} *")
    message = f"Dates in column {column.name} must be like {example}"
    return graph.add_assertion(text, graph.add_op("Not", is_valid), message)


def _compute_epoch_days(year: Tracer, month: Tracer, day: Tracer) -> Tracer:
    """Return days since 1970-01-01. Years start in March, so that the leap day comes last."""
    is_before_march = month < 3
    year = xp.where(is_before_march, year - 1, year)
    month = xp.where(is_before_march, month + 9, month - 3)
    leap_days = xp.floor(year / 4) - xp.floor(year / 100) + xp.floor(year / 400)
    days_before_month = xp.floor((153 * month + 2) / 5)  # 153 days per five months
    return 365 * year + leap_days + days_before_month + day - 719_469


def _parse_duration(graph: GraphBuilder, time: str) -> Tracer:
    """Convert HH:MM or HH:MM:SS to days."""
    return graph.concat_columns(_parse_numbers(graph, time, ":"), float) @ DAYS_PER_UNIT


def _parse_numbers(graph: GraphBuilder, text: str, delimiter: str = "") -> list[Tracer]:
    """Split `text` into three numbers. An empty field is 0."""
    fields = _split_fields(graph, text, 3, delimiter)
    padded = (graph.add_op("StringConcat", ["0"], field) for field in fields)
    return [graph.make_tracer(graph.cast(field, float), float) for field in padded]


def _replace_with_space(graph: GraphBuilder, text: str, delimiter: str) -> str:
    """Replace the first `delimiter` with a space."""
    before, after = _split_fields(graph, text, 2, delimiter)
    return graph.add_op("StringConcat", graph.add_op("StringConcat", before, [" "]), after)


def _split_fields(
    graph: GraphBuilder, text: str, field_count: int, delimiter: str = ""
) -> list[str]:
    """Split (rows, 1) `text` at `delimiter` or at spaces, and pad with empty fields."""
    attributes = {"delimiter": delimiter, "maxsplit": field_count - 1} if delimiter else {}
    vector = graph.add_op("Squeeze", text, [1])
    fields, _ = graph.add_multi_output_op(2, "StringSplit", vector, **attributes)
    empty = graph.add_op("Expand", [""], graph.add_op("Shape", text))
    padded = graph.add_op("Concat", fields, *[empty] * field_count, axis=1)
    return [graph.add_op("Gather", padded, [index], axis=1) for index in range(field_count)]
