"""Reads an explicit list of files, and adds the columns of their `key=value` directories.

Given a directory, Spark silently skips nested files that are not in a partition directory.
"""

import re
from collections.abc import Iterable
from urllib.parse import quote

import pyarrow as pa
from pyspark.sql import DataFrame, DataFrameReader
from pyspark.sql import functions as F

from recsys_spark.columns import IS_PARTITION_COLUMN
from recsys_spark.ingest.parsing.casts import as_text
from recsys_spark.ingest.readers.sources import Source
from recsys_spark.storage.formats import to_spark_path

FILE_COLUMN = "_file"
# java.net.URI quotes these characters in a path, and leaves other non-ASCII ones as they are.
QUOTED_CHARACTERS = r'[\s\x00-\x1f\x7f-\x9f"#%<>?\[\\\]^`{|}]'


def scan_files(reader: DataFrameReader, uris: Iterable[str], with_file_column: bool) -> DataFrame:
    uris = list(uris)
    reader = reader.options(**{**_get_file_system_options(uri) for uri in uris})
    rows = reader.load(list(map(to_spark_path, uris)))
    if not with_file_column:
        return rows
    uri = F.col("_metadata.file_path")
    if not re.match(r"\w+://[^/]", uris[0]):  # Spark adds an authority, such as HDFS's name node
        uri = F.regexp_replace(uri, r"^(\w+:)//[^/]*", "$1")
    return rows.withColumn(FILE_COLUMN, uri)


def _get_file_system_options(uri: str) -> dict[str, str]:
    """Disable checksum files for a local file name with a colon, for which Hadoop's would fail."""
    if uri.startswith("file:") and ":" in uri.rpartition("/")[2]:
        return {
            "fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem",
            "fs.file.impl.disable.cache": "true",
        }
    return {}


def encode_uri(uri: str) -> str:
    """Return the value of FILE_COLUMN for the file at `uri`."""
    return re.sub(QUOTED_CHARACTERS, lambda match: quote(match[0]), uri.replace(":///", ":/", 1))


def join_file_values(rows: DataFrame, values_by_file: pa.Table) -> DataFrame:
    """Replace FILE_COLUMN with the columns of `values_by_file`. Non-null row values are kept."""
    names = [name for name in values_by_file.column_names if name != FILE_COLUMN]
    files = rows.sparkSession.createDataFrame(
        values_by_file.rename_columns({name: f"_file_{name}" for name in names})
    )
    dtypes, rows = dict(rows.dtypes), rows.join(F.broadcast(files), FILE_COLUMN, "left")
    columns = {name: rows[f"`{name}`"] for name in dtypes if name != FILE_COLUMN}
    for name in names:
        value = rows[f"`_file_{name}`"]
        value = F.coalesce(as_text(columns[name], dtypes[name]), value) if name in dtypes else value
        columns[name] = value.alias(name, metadata={IS_PARTITION_COLUMN: True})
    return rows.select(*columns.values())


def with_partition_columns(rows: DataFrame, source: Source) -> DataFrame:
    values = source.partition_values
    columns = {
        key: pa.array([values[file].get(key) for file in values], pa.string())
        for key in source.partition_keys
    }
    uris = [encode_uri(file.uri) for file in values]
    return join_file_values(rows, pa.table({FILE_COLUMN: uris} | columns))
