"""Sessions and click attribution as they were known at the time, in a log with `received_time`.

Labels use those of the event times. Features must not, because a late event would change the value
of an earlier display.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.tables import (
    Columns,
    compute_group_codes,
    get_existing_columns,
    with_columns,
)
from recsys_spark.columns import MAX_TIMESTAMP, SECOND
from recsys_spark.ingest.log import LogBlock
from recsys_spark.ingest.ordering import sort_by_key_and_time
from recsys_spark.labels.sessions import with_sessions


def with_arrival_sessions(log: LogBlock, until_us: int = MAX_TIMESTAMP) -> LogBlock:
    """Return the events received before `until_us`, in the sessions of their arrival times.

    `ts` becomes the arrival time, and `event_ts` keeps the event time.
    """
    if not log.has_column("received_time"):
        return with_sessions(log)
    events = log.events.filter(pc.field("received_time") < until_us)
    return _recompute_sessions(
        log, events, {"ts": events["received_time"], "event_ts": events["ts"]}
    )


def compute_known_session_features(log: LogBlock) -> Columns:
    """Return the session features of `log.displays`, from the events received before each."""
    displays, events = log.displays, with_arrival_sessions(log).events
    keys, times = get_existing_columns(events, "user_id", "session_id"), displays["ts"].to_numpy()
    window = AsOfIndex(events, displays, keys).find_before(times)
    latest = events.select(["ts", "session_start"]).take(window.last)
    is_continued = latest["ts"].fill_null(0).to_numpy() >= times - log.metadata.labels.session_gap
    if "session_id" in keys:
        is_continued |= np.asarray(
            pc.and_(displays["session_id"].is_valid(), latest["ts"].is_valid())
        )
    start_times = np.where(is_continued, latest["session_start"].fill_null(0).to_numpy(), times)
    return {
        "session_event_index": (window.stops - window.since(start_times).starts).astype(np.int32),
        "session_elapsed_sec": (times - start_times) / SECOND,
    }


def select_displays_with_activity(log: LogBlock) -> pa.Table:
    """Return the displays with `active_until`, and `last_arrival` of the events that decide it.

    Only events that arrived without an inactivity gap between them extend a display's activity.
    """
    if not log.has_column("received_time"):
        displays = with_sessions(log).displays
        return with_columns(displays, {"last_arrival": displays["active_until"]})
    events = with_arrival_sessions(log).events
    run_keys = get_existing_columns(events, "session_id", "active_until")
    columns = {
        "ts": events["event_ts"],
        "last_arrival": events["active_until"],
        "session_id": compute_group_codes(run_keys, events),
    }
    return _recompute_sessions(log, events, columns).displays


def find_known_displays(log: LogBlock) -> pa.Array:
    """Return, for each of `log.clicks`, the index of its display among those received by then."""
    clicks, displays = log.clicks, log.displays
    if not log.has_column("received_time"):
        return clicks["display"]
    index = AsOfIndex(displays, clicks, ["user_id", "ad_id"])
    window = index.find_before(clicks["ts"].to_numpy() + 1)
    display_arrivals = displays["received_time"].to_numpy()[index.order]
    click_arrivals, stops = clicks["received_time"].to_numpy(), window.stops.copy()
    pending = np.arange(len(clicks))
    while len(pending := pending[stops[pending] > window.starts[pending]]):
        pending = pending[display_arrivals[stops[pending] - 1] > click_arrivals[pending]]
        stops[pending] -= 1
    return replace(window, stops=stops).last


def _recompute_sessions(log: LogBlock, events: pa.Table, columns: Columns) -> LogBlock:
    events = with_columns(
        events.drop_columns(get_existing_columns(events, "active_until")), columns
    )
    return with_sessions(replace(log, events=sort_by_key_and_time(events)))
