"""Reads Parquet files grouped by schema, since a merged schema applies one file's types to all."""

import json
from collections import defaultdict

import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from recsys_spark.ingest.readers.scan import scan_files
from recsys_spark.ingest.readers.sources import Source
from recsys_spark.spark.dataframes import to_naive_timestamp


def read_parquet_files(spark: SparkSession, source: Source) -> list[DataFrame]:
    files_by_schema = defaultdict(list)
    for file, footer in source.footers.items():
        # The first line of the text is the address of the schema object.
        files_by_schema[str(footer.schema).partition("\n")[2]].append(file)
    return [
        _convert_nanosecond_times(
            scan_files(
                spark.read.format("parquet"),
                (file.uri for file in files),
                bool(source.partition_keys),
            ),
            source.footers[files[0]].schema,
        )
        for files in files_by_schema.values()
    ]


def has_zoned_times(source: Source) -> bool:
    """Return whether the Arrow schema of a file has a time zone other than UTC."""
    schemas = (footer.schema.to_arrow_schema() for footer in source.footers.values())
    zones = {getattr(field.type, "tz", None) for schema in schemas for field in schema}
    return bool(zones - {None, "UTC", "Etc/UTC", "+00:00"})


def _convert_nanosecond_times(rows: DataFrame, schema: pq.ParquetSchema) -> DataFrame:
    """Convert nanosecond timestamps, which Spark reads as integers.

    Only the Parquet `schema` records whether they are in UTC.
    """
    for column in schema:
        name, logical_type = column.path, json.loads(column.logical_type.to_json())
        is_nanos = logical_type["Type"] == "Timestamp" and logical_type["timeUnit"] == "nanoseconds"
        if is_nanos and name in rows.columns:
            micros = F.call_function("div", rows[f"`{name}`"], F.lit(1000))
            convert = F.timestamp_micros if logical_type["isAdjustedToUTC"] else to_naive_timestamp
            rows = rows.withColumn(name, convert(micros))
    return rows
