"""Computes input statistics, for validating the data before relying on a model."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.arrays.tables import (
    compute_group_codes,
    count_by,
    select_most_frequent,
    without_anonymous,
)
from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY, MALFORMED
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.ingest.parsing.casts import PRIMITIVE_TYPES
from recsys_spark.ingest.parsing.values import without_blanks
from recsys_spark.ingest.validation.referential_integrity import IntegrityReport
from recsys_spark.spark.aggregation import count_by_key
from recsys_spark.spark.kernels import Kernel, read_chunks
from recsys_spark.timestamps import format_time

MAX_ROWS_FOR_EXACT_DISTINCT = 1_000_000
SKETCH_SIZE = 4096  # the relative standard error of a distinct count is 1 / sqrt(SKETCH_SIZE)
TOP_KEY_COUNT = 5

type Sketches = list[tuple[int, Array]]  # per column: the non-blank count and the smallest hashes


def profile_columns(
    raw: DataFrame, chunks: Kernel[pa.Table] | None, row_count: int, kinds: Mapping[str, str]
) -> dict[str, Any]:
    """Return the type, null count and distinct count of each source column."""
    dtypes = {name: dtype for name, dtype in raw.dtypes if name != MALFORMED}
    is_exact = row_count <= MAX_ROWS_FOR_EXACT_DISTINCT
    sketch_size = row_count + 1 if is_exact else SKETCH_SIZE
    primitive_columns = (
        (raw[name] if dtype in PRIMITIVE_TYPES else _as_text(raw[name], dtype)).alias(name)
        for name, dtype in dtypes.items()
    )

    def sketch_column(column: pa.Array) -> tuple[int, Array]:
        values, counts = column.value_counts().flatten()
        has_value = without_blanks(values, keep_null_markers=True).is_valid()
        hashes = hash_rows(pa.table({"value": values.filter(has_value)}), ["value"])
        return int(counts.filter(has_value).to_numpy().sum()), np.sort(hashes)[:sketch_size]

    def merge_sketches(left: Sketches, right: Sketches) -> Sketches:
        pairs = zip(left, right, strict=True)
        return [
            (left_count + right_count, np.union1d(left_hashes, right_hashes)[:sketch_size])
            for (left_count, left_hashes), (right_count, right_hashes) in pairs
        ]

    empty_sketches: Sketches = [(0, np.empty(0, np.uint64))] * len(dtypes)

    def sketch_partition(tables: Iterable[pa.Table]) -> list[Sketches]:
        sketches = (list(map(sketch_column, table.columns)) for table in tables)
        return [reduce(merge_sketches, sketches, empty_sketches)]

    chunks = chunks or read_chunks(raw.select(*primitive_columns))
    partition_sketches = chunks.map_partitions(sketch_partition).collect()
    sketches = reduce(merge_sketches, partition_sketches, empty_sketches)
    columns = {}
    for (name, dtype), (value_count, hashes) in zip(dtypes.items(), sketches, strict=True):
        distinct_count = (
            len(hashes)
            if len(hashes) < sketch_size
            else round((sketch_size - 1) * 2.0**64 / hashes[-1])
        )
        columns[name] = {
            "type": kinds.get(name, "unused"),
            "stored_as": dtype,
            "nulls": row_count - value_count,
            "distinct": min(distinct_count, value_count),
        }
    return {"distinct_is_exact": is_exact, "columns": columns}


def _as_text(column: Column, dtype: str) -> Column:
    return F.hex(column.cast("string")) if "binary" in dtype else column.cast("string")


def profile_log(log: Log, integrity: IntegrityReport) -> dict[str, Any]:
    display_count = log.metadata.displays
    displays_by_ad = read_chunks(count_by_key(log.map(lambda block: block.displays), "ad_id"))
    user_totals, top_users = _merge_summaries(log.map(_describe_users).collect())
    known_ad_ids = log.ad_profiles["ad_id"].combine_chunks()
    ad_totals, top_ads = _merge_summaries(
        displays_by_ad.map(partial(_describe_ads, known_ad_ids=known_ad_ids)).collect()
    )
    user_count, click_count = user_totals["users"], user_totals["clicks"]
    profile: dict[str, Any] = {
        "span": {
            "start": format_time(log.metadata.start, log.metadata.timezone),
            "end": format_time(log.metadata.end, log.metadata.timezone),
            "days": (log.metadata.end - log.metadata.start) / DAY,
        },
        "events": log.metadata.events,
        "users": user_count,
        "anonymous_events": user_totals["anonymous_events"],
        "ads": ad_totals.pop("shown"),
        "displays": display_count,
        "clicks": click_count,
        "orphan_clicks": integrity.orphan_clicks,
        "joins": [asdict(overlap) for overlap in integrity.overlaps],
        "rates": {
            "clicks_per_display": click_count / display_count,
            "displays_per_user": display_count / max(user_count, 1),
        },
        "hottest": {
            "users_by_events": _list_top_keys(top_users, "user_id", log.metadata.events),
            "ads_by_displays": _list_top_keys(top_ads, "ad_id", display_count),
        },
        "unknown_ads": None if log.ads is None else ad_totals,
    }
    if log.orders:
        profile["orders"] = user_totals["orders"]
        profile["rates"]["orders_per_user"] = user_totals["orders"] / max(user_count, 1)
    return profile


type KeySummary = tuple[dict[str, int], pa.Table]


def _describe_users(log: LogBlock) -> KeySummary:
    events_by_user = without_anonymous(count_by(log.events, "user_id"))
    order_codes = (
        () if log.orders is None else compute_group_codes(["user_id", "order_id"], log.orders)
    )
    counts = {
        "users": len(events_by_user),
        "clicks": int(log.is_click.sum()),
        "orders": len(np.unique(order_codes)),
    }
    counts["anonymous_events"] = len(log.events) - int(events_by_user["count"].to_numpy().sum())
    return counts, select_most_frequent(events_by_user, "user_id", TOP_KEY_COUNT)


def _describe_ads(displays_by_ad: pa.Table, known_ad_ids: pa.Array) -> KeySummary:
    unknown_ad_counts = (
        displays_by_ad["count"]
        .filter(pc.invert(pc.is_in(displays_by_ad["ad_id"], known_ad_ids)))
        .to_numpy()
    )
    counts = {
        "shown": len(displays_by_ad),
        "ads": len(unknown_ad_counts),
        "displays": int(unknown_ad_counts.sum()),
    }
    return counts, select_most_frequent(displays_by_ad, "ad_id", TOP_KEY_COUNT)


def _merge_summaries(summaries: list[KeySummary]) -> KeySummary:
    totals = {name: sum(counts[name] for counts, _ in summaries) for name in summaries[0][0]}
    return totals, pa.concat_tables([top_keys for _, top_keys in summaries])


def _list_top_keys(counts: pa.Table, key: str, total: int) -> list[dict[str, Any]]:
    top_rows = select_most_frequent(counts, key, TOP_KEY_COUNT).to_pylist()
    return [row | {"share": row["count"] / total} for row in top_rows]
