"""Groups events into sessions, and computes each event's index within its session."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.groups import find_run_bounds, find_run_starts
from recsys_spark.arrays.tables import (
    argsort_by_keys,
    compute_group_codes,
    get_existing_columns,
    with_columns,
)
from recsys_spark.columns import SECOND
from recsys_spark.ingest.log import LogBlock


def get_session_key(rows: pa.Table) -> list[str]:
    return get_existing_columns(rows, "user_id", "session_id", "session_start")


def with_sessions(log: LogBlock) -> LogBlock:
    """Add `session_start`, `session_end`, the two session features and `active_until` to events.

    `active_until` is the time of the last event before the next inactivity gap longer than
    `session_gap`. It equals `session_end`, except in a session with a `session_id` that resumes
    after such a gap. History features use it, because the resumption was not known at that time.
    """
    if log.has_column("active_until"):
        return log
    events = log.events
    group_codes = compute_group_codes(get_existing_columns(events, "user_id", "session_id"), events)
    sort_order = argsort_by_keys(group_codes)
    group_codes, ts = group_codes[sort_order], events["ts"].to_numpy()[sort_order]
    is_activity_start = find_run_starts(group_codes)
    is_activity_start[1:] |= np.diff(ts) > log.metadata.labels.session_gap
    is_session_start = is_activity_start
    # Events with a null `session_id` form separate sessions, split by `session_gap`.
    if log.has_column("session_id"):
        is_session_start = np.where(
            events["session_id"].is_null().to_numpy()[sort_order],
            is_activity_start,
            find_run_starts(group_codes),
        )
    first_indices, last_indices = find_run_bounds(is_session_start)
    session_columns = {
        "session_start": ts[first_indices],
        "session_end": ts[last_indices],
        "session_event_index": (
            find_run_bounds(is_session_start | find_run_starts(ts))[0] - first_indices
        ).astype(np.int32),
        "session_elapsed_sec": (ts - ts[first_indices]) / SECOND,
        "active_until": ts[find_run_bounds(is_activity_start)[1]],
    }
    inverse_order = np.empty_like(sort_order)
    inverse_order[sort_order] = np.arange(len(sort_order))
    return replace(
        log,
        events=with_columns(
            events, {name: values[inverse_order] for name, values in session_columns.items()}
        ),
    )
