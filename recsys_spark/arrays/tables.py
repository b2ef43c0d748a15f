"""Column operations on one Arrow table. Text is dictionary-encoded, so keys are integers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.types import Array
from recsys_spark.columns import ANONYMOUS_PREFIX

type Columns = dict[str, Any]

TEXT_TYPE = pa.dictionary(pa.int32(), pa.string())


def encode_text_columns(rows: pa.Table) -> pa.Table:
    columns = (c.dictionary_encode() if c.type == pa.string() else c for c in rows.columns)
    return pa.table(list(columns), rows.column_names).combine_chunks()


def decode_text_columns(rows: pa.Table) -> pa.Table:
    columns = (c.cast(pa.string()) if c.type == TEXT_TYPE else c for c in rows.columns)
    return pa.table(list(columns), rows.column_names)


def as_batch(rows: pa.Table) -> pa.RecordBatch:
    arrays = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in rows.columns)
    return pa.record_batch(list(arrays), rows.column_names)


def is_text(column: Any) -> bool:
    return column.type in (TEXT_TYPE, pa.string())


def get_columns(rows: pa.Table) -> Columns:
    return dict(zip(rows.column_names, rows.columns, strict=True))


def with_columns(rows: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    return pa.table(get_columns(rows) | dict(columns))


def get_existing_columns(rows: pa.Table, *names: str) -> list[str]:
    return [name for name in names if name in rows.column_names]


def to_lowercase(column: Any) -> Any:
    """Return text in lower case, with its type unchanged. Other types are returned as they are."""
    if column.type != TEXT_TYPE:
        return pc.utf8_lower(column) if is_text(column) else column
    values, codes = factorize_column(column)
    lowercase_values = pa.concat_arrays([pc.utf8_lower(values), pa.nulls(1, pa.string())])
    return lowercase_values.dictionary_encode().take(codes)


def with_lowercase(rows: pa.Table, names: Sequence[str]) -> pa.Table:
    """Lowercase the columns `names`, because categories are case-insensitive."""
    return with_columns(rows, {name: to_lowercase(rows[name]) for name in names}) if names else rows


def is_anonymous(user_ids: Any) -> Array:
    values, codes = factorize_column(user_ids)
    return np.asarray(np.append(pc.starts_with(values, ANONYMOUS_PREFIX), False)[codes], bool)


def without_anonymous(rows: pa.Table) -> pa.Table:
    mask = is_anonymous(rows["user_id"])
    return rows.filter(~mask).combine_chunks() if mask.any() else rows


def to_local_time(times: Array, zone: str) -> Array:
    """Shift `times`, in microseconds since the epoch, by the UTC offset of `zone` at each time."""
    utc = pd.DatetimeIndex(times.view("M8[us]"), tz="UTC")
    return np.asarray(utc.tz_convert(zone).tz_localize(None).to_numpy().view(np.int64))


def to_float_array(column: Any) -> Array:
    """Return `column` as float64, with NaN for null."""
    return np.asarray(column.cast(pa.float64(), safe=False))


def get_event_times_us(samples: pa.Table) -> Array:
    """Return `event_time` in microseconds. Output tables use that name for the log's `ts`."""
    return np.asarray(samples["event_time"].cast(pa.int64()))


def to_timestamp_array(times: Any) -> Any:
    return times.cast(pa.timestamp("us", "UTC"))


def to_nullable_array(is_known: Array, values: Array) -> pa.Array:
    return pa.array(values, mask=~is_known)


def factorize_column(column: Any) -> tuple[pa.Array, Array]:
    """Return the distinct values, and each row's index in them. A null has index `len(values)`."""
    if not len(column):  # Arrow cannot join zero chunks of some types
        column = pa.array([], getattr(column.type, "value_type", column.type))
    array = column.dictionary_encode()
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return array.dictionary, array.indices.fill_null(len(array.dictionary)).to_numpy()


def factorize_sorted(column: Any) -> tuple[pa.Array, Array]:
    """Like `factorize_column`, but the distinct values are sorted."""
    values, codes = factorize_column(column)
    order = pc.sort_indices(values).to_numpy()
    ranks = np.full(len(values) + 1, len(values), np.int32)
    ranks[order] = np.arange(len(values))
    return values.take(order), ranks[codes]


