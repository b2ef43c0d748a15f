"""Combines the cleaned tables into one `Log`, the input of labels and features."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from recsys_spark.arrays.as_of_index import AsOfIndex, AsOfWindow
from recsys_spark.arrays.groups import find_run_bounds, find_run_starts
from recsys_spark.arrays.tables import (
    argsort_by_keys,
    encode_text_columns,
    get_columns,
    get_existing_columns,
    is_anonymous,
    is_text,
    to_float_array,
    with_columns,
)
from recsys_spark.arrays.types import Array
from recsys_spark.arrays.versions import look_up_version
from recsys_spark.columns import CLICK, DISPLAY
from recsys_spark.config import Config, Declarations, FeatureSettings, LabelSettings
from recsys_spark.definitions.declared_columns import list_custom_events
from recsys_spark.definitions.features import PREFIX_BY_SOURCE, Source
from recsys_spark.errors import UserError
from recsys_spark.ingest.arrival_delays import measure_incomplete_period
from recsys_spark.ingest.products import with_ad_products, with_order_products
from recsys_spark.ingest.schema import ADS, BEHAVIOR, ORDERS, PAIR_FEATURES, PRODUCTS, USERS
from recsys_spark.spark.aggregation import count_by_key, find_most_frequent
from recsys_spark.spark.blocks import Blocks, Tables, colocate_blocks

MAX_ADS = 2_000_000  # every task receives the whole ads table
USER_PARTITIONED_TABLES = ("events", "orders", "users", "segments", "pair_features")
AD_COLUMN_TYPES = {
    **dict.fromkeys(("ad_id", "creative_type", "main_color", "design_style"), pa.string()),
    **dict.fromkeys(("caption", "product_id", "product_category"), pa.string()),
    **dict.fromkeys(("start_time", "end_time"), pa.int64()),
    "product_price": pa.float64(),
}


class EventLogMetadata(BaseModel):
    """The settings and statistics that are needed, with the rows, to recompute the features."""

    timezone: str
    labels: LabelSettings
    features: FeatureSettings  # without `custom`, which is in `declarations`
    declarations: Declarations = Declarations()
    start: int
    first_display: int
    end: int
    events: int
    displays: int = 0
    clicks: int
    vectors: str | None = None  # a digest of the fitted segment centres and caption axes
    has_coarse_times: bool = False
    # For "click" and "order", the open intervals of time in which the input lacks that outcome.
    outcome_gaps: dict[str, list[tuple[int, int]]] = {}
    unmapped_money_headers: dict[str, str] = {}
    # The microseconds before `end` whose events and orders may not all have been received.
    incomplete_events_us: int = 0
    incomplete_orders_us: int = 0

    def get_complete_end(self, outcome: str) -> int:
        """Return the time until which the input has all events of the type `outcome`."""
        return self.end - (
            self.incomplete_orders_us if outcome == "order" else self.incomplete_events_us
        )

    def overlaps_gap(self, outcome: str, starts: Array, ends: Array) -> Array:
        overlaps = np.zeros(len(starts), bool)
        for gap_start, gap_end in self.outcome_gaps.get(outcome, ()):
            overlaps |= (ends > gap_start) & (starts < gap_end)
        return overlaps

    @property
    def click_coverage(self) -> tuple[int, int]:
        """The time range of the log, excluding a click outcome gap at either end."""
        gaps = self.outcome_gaps.get("click", [])
        return (
            next((end for start, end in gaps if start < self.start), self.start),
            next((start for start, end in gaps if end > self.end), self.end),
        )

    @property
    def feature_settings(self) -> dict[str, Any]:
        """The settings that must be equal between a model and the features that it scores."""
        return self.model_dump(include={"timezone", "labels", "features", "vectors"})


@dataclass(frozen=True)
class LogBlock:
    """All rows of a subset of the users, sorted by user and time, and the whole ads table.

    An optional column of `events` is present only if the source has it. `ads` and `users` can have
    several versions of a row; see arrays/versions.py.
    """

    metadata: EventLogMetadata
    ads: pa.Table
    centres: pa.Table | None
    hourly_totals: pa.Table | None = None  # of all users; see features/totals.py
    events: pa.Table = None
    orders: pa.Table | None = None
    users: pa.Table | None = None
    segments: pa.Table | None = None
    pair_features: pa.Table | None = None

    def has_column(self, column: str) -> bool:
        return column in self.events.column_names

    @property
    def context(self) -> list[str]:
        return [
            name
            for name in self.events.column_names
            if name.startswith(PREFIX_BY_SOURCE[Source.CONTEXT])
        ]

    @property
    def categorical_context(self) -> list[str]:
        return [name for name in self.context if is_text(self.events[name])]

    @cached_property
    def displays(self) -> pa.Table:
        return self.events.filter(self.events["kind"].to_numpy() == DISPLAY)

    @property
    def is_click(self) -> Array:
        """Whether each event is a click event, or a display with a `click` flag of 1."""
        kinds = self.events["kind"].to_numpy()
        if self.has_column("click"):
            return np.asarray((kinds == DISPLAY) & (to_float_array(self.events["click"]) == 1))
        return np.asarray(kinds == CLICK)

    @cached_property
    def clicks(self) -> pa.Table:
        """The click events, with the column `display`.

        It is the index in `displays` of the latest display of the same user and ad at or before the
        click.
        """
        clicks = self.events.filter(self.events["kind"].to_numpy() == CLICK)
        display_index = AsOfIndex(self.displays, clicks, ["user_id", "ad_id"])
        window = display_index.find_before(clicks["ts"].to_numpy() + 1)
        if self.metadata.has_coarse_times:
            window = _distribute_clicks_over_tied_displays(window)
        return with_columns(clicks, {"display": window.last})

    @property
    def attributed_clicks(self) -> pa.Table:
        return self.select_attributed_clicks(self.metadata.labels.click_window)

    def select_attributed_clicks(self, window_us: int) -> pa.Table:
        """Return the clicks that follow their display within `window_us`."""
        delays = pc.subtract(self.clicks["ts"], self.displays["ts"].take(self.clicks["display"]))
        return self.clicks.filter(pc.less_equal(delays, window_us))

    def look_up_ads(
        self, rows: pa.Table, names: Sequence[str], time_column: str = "ts"
    ) -> pa.Table:
        """Return the columns `names` of each row's ad, as they were before its `time_column`."""
        ads = self.ads.select(["ad_id", *names, *get_existing_columns(self.ads, "ts")])
        return look_up_version(ads, rows, "ad_id", time_column).select(names)

    @property
    def user_ids(self) -> pa.Array:
        """The sorted ids of the users in any table, excluding anonymous users."""
        tables = (rows for rows in (self.events, self.orders, self.users) if rows is not None)
        ids = (rows["user_id"].unique().cast(pa.string()) for rows in tables)
        distinct = pa.concat_arrays(list(ids)).unique().sort()
        return distinct.filter(~is_anonymous(distinct))


