"""Computes the declared labels of each display."""

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.tables import (
    Columns,
    is_anonymous,
    to_float_array,
    to_nullable_array,
)
from recsys_spark.arrays.types import Array
from recsys_spark.columns import SECOND
from recsys_spark.definitions.targets import LABEL_NAMES, Label, define_labels
from recsys_spark.ingest.log import LogBlock
from recsys_spark.labels.events import find_column, select_events, with_key_columns


def compute_label_close_times(log: LogBlock) -> dict[str, Array]:
    """Return, per label, the time at which the attribution window of each display closes."""
    settings, displays = log.metadata.labels, log.displays
    return {
        label.name: displays["session_end"].to_numpy() + settings.session_gap
        if label.event == "dwell" and not log.has_column("dwell")
        else displays["ts"].to_numpy() + label.window_us
        for label in define_labels(settings, log.metadata.declarations)
    }


def compute_labels(log: LogBlock) -> Columns:
    """Return the label columns for `log.displays`.

    A label is null while its window is open, even if it is already positive, because keeping only
    the positives would inflate the rate. It is also null if its window overlaps an outcome gap, a
    period in which the input lacks that outcome.
    """
    close_times = compute_label_close_times(log)
    labels = define_labels(log.metadata.labels, log.metadata.declarations)
    return {label.name: compute_label(log, label, close_times[label.name]) for label in labels}


def compute_label(log: LogBlock, label: Label, close_times: Array) -> pa.Array:
    if label.event == "dwell":
        return _compute_dwell_label(log, close_times)
    # An outcome that is recorded on the display's own row has no attribution window.
    is_built_in = label.name in LABEL_NAMES
    if label.event in ("click", "order") and log.has_column(label.event):
        if is_built_in or label.match == "ad":
            return _read_flag_label(log, label)
    elif label.event == "click" and label.match == "ad":
        return _compute_click_label(log, label, close_times)
    elif label.event == "order" and log.orders is None:
        return pa.nulls(len(log.displays), pa.float64() if label.column else pa.int32())
    return _compute_event_label(log, label, close_times)


def _is_window_complete(log: LogBlock, outcome: str, close_times: Array) -> Array:
    has_gap = log.metadata.overlaps_gap(outcome, log.displays["ts"].to_numpy(), close_times)
    return np.asarray((close_times <= log.metadata.get_complete_end(outcome)) & ~has_gap)


def _read_values(log: LogBlock, label: Label, events: pa.Table) -> Array:
    """Return what each of `events` adds to the label. A missing value adds nothing."""
    if not label.column:
        return np.ones(len(events), np.int32)
    return np.nan_to_num(to_float_array(find_column(log, events, label.column)))


def _to_label(label: Label, is_known: Array, totals: Array) -> pa.Array:
    return to_nullable_array(is_known, totals if label.column else (totals > 0).astype(np.int32))


def _read_flag_label(log: LogBlock, label: Label) -> pa.Array:
    times, flags = log.displays["ts"].to_numpy(), log.displays[label.event].to_numpy()
    is_known = ~log.metadata.overlaps_gap(label.event, times, times)
    return _to_label(label, is_known, flags * _read_values(log, label, log.displays))


def _compute_click_label(log: LogBlock, label: Label, close_times: Array) -> pa.Array:
    clicks = log.select_attributed_clicks(label.window_us)
    totals = np.bincount(
        clicks["display"].to_numpy(), _read_values(log, label, clicks), len(log.displays)
    )
    return _to_label(label, _is_window_complete(log, "click", close_times), totals * 1.0)


def _compute_event_label(log: LogBlock, label: Label, close_times: Array) -> pa.Array:
    """An event counts for every display of its user, and ad or product, that it follows in time."""
    keys = list(dict.fromkeys(["user_id", f"{label.match}_id"]))
    events, displays = (
        with_key_columns(log, rows, keys)
        for rows in (select_events(log, label.event), log.displays)
    )
    is_known = _is_window_complete(log, label.event, close_times)
    is_known &= ~is_anonymous(displays["user_id"]) & np.asarray(displays[keys[-1]].is_valid())
    window = AsOfIndex(events, displays, keys).find_before(close_times + 1)
    window, values = window.since(displays["ts"].to_numpy()), _read_values(log, label, events)
    totals = window.reduce(values, np.add, 0) if label.column else window.stops - window.starts
    return _to_label(label, is_known, totals)


def _compute_dwell_label(log: LogBlock, close_times: Array) -> pa.Array:
    """Click events extend a session, so they must be known. An anonymous user has no session."""
    displays = log.displays
    if log.has_column("dwell"):
        return displays["dwell"]
    is_known = (close_times <= log.metadata.get_complete_end("dwell")) & ~is_anonymous(
        displays["user_id"]
    )
    if not log.has_column("click"):
        is_known &= _is_window_complete(log, "click", close_times)
    seconds = (displays["session_end"].to_numpy() - displays["ts"].to_numpy()) / SECOND
    return to_nullable_array(is_known, seconds)
