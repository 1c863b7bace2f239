"""Target encoding: features that hold the mean target, or the row count, of a sample's key.

A key is the value of one column, or of a pair of columns. Each statistic reads one entry of a table
that was fitted to the training rows.
"""

from typing import NamedTuple

from ann.core.arrays import Array, Namespace


class TargetStatistics(NamedTuple):
    # (columns,): a value's code is `value * scale - offset`, rounded and clipped to 0..max_code.
    scale: Array
    offset: Array
    max_code: Array
    # (statistics,): a key of one column has that column twice, and the stride 0.
    first_column: Array
    second_column: Array
    stride: Array  # the factor on the first column's code
    slot_count: Array  # if there are more possible keys than this, they are hashed
    first_slot: Array
    table: Array  # (slots of all statistics,)
    row_count: Array  # (1,): of the rows that it was fitted to


def compute_codes(xp: Namespace, raw: Array, statistics: TargetStatistics) -> Array:
    """(batch, columns) -> (batch, columns) integers as float64, in which key hashing is exact."""
    codes = xp.floor(xp.astype(raw, xp.float64) * statistics.scale - statistics.offset + 0.5)
    return xp.where(codes > 0, xp.minimum(codes, statistics.max_code), 0.0)  # also for NaN


def compute_slots(xp: Namespace, raw: Array, statistics: TargetStatistics) -> Array:
    """(batch, columns) -> (batch, statistics) indices into the table."""
    codes = compute_codes(xp, raw, statistics)
    keys = xp.take(codes, statistics.first_column, axis=1) * statistics.stride
    keys = keys + xp.take(codes, statistics.second_column, axis=1)
    slots = keys - xp.floor(keys / statistics.slot_count) * statistics.slot_count
    return xp.astype(slots, xp.int32) + statistics.first_slot


def look_up_statistics(xp: Namespace, raw: Array, statistics: TargetStatistics) -> Array:
    """(batch, columns) -> (batch, statistics)."""
    table = xp.reshape(statistics.table, (1, -1))
    return xp.take_along_axis(table, compute_slots(xp, raw, statistics), axis=1)
