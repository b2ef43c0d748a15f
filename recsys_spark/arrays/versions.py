"""Attribute tables with a row per version. `ts` is a version's `valid_from`.

A table without `ts` has one row per key, which is in force at all times.
"""

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.tables import is_repeat, look_up, with_columns


def has_versions(table: pa.Table) -> bool:
    return "ts" in table.column_names


def look_up_version(table: pa.Table, rows: pa.Table, key: str, time_column: str = "ts") -> pa.Table:
    """Return, for each of `rows`, the version in force strictly before it, or else nulls."""
    if not has_versions(table):
        return look_up(table, rows, [key])
    window = AsOfIndex(table, rows, [key]).find_before(rows[time_column].to_numpy())
    return table.drop_columns("ts").take(window.last)


def select_versions(table: pa.Table, key: str, timestamp_us: int) -> pa.Table:
    """Return the version of each key that is in force strictly before `timestamp_us`.

    >>> prices = pa.table({"id": ["a", "a", "a", "b"], "ts": [1, 5, 9, 9], "price": [2, 3, 4, 7]})
    >>> select_versions(prices, "id", 9).to_pylist()
    [{'id': 'a', 'price': 3}]
    """
    if not has_versions(table):
        return table
    keys = table.select([key]).filter(~is_repeat(table, [key]))
    rows = look_up_version(table, with_columns(keys, {"ts": np.full(len(keys), timestamp_us)}), key)
    return rows.filter(rows[key].is_valid())
