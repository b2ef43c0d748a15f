"""Finds outcome gaps: periods that have displays but, improbably, no click or no order.

An export that starts late, ends early or lacks a file would otherwise produce labels of 0 there.
"""

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.groups import find_run_starts
from recsys_spark.arrays.tables import factorize_column, sum_by
from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY, HOUR, MAX_TIMESTAMP
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.spark.aggregation import sum_by_key

# A period is a gap if its log probability is below this, with outcomes uniform over displays.
MAX_LOG_PROBABILITY = -20
# A shorter interval between two outcomes can be a night. At either end of the log, a gap has no
# minimum length.
MIN_INNER_GAP = {"click": 6 * HOUR, "order": 23 * HOUR}
# Orders that have only a date, or come in a daily batch, are a day apart.
MIN_INNER_GAP_OF_DAILY_ORDERS = 36 * HOUR
WEEK = 7 * DAY


def find_outcome_gaps(log: Log) -> dict[str, list[tuple[int, int]]]:
    """Return the open intervals without each outcome. The driver collects three rows per hour."""
    hourly_counts = sum_by_key(
        log.map(_count_by_hour), ["series", "hour"], ["first", "negated_last"]
    ).toArrow()
    hourly_counts = hourly_counts.sort_by("hour")
    displays, clicks, orders = (
        hourly_counts.filter(hourly_counts["series"].to_numpy() == series) for series in range(3)
    )
    gaps = {
        outcome: _find_gaps(displays, outcomes, outcome)
        for outcome, outcomes in (("click", clicks), ("order", orders))
    }
    return {outcome: intervals for outcome, intervals in gaps.items() if intervals}


def _count_by_hour(log: LogBlock) -> pa.Table:
    def get_flagged_times(flag: str) -> Array:
        return np.asarray(display_times[log.displays[flag].to_numpy() == 1])

    display_times = log.displays["ts"].to_numpy()
    click_times = log.events["ts"].to_numpy()[log.is_click]
    order_times = get_flagged_times("order") if log.has_column("order") else display_times[:0]
    if log.orders is not None and not log.has_column("order"):
        line_times = log.orders["ts"].to_numpy()
        order_times = line_times[
            find_run_starts(factorize_column(log.orders["user_id"])[1], line_times)
        ]
    times = np.concatenate([display_times, click_times, order_times])
    rows = {
        "series": np.repeat(
            np.arange(3, dtype=np.int8), list(map(len, (display_times, click_times, order_times)))
        ),
        "hour": times // HOUR,
        "count": np.ones(len(times), np.int8),
        "first": times,
        "negated_last": -times,
    }
    return sum_by(pa.table(rows), ["series", "hour"], ["first", "negated_last"])


def _find_gaps(displays: pa.Table, outcomes: pa.Table, outcome: str) -> list[tuple[int, int]]:
    display_hours, outcome_hours = displays["hour"].to_numpy(), outcomes["hour"].to_numpy()
    is_in_log = (outcome_hours >= display_hours[0]) & (outcome_hours <= display_hours[-1] + 24)
    outcome_count = outcomes["count"].to_numpy()[is_in_log].sum()
    if not outcome_count:
        return []
    # Gap i precedes the i-th hour with an outcome. Only hours without an outcome count toward it.
    starts = np.append(-MAX_TIMESTAMP, -outcomes["negated_last"].to_numpy())
    ends = np.append(outcomes["first"].to_numpy(), MAX_TIMESTAMP)
    counts = displays["count"].to_numpy()
    display_counts = np.bincount(
        np.searchsorted(outcome_hours, display_hours),
        counts * ~np.isin(display_hours, outcome_hours),
        len(starts),
    )
    fractions = np.minimum(display_counts / counts.sum(), 1 - 1e-9)
    is_gap = outcome_count * np.log1p(-fractions) < MAX_LOG_PROBABILITY

    is_daily = outcome == "order" and len(np.unique(outcome_hours % 24)) <= 2
    min_length = MIN_INNER_GAP_OF_DAILY_ORDERS if is_daily else MIN_INNER_GAP[outcome]
    is_gap[1:-1] &= ends[1:-1] - starts[1:-1] >= min_length
    if is_daily:  # the first day's orders follow its displays by up to a day
        is_gap[0] &= ends[0] - display_hours[0] * HOUR >= min_length
    # A gap that recurs one week earlier or later is a weekend closure, not missing data.
    if outcome == "order":
        inner_indices = np.flatnonzero(is_gap[1:-1]) + 1
        is_weekly = [
            np.abs(np.abs(times[inner_indices][:, None] - times[inner_indices]) - WEEK) < 12 * HOUR
            for times in (starts, ends)
        ]
        is_gap[inner_indices] &= ~(is_weekly[0] & is_weekly[1]).any(axis=1)
    return list(zip(starts[is_gap].tolist(), ends[is_gap].tolist(), strict=True))
