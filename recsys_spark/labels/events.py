"""Selects the events of one type, and looks up the columns that declarations name."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    encode_text_columns,
    get_existing_columns,
    to_lowercase,
    with_columns,
)
from recsys_spark.arrays.versions import look_up_version
from recsys_spark.definitions.declared_columns import PREFIX_BY_ENTITY
from recsys_spark.definitions.features import CONSTANT_KEY, ID_KEYS, is_ad_column
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import LogBlock

EVENT_COLUMN_PREFIX = PREFIX_BY_ENTITY["event"]


def select_events(log: LogBlock, event: str) -> pa.Table:
    """Return the order lines, or the rows of the log with `event` as their flag or type."""
    if event == "order" and log.orders is not None:
        return log.orders
    if event == "click":
        return log.events.filter(log.is_click)
    column, value = ("order", 1) if event == "order" else ("event_type", event)
    if not log.has_column(column):
        return log.events[:0]
    return log.events.filter(pc.equal(log.events[column], value))


def find_column(log: LogBlock, rows: pa.Table, name: str) -> Any:
    """Return the column `name` of `rows`, or else that of their ad or user at that time."""
    if name == CONSTANT_KEY:
        return pa.array(np.zeros(len(rows), np.int8))
    own_columns = [
        rows[key] for key in get_existing_columns(rows, EVENT_COLUMN_PREFIX + name, name)
    ]
    if own_columns and (name != "product_id" or name in rows.column_names):
        return own_columns[0]
    table, key = (log.ads, "ad_id") if is_ad_column(name) else (log.users, "user_id")
    if table is None or name not in table.column_names:
        raise UserError(f"A declaration needs the column '{name}', which its events do not have.")
    if key not in rows.column_names:
        if name in ("product_category", "product_price"):  # there is no product table
            return pa.nulls(len(rows), table[name].type)
        raise UserError(
            f"A declaration needs the {name} of orders, which the order table does not have. "
            "Use product_id or another column of the product."
        )
    time_column = "event_ts" if "event_ts" in rows.column_names else "ts"
    table = table.select([key, name, *get_existing_columns(table, "ts")])
    values = look_up_version(table, rows, key, time_column)[name]
    if own_columns:  # the event's own product takes precedence over that of its ad
        values = pc.coalesce(own_columns[0].cast(pa.string()), values.cast(pa.string()))
        return encode_text_columns(pa.table({name: values}))[name]
    return values


def with_key_columns(log: LogBlock, rows: pa.Table, keys: Iterable[str]) -> pa.Table:
    """Add `keys` to `rows`. Keys other than ids are in lower case, as categories ignore case."""
    columns = {key: find_column(log, rows, key) for key in keys}
    return with_columns(
        rows,
        {
            key: values if key in ID_KEYS else to_lowercase(values)
            for key, values in columns.items()
        },
    )
