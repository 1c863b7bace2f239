"""Build a table's encoder in ONNX, with one named input per column."""

import math
from collections.abc import Iterator

import numpy as np

from ann.backends.compiler.tracer import Tracer
from ann.export.builder import GraphBuilder
from ann.export.strings import build_category_pattern, build_date_parser, build_exact_pattern
from ann.export.tracing import xp
from ann.preprocessing.columns import (
    CYCLE_DAYS,
    CategoricalEncoder,
    ColumnEncoder,
    DateEncoder,
    NumericEncoder,
)
from ann.preprocessing.table import TableEncoder
from ann.preprocessing.text import TextEncoder
from ann.utils.errors import InputError

MAX_PATTERN_LENGTH = 600  # RE2 logs an error per cell if a pattern exceeds its memory budget


def build_table_encoder(graph: GraphBuilder, table: TableEncoder) -> Tracer:
    """Return the (rows, features) matrix that `table.encode` computes."""
    inputs = [
        graph.add_input(column.name, float if isinstance(column, NumericEncoder) else str)
        for column in table.columns
    ]
    pairs = zip(table.columns, inputs, strict=True)
    features = [block for column, cells in pairs for block in _encode_column(graph, column, cells)]
    return graph.concat_columns(features, table.dtype)


def _encode_column(graph: GraphBuilder, column: ColumnEncoder, cells: str) -> list[Tracer]:
    if isinstance(column, TextEncoder):
        raise InputError(
            f"Column {column.name!r} is free text, and ONNX has no operator that hashes n-grams. "
            "Serve the model with ann.load, or train with that column in drop_columns."
        )
    if isinstance(column, CategoricalEncoder):
        codes = _build_category_codes(graph, column, cells)
        return [codes if column.is_ordinal else codes == xp.arange(len(column.values))]
    if isinstance(column, DateEncoder):
        values = build_date_parser(graph, column, cells)
    else:
        values = graph.make_tracer(graph.add_op("Unsqueeze", cells, [1]), float)
    is_missing = xp.isnan(values)
    values = xp.where(is_missing, column.median, values)
    indicators = [is_missing] * column.has_missing_indicator
    if isinstance(column, NumericEncoder):
        return [values, *indicators]
    periods = [values / CYCLE_DAYS[cycle] for cycle in column.cycles]
    angles = [2 * np.pi * (period - xp.floor(period)) for period in periods]
    cyclic_features = [function(angle) for angle in angles for function in (xp.sin, xp.cos)]
    return [values - column.median, *cyclic_features, *indicators]


def _build_category_codes(graph: GraphBuilder, encoder: CategoricalEncoder, cells: str) -> Tracer:
    """(rows,) text -> (rows, 1) indices into `encoder.values`, or -1.

    Matching is slow, so only unique cells are matched. The values form a square grid with one
    pattern per row and per column, so 64 matches identify one of 1,000 values.
    """
    unique, _, inverse = graph.add_multi_output_op(3, "Unique", cells)
    unique = graph.add_op("Unsqueeze", unique, [1])
    values = list(encoder.code_by_key)
    side = math.isqrt(len(values) - 1) + 1
    rows = [values[start : start + side] for start in range(0, len(values), side)]
    columns = [values[start::side] for start in range(side)]
    row, column = (_build_group_index(graph, unique, groups) for groups in (rows, columns))
    key_index = graph.cast(xp.maximum(row * side + column, -1.0), np.int64)
    key_codes = np.array([*encoder.code_by_key.values(), -1], np.float32)  # -1 indexes the last
    codes = graph.make_tracer(graph.add_op("Gather", key_codes, key_index), np.float32)
    for code, (value, key) in enumerate(zip(encoder.values, encoder.keys, strict=True)):
        if encoder.code_by_key[key] != code:  # a more frequent spelling has the same key
            is_match = graph.add_op("RegexFullMatch", unique, pattern=build_exact_pattern(value))
            codes = graph.make_tracer(
                graph.add_op("Where", is_match, np.float32(code), codes), np.float32
            )
    return graph.make_tracer(graph.add_op("Gather", codes, inverse), codes.dtype)


def _build_group_index(graph: GraphBuilder, cells: str, groups: list[list[str]]) -> Tracer:
    """Return the index of the group that contains each cell's value, or -1."""
    group_indices = {
        pattern: index for index, group in enumerate(groups) for pattern in _iter_patterns(group)
    }
    matches = [graph.add_op("RegexFullMatch", cells, pattern=pattern) for pattern in group_indices]
    is_match = graph.make_tracer(graph.add_op("Concat", *matches, axis=1), bool, len(matches))
    indices = xp.where(is_match, xp.asarray(np.array([*group_indices.values()], np.float32)), -1.0)
    return xp.max(indices, axis=1, keepdims=True)


def _iter_patterns(values: list[str]) -> Iterator[str]:
    """Yield patterns that together match `values`, split to respect `MAX_PATTERN_LENGTH`."""
    if len(values) == 1 or sum(map(len, values)) <= MAX_PATTERN_LENGTH:
        yield build_category_pattern(*values)
    else:
        yield from _iter_patterns(values[::2])
        yield from _iter_patterns(values[1::2])
