"""The entry point for reading an input table in any format."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, StructType

from recsys_spark.columns import MALFORMED, normalise_name
from recsys_spark.errors import UserError, extract_causes
from recsys_spark.ingest.parsing.casts import as_text
from recsys_spark.ingest.readers.delimited import read_delimited
from recsys_spark.ingest.readers.delta import read_delta_table
from recsys_spark.ingest.readers.header import ReadOptions, normalise_column_names
from recsys_spark.ingest.readers.parquet import read_parquet_files
from recsys_spark.ingest.readers.scan import FILE_COLUMN, scan_files, with_partition_columns
from recsys_spark.ingest.readers.sources import Source
from recsys_spark.ingest.readers.spreadsheet import read_spreadsheets
from recsys_spark.spark.dataframes import union_by_name, with_spark_columns
from recsys_spark.spark.errors import SPARK_ERRORS

FOOTER_LABELS = ("Total", "TOTAL", "Totals", "Grand Total", "Grand total", "Sum", "```")
READER_COLUMNS = (MALFORMED, FILE_COLUMN)


def read_table(spark: SparkSession, source: Source, options: ReadOptions) -> DataFrame:
    """Return the rows of `source` with normalised column names."""
    if source.format == "xlsx":
        parts = read_spreadsheets(spark, source, options)
    elif source.format in ("csv", "tsv"):
        parts = read_delimited(spark, source, options)
    else:
        parts = [
            _with_nested_fields(_normalise_headers(part, source), options.expected_headers)
            for part in _read_with_schema(spark, source)
        ]
    if not parts:
        raise UserError(f"{source.label} is empty. It needs at least a header row.")
    rows = union_by_name(*_with_common_types(parts))
    if source.format in ("xlsx", "csv", "tsv"):
        rows = rows.where(~_is_footer(rows))
    if FILE_COLUMN in rows.columns:
        rows = with_partition_columns(rows, source)
    return rows.drop(*(name for name in rows.columns if name.startswith("_unnamed_")))


def count_rows(spark: SparkSession, source: Source) -> int:
    """Return the row count, or a size-based estimate if counting would parse the files."""
    if source.footers:
        return sum(footer.num_rows for footer in source.footers.values())
    if source.format == "catalog":
        return read_table(spark, source, ReadOptions()).count()
    return source.estimated_row_count


@contextmanager
def translate_read_errors(source: Source) -> Iterator[None]:
    """Convert a Spark, Arrow or OS read error to a UserError that names `source`."""
    try:
        yield
    except (*SPARK_ERRORS, pa.ArrowException, OSError) as error:
        causes = extract_causes(error) or str(error).splitlines()[:2]
        raise UserError(f"Cannot read {source.label}: {causes[-1].lstrip(': ')[:300]}") from error


def _is_footer(rows: DataFrame) -> Column:
    """Match a row of totals, which would otherwise be read as an ad or a user with the id Total."""
    first_column, *other_columns = (
        rows[name] for name in rows.columns if name not in READER_COLUMNS
    )
    is_numeric_row = F.concat_ws(" ", *other_columns).rlike(r"^[\d\s.,+-]*$")
    return F.coalesce(first_column.isin(*FOOTER_LABELS) & is_numeric_row, F.lit(False))


def _normalise_headers(rows: DataFrame, source: Source) -> DataFrame:
    names = normalise_column_names(rows.columns, source.label)
    return rows.toDF(
        *(
            old_name if old_name in READER_COLUMNS else new_name
            for old_name, new_name in zip(rows.columns, names, strict=True)
        )
    )


def _read_with_schema(spark: SparkSession, source: Source) -> list[DataFrame]:
    match source.format:
        case "catalog":
            return [source.rows or spark.table(source.label)]
        case "delta":
            return [read_delta_table(spark, source)]
        case "parquet":
            return read_parquet_files(spark, source)
    return [_read_json(spark, source)]


def _read_json(spark: SparkSession, source: Source) -> DataFrame:
    reader = spark.read.format("json").options(
        primitivesAsString=True, columnNameOfCorruptRecord=MALFORMED
    )
    rows = scan_files(reader, (file.uri for file in source.files), bool(source.partition_keys))
    if MALFORMED not in rows.columns:
        return rows
    return rows.withColumn(MALFORMED, F.when(rows[MALFORMED].isNotNull(), "not a JSON object"))


def _with_nested_fields(rows: DataFrame, expected_headers: Collection[str]) -> DataFrame:
    """Add each field of a struct whose dotted path is expected, such as `properties.ad_id`."""

    def find_fields(path: str, column: Column, data_type: DataType) -> Iterator[tuple[str, Column]]:
        for field in data_type.fields if isinstance(data_type, StructType) else ():
            name = normalise_name(f"{path}.{field.name}")
            if name in expected_headers and name not in rows.columns:
                yield name, column[field.name]
            elif any(header.startswith(name) for header in expected_headers):
                yield from find_fields(name, column[field.name], field.dataType)

    structs = (field for field in rows.schema if isinstance(field.dataType, StructType))
    fields = {
        **dict(find_fields(struct.name, rows[struct.name], struct.dataType)) for struct in structs
    }
    return with_spark_columns(rows, fields)


def _with_common_types(parts: list[DataFrame]) -> Iterator[DataFrame]:
    """Cast columns whose type differs between `parts` to string.

    Spark's own type coercion would round long ids to floats.
    """
    types = defaultdict(set)
    for name, dtype in (column for part in parts for column in part.dtypes):
        types[name].add(dtype.removesuffix("_ntz"))
    for part in parts:
        mixed_dtypes = {name: dtype for name, dtype in part.dtypes if len(types[name]) > 1}
        yield with_spark_columns(
            part, {name: as_text(part[name], dtype) for name, dtype in mixed_dtypes.items()}
        )
