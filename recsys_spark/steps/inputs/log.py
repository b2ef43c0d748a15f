"""Reads the input tables into a cleaned log, as the first step of `profile` and `samples`."""

import logging
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame

from recsys_spark.arrays.versions import select_versions
from recsys_spark.artifacts.directory import compute_fingerprint
from recsys_spark.columns import FORMATS, MALFORMED, MAX_TIMESTAMP, MONEY_COLUMNS
from recsys_spark.config import Config
from recsys_spark.definitions.declared_columns import DeclaredColumn, list_declared_columns
from recsys_spark.definitions.default_features import define_default_features
from recsys_spark.definitions.targets import DEFAULT_TARGETS, define_labels
from recsys_spark.errors import UserError
from recsys_spark.ingest import cleaning
from recsys_spark.ingest.log import Log, assemble_log, collect_ads, describe_event_types
from recsys_spark.ingest.parsing.casts import NAIVE_TIME, OFFSET_TIME
from recsys_spark.ingest.parsing.table import ParsedTable, parse_table
from recsys_spark.ingest.readers.header import ReadOptions
from recsys_spark.ingest.readers.parquet import has_zoned_times
from recsys_spark.ingest.readers.row_groups import read_row_groups
from recsys_spark.ingest.readers.sources import Source, find_source, find_unread_parts
from recsys_spark.ingest.readers.table import count_rows, read_table, translate_read_errors
from recsys_spark.ingest.schema import (
    ADS,
    BEHAVIOR,
    ORDERS,
    PAIR_FEATURES,
    PRODUCTS,
    TABLES,
    USERS,
    Table,
    get_expected_headers,
    require_mapping,
)
from recsys_spark.ingest.validation.outcome_coverage import find_outcome_gaps
from recsys_spark.ingest.validation.placeholder_ids import (
    require_no_placeholder_order,
    require_no_placeholder_user,
)
from recsys_spark.ingest.validation.referential_integrity import (
    IntegrityReport,
    measure_integrity,
    require_integrity,
)
from recsys_spark.progress import log_step
from recsys_spark.spark.blocks import Tables, choose_block_count
from recsys_spark.spark.dataframes import create_dataframe, run_concurrently
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.spark.kernels import Kernel
from recsys_spark.spark.options import size_shuffles
from recsys_spark.steps.run import Context, Run
from recsys_spark.storage.formats import write_parquet
from recsys_spark.timestamps import format_time, parse_timestamp

logger = logging.getLogger(__name__)


# Increment this when the same input produces different samples, to invalidate the stored ones.
SAMPLES_VERSION = 6
FINGERPRINTED_SETTINGS = {
    "timezone",
    "as_of",
    "min_matched_share",
    "max_rejected_share",
    "max_user_share",
    "max_single_feature_fit",
    "tables",
    "events",
    "labels",
    "split",
    "features",
    "targets",
    "rules",
    "segments",
    "captions",
}

# Receives the tables that have rejected rows, stores those rows, and returns a sentence with their
# location for the error message.
type RejectedRowsHandler = Callable[[Mapping[str, DataFrame]], str]


@dataclass(frozen=True)
class IngestedTable:
    source: Source
    raw: DataFrame
    raw_chunks: Kernel[pa.Table] | None
    parsed: ParsedTable
    cleaned: cleaning.CleanedTable


@dataclass(frozen=True)
class Input:
    log: Log
    tables: dict[str, IngestedTable]
    matches: IntegrityReport
    fingerprint: str


def find_sources(run: Run, data_dir: str) -> dict[Table, Source]:
    run.start_spark()
    sources = {
        table: source
        for table in TABLES
        if (table != PAIR_FEATURES or run.config.tables.pair_features.numeric)
        and (source := find_source(data_dir, table.name, getattr(run.config.tables, table.name)))
    }
    if BEHAVIOR not in sources:
        raise UserError(
            f"{data_dir} has no {BEHAVIOR.name} file ({', '.join(FORMATS)}).\n"
            "Pass its directory with --data-dir, or the file with "
            f"--set tables.{BEHAVIOR.name}.path=FILE."
        )
    if run.config.tables.pair_features.numeric and PAIR_FEATURES not in sources:
        raise UserError(f"{data_dir} has no pair_features file. Set tables.pair_features.path.")
    return sources