def compute_group_codes(keys: Sequence[str], *tables: pa.Table) -> Array:
    """Return an integer code per row of the concatenated `tables`, equal where `keys` are equal.

    Null keys are equal to each other.

    >>> compute_group_codes(["a", "b"], pa.table({"a": ["x", None, "x", None], "b": [1, 1, 1, 2]}))
    array([0, 1, 0, 2])
    """
    groups = np.zeros(sum(map(len, tables)), np.int64)
    for key_index, key in enumerate(keys):
        columns = [
            table[key].dictionary_encode() if is_text(table[key]) else table[key]
            for table in tables
        ]
        chunks = [chunk for column in columns for chunk in column.chunks]
        values, codes = factorize_column(pa.chunked_array(chunks, columns[0].type))
        groups = (
            factorize_column(pa.array(groups * (len(values) + 1) + codes))[1]
            if key_index
            else codes
        )
        groups = groups.astype(np.int64)
    return groups


def find_first_in_group(groups: Array) -> Array:
    """Return, for each row, the index of the first row with the same code in `groups`."""
    first_indices = np.full(groups.max(initial=0) + 1, len(groups))
    np.minimum.at(first_indices, groups, np.arange(len(groups)))
    return first_indices[groups]


def is_repeat(rows: pa.Table, keys: Sequence[str]) -> Array:
    """Return a mask of the rows whose `keys` equal those of an earlier row."""
    return np.asarray(find_first_in_group(compute_group_codes(keys, rows)) < np.arange(len(rows)))


def look_up(table: pa.Table, rows: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Return, for each of `rows`, the row of `table` with equal `keys`, or else nulls."""
    groups = compute_group_codes(keys, rows, table)
    indices = np.full(groups.max(initial=0) + 1, -1)
    indices[groups[len(rows) :]] = np.arange(len(table))
    indices = indices[groups[: len(rows)]]
    return table.take(to_nullable_array(indices >= 0, indices))


def sum_by(rows: pa.Table, keys: Sequence[str], min_columns: Sequence[str] = ()) -> pa.Table:
    """Group by `keys` and sum the other columns, or for `min_columns` take the minimum."""
    return aggregate_by(rows, keys, choose_sum_or_min(rows, keys, min_columns))


def choose_sum_or_min(
    rows: pa.Table, keys: Sequence[str], min_columns: Sequence[str]
) -> dict[str, str]:
    names = (name for name in rows.column_names if name not in keys)
    return {name: "min" if name in min_columns else "sum" for name in names}


def aggregate_by(rows: pa.Table, keys: Sequence[str], functions: Mapping[str, str]) -> pa.Table:
    """Group by `keys`. `functions` maps each aggregated column to "sum", "min" or "max"."""
    aggregations = list(functions.items())
    grouped = rows.combine_chunks().group_by(list(keys), use_threads=False).aggregate(aggregations)
    aggregates = {name: grouped[f"{name}_{function}"] for name, function in aggregations}
    return with_columns(grouped.select(keys), aggregates)


def count_by(rows: pa.Table, key: str) -> pa.Table:
    return sum_by(pa.table({key: rows[key], "count": np.ones(len(rows), np.int8)}), [key])


def select_most_frequent(counts: pa.Table, key: str, limit: int) -> pa.Table:
    return decode_text_columns(counts).sort_by([("count", "descending"), (key, "ascending")])[
        :limit
    ]


def argsort_by_keys(*keys: Array) -> Array:
    """Return the indices of a stable sort by integer `keys`, most significant key first.

    >>> argsort_by_keys(np.array([1, 0, 1, 1]), np.array([2**62, 5, -(2**62), 2**62]))
    array([1, 2, 0, 3])
    """
    order = indices = np.arange(len(keys[0]))
    index_bits = len(order).bit_length()
    for key in reversed(keys):
        key = key[order].astype(np.int64)
        if (key[1:] >= key[:-1]).all():
            continue
        if (int(key.max()) - int(key.min())).bit_length() + index_bits < 64:
            # Sorting keys with the index packed in their low bits is several times faster than
            # argsort.
            order = order[np.sort((key - key.min()) << index_bits | indices) & (2**index_bits - 1)]
        else:
            order = order[np.argsort(key, kind="stable")]
    return order


def to_millionths(values: Array) -> Array:
    """Convert `values` to fixed point. Unlike float sums, integer sums ignore the row order."""
    return np.rint(np.clip(values, -1e11, 1e11) * 1e6).astype(np.int64)
