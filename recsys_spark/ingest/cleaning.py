"""Drops duplicate and invalid rows, and counts both."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import itemgetter, or_
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from recsys_spark.arrays.groups import find_run_starts
from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.arrays.tables import (
    decode_text_columns,
    factorize_column,
    get_existing_columns,
    is_anonymous,
    is_text,
    to_local_time,
    with_columns,
    with_lowercase,
)
from recsys_spark.arrays.types import Array
from recsys_spark.arrays.versions import has_versions
from recsys_spark.columns import DAY, MAX_TIMESTAMP, MINUTE, MONEY_COLUMNS
from recsys_spark.errors import UserError
from recsys_spark.ingest.ordering import sort_by_key_and_time
from recsys_spark.ingest.parsing.table import ParsedTable
from recsys_spark.ingest.schema import BEHAVIOR, ORDERS, PAIR_FEATURES, VALID_FROM, Table
from recsys_spark.ingest.validation.pair_versions import require_pair_versions
from recsys_spark.ingest.validation.timestamp_outliers import OUTLIER_REASON, find_main_period
from recsys_spark.spark.blocks import Tables

TIMES = ("event_time", "order_time", "valid_from")
ROW_METADATA = ("row_hash", "time_style", "has_event_id")
# With a resolution of seconds, only 1 timestamp in 60 is on a whole minute.
MIN_COARSE_FRACTION, MIN_ROWS_FOR_MINUTE_RESOLUTION = 0.2, 50


@dataclass(frozen=True)
class CleanedTable:
    # Partitioned and sorted by the table's key or `user_id`. The time column is named `ts`.
    rows: Tables
    validated_rows: (
        DataFrame  # each parsed row's `source` struct, and its `reason` if it is rejected
    )
    read: int
    duplicates: int
    rejected: dict[str, int]
    time_styles: int  # the bitwise OR of `time_style` over all rows
    has_coarse_times: bool

    @property
    def kept(self) -> int:
        return self.read - self.duplicates - sum(self.rejected.values())


@dataclass(frozen=True)
class CleaningCounts:
    """The row counts of one block."""

    rejected: Counter[str]
    kept_by_day: Counter[int]
    duplicates_by_day: Counter[int]
    repeats_by_day: Counter[int]  # equal rows that are distinct events if times are coarse
    # For each resolution in microseconds, the count of rows whose time is a multiple of it.
    rows_by_resolution: Counter[int]
    time_styles: int
    date_arrival_surplus: int  # the `received_time` values at midnight, minus the other ones
    conflict: tuple[str, str] | None  # a key with conflicting rows, and their difference


def clean_table(
    parsed: ParsedTable, table: Table, source_name: str, block_count: int, timezone: str
) -> CleanedTable:
    """Clean `parsed` in one pass over the source, and persist the kept rows to disk."""
    key = table.key or "user_id"
    clean_block = partial(_clean_block, table=table, timezone=timezone)
    cleaned_blocks = (
        parsed.to_blocks(key, block_count, *ROW_METADATA).map(clean_block).persist_to_disk()
    )
    kept_rows, block_counts = (
        cleaned_blocks.map(itemgetter(0)),
        cleaned_blocks.map(itemgetter(2)).collect(),
    )
    if conflicts := [counts.conflict for counts in block_counts if counts.conflict]:
        hint = " If they are versions, give each its own valid_from." * (VALID_FROM in table.fields)
        value, difference = min(conflicts)
        raise _create_duplicate_key_error(source_name, key, value, difference, hint)
    rejected, kept_by_day, duplicates_by_day, repeats_by_day, rows_by_resolution = (
        sum((getattr(counts, name) for counts in block_counts), Counter[Any]())
        for name in (
            "rejected",
            "kept_by_day",
            "duplicates_by_day",
            "repeats_by_day",
            "rows_by_resolution",
        )
    )
    has_coarse_times = table == BEHAVIOR and _has_coarse_times(rows_by_resolution)
    if has_coarse_times and repeats_by_day:
        kept_by_day += repeats_by_day
        kept_rows = cleaned_blocks.map(
            lambda parts: sort_by_key_and_time(pa.concat_tables(parts[:2]).combine_chunks())
        )
        kept_rows = kept_rows.persist_to_disk()
    else:
        duplicates_by_day += repeats_by_day
    if table == PAIR_FEATURES:
        require_pair_versions(kept_rows, source_name)
    if table == ORDERS and rows_by_resolution[DAY] > rows_by_resolution[1] / 2:
        kept_rows = kept_rows.map(partial(_move_dates_to_end_of_day, timezone=timezone))
    if "received_time" in parsed.fields:
        has_dates = sum(counts.date_arrival_surplus for counts in block_counts) > 0
        kept_rows = kept_rows.map(
            partial(_normalize_arrivals, has_dates=has_dates, timezone=timezone)
        )
    row_count, period, reason = (
        rejected.total() + (kept_by_day + duplicates_by_day).total(),
        find_main_period(kept_by_day),
        F.col("reason"),
    )
    if outlier_count := sum(
        count for day, count in (kept_by_day + duplicates_by_day).items() if day not in period
    ):
        rejected[OUTLIER_REASON], start, end = outlier_count, period.start * DAY, period.stop * DAY
        reason = F.coalesce(
            reason, F.when(~F.col("event_time").between(start, end - 1), OUTLIER_REASON)
        )
        kept_rows = kept_rows.map(
            lambda rows: rows.filter((pc.field("ts") >= start) & (pc.field("ts") < end))
        )
    duplicate_count = sum(count for day, count in duplicates_by_day.items() if day in period)
    rows_with_reason = parsed.to_rows("source").select("source", reason.alias("reason"))
    time_styles = reduce(or_, (counts.time_styles for counts in block_counts))
    return CleanedTable(
        kept_rows,
        rows_with_reason,
        row_count,
        duplicate_count,
        dict(rejected),
        time_styles,
        has_coarse_times,
    )


def _has_coarse_times(rows_by_resolution: Counter[int]) -> bool:
    """Return whether times are truncated to a minute or more, so distinct events can be equal."""
    row_count = rows_by_resolution[1]
    if row_count < MIN_ROWS_FOR_MINUTE_RESOLUTION:
        return rows_by_resolution[15 * MINUTE] == row_count
    return rows_by_resolution[MINUTE] > MIN_COARSE_FRACTION * row_count


def _move_dates_to_end_of_day(orders: pa.Table, timezone: str) -> pa.Table:
    """Move each order at local midnight to the last microsecond of its day.

    At midnight, the order would leak into the history features of earlier displays on that day.
    """
    times = _round_midnights_up(orders["ts"].to_numpy(), timezone)
    return sort_by_key_and_time(with_columns(orders, {"ts": times}))


def _normalize_arrivals(rows: pa.Table, has_dates: bool, timezone: str) -> pa.Table:
    """No event arrives before its own time. With `has_dates`, it arrives at the end of the day."""
    times = rows["received_time"].to_numpy()
    times = _round_midnights_up(times, timezone) if has_dates else times
    return with_columns(rows, {"received_time": np.maximum(times, rows["ts"].to_numpy())})


def _round_midnights_up(times: Array, timezone: str) -> Array:
    return np.asarray(times + (to_local_time(times, timezone) % DAY == 0) * (DAY - 1))


def _clean_block(
    rows: pa.Table, table: Table, timezone: str
) -> tuple[pa.Table, pa.Table, CleaningCounts]:
    """Return the distinct rows, the equal rows that may be separate events, and the counts."""
    key, reason_counts = table.key or "user_id", rows["reason"].drop_null().value_counts()
    rejected = Counter({entry["values"]: entry["counts"] for entry in reason_counts.to_pylist()})
    rows = rows.filter(rows["reason"].is_null()) if rejected else rows
    time_styles = int(np.bitwise_or.reduce(rows["time_style"].to_numpy()))
    rows = rows.drop_columns(["reason", "time_style"])
    rows = rows.rename_columns(["ts" if name in TIMES else name for name in rows.column_names])
    if table.key and has_versions(rows):
        rows = with_columns(rows, {"ts": rows["ts"].fill_null(-MAX_TIMESTAMP)})
    date_arrival_surplus = 0
    if "received_time" in rows.column_names:
        is_date = to_local_time(rows["received_time"].drop_null().to_numpy(), timezone) % DAY == 0
        date_arrival_surplus = 2 * int(is_date.sum()) - len(is_date)
        rows = with_columns(rows, {"received_time": pc.coalesce(rows["received_time"], rows["ts"])})
    # The 16 high bits of the hash depend only on the mapped columns, so that unmapped columns do
    # not determine the sort order. An event that was received twice keeps its first arrival.
    field_names = [
        name for name in rows.column_names if name not in (*ROW_METADATA, "received_time")
    ]
    hashes = hash_rows(rows, field_names)
    if not table.key:
        hashes ^= rows["row_hash"].to_numpy().view(np.uint64) >> np.uint64(16)
    rows = sort_by_key_and_time(with_columns(rows, {"row_hash": hashes.view(np.int64)}), key)
    key_codes = factorize_column(rows[key])[1]
    # Two rows with one key are duplicates if their mapped columns are equal, ignoring case.
    normalized_rows = _lowercase_categories(rows.select(field_names)) if table.key else None
    hashes = (
        rows["row_hash"].to_numpy()
        if normalized_rows is None
        else hash_rows(normalized_rows, field_names)
    )
    is_new = find_run_starts(key_codes, hashes)
    lacks_id = ~rows["has_event_id"].to_numpy()
    rows = rows.drop_columns(["row_hash", "has_event_id"])
    # Without `product_id` and `quantity`, a duplicate is indistinguishable from another line of the
    # same order.
    if table == ORDERS and not {"product_id", "quantity"} <= set(rows.column_names):
        is_new[:] = True

    days, is_repeat = np.zeros(len(rows), int), np.zeros(len(rows), bool)
    rows_by_resolution = Counter[int]()
    if table in (BEHAVIOR, ORDERS):
        times = rows["ts"].to_numpy()
        local_times = to_local_time(times, timezone) if table == ORDERS else times
        resolutions_us = (DAY,) if table == ORDERS else (MINUTE, 15 * MINUTE)
        rows_by_resolution.update(
            {
                resolution: int((local_times % resolution == 0).sum())
                for resolution in resolutions_us
            }
        )
        rows_by_resolution[1] = len(rows)
    if table == BEHAVIOR:
        days = times // DAY
        if not is_new.all():
            for name in get_existing_columns(rows, "request_id"):
                lacks_id &= np.asarray(rows[name].is_null())
            if "click" in rows.column_names:  # equal rows can come from different visitors
                is_new |= lacks_id & is_anonymous(rows["user_id"])
            is_repeat = ~is_new & lacks_id & (times % MINUTE == 0)
    version_keys = [
        key_codes,
        *(rows[name].to_numpy() for name in get_existing_columns(rows, "ts")),
    ]
    counts = CleaningCounts(
        rejected,
        _count_by_day(days[is_new]),
        _count_by_day(days[~is_new & ~is_repeat]),
        _count_by_day(days[is_repeat]),
        rows_by_resolution,
        time_styles,
        date_arrival_surplus,
        None
        if normalized_rows is None
        else _find_conflict(normalized_rows, key, is_new & ~find_run_starts(*version_keys)),
    )
    repeats = (
        rows.filter(is_repeat).combine_chunks() if is_repeat.any() else rows.schema.empty_table()
    )
    return rows if is_new.all() else rows.filter(is_new).combine_chunks(), repeats, counts


def _lowercase_categories(rows: pa.Table) -> pa.Table:
    return with_lowercase(
        rows,
        [
            name
            for name in rows.column_names
            if is_text(rows[name]) and name not in ("ad_id", "user_id", "product_id", "caption")
        ],
    )


def _find_conflict(
    rows: pa.Table, key: str, differs_from_previous: Array
) -> tuple[str, str] | None:
    for index in np.flatnonzero(differs_from_previous)[:1]:
        first, second = decode_text_columns(rows[index - 1 : index + 1]).to_pylist()
        name = next(name for name in first if first[name] != second[name])
        return first[key], f" in {name}: {str(first[name])[:80]!r} and {str(second[name])[:80]!r}"
    return None


def _count_by_day(days: Array) -> Counter[int]:
    counts = np.bincount(days)
    return Counter({day: int(counts[day]) for day in np.flatnonzero(counts).tolist()})


def filter_until(parsed: ParsedTable, column: str, timestamp_us: int) -> ParsedTable:
    rows = parsed.raw_rows.where(F.isnull(column) | (F.col(column) <= timestamp_us))
    is_included = pc.field(column).is_null() | (pc.field(column) <= timestamp_us)
    chunks = parsed.chunks and parsed.chunks.map(lambda chunk: chunk.filter(is_included))
    return replace(parsed, raw_rows=rows, chunks=chunks)


def extract_dimension_table(parsed: ParsedTable, key: str) -> ParsedTable:
    """Return one row per distinct entity from a table that is denormalized into the event log.

    Events with a null `key` are skipped, and null fields are filled from other rows of that key.
    """
    # In an event log, the MONEY_COLUMNS columns describe the auction and not the entity.
    types = {
        name: spark_type for name, spark_type in parsed.fields.items() if name not in MONEY_COLUMNS
    }
    fields = list(types)
    rows = parsed.to_rows("source", *ROW_METADATA).where(F.col(key).isNotNull())
    entities = rows.where("reason IS NULL").dropDuplicates(fields)
    version = Window.partitionBy(key, *{"valid_from"} & types.keys())
    filled_columns = {name: F.coalesce(name, F.max(name).over(version)) for name in fields}
    entities = (
        entities.withColumns(filled_columns)
        .dropDuplicates(fields)
        .union(rows.where("reason IS NOT NULL"))
    )
    return ParsedTable(
        entities,
        lambda batch: {name: batch[name] for name in (*fields, "reason")},
        types,
        parsed.kinds,
        {},
    )


def select_rejected_rows(rows_with_reason: DataFrame) -> DataFrame:
    rows = rows_with_reason.where("reason IS NOT NULL")
    return rows.select(F.col("reason").alias("rejected_because"), "source.*")


def find_example_row(rows_with_reason: DataFrame, reason: str) -> str:
    rows = rows_with_reason.where(F.col("reason") == reason).select(F.to_json("source"))
    return str(rows.head(1)[0][0])[:300]


def require_unique_keys(rows: DataFrame, key: str, source_name: str) -> DataFrame:
    rows = rows.distinct()
    if duplicate := rows.groupBy(key).count().where("count > 1").head():
        raise _create_duplicate_key_error(source_name, key, duplicate[0])
    return rows


def _create_duplicate_key_error(
    source_name: str, key: str, value: str, difference: str = "", hint: str = ""
) -> UserError:
    """Return the error for conflicting rows of one key, which would duplicate displays in joins."""
    return UserError(
        f"{source_name} has {key} '{value}' in rows that differ{difference}. Keep one of them."
        + hint
    )
