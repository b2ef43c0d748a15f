"""Reads individual files passed by a flag, as opposed to the tables in --data-dir."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recsys_spark.arrays.tables import as_batch, with_columns
from recsys_spark.config import TableSettings
from recsys_spark.errors import UserError
from recsys_spark.ingest.cleaning import find_example_row, require_unique_keys
from recsys_spark.ingest.parsing.casts import as_number_or_text, is_numeric
from recsys_spark.ingest.parsing.matrices import ID_HEADERS, ROWS_IN_PARTITION, parse_matrix
from recsys_spark.ingest.parsing.table import ParsedTable, parse_table
from recsys_spark.ingest.parsing.values import (
    DECIMAL_COMMA_PATTERN,
    DECIMAL_POINT_PATTERN,
    SPREADSHEET_ERROR,
    parse_amount,
    parse_number,
    without_blanks,
)
from recsys_spark.ingest.readers.header import ReadOptions
from recsys_spark.ingest.readers.headerless import read_array, read_lines
from recsys_spark.ingest.readers.row_groups import read_row_groups
from recsys_spark.ingest.readers.sources import Source, resolve_source
from recsys_spark.ingest.readers.table import count_rows, read_table, translate_read_errors
from recsys_spark.ingest.schema import CAPTIONS, Table, get_expected_headers, require_mapping
from recsys_spark.spark.aggregation import count_by_key
from recsys_spark.spark.blocks import Tables, choose_block_count
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.spark.kernels import Kernel, read_chunks
from recsys_spark.spark.options import size_shuffles
from recsys_spark.steps.run import Run

DEFAULT_TABLE_SETTINGS = TableSettings()
NUMBER_LIKE_PATTERN = f"{DECIMAL_POINT_PATTERN}|{DECIMAL_COMMA_PATTERN}|{SPREADSHEET_ERROR}"
INPUT_ROWS_PER_SAMPLE = 4  # rows of an input file that use the memory of one sample


def read_user_vectors(run: Run, path: str) -> DataFrame:
    if path.lower().endswith(".npy"):
        size_shuffles(run.spark, 0)
        return parse_matrix(read_array(run.spark, path), path, is_one_file=True)
    source = open_source(run, path)
    with translate_read_errors(source):
        rows = read_table(run.spark, source, ReadOptions(ID_HEADERS))
        return parse_matrix(rows, path, len(source.files) == 1, source.has_number_cells)


def read_captions(run: Run, path: str) -> DataFrame:
    if path.lower().endswith(".txt"):
        size_shuffles(run.spark, 0)
        return read_lines(run.spark, path)
    return read_table_strictly(run, path, CAPTIONS)


def read_table_strictly(run: Run, path: str, table: Table) -> DataFrame:
    """Return all rows, in file order unless `table` has a key. An invalid row raises UserError."""
    return parse_table_strictly(run, *read_raw_table(run, path, table), table)


def read_raw_table(
    run: Run, path: str, *schemas: Table, settings: TableSettings = DEFAULT_TABLE_SETTINGS
) -> tuple[Source, DataFrame]:
    """Return the source and the unparsed rows of `path`, expected to match one of `schemas`."""
    source = open_source(run, path)
    expected_headers = {name for table in schemas for name in get_expected_headers(table, settings)}
    with translate_read_errors(source):
        options = ReadOptions(
            expected_headers, settings.header, any(table.key for table in schemas)
        )
        return source, read_table(run.spark, source, options)


def parse_table_strictly(run: Run, source: Source, raw: DataFrame, table: Table) -> DataFrame:
    with translate_read_errors(source):
        parsed = _parse_source(run, source, raw, table, DEFAULT_TABLE_SETTINGS)
        if invalid_row := parsed.to_rows().where("reason IS NOT NULL").select("reason").head():
            raise _create_invalid_row_error(source, parsed, invalid_row.reason)
        rows = parsed.to_rows().drop("reason")
        return require_unique_keys(rows, table.key, source.label) if table.key else rows


def parse_blocks(
    run: Run,
    source: Source,
    raw: DataFrame,
    table: Table,
    settings: TableSettings = DEFAULT_TABLE_SETTINGS,
    count: int = 0,
    with_line_numbers: bool = False,
    allow_empty: bool = False,
) -> Tables:
    """Like `parse_table_strictly`, but parse in one pass into blocks partitioned by `user_id`.

    `with_line_numbers` adds the column `line`, which distinguishes otherwise identical rows.
    """
    with translate_read_errors(source):
        row_count = count_rows(run.spark, source)
        count = count or choose_block_count(
            row_count // INPUT_ROWS_PER_SAMPLE, get_parallelism(run.spark)
        )
        parsed = _parse_source(
            run,
            source,
            raw,
            table,
            settings,
            None if with_line_numbers else read_row_groups(source, raw),
        )
        parsed = replace(
            parsed, raw_rows=parsed.raw_rows.withColumn("line", F.monotonically_increasing_id())
        )
        require_mapping(parsed.similar_headers, source.label)
        blocks = parsed.to_blocks("user_id", count, *["line"] * with_line_numbers).persist_to_disk()
        block_summaries = blocks.map(
            lambda block: (len(block), block["reason"].drop_null()[:1].to_pylist())
        ).collect()
        for reason in (reason for _, reasons in block_summaries for reason in reasons):
            raise _create_invalid_row_error(source, parsed, reason)
    if not (allow_empty or any(block_size for block_size, _ in block_summaries)):
        raise UserError(f"{source.label} has no rows.")
    blocks = blocks.map(lambda block: block.drop_columns("reason"))
    return _renumber_lines(blocks) if with_line_numbers else blocks


def _renumber_lines(blocks: Tables) -> Tables:
    """Make `line` consecutive from 0.

    Spark numbers rows within each partition, and the partitioning depends on the core count.
    """
    partition_ids = blocks.map(
        lambda rows: pa.table({"part": rows["line"].to_numpy() // ROWS_IN_PARTITION})
    )
    counts = count_by_key(partition_ids, "part").toArrow()
    partition_sizes = np.bincount(counts["part"], counts["count"]).astype(int)

    def renumber_block(rows: pa.Table) -> pa.Table:
        partition_index, row_index = np.divmod(rows["line"].to_numpy(), ROWS_IN_PARTITION)
        return with_columns(
            rows,
            {"line": (partition_sizes.cumsum() - partition_sizes)[partition_index] + row_index},
        )

    return blocks.map(renumber_block)


def find_text_columns(
    raw: DataFrame, names: list[str], parse_booleans_as_numbers: bool = False
) -> list[str]:
    """Return the columns among `names` that contain a non-numeric value."""
    types, parse = dict(raw.dtypes), parse_amount if parse_booleans_as_numbers else parse_number
    names = [name for name in names if not is_numeric(types[name])]

    def detect_text_columns(chunk: pa.Table) -> list[bool]:
        nonblank_columns = (without_blanks(column, False) for column in as_batch(chunk).columns)
        if not parse_booleans_as_numbers:
            return [
                parse(column, None).null_count > column.null_count for column in nonblank_columns
            ]
        # A metric with an ambiguous number or a formula error must fail to parse, not be skipped.
        return [
            pc.all(pc.match_substring_regex(unparsed, NUMBER_LIKE_PATTERN), min_count=0).as_py()
            is False
            for column in nonblank_columns
            for unparsed in [column.filter(parse(column, None).is_null()).cast(pa.string())]
        ]

    values = raw.select(*(as_number_or_text(raw[name], types[name]) for name in names))
    text_flags_by_chunk = read_chunks(values).map(detect_text_columns).collect() if names else []
    return [
        name
        for index, name in enumerate(names)
        if any(flags[index] for flags in text_flags_by_chunk)
    ]


def _parse_source(
    run: Run,
    source: Source,
    raw: DataFrame,
    table: Table,
    settings: TableSettings,
    chunks: Kernel[pa.Table] | None = None,
) -> ParsedTable:
    return parse_table(
        raw, table, settings, run.config.events, source.label, source.has_number_cells, chunks
    )


def _create_invalid_row_error(source: Source, parsed: ParsedTable, reason: str) -> UserError:
    return UserError(
        f"{source.label}: {reason}, in {find_example_row(parsed.to_rows('source'), reason)}"
    )


def open_source(run: Run, path: str) -> Source:
    run.spark.conf.set("spark.sql.session.timeZone", run.config.timezone)
    source = resolve_source(path)
    size_shuffles(run.spark, source.estimated_row_count)
    return source
