"""Casts source columns to the strings, doubles and timestamps that the parsers accept."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F

from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.ingest.parsing.values import PADDING, without_blanks
from recsys_spark.ingest.schema import Field

FLOAT_TYPES, INTEGER_TYPES = ("float", "double"), ("tinyint", "smallint", "int", "bigint")
TEXT_KINDS = ("id", "text", "money")
# Bit flags of `time_style`: the row has a time without a zone, or a time with a non-zero offset.
NAIVE_TIME, OFFSET_TIME = 1, 2
# Equal rows with a value in one of these columns are duplicates, at any time resolution.
EVENT_ID_HEADERS = (
    "id",
    "uuid",
    "event_id",
    "impression_id",
    "insert_id",
    "message_id",
    "messageid",
)
PRIMITIVE_TYPES = (*FLOAT_TYPES, *INTEGER_TYPES, "string", "boolean", "timestamp", "timestamp_ntz")


def is_numeric(dtype: str) -> bool:
    return dtype in (*FLOAT_TYPES, *INTEGER_TYPES) or dtype.startswith("decimal")


def trim_padding(column: Column) -> Column:
    return F.btrim(column.cast("string"), F.lit(PADDING))


def is_empty(column: Column, dtype: str) -> Column:
    if dtype == "string":
        return column.isNull() | (trim_padding(column) == "")
    return column.isNull() | F.isnan(column) if dtype in FLOAT_TYPES else column.isNull()


def as_text(column: Column, dtype: str) -> Column:
    """Cast `column` to string. A whole float loses its '.0', unless it is too large to be exact."""
    if dtype == "binary":  # a cast alone would keep invalid UTF-8 bytes
        return F.make_valid_utf8(column.cast("string"))
    if dtype == "timestamp":  # the offset disambiguates the repeated hour at the end of DST
        return F.date_format(column, "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX")
    if dtype not in FLOAT_TYPES:
        return column.cast("string")
    is_whole = (column == F.rint(column)) & (F.abs(column) < (2**24 if dtype == "float" else 2**53))
    return F.when(is_whole, column.cast("long").cast("string")).when(
        ~F.isnan(column), column.cast("string")
    )


def as_number_or_text(column: Column, dtype: str) -> Column:
    return column.cast("double" if is_numeric(dtype) or dtype == "boolean" else "string")


def requires_only_cast(field: Field, dtype: str, is_utc: bool) -> bool:
    if field.kind == "time":
        if field.name == "end_time":
            return False
        return dtype == "timestamp" or (dtype == "timestamp_ntz" and is_utc)
    return dtype in (
        "string",
        "boolean",
        *INTEGER_TYPES,
        *(() if field.kind in TEXT_KINDS else FLOAT_TYPES),
    )


def cast_fields(raw: pa.Table, headers: Mapping[Field, str]) -> pa.Table:
    """Build `ParsedTable.raw_rows` with Arrow, not Spark, for fields that need only a cast."""
    has_value = np.zeros(len(raw), bool)
    for column in raw.columns:
        if not has_value.all():
            has_value |= np.asarray(without_blanks(column, keep_null_markers=True).is_valid())
    raw = raw if has_value.all() else raw.filter(has_value)
    nulls = pa.nulls(len(raw), pa.string())
    unmapped_names = [name for name in raw.column_names if name not in headers.values()]
    has_event_id = np.zeros(len(raw), bool)
    for name in set(unmapped_names) & set(EVENT_ID_HEADERS):
        has_event_id |= np.asarray(without_blanks(raw[name], keep_null_markers=True).is_valid())
    is_naive = any(raw[name].type == pa.timestamp("us") for name in headers.values())
    columns = {
        "reason": nulls,
        "row_hash": hash_rows(raw, unmapped_names).view(np.int64),
        "has_event_id": has_event_id,
        "time_style": np.full(len(raw), NAIVE_TIME if is_naive else 0, np.int8),
    }
    for field, name in headers.items():
        is_text = field.kind in TEXT_KINDS or raw[name].type == pa.string()
        data_type = pa.int64() if field.kind == "time" else pa.string() if is_text else pa.float64()
        columns |= {
            field.name: raw[name].cast(data_type, safe=False),
            f"_unread_{field.name}": nulls,
        }
    return pa.table(columns)
