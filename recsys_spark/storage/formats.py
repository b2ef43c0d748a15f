"""Reads and writes this package's file formats, at any `StoragePath`."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
lazy from pyspark.sql import DataFrame, SparkSession

from recsys_spark.errors import UserError
from recsys_spark.storage.paths import (
    StoragePath,
    as_uri,
    list_child_names,
    open_for_reading,
    write_bytes,
)

GLOB_CHARACTERS = r"[\[\]{}*?\\]"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_parquet(rows: DataFrame, path: StoragePath, **options: Any) -> None:
    # Doubles are mostly distinct, so dictionary encoding costs time and saves no space.
    no_dictionary = {
        f"parquet.enable.dictionary#{name}": False
        for name, data_type in rows.dtypes
        if data_type == "double"
    }
    rows.write.options(**no_dictionary, **options).parquet(as_uri(path))


def read_parquet(spark: SparkSession, *paths: StoragePath) -> DataFrame:
    # The filter skips files that a user has added to the directory.
    reader = spark.read.option("pathGlobFilter", "part-*")
    return reader.parquet(*(to_spark_path(as_uri(path)) for path in paths))


def escape_glob(uri: str) -> str:
    return re.sub(f"({GLOB_CHARACTERS})", r"\\\1", uri)


def to_spark_path(uri: str) -> str:
    """Escape `uri`, which Spark reads as a glob. Hadoop cannot expand a glob with a colon."""
    if re.search(GLOB_CHARACTERS, uri) and ":" in re.sub(r"^\w+:(//[^/]*)?", "", uri):
        raise UserError(
            f"Spark cannot read {uri}, which has a colon and one of []{{}}*?. Rename it."
        )
    return escape_glob(uri)


def write_arrow(path: StoragePath, table: pa.Table) -> None:
    content = io.BytesIO()
    pq.write_table(table, content)
    write_bytes(path, content.getvalue())


def read_arrow(path: StoragePath) -> pa.Table:
    with open_for_reading(path) as file:
        return pq.ParquetFile(file).read()


def list_part_files(directory: StoragePath) -> list[StoragePath]:
    if files := [
        directory / name for name in list_child_names(directory) if name.startswith("part-")
    ]:
        return files
    raise UserError(f"{directory} has no Parquet files. Run the command that writes it.")


def read_arrow_directory(directory: StoragePath) -> pa.Table:
    """Read all part files of `directory` to the driver. The data must be small."""
    return pa.concat_tables(map(read_arrow, list_part_files(directory))).combine_chunks()


def write_arrays(path: StoragePath, arrays: Mapping[str, Any]) -> None:
    content = io.BytesIO()
    np.savez(content, **arrays)
    write_bytes(path, content.getvalue())


def read_arrays(path: StoragePath) -> dict[str, Any]:
    return dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))


def write_json(path: StoragePath, value: Any, indent: int | None = 2) -> None:
    text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False)
    write_bytes(path, f"{text}\n".encode())


def read_json(path: StoragePath) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise UserError(
            f"{path} is not valid JSON. Remove it, and run the command that wrote it."
        ) from None


def write_spreadsheet_safe_csv(
    path: StoragePath,
    header: Sequence[str],
    rows: Iterable[Iterable[Any]],
    encoding: str = "utf-8-sig",
) -> None:
    """Write a CSV for spreadsheets: by default with a UTF-8 BOM, and with formulas escaped."""

    def escape_formula(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.startswith(FORMULA_PREFIXES)
        return f"'{value}" if is_formula and not value.removeprefix("-").isdecimal() else value

    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows(map(escape_formula, row) for row in rows)
    write_bytes(path, text.getvalue().encode(encoding))
