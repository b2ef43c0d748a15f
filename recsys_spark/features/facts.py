"""Fact tables for history features. The `ts` of a fact is the time when it became known.

`event_ts` is the time of the event itself, at which its attributes are looked up. A table has
`is_<event>` for each of its event types. `<event>_<column>` is a built-in value column in fixed
point, because integer sums do not depend on the row order.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    get_columns,
    get_existing_columns,
    to_float_array,
    to_millionths,
    with_columns,
    without_anonymous,
)
from recsys_spark.columns import ACTIVITY, DISPLAY, SECOND
from recsys_spark.definitions.features import ORDER_ITEMS, PAIR_EVENT
from recsys_spark.features.arrivals import find_known_displays, select_displays_with_activity
from recsys_spark.ingest.log import LogBlock
from recsys_spark.ingest.ordering import sort_by_key_and_time
from recsys_spark.labels.events import EVENT_COLUMN_PREFIX, select_events

COUNTS = ("display_count", "click_count")
UNITS_PER_VALUE = {"dwell_seconds": 1e3, "dwell_log_seconds": 1e6, f"order_{ORDER_ITEMS}": 1e6}


@dataclass(frozen=True)
class FactSource:
    """Identifies a fact table. Displays and clicks share the table of the event "display"."""

    event: str
    reads_outcomes: bool = False

    def get_facts(self, log: LogBlock) -> pa.Table:
        match self.event:
            case "display":
                return get_ad_events(log, self.reads_outcomes)
            case "dwell":
                return _get_dwell_facts(log)
            case "order":
                return _get_order_facts(log)
        events: pa.Table = (
            log.pair_features if self.event == PAIR_EVENT else select_events(log, self.event)
        )
        return with_columns(
            _with_known_times(events), {f"is_{self.event}": np.ones(len(events), bool)}
        )


def _with_known_times(events: pa.Table, delays_us: Any = 0) -> pa.Table:
    """An event is known `delays_us` after its time, but not before its `received_time`."""
    known_times = events["ts"].to_numpy() + delays_us
    if "received_time" in events.column_names:
        known_times = np.maximum(known_times, events["received_time"].to_numpy())
    return with_columns(events, {"ts": known_times, "event_ts": events["ts"]})


def get_ad_events(log: LogBlock, reads_outcomes: bool = False) -> pa.Table:
    """Return the displays, in the order of `log.displays`, and the clicks.

    A `click` flag becomes a click event at the end of its click window. A display within a click
    outcome gap has `display_count` = 0, so that it does not lower any CTR.

    Any further column of a row with flags may be an outcome as well. With `reads_outcomes`, such
    a row is known only when the windows of all its flags have closed.
    """
    kinds = log.events["kind"].to_numpy()
    input_names = [*log.context, *get_existing_columns(log.events, "position")]
    declared_names = [n for n in log.events.column_names if n.startswith(EVENT_COLUMN_PREFIX)]
    if not log.metadata.declarations.features:  # no default feature needs the numeric inputs
        input_names = log.categorical_context
    column_names = ["user_id", "ad_id", "ts", *input_names, *declared_names]
    column_names += get_existing_columns(log.events, "received_time")
    events = log.events.select(column_names).filter(kinds != ACTIVITY)
    is_display = kinds[kinds != ACTIVITY] == DISPLAY
    times, settings = events["ts"].to_numpy(), log.metadata.labels
    delays: Any = 0
    if log.has_column("click"):
        clicks = events.filter(log.displays["click"].to_numpy() == 1)
        events = pa.concat_tables([events, clicks]).combine_chunks()
        times, is_display = events["ts"].to_numpy(), np.arange(len(events)) < len(is_display)
        delays = ~is_display * settings.click_window
        if reads_outcomes:
            delays = max(settings.click_window, settings.order_window * log.has_column("order"))
    elif input_names or declared_names:
        # Click rows rarely repeat the context columns, so a click inherits them from its display.
        display_indices = is_display.cumsum() - 1
        display_indices[~is_display] = find_known_displays(log).fill_null(-1).to_numpy()
        inherited = log.displays.select([*input_names, *declared_names]).take(
            pa.array(display_indices, mask=display_indices < 0)
        )
        own_values = {name: pc.coalesce(events[name], inherited[name]) for name in declared_names}
        events = with_columns(events, get_columns(inherited) | own_values)
    is_counted = is_display & ~log.metadata.overlaps_gap("click", times, times)
    counts = {
        "display_count": is_counted.astype(np.int8),
        "click_count": (~is_display).astype(np.int8),
    }
    return with_columns(
        _with_known_times(events, delays),
        {"is_display": is_display, "is_click": ~is_display} | counts,
    )


def _get_dwell_facts(log: LogBlock) -> pa.Table:
    """Return one fact per known dwell time."""
    settings = log.metadata.labels
    if log.has_column("dwell"):
        displays = log.displays.filter(log.displays["dwell"].is_valid())
        dwell_seconds, known_times = (
            displays["dwell"].to_numpy(),
            _with_known_times(displays, settings.click_window)["ts"],
        )
    else:
        displays = without_anonymous(select_displays_with_activity(log))
        active_until = displays["active_until"].to_numpy()
        dwell_seconds, known_times = (
            (active_until - displays["ts"].to_numpy()) / SECOND,
            displays["last_arrival"].to_numpy() + settings.session_gap,
        )
    facts = {
        "ts": known_times,
        "is_dwell": np.ones(len(displays), bool),
        "dwell_seconds": to_millionths(dwell_seconds / 1000),
        "dwell_log_seconds": to_millionths(np.log1p(dwell_seconds)),
    }
    return with_columns(displays.select(["user_id", "ad_id"]), facts)


def _get_order_facts(log: LogBlock) -> pa.Table:
    """Return one row per order line. An `order` flag is an order at the end of its window."""
    lines = select_events(log, "order")
    lines = _with_known_times(lines, log.metadata.labels.order_window * (log.orders is None))
    if log.orders is None:
        lines = with_columns(lines, {"order_id": np.arange(len(lines))})
    elif "received_time" in lines.column_names:  # an order counts at its first known line
        lines = sort_by_key_and_time(lines)
    item_counts = np.ones(len(lines))
    if "quantity" in lines.column_names:
        item_counts = np.nan_to_num(to_float_array(lines["quantity"]), nan=1)
    facts = {
        "is_order": np.ones(len(lines), bool),
        f"order_{ORDER_ITEMS}": to_millionths(item_counts),
    }
    return with_columns(lines, facts)