def _distribute_clicks_over_tied_displays(window: AsOfWindow) -> AsOfWindow:
    """Attribute repeated clicks to distinct displays with the same `ts`, while any remains."""
    as_of_index, sort_order = window.index, argsort_by_keys(window.stops)
    times = as_of_index.facts["ts"].take(window.last).fill_null(0).to_numpy()
    has_display = window.stops > as_of_index.starts
    sort_order = sort_order[has_display[sort_order]]
    earlier_click_counts = np.zeros(len(times), np.int64)
    earlier_click_counts[sort_order] = (
        np.arange(len(sort_order)) - find_run_bounds(find_run_starts(window.stops[sort_order]))[0]
    )
    min_stops = np.minimum(as_of_index.find_before(times).stops + 1, window.stops)
    return replace(window, stops=np.maximum(window.stops - earlier_click_counts, min_stops))


@dataclass(frozen=True)
class Log:
    events: Tables
    orders: Tables | None
    ads: pa.Table | None
    users: Tables | None
    metadata: EventLogMetadata
    segments: Tables | None = None
    centres: pa.Table | None = None
    hourly_totals: pa.Table | None = None
    pair_features: Tables | None = None

    @cached_property
    def blocks(self) -> Blocks[LogBlock]:
        ads = encode_text_columns(self.ad_profiles.drop_columns("caption"))
        base_block = LogBlock(self.metadata, ads, self.centres, self.hourly_totals)
        blocks = self.events.map(lambda events: replace(base_block, events=events))
        for name in USER_PARTITIONED_TABLES[1:]:
            if tables := getattr(self, name):
                blocks = blocks.zip(tables).map(partial(_with_table, name=name))
        return blocks

    def map[T](self, function: Callable[[LogBlock], T]) -> Blocks[T]:
        return self.blocks.map(function)

    def colocate_tables(self) -> Log:
        """Persist the user-partitioned tables together, so that `blocks` needs no shuffle."""
        tables = {name: rows for name in USER_PARTITIONED_TABLES if (rows := getattr(self, name))}
        colocated: dict[str, Any] = colocate_blocks(tables)
        return replace(self, **colocated)

    def has_column(self, column: str) -> bool:
        return column in self.events.empty.column_names

    def filter_user(self, user_id: str) -> Log:
        """Return the rows of `user_id`, which suffice for user features but not for ad features."""
        user_tables: dict[str, Any] = {
            name: tables.map(lambda rows: rows.filter(pc.equal(rows["user_id"], user_id)))
            for name in USER_PARTITIONED_TABLES
            if (tables := getattr(self, name))
        }
        return replace(self, **user_tables)

    @property
    def ad_profiles(self) -> pa.Table:
        """The `ads` table, or an empty one, with null columns for absent AD_COLUMN_TYPES keys."""
        ads = {} if self.ads is None else get_columns(self.ads)
        ad_count = len(ads.get("ad_id", ()))
        return pa.table(
            ads
            | {
                name: pa.nulls(ad_count, data_type)
                for name, data_type in AD_COLUMN_TYPES.items()
                if name not in ads
            }
        )

    def unpersist(self) -> None:
        for name in USER_PARTITIONED_TABLES:
            if tables := getattr(self, name):
                tables.unpersist()