def compute_input_fingerprint(run: Context, sources: dict[Table, Source]) -> str:
    """Return a fingerprint of the input files, and of the samples' settings and definitions."""
    # A catalog table has no modification time, so a random value marks it as always changed.
    files = [
        [(file.uri, file.size, file.modified) for file in source.files] or uuid.uuid4().hex
        for source in sources.values()
    ]
    settings = run.config.model_dump(include=FINGERPRINTED_SETTINGS)
    features = define_default_features({"context_column": True}, run.config.features.recent_hours)
    declarations = run.config.declarations
    labels = define_labels(run.config.labels, declarations)
    definitions = (*features, *labels, *DEFAULT_TARGETS, *list_declared_columns(declarations))
    return compute_fingerprint(SAMPLES_VERSION, files, settings, list(map(repr, definitions)))


def ingest_log(run: Run, data_dir: str, skip_validation: bool = False) -> Input:
    sources = find_sources(run, data_dir)
    ingested = read_log(
        run,
        sources,
        partial(_write_rejected_rows, run, [table.name for table in sources]),
        skip_validation,
    )
    for table in sources:
        if table.name in ingested.tables:
            _require_no_unread_part(run, data_dir, table, ingested.tables[table.name].raw, sources)
    return ingested


def _require_no_unread_part(
    run: Run, data_dir: str, table: Table, rows: DataFrame, sources: dict[Table, Source]
) -> None:
    """Reject an unread file such as `user_order_late.csv` that has the columns of `table`.

    Such a file may be a part of the table.
    """
    settings = getattr(run.config.tables, table.name)
    if settings.path or settings.table:
        return
    options = ReadOptions(get_expected_headers(table, settings), settings.header)
    for part in find_unread_parts(data_dir, table.name, sources.values()):
        columns = set[str]()
        with suppress(UserError), translate_read_errors(part):
            columns = set(read_table(run.spark, part, options).columns)
        if columns - {MALFORMED} == set(rows.columns) - {MALFORMED}:
            raise UserError(
                f"{part.label} has the columns of {table.name}, and could be a part of it or a "
                f"backup. Set tables.{table.name}.path to a file, or to a pattern for several."
            )


def read_log(
    run: Context,
    sources: dict[Table, Source],
    store_rejected: RejectedRowsHandler,
    skip_validation: bool = False,
) -> Input:
    """Read, clean and validate `sources`.

    Placeholder ids and referential integrity violations raise UserError, unless `skip_validation`
    is set.
    """
    with log_step("read and clean"):
        log_source = sources[BEHAVIOR]
        block_count = _configure_partitioning(
            run, *(source for table, source in sources.items() if table not in (ADS, PRODUCTS))
        )
        # An optional table without rows counts as absent.
        nonempty_sources = {
            table: source
            for table, source in sources.items()
            if table is BEHAVIOR or source.size or not source.files
        }
        declared_columns = _assign_declared_columns(run.config, nonempty_sources)
        ingested_tables = run_concurrently(
            *(
                partial(
                    _read_and_clean_table,
                    run,
                    table,
                    source,
                    log_source,
                    0 if table in (ADS, PRODUCTS) else block_count,
                    declared_columns[table],
                )
                for table, source in nonempty_sources.items()
            )
        )
        tables = {
            table.name: ingested
            for table, ingested in zip(nonempty_sources, ingested_tables, strict=True)
        }
        _check_rejected_rows(run, tables, store_rejected)
        _require_timezone(run.config, tables)
        rows_by_table = {
            name: table.cleaned.rows for name, table in tables.items() if table.cleaned.kept
        }
        if BEHAVIOR.name not in rows_by_table:
            as_of_clause = f" up to {run.config.as_of}" if run.config.as_of else ""
            raise UserError(f"{log_source.label} has no usable rows{as_of_clause}.")
        log = assemble_log(rows_by_table, run.config, log_source.label)
        log.metadata.has_coarse_times = tables[BEHAVIOR.name].cleaned.has_coarse_times
        if ADS.name in tables:
            log.metadata.unmapped_money_headers = tables[ADS.name].parsed.similar_headers
        integrity, gaps = run_concurrently(
            partial(measure_integrity, log, rows_by_table), partial(find_outcome_gaps, log)
        )
        log = replace(log, metadata=log.metadata.model_copy(update={"outcome_gaps": gaps}))
        if not skip_validation:
            require_no_placeholder_user(log, run.config.max_user_share, log_source.label)
            require_no_placeholder_order(log)
    if not skip_validation:
        require_integrity(integrity, log.metadata, run.config.min_matched_share)
    for name in {table.name for table in sources} - rows_by_table.keys():
        logger.warning(f"{name}: has no rows, and is ignored")
    for outcome, intervals in gaps.items():
        for start, end in intervals:
            start_text, end_text = (
                format_time(
                    min(max(time, log.metadata.start), log.metadata.end), log.metadata.timezone
                )
                for time in (start, end)
            )
            logger.warning(
                f"The input has no {outcome} from {start_text} to {end_text}, so the {outcome} "
                "labels of that period are unknown."
            )
    for mismatch in integrity.describe_mismatches():
        logger.warning(mismatch)
    if not log.has_column("click") and not log.metadata.clicks:
        logger.warning(
            f"{BEHAVIOR.name}: no event is a click. "
            f"{describe_event_types(rows_by_table[BEHAVIOR.name])}"
        )
    if log.orders or log.users:  # `log` has its own copy of these tables
        for table in tables.values():
            table.cleaned.rows.unpersist()
    return Input(log, tables, integrity, compute_input_fingerprint(run, sources))


