"""Reads CSV and TSV. The driver detects each file's separator and header; Spark reads the rows."""

import codecs
import csv
import io
import operator
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from recsys_spark.columns import IS_SEMICOLON_SEPARATED, MALFORMED
from recsys_spark.errors import UserError
from recsys_spark.ingest.readers.files import File
from recsys_spark.ingest.readers.header import (
    ReadOptions,
    find_header,
    generate_column_names,
    normalise_column_names,
)
from recsys_spark.ingest.readers.scan import scan_files
from recsys_spark.ingest.readers.sources import Source

HEAD_BYTES = 100_000


@dataclass(frozen=True)
class Layout:
    separator: str
    header: tuple[str, ...]
    has_header: bool  # otherwise `header` has generated names
    title_rows: tuple[tuple[str, ...], ...]
    has_line_breaks: bool
    has_mixed_line_ends: bool

    @property
    def has_numeric_header(self) -> bool:
        """pandas' default header, 0, 1, 2 and so on, can equal a data row."""
        return all(value.isdigit() for value in self.header if value)


def read_delimited(spark: SparkSession, source: Source, options: ReadOptions) -> list[DataFrame]:
    files_by_layout = defaultdict(list)
    for file in source.files:
        if file.size:
            files_by_layout[_detect_layout(file, file.read(HEAD_BYTES), options)].append(file)
    return [
        _read_files(spark, group, layout, options.allow_multiline, bool(source.partition_keys))
        for layout, files in files_by_layout.items()
        for group in ([[file] for file in files] if layout.has_numeric_header else [files])
    ]


def _detect_layout(file: File, head: bytes, options: ReadOptions) -> Layout:
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    rows_by_separator = {
        separator: list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
        for separator in ";\t|,"  # a comma loses ties, as it may be a decimal separator
    }

    def score_separator(separator: str) -> tuple[int, bool]:
        header = find_header(rows_by_separator[separator], options)
        rows = rows_by_separator[separator][header.row_index :][:1]
        return header.match_count, any(len(row) > 1 for row in rows)

    separator = max(rows_by_separator, key=score_separator)
    rows = rows_by_separator[separator] or [[]]
    header = find_header(rows, options)
    first_row = rows[header.row_index] or [""]
    return Layout(
        separator,
        tuple(generate_column_names(len(first_row)) if header.is_data else first_row),
        not header.is_data,
        tuple(tuple(row) for row in rows[: header.row_index] if any(row)),
        any("\n" in value for row in rows[:-1] for value in row),
        0 < text.count("\r\n") < text.count("\n"),
    )


def _read_files(
    spark: SparkSession,
    files: list[File],
    layout: Layout,
    allow_multiline: bool,
    with_file_column: bool,
) -> DataFrame:
    names = normalise_column_names(layout.header, str(files[0]))
    schema = ", ".join(f"`{name}` string" for name in names)
    dialect = {"sep": layout.separator, "escape": '"'}
    # A `multiLine` file cannot be split between tasks, so logs use that mode only if necessary.
    line_options: dict[str, Any] = {"multiLine": allow_multiline or layout.has_line_breaks}
    # Spark would otherwise treat the first line ending as the only kind in the file.
    if line_options["multiLine"] and layout.has_mixed_line_ends:
        line_options |= {"lineSep": "\n", "ignoreTrailingWhiteSpace": True}
    metadata = {IS_SEMICOLON_SEPARATED: layout.separator == ";"}
    fields = [StructField(name, StringType(), metadata=metadata) for name in (*names, MALFORMED)]
    reader = spark.read.format("csv").schema(StructType(fields))
    reader = reader.options(**dialect, **line_options, columnNameOfCorruptRecord=MALFORMED)
    rows = scan_files(reader, (file.uri for file in files), with_file_column)
    for line in layout.title_rows:
        rows = rows.where(~_matches_line(names, line))
    if layout.has_numeric_header:  # removed by row index, so `files` has only one file
        rows = rows.withColumn("_line", F.monotonically_increasing_id())
        rows = rows.where("_line > 0").drop("_line")
    elif layout.has_header:
        rows = rows.where(~_matches_line(names, layout.header))
    # Spark also marks short rows as malformed, but those only omit trailing empty values.
    surplus_value = F.from_csv(MALFORMED, F.lit(f"{schema}, _surplus string"), dialect)["_surplus"]
    return rows.withColumn(
        MALFORMED, F.when(surplus_value.isNotNull(), "more cells than the header has")
    )


def _matches_line(names: list[str], line: tuple[str, ...]) -> Column:
    first_column, *other_columns = (F.coalesce(name, F.lit("")) for name in names)
    # The first value of a file may start with a byte order mark, and then keeps its quotes.
    columns = [F.btrim(first_column, F.lit('\ufeff" ')), *map(F.trim, other_columns)]
    expected_values = (
        line[0].strip('" '),
        *(value.strip(" ") for value in line[1:]),
        *[""] * len(names),
    )
    return reduce(
        operator.and_,
        (value == text for value, text in zip(columns, expected_values, strict=False)),
    )