def _with_table(pair: tuple[LogBlock, Any], name: str) -> LogBlock:
    return replace(pair[0], **{name: pair[1]})


def assemble_log(tables: Mapping[str, Tables], config: Config, source_name: str) -> Log:
    events, orders = tables[BEHAVIOR.name], tables.get(ORDERS.name)
    optional_columns = get_existing_columns(events.empty, "session_id", "request_id", "position")
    summaries = pa.Table.from_pylist(
        events.map(partial(_summarise_events, optional_columns=optional_columns)).collect()
    )
    totals = {name: pc.sum(summaries[name]).as_py() for name in ("events", "displays", "clicks")}
    if not totals["displays"]:
        raise UserError(f"{source_name} has no displays. {describe_event_types(events)}")
    has_custom_events = bool(list_custom_events(config.declarations))
    unused_columns = [] if has_custom_events else get_existing_columns(events.empty, "event_type")
    unused_columns += [name for name in optional_columns if not pc.any(summaries[name]).as_py()]
    dwell_units_per_second = 1000.0 if config.events.dwell_unit == "ms" else 1.0

    def normalize_events(rows: pa.Table) -> pa.Table:
        # The `order` flag is often non-null only on clicked rows.
        normalized_columns = {
            name: rows[name].fill_null(0) for name in get_existing_columns(rows, "order")
        }
        normalized_columns |= {
            name: pc.divide(rows[name], dwell_units_per_second)
            for name in get_existing_columns(rows, "dwell")
        }
        return with_columns(rows.drop_columns(unused_columns), normalized_columns)

    if config.labels.own_product_orders and not get_existing_columns(events.empty, "order"):
        for name in (ORDERS.name, ADS.name):
            if name not in tables or not get_existing_columns(tables[name].empty, "product_id"):
                raise UserError(f"labels.own_product_orders needs a product_id column in {name}.")
    ads = collect_ads(tables[ADS.name]) if ADS.name in tables else None
    if products := tables.get(PRODUCTS.name):
        ads = ads and with_ad_products(ads, products)
        orders = orders and with_order_products(orders, products)
    metadata = EventLogMetadata(
        timezone=config.timezone,
        labels=config.labels,
        features=config.features.model_copy(update={"custom": {}}),
        declarations=config.declarations,
        start=pc.min(summaries["start"]).as_py(),
        first_display=pc.min(summaries["first_display"]).as_py(),
        end=pc.max(summaries["end"]).as_py(),
        **totals,
    )
    metadata.incomplete_events_us = measure_incomplete_period(events, metadata.end)
    metadata.incomplete_orders_us = measure_incomplete_period(orders, metadata.end)
    return Log(
        events.map(normalize_events),
        orders,
        ads,
        tables.get(USERS.name),
        metadata,
        pair_features=tables.get(PAIR_FEATURES.name),
    ).colocate_tables()


def collect_ads(ads: Tables) -> pa.Table:
    if (count := ads.count_rows()) > MAX_ADS:
        raise UserError(f"{ADS.name} has {count:,} ads, over the limit of {MAX_ADS:,}.")
    return ads.to_table().sort_by("ad_id")


def describe_event_types(events: Tables) -> str:
    most_frequent_types = find_most_frequent(count_by_key(events, "event_type"), "event_type", 8)[
        "event_type"
    ]
    return (
        f"Its event words are: {', '.join(map(str, most_frequent_types))}.\n"
        "Map them with --set 'events.display=[WORD]' --set 'events.click=[WORD]'."
    )


def _summarise_events(events: pa.Table, optional_columns: list[str]) -> dict[str, Any]:
    kinds, times = events["kind"].to_numpy(), events["ts"]
    return {
        "events": len(events),
        "displays": int((kinds == DISPLAY).sum()),
        "clicks": int((kinds == CLICK).sum()),
        "start": pc.min(times).as_py(),
        "first_display": pc.min(times.filter(kinds == DISPLAY)).as_py(),
        "end": pc.max(times).as_py(),
        **{name: events[name].null_count < len(events) for name in optional_columns},
    }