def _assign_declared_columns(
    config: Config, tables: Collection[Table]
) -> dict[Table, list[DeclaredColumn]]:
    table_by_entity = {"ad": ADS, "product": PRODUCTS, "user": USERS, "event": BEHAVIOR}
    table_by_entity["order"] = ORDERS if ORDERS in tables else BEHAVIOR
    columns_by_table: dict[Table, list[DeclaredColumn]] = {table: [] for table in tables}
    for column in list_declared_columns(config.declarations):
        if (table := table_by_entity[column.entity]) not in tables:
            raise UserError(
                f"{column.setting} names the column '{column.source_name}' of the {table.name} "
                "table, which is missing or empty."
            )
        columns_by_table[table].append(column)
    return columns_by_table


def ingest_ads(run: Run, data_dir: str) -> DataFrame | None:
    """Return the newest version of each ad, or None if `data_dir` has no `ads` table."""
    run.start_spark()
    settings = run.config.tables
    if not (source := find_source(data_dir, ADS.name, settings.ads)):
        return None
    log_source = find_source(data_dir, BEHAVIOR.name, settings.user_app_behavior)
    ads = collect_ads(ingest_table(run, ADS, source, log_source))
    return create_dataframe(run.spark, select_versions(ads, "ad_id", MAX_TIMESTAMP))


def ingest_table(
    run: Run, table: Table, source: Source, log_source: Source | None = None
) -> Tables:
    ingested = _read_and_clean_table(
        run, table, source, log_source, _configure_partitioning(run, source)
    )
    _check_rejected_rows(
        run, {table.name: ingested}, partial(_write_rejected_rows, run, [table.name])
    )
    _require_timezone(run.config, {table.name: ingested})
    return ingested.cleaned.rows


def _read_and_clean_table(
    run: Context,
    table: Table,
    source: Source,
    log_source: Source | None,
    block_count: int,
    declared_columns: Sequence[DeclaredColumn] = (),
) -> IngestedTable:
    """Read `source` into `block_count` blocks, or into a count derived from its size if 0.

    All tables that are partitioned by user must have the same `block_count`.
    """
    block_count = block_count or choose_block_count(
        source.estimated_row_count, get_parallelism(run.spark)
    )
    config, settings = run.config, getattr(run.config.tables, table.name)
    run.spark.conf.set("spark.sql.session.timeZone", config.timezone)
    is_in_log = bool(table.key) and source == log_source
    allow_multiline = table in (ADS, PRODUCTS) and not is_in_log
    with translate_read_errors(source):
        options = ReadOptions(
            get_expected_headers(table, settings), settings.header, allow_multiline
        )
        raw = read_table(run.spark, source, options)
        if is_in_log and config.as_of:
            raw = _parse_source(config, BEHAVIOR, source, raw).raw_rows.select("source.*")
        chunks = None if is_in_log else read_row_groups(source, raw)
        parsed = _parse_source(config, table, source, raw, chunks, declared_columns, is_in_log)
        if is_in_log:
            parsed = cleaning.extract_dimension_table(parsed, str(table.key))
        similar_headers = parsed.similar_headers
        require_mapping(
            {name: similar_headers[name] for name in similar_headers.keys() - MONEY_COLUMNS},
            source.label,
        )
        if is_in_log or config.as_of:
            raw, chunks = parsed.raw_rows.select("source.*"), None
        cleaned = cleaning.clean_table(parsed, table, source.label, block_count, config.timezone)
        return IngestedTable(source, raw, chunks, parsed, cleaned)


