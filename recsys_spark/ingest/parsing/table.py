"""Selects the field columns of one source table, and creates the parser for them."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.arrays.tables import Columns, as_batch, get_existing_columns
from recsys_spark.arrays.types import Array
from recsys_spark.columns import IS_PARTITION_COLUMN, MALFORMED, MAX_CAPTION_LENGTH
from recsys_spark.config import EventSettings, TableSettings
from recsys_spark.definitions.declared_columns import DeclaredColumn
from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.casts import (
    EVENT_ID_HEADERS,
    TEXT_KINDS,
    as_number_or_text,
    as_text,
    cast_fields,
    is_empty,
    is_numeric,
    requires_only_cast,
    trim_padding,
)
from recsys_spark.ingest.parsing.decimals import NUMBER_CELL, detect_decimal
from recsys_spark.ingest.parsing.declared_fields import bind_declared_columns
from recsys_spark.ingest.parsing.row_parser import RowParser
from recsys_spark.ingest.parsing.times import (
    classify_time,
    detect_date_order,
    parse_end_time,
    parse_time,
)
from recsys_spark.ingest.schema import (
    BEHAVIOR,
    CAMPAIGNS,
    CONFIGURABLE,
    Field,
    Table,
    bind_columns,
    find_similar_headers,
)
from recsys_spark.spark.blocks import Tables, shuffle_tables
from recsys_spark.spark.dataframes import with_arrow_columns, with_spark_columns
from recsys_spark.spark.kernels import Kernel, get_arrow_schema, read_chunks

SPARK_TYPE_BY_KIND = {
    "id": "string",
    "text": "string",
    "money": "string",
    "number": "double",
    "amount": "double",
    "flag": "int",
    "time": "long",
}


@dataclass(frozen=True)
class ParsedTable:
    """A source table with its parser.

    `parser` computes the typed `fields` and `reason` from a batch of `raw_rows`. `raw_rows` also
    has the original row in the struct `source`, the `row_hash` of the unmapped columns,
    `time_style` and `has_event_id`.
    """

    raw_rows: DataFrame
    parser: Callable[[pa.RecordBatch], Columns]
    fields: dict[str, str]  # the Spark type of each field
    kinds: dict[str, str]  # the field kind of each mapped source column
    similar_headers: dict[str, str]  # unused headers that probably hold an absent field
    # `raw_rows` as Arrow tables, if they can be read without Spark SQL.
    chunks: Kernel[pa.Table] | None = None

    def to_blocks(self, key: str, block_count: int, *extra_columns: str) -> Tables:
        """Return the fields, `reason` and `extra_columns`, hash-partitioned by `key`.

        Rows with a null or absent `key` are distributed by row index.
        """
        parser, input_rows = self.parser, self.raw_rows.drop("source")

        def parse_chunk(chunk: pa.Table) -> pa.Table:
            batch = as_batch(chunk)
            return pa.table(parser(batch) | {name: batch[name] for name in extra_columns})

        def compute_partition_hashes(rows: pa.Table) -> Array:
            row_indices = np.arange(len(rows), dtype=np.uint64)
            if not get_existing_columns(rows, key):
                return row_indices
            return np.where(rows[key].is_valid(), hash_rows(rows, [key]), row_indices)

        return shuffle_tables(
            [(self.chunks or read_chunks(input_rows)).map(parse_chunk)],
            parse_chunk(get_arrow_schema(input_rows).empty_table()).schema,
            compute_partition_hashes,
            block_count,
        )

    def to_rows(self, *extra_columns: str) -> DataFrame:
        """Return `extra_columns`, the fields and `reason`, in source order."""
        parser, output_types = self.parser, self.fields | {"reason": "string"}
        input_columns = [name for name in self.raw_rows.columns if name != "source"]
        return with_arrow_columns(
            self.raw_rows,
            extra_columns,
            input_columns,
            output_types,
            lambda batch: list(map(parser(batch).get, output_types)),
        )


def parse_table(
    raw: DataFrame,
    table: Table,
    settings: TableSettings,
    events: EventSettings,
    source_name: str,
    has_number_cells: bool,
    raw_chunks: Kernel[pa.Table] | None = None,
    declared_columns: Sequence[DeclaredColumn] = (),
) -> ParsedTable:
    dtypes = {name: dtype for name, dtype in raw.dtypes if name != MALFORMED}

    def has_clicks(column: str) -> bool:
        click_types = [word.strip().lower() for word in events.click]
        return not raw.where(F.lower(trim_padding(raw[column])).isin(click_types)).isEmpty()

    bindings = bind_columns(table, settings, list(dtypes), source_name, has_clicks)
    bindings |= bind_declared_columns(raw, declared_columns, bindings, settings, source_name)
    _reject_nested_columns(raw, bindings, source_name)
    section = f"tables.{'ads' if table is CAMPAIGNS else table.name}"
    number_headers = [
        header for field, header in bindings.items() if field.kind in ("number", "amount", "money")
    ]
    setting = f"{section}.decimal" if table.name in CONFIGURABLE or table is CAMPAIGNS else None
    decimal = settings.decimal or detect_decimal(
        raw, number_headers, has_number_cells, source_name, setting
    )
    if decimal == ",":
        # A numeric value is cast to text with a decimal point, even if the text values use a
        # decimal comma.
        converted = {
            name: F.regexp_replace(as_text(raw[name], dtypes[name]), NUMBER_CELL, "$1,$2")
            for field, name in bindings.items()
            if name in number_headers
            and (has_number_cells or (field.kind == "money" and is_numeric(dtypes[name])))
        }
        raw, dtypes = (
            with_spark_columns(raw, converted),
            dtypes | dict.fromkeys(converted, "string"),
        )
        raw_chunks = None if converted else raw_chunks
    timezone = str(raw.sparkSession.conf.get("spark.sql.session.timeZone"))
    time_format = settings.time_format or detect_date_order(
        raw,
        [
            name
            for field, name in bindings.items()
            if field.kind == "time" and dtypes[name] == "string"
        ],
        source_name,
        f"{section}.time_format",
    )
    malformed = raw[MALFORMED] if MALFORMED in raw.columns else F.lit(None).cast("string")
    data_columns = [
        name for name in dtypes if not raw.schema[name].metadata.get(IS_PARTITION_COLUMN)
    ]
    is_empty_row = reduce(
        operator.and_, (is_empty(raw[name], dtypes[name]) for name in data_columns)
    )
    # Unmapped columns also determine whether two rows are duplicates. Partition columns
    # do not, so that rows in overlapping exports are counted once.
    unmapped_columns = [
        raw[name].cast("string") for name in data_columns if name not in bindings.values()
    ]
    id_headers = {*EVENT_ID_HEADERS} & {*data_columns} - {*bindings.values()}
    has_event_ids = (~is_empty(raw[name], dtypes[name]) for name in id_headers)
    rows = raw.where(~is_empty_row | malformed.isNotNull()).select(
        F.struct(*dtypes).alias("source"),
        malformed.alias("reason"),
        reduce(operator.or_, has_event_ids, F.lit(False)).alias("has_event_id"),
        F.xxhash64(
            F.lit(0), *unmapped_columns, *(column.isNull() for column in unmapped_columns)
        ).alias("row_hash"),
        *(
            _convert_source_column(raw, name, dtypes[name], field, time_format, timezone).alias(
                field.name
            )
            for field, name in bindings.items()
        ),
    )
    rows = with_spark_columns(
        rows,
        {
            f"_unread_{field.name}": F.when(F.isnull(field.name), rows.source[name].cast("string"))
            for field, name in bindings.items()
            if field.kind == "time"
        },
    )
    time_styles = (
        F.when(
            F.isnotnull(field.name), classify_time(rows.source[name], dtypes[name], time_format)
        ).otherwise(0)
        for field, name in bindings.items()
        if field.kind == "time"
    )
    time_style = reduce(lambda left, right: left.bitwiseOR(right), time_styles, F.lit(0))
    rows = rows.withColumn("time_style", time_style.cast("byte"))
    fields = {field.name: SPARK_TYPE_BY_KIND[field.kind] for field in bindings}
    if "caption" in fields:
        _reject_long_captions(rows, source_name)
    is_utc = timezone == "UTC"
    if not all(requires_only_cast(field, dtypes[name], is_utc) for field, name in bindings.items()):
        raw_chunks = None
    return ParsedTable(
        rows,
        RowParser(table, bindings, decimal, events, settings.null_values),
        fields | ({"kind": "byte"} if table is BEHAVIOR else {}),
        {name: field.kind for field, name in reversed(bindings.items())},
        find_similar_headers(table, settings, dtypes, bindings, partial(_has_values_of_kind, raw)),
        raw_chunks and raw_chunks.map(partial(cast_fields, headers=bindings)),
    )


def _has_values_of_kind(raw: DataFrame, header: str, kind: str) -> bool:
    """Return whether any value in `header` resembles a time, or an amount for any other `kind`."""
    pattern = r"\d[-/. ]\w+,?[-/. ]\d|^\d{8}" if kind == "time" else r"^\W*[1-9]|\d[.,]\d"
    return not raw.where(
        raw[header].cast("string").rlike(pattern + r"|^[A-Za-z]+ \d+, \d")
    ).isEmpty()


def _reject_nested_columns(raw: DataFrame, bindings: dict[Field, str], source_name: str) -> None:
    for field, name in bindings.items():
        data_type = raw.schema[name].dataType
        if field.kind == "text":
            continue
        if isinstance(data_type, StructType):
            paths = ", ".join(f"{name}.{child}" for child in data_type.names)
            raise UserError(
                f"{source_name}: '{name}' is a struct, which cannot be {field.name}. Map one of "
                f"its fields: {paths}."
            )
        if data_type.typeName() in ("array", "map", "variant"):
            raise UserError(
                f"{source_name}: '{name}' has the type {data_type.typeName()}, which cannot be "
                f"{field.name}. Export one value per row."
            )


def _reject_long_captions(ads: DataFrame, source_name: str) -> None:
    if invalid_ad := ads.where(F.length("caption") > MAX_CAPTION_LENGTH).select("ad_id").head():
        raise UserError(
            f"{source_name}: the caption of ad '{invalid_ad.ad_id}' is over the limit of "
            f"{MAX_CAPTION_LENGTH:,} characters. Shorten it, or check for an unclosed quote."
        )


def _convert_source_column(
    raw: DataFrame, header: str, dtype: str, field: Field, time_format: str | None, timezone: str
) -> Column:
    column = raw[header]
    if field.name == "end_time":
        return parse_end_time(column, dtype, time_format, timezone, "date" in header.split("_"))
    if field.kind == "time":
        return parse_time(column, dtype, time_format, timezone)
    return (as_text if field.kind in TEXT_KINDS else as_number_or_text)(column, dtype)
