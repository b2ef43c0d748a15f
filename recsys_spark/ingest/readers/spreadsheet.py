"""Reads workbooks on the driver. The table is the union of the visible sheets with its header."""

import io
from collections.abc import Iterator
from datetime import date, datetime, time
from typing import Any
from zipfile import BadZipFile, ZipFile

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    CellError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.decimals import DOTTED_THOUSANDS
from recsys_spark.ingest.readers.files import File
from recsys_spark.ingest.readers.header import (
    MAX_HEADER_SEARCH_ROWS,
    ReadOptions,
    find_header,
    generate_column_names,
    normalise_column_names,
)
from recsys_spark.ingest.readers.scan import FILE_COLUMN, encode_uri
from recsys_spark.ingest.readers.sources import Source

MAX_BYTES, MAX_UNCOMPRESSED_BYTES = 200_000_000, 2_000_000_000
# A spreadsheet stores 15 significant digits. Larger numbers are formatted in exponent notation,
# which `parse_id` rejects.
EXACT_INTEGER_LIMIT = 1e15


def read_spreadsheets(spark: SparkSession, source: Source, options: ReadOptions) -> list[DataFrame]:
    if source.size > MAX_BYTES:
        raise UserError(
            f"{source.label} is over the {MAX_BYTES // 10**6} MB limit for spreadsheets. "
            "Save it as CSV or Parquet."
        )
    parts = []
    for file in source.files:
        for table in _read_sheets(file, file.read(MAX_BYTES), options):
            rows = spark.createDataFrame(table)
            if source.partition_keys:
                rows = rows.withColumn(FILE_COLUMN, F.lit(encode_uri(file.uri)))
            parts.append(rows)
    return parts


def _read_sheets(file: File, content: bytes, options: ReadOptions) -> Iterator[pa.Table]:
    try:
        if (
            sum(part.file_size for part in ZipFile(io.BytesIO(content)).infolist())
            > MAX_UNCOMPRESSED_BYTES
        ):
            raise UserError(
                f"{file} unpacks to over the {MAX_UNCOMPRESSED_BYTES // 10**9} GB limit for "
                "spreadsheets. Save it as CSV or Parquet."
            )
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {
            sheet.name: workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                preserve_errors=True
            )
            for sheet in workbook.sheets_metadata
            if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
        }
    except (BadZipFile, CalamineError) as error:
        raise UserError(f"{file} is not a readable workbook ({error}). Save it again.") from None
    headers = {
        name: find_header(
            [list(map(_format_cell, row)) for row in rows[:MAX_HEADER_SEARCH_ROWS]], options
        )
        for name, rows in sheets.items()
        if rows
    }
    max_match_count = max((header.match_count for header in headers.values()), default=0)
    width = None
    for name, header in headers.items():
        rows = sheets[name][header.row_index :]
        if header.match_count >= min(max_match_count, 2):  # a cover sheet may mention one column
            width = len(rows[0])
            if header.is_data:
                names = generate_column_names(width)
            else:
                names = normalise_column_names(list(map(_format_cell, rows.pop(0))), str(file))
            # Convert by column, since one new list per row causes garbage collection overhead.
            columns = [_convert_column([row[index] for row in rows]) for index in range(width)]
            yield pa.table(columns, names)
        elif len(rows[0]) == width:
            raise UserError(
                f"{file}: sheet '{name}' is as wide as the table but lacks its header. "
                "Repeat the header there, or remove the sheet."
            )


def _convert_column(cells: list[Any]) -> pa.Array:
    """Return `cells` as strings that preserve the information in their types."""
    types = set(map(type, cells))
    if {date, datetime} <= types:  # calamine returns a datetime at midnight as a date
        cells = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
    texts = pa.array(map(_format_cell, cells), pa.string())
    if str not in types:
        return texts
    # A trailing space, which the parsers trim, marks a value such as 1.500 as a text cell, in which
    # the point may be a thousands separator.
    is_typed_text = pa.array([type(cell) is str for cell in cells])
    is_ambiguous = pc.and_(is_typed_text, pc.match_substring_regex(texts, DOTTED_THOUSANDS))
    return pc.if_else(is_ambiguous, pc.binary_join_element_wise(texts, "", " "), texts)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell)) if abs(cell) < EXACT_INTEGER_LIMIT else f"{cell:.15e}"
    return str(cell)
