"""Reads Delta tables. The deltalake package reads the log, and Spark reads the listed files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType
lazy from deltalake import DeltaTable
lazy from deltalake.exceptions import DeltaError

from recsys_spark.errors import UserError
from recsys_spark.ingest.readers.scan import FILE_COLUMN, encode_uri, join_file_values, scan_files
from recsys_spark.ingest.readers.sources import Source
from recsys_spark.ingest.readers.table_formats import DELTA_LOG
from recsys_spark.storage.paths import resolve_path, write_bytes

MAX_DELETED_ROWS = 50_000_000  # the row indices of deletion vectors are collected on the driver
PHYSICAL_NAME = "delta.columnMapping.physicalName"


def read_delta_table(spark: SparkSession, source: Source) -> DataFrame:
    try:
        with _open_table(source) as table:
            schema = json.loads(table.schema().to_json())
            partition_keys = table.metadata().partition_columns
            actions = pa.table(table.get_add_actions(flatten=True))
            uris = [_resolve_path(source, path) for path in actions["path"].to_pylist()]
            deleted_rows = _read_deleted_rows(table, source)
    except DeltaError as error:
        raise UserError(f"Cannot read the Delta log of {source.label}: {error}") from error
    if not uris:
        return spark.createDataFrame([], StructType.fromJson(schema))

    fields = [field for field in schema["fields"] if field["name"] not in partition_keys]
    logical_schema, physical_schema = (
        StructType.fromJson(_convert_type(schema | {"fields": fields}, use_physical_names))
        for use_physical_names in (False, True)
    )
    rows = scan_files(
        spark.read.format("parquet").schema(physical_schema), uris, with_file_column=True
    )
    rows = rows.select(
        *(
            rows[f"`{physical_field.name}`"].cast(field.dataType).alias(field.name)
            for physical_field, field in zip(physical_schema, logical_schema, strict=True)
        ),
        FILE_COLUMN,
        F.col("_metadata.row_index").alias("_row"),
    )
    if deleted_rows:
        rows = rows.join(spark.createDataFrame(deleted_rows), [FILE_COLUMN, "_row"], "left_anti")
    values = {key: actions[f"partition.{key}"] for key in partition_keys}
    files = pa.table({FILE_COLUMN: list(map(encode_uri, uris))} | values)
    return join_file_values(rows.drop("_row"), files)


@contextmanager
def _open_table(source: Source) -> Iterator[DeltaTable]:
    """Open the table. A remote log is copied to local disk, so deltalake needs no credentials."""
    root = source.roots[0].uri
    if isinstance(path := resolve_path(root), Path):
        yield DeltaTable(path)
        return
    log_files = [file for file in source.files if file.uri.startswith(f"{root}/{DELTA_LOG}/")]
    deletion_vector_files = [
        file for file in source.files if file.name.startswith("deletion_vector_")
    ]
    with TemporaryDirectory() as directory:
        for file in (*log_files, *deletion_vector_files):
            if not file.is_directory:
                content = file.path.read_bytes()
                write_bytes(Path(directory + file.uri.removeprefix(root)), content)
        yield DeltaTable(directory)


def _resolve_path(source: Source, path: str) -> str:
    """Return the URI for `path`, which is URL-encoded, and absolute in a shallow clone."""
    return unquote(path) if ":/" in path else f"{source.roots[0].uri}/{unquote(path)}"


def _read_deleted_rows(table: DeltaTable, source: Source) -> pa.Table | None:
    local_root = f"{_decode_path(table.table_uri)}/"
    parts, row_count = [], 0
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for path, is_kept in zip(batch["filepath"], batch["selection_vector"], strict=True):
            indices = np.flatnonzero(~is_kept.values.to_numpy(zero_copy_only=False))
            if (row_count := row_count + len(indices)) > MAX_DELETED_ROWS:
                raise UserError(
                    f"{source.label} has over {MAX_DELETED_ROWS:,} rows in deletion vectors. Run "
                    "REORG TABLE ... APPLY (PURGE), or name it in tables.<name>.table."
                )
            uri = unquote(path.as_py())
            if (relative_path := _decode_path(path.as_py()).removeprefix(local_root))[0] != "/":
                uri = f"{source.roots[0].uri}/{relative_path}"
            uri = encode_uri(uri)
            parts.append(pa.table({FILE_COLUMN: pa.repeat(uri, len(indices)), "_row": indices}))
    return pa.concat_tables(parts) if parts else None


def _decode_path(uri: str) -> str:
    return unquote(urlsplit(uri).path).rstrip("/")


def _convert_type(data_type: Any, use_physical_names: bool) -> Any:
    """Return a Spark JSON type with nullable fields, renamed if `use_physical_names` is set."""
    if not isinstance(data_type, dict):
        return data_type
    if "fields" in data_type:
        fields = [_convert_type(field, use_physical_names) for field in data_type["fields"]]
        return data_type | {"fields": fields}
    converted = {key: _convert_type(value, use_physical_names) for key, value in data_type.items()}
    if "metadata" in data_type:
        name = data_type["metadata"].get(PHYSICAL_NAME) if use_physical_names else None
        converted |= {"name": name or data_type["name"], "nullable": True, "metadata": {}}
    flags = {key: True for key in ("containsNull", "valueContainsNull") if key in data_type}
    return converted | flags
