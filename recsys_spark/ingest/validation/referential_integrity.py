"""Checks that clicks match a display, and that ids match those of the other tables.

If almost none match, the tables have inconsistent ids or clocks, and a model would learn from the
mismatch.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import decode_text_columns, get_existing_columns, without_anonymous
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import EventLogMetadata, Log
from recsys_spark.ingest.schema import ADS, BEHAVIOR, ORDERS, PAIR_FEATURES, PRODUCTS, USERS
from recsys_spark.spark.blocks import BLOCKS_PER_SUMMARY, Tables
from recsys_spark.spark.dataframes import run_concurrently
from recsys_spark.timestamps import format_time

MIN_MISSING_ORDER_COUNT = 50


@dataclass(frozen=True)
class KeyOverlap:
    """The counts of distinct `key` values in `table`, in `other`, and in both."""

    key: str
    table: str
    other: str
    ids: int
    other_ids: int
    shared: int
    examples: tuple[str, str]


@dataclass(frozen=True)
class IntegrityReport:
    orphan_clicks: int
    overlaps: list[KeyOverlap]
    # The time of the last order, if it is implausibly long before the last display.
    early_orders_end_us: int | None

    def describe_mismatches(self) -> Iterator[str]:
        if self.orphan_clicks:
            yield f"{self.orphan_clicks:,} clicks follow no display, and make no label"
        for overlap in self.overlaps:
            if missing_count := overlap.ids - overlap.shared:
                yield (
                    f"{overlap.table}: {missing_count:,} {overlap.key}s are not in {overlap.other}"
                )


def measure_integrity(log: Log, tables: Mapping[str, Tables]) -> IntegrityReport:
    relations = [
        ("user_id", ORDERS.name, BEHAVIOR.name),
        ("user_id", BEHAVIOR.name, USERS.name),
        ("user_id", PAIR_FEATURES.name, BEHAVIOR.name),
        ("ad_id", PAIR_FEATURES.name, BEHAVIOR.name),
        ("product_id", PAIR_FEATURES.name, ADS.name),
        ("ad_id", BEHAVIOR.name, ADS.name),
        ("product_id", ADS.name, PRODUCTS.name),
        *(
            [("product_id", ADS.name, ORDERS.name)]
            if log.metadata.labels.own_product_orders
            else []
        ),
    ]
    overlap_tasks = [
        partial(_measure_key_overlap, tables, key, *table_names)
        for key, *table_names in relations
        if all(
            name in tables and get_existing_columns(tables[name].empty, key) for name in table_names
        )
    ]
    orphan_count, orders_end_us, *overlaps = run_concurrently(
        partial(_count_orphan_clicks, log), partial(_find_early_orders_end, log), *overlap_tasks
    )
    return IntegrityReport(orphan_count, overlaps, orders_end_us)


def require_integrity(
    report: IntegrityReport, metadata: EventLogMetadata, min_matched_share: float
) -> None:
    if not min_matched_share:
        return
    click_count, override_hint = metadata.clicks, "If this is expected, set min_matched_share=0."
    if report.orphan_clicks > click_count / 2:
        raise UserError(
            f"{report.orphan_clicks:,} of {click_count:,} clicks follow no display of their ad "
            "within labels.click_window_minutes.\nCheck that both kinds of event have the same "
            f"ids, clock and time zone. {override_hint}"
        )
    if orders_end_us := report.early_orders_end_us:
        raise UserError(
            f"{ORDERS.name} ends at {format_time(orders_end_us, metadata.timezone)}, but the "
            "displays continue and would have no order label.\nExport it again, or use --as-of. "
            f"{override_hint}"
        )
    for overlap in report.overlaps:
        if overlap.shared < min_matched_share * min(overlap.ids, overlap.other_ids):
            raise UserError(
                f"Only {overlap.shared:,} of the {overlap.ids:,} {overlap.key}s in "
                f"{overlap.table} are in {overlap.other}. One has '{overlap.examples[0]}', and the "
                f"other '{overlap.examples[1]}'.\n"
                f"Use consistent ids, or map another column. {override_hint}"
            )


def _find_early_orders_end(log: Log) -> int | None:
    if not log.orders:
        return None
    start = log.metadata.start

    def summarise_orders(order_lines: pa.Table) -> tuple[int, int]:
        times = order_lines["ts"].to_numpy()
        return int((times >= start).sum()), int(times.max(initial=0))

    counts, last_times = zip(*log.orders.map(summarise_orders).collect(), strict=True)
    order_count, last_time = sum(counts), max(last_times)
    if not order_count or last_time > log.metadata.end - log.metadata.labels.order_window:
        return None
    later_display_count = log.map(
        lambda block: block.displays.filter(pc.field("ts") > last_time)
    ).count_rows()
    estimated_missing_count = (
        order_count * later_display_count / max(log.metadata.displays - later_display_count, 1)
    )
    return (
        last_time
        if later_display_count > 0.05 * log.metadata.displays
        and estimated_missing_count >= MIN_MISSING_ORDER_COUNT
        else None
    )


def _count_orphan_clicks(log: Log) -> int:
    return (
        log.metadata.clicks
        and log.metadata.clicks - log.map(lambda block: block.attributed_clicks).count_rows()
    )


def _get_distinct_ids(rows: pa.Table, key: str) -> pa.Table:
    ids = pa.table({key: rows[key].unique().drop_null()})
    return without_anonymous(ids) if key == "user_id" else ids


def _measure_key_overlap(
    tables: Mapping[str, Tables], key: str, table: str, other: str
) -> KeyOverlap:
    block_count = -(-max(tables[name].block_count for name in (table, other)) // BLOCKS_PER_SUMMARY)
    left_ids, right_ids = (
        tables[name].map(lambda rows: _get_distinct_ids(rows, key)) for name in (table, other)
    )

    def compare_ids(pair: tuple[pa.Table, pa.Table]) -> list[tuple[int, str | None]]:
        """Return a count and an example of the left-only, right-only and shared ids."""
        left, right = (decode_text_columns(side)[key].unique() for side in pair)
        is_shared = pc.is_in(left, right)
        parts = (
            left.filter(pc.invert(is_shared)),
            right.filter(pc.invert(pc.is_in(right, left))),
            left.filter(is_shared),
        )
        return [(len(ids), pc.min(ids).as_py()) for ids in parts]

    block_results = (
        left_ids.partition_by([key], block_count)
        .zip(right_ids.partition_by([key], block_count))
        .map(compare_ids)
        .collect()
    )
    (left_only_count, left_example), (right_only_count, right_example), (shared_count, _) = (
        (sum(size for size, _ in part), min((id_ for _, id_ in part if id_), default=""))
        for part in zip(*block_results, strict=True)
    )
    return KeyOverlap(
        key,
        table,
        other,
        left_only_count + shared_count,
        right_only_count + shared_count,
        shared_count,
        (left_example, right_example),
    )
