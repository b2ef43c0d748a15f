"""Per-user totals for an experiment, and for a pre-period of the same duration."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.groups import find_run_starts
from recsys_spark.arrays.tables import (
    factorize_column,
    get_existing_columns,
    is_repeat,
    to_float_array,
    to_local_time,
    to_millionths,
    with_columns,
)
from recsys_spark.columns import DAY, SECOND
from recsys_spark.decisions.experiments.analysis import PRE_PERIOD_PREFIX
from recsys_spark.ingest.log import LogBlock
from recsys_spark.ingest.parsing.values import parse_number, without_blanks


def compute_user_totals(log: LogBlock, start: int, end: int, decimal: str | None) -> pa.Table:
    """Return each user's totals, and `is_active`: whether they have an event in [start, end)."""
    users = pa.table({"user_id": log.user_ids})
    totals, windows = {}, log.metadata.labels
    label_windows = {"clicks": windows.click_window * log.has_column("click")}
    label_windows["dwell_sec"] = windows.click_window * log.has_column("dwell")
    label_windows["orders"] = windows.order_window * (log.orders is None)
    for name, (facts, values) in _get_metric_facts(log, decimal).items():
        as_of_index = AsOfIndex(
            with_columns(facts, {"value": to_millionths(values)}), users, ["user_id"]
        )
        # Pre-period labels must be final by `start`. Otherwise the treatment could affect them.
        pre_period_end = start - label_windows.get(name, 0)
        sums = [
            as_of_index.find_before(timestamp_us).sum("value")
            for timestamp_us in (pre_period_end - (end - start), pre_period_end, start, end)
        ]
        totals[PRE_PERIOD_PREFIX + name], _, totals[name] = np.diff(sums, axis=0) / 1e6
    is_active = totals.pop("events") > 0
    del totals[PRE_PERIOD_PREFIX + "events"]
    return with_columns(users, totals | {"is_active": is_active})


def find_unreadable_amounts(lines: pa.Table, decimal: str | None) -> list[str]:
    amounts = without_blanks(lines["amount"].cast(pa.string()).combine_chunks(), False)
    return list(
        amounts.filter(parse_number(amounts, decimal).is_null()).drop_null()[:1].to_pylist()
    )


def _get_metric_facts(log: LogBlock, decimal: str | None) -> dict[str, tuple[pa.Table, np.ndarray]]:
    """Return the rows and the per-row values of each metric.

    A label column counts at the time of its display. Otherwise the last labels of the pre-period
    would fall in the experiment.
    """
    displays = log.displays

    def with_unit_values(rows: pa.Table) -> tuple[pa.Table, np.ndarray]:
        return rows, np.ones(len(rows))

    def read_label(name: str) -> tuple[pa.Table, np.ndarray]:
        return displays, np.nan_to_num(to_float_array(displays[name]))

    facts = {"events": with_unit_values(log.events), "displays": with_unit_values(displays)}
    facts["clicks"] = (
        read_label("click") if log.has_column("click") else with_unit_values(log.attributed_clicks)
    )
    if log.orders is not None:
        # A date-only order is stored at the end of its day, which can be after the end of the log.
        # Move it to the start of that day.
        times = log.orders["ts"].to_numpy()
        is_date = to_local_time(times + 1, log.metadata.timezone) % DAY == 0
        log = replace(log, orders=with_columns(log.orders, {"ts": times - is_date * (DAY - 1)}))
        assert log.orders is not None
        facts["orders"] = with_unit_values(
            log.orders.filter(~is_repeat(log.orders, ["user_id", "order_id"]))
        )
        if get_existing_columns(log.orders, "amount"):
            amounts = without_blanks(log.orders["amount"].cast(pa.string()).combine_chunks(), False)
            facts["revenue"] = (
                log.orders,
                np.nan_to_num(to_float_array(parse_number(amounts, decimal))),
            )
    elif log.has_column("order"):
        facts["orders"] = read_label("order")
    facts["dwell_sec"] = (
        read_label("dwell") if log.has_column("dwell") else _compute_session_seconds(log)
    )
    return facts


def _compute_session_seconds(log: LogBlock) -> tuple[pa.Table, np.ndarray]:
    """Return the events and the seconds since the user's previous event in the session, or 0."""
    times = log.events["ts"].to_numpy()
    gaps = np.diff(times, prepend=times[:1])
    is_same_session = ~find_run_starts(factorize_column(log.events["user_id"])[1]) & (
        gaps <= log.metadata.labels.session_gap
    )
    return log.events, gaps * is_same_session / SECOND