def _require_timezone(config: Config, tables: Mapping[str, IngestedTable]) -> None:
    """Require the `timezone` setting if naive timestamps occur along with non-UTC ones.

    In that case a naive timestamp is as likely to be local time as UTC.
    """
    naive_tables = [table for table in tables.values() if table.cleaned.time_styles & NAIVE_TIME]
    if "timezone" in config.model_fields_set or not naive_tables:
        return
    for table in tables.values():
        if table.cleaned.time_styles & OFFSET_TIME or has_zoned_times(table.source):
            raise UserError(
                f"{table.source.label} has times in a zone other than UTC, and "
                f"{naive_tables[0].source.label} has times without a zone.\nSpecify the zone of "
                "the latter with --set timezone=ZONE, such as America/New_York or UTC."
            )


def _configure_partitioning(run: Context, *sources: Source) -> int:
    """Size Spark's shuffles for the largest of `sources`, and return its block count."""
    max_row_count = 0
    for source in sources:
        with translate_read_errors(source):
            max_row_count = max(max_row_count, count_rows(run.spark, source))
    size_shuffles(run.spark, max_row_count)
    return choose_block_count(max_row_count, get_parallelism(run.spark))


def _parse_source(
    config: Config,
    table: Table,
    source: Source,
    raw: DataFrame,
    chunks: Kernel[pa.Table] | None = None,
    declared_columns: Sequence[DeclaredColumn] = (),
    is_in_log: bool = False,
) -> ParsedTable:
    settings = getattr(config.tables, table.name)
    if is_in_log:  # only a mapping tells which of the log's entities a `valid_from` dates
        settings = settings.model_copy(update={"columns": {"valid_from": None} | settings.columns})
    parsed = parse_table(
        raw,
        table,
        settings,
        config.events,
        source.label,
        source.has_number_cells,
        chunks,
        declared_columns,
    )
    for time_column in {*cleaning.TIMES, "received_time"} & set(parsed.fields):
        if config.as_of:
            parsed = cleaning.filter_until(
                parsed, time_column, parse_timestamp(config.as_of, config.timezone)
            )
    return parsed


def _write_rejected_rows(
    run: Run, table_names: list[str], tables_with_rejects: Mapping[str, DataFrame]
) -> str:
    with run.artifacts.stage_outputs(*(f"rejected/{name}" for name in table_names)) as staged:
        for name, rows in tables_with_rejects.items():
            write_parquet(cleaning.select_rejected_rows(rows), staged / "rejected" / name)
    return f"All rejected rows are in {run.artifacts / 'rejected'}."


def _check_rejected_rows(
    run: Context, tables: dict[str, IngestedTable], store_rejected: RejectedRowsHandler
) -> None:
    location_hint = store_rejected(
        {
            name: table.cleaned.validated_rows
            for name, table in tables.items()
            if table.cleaned.rejected
        }
    )
    for name, table in tables.items():
        counts_by_reason, max_fraction = table.cleaned.rejected, run.config.max_rejected_share
        rejected_count = sum(counts_by_reason.values())
        row_count = max(
            other.cleaned.read for other in tables.values() if other.source == table.source
        )
        if rejected_count > max_fraction * row_count:
            top_reason = max(counts_by_reason, key=counts_by_reason.__getitem__)
            example = cleaning.find_example_row(table.cleaned.validated_rows, top_reason)
            raise UserError(
                f"{table.source.label}: {rejected_count:,} of {row_count:,} rows are unusable, "
                f"over the {max_fraction:.1%} that max_rejected_share allows.\nMost common reason: "
                f"{top_reason}. For example: {example}\n{location_hint}".strip()
            )
        if rejected_count or table.cleaned.duplicates:
            logger.warning(
                f"{name}: dropped {table.cleaned.duplicates:,} duplicates, rejected "
                f"{rejected_count:,} unusable rows"
            )
