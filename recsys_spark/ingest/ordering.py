import pyarrow as pa

from recsys_spark.arrays.tables import (
    argsort_by_keys,
    factorize_sorted,
    get_existing_columns,
    with_columns,
)


def sort_by_key_and_time(rows: pa.Table, key: str = "user_id") -> pa.Table:
    """Sort `rows` by `key` and `ts`, independently of their input order.

    Among displays with equal `ts`, the one with the lowest `position` is last.
    """
    ids, ranks = factorize_sorted(rows[key])
    sort_keys = [
        ranks,
        *(rows[name].to_numpy() for name in get_existing_columns(rows, "ts", "kind")),
    ]
    sort_keys += [
        -factorize_sorted(rows[name])[1] for name in get_existing_columns(rows, "position")
    ]
    sort_keys += [
        rows[name].to_numpy() for name in get_existing_columns(rows, "row_hash", "received_time")
    ]
    rows = with_columns(rows, {key: pa.DictionaryArray.from_arrays(ranks, ids)})
    return rows.take(argsort_by_keys(*sort_keys))
