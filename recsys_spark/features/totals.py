"""Hourly totals over all events, for overall rates and shares. The driver has one row per hour."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recsys_spark.definitions.features import CONSTANT_KEY, Feature
from recsys_spark.features.aggregates import list_accumulators
from recsys_spark.features.measures import States, accumulate_earlier_hours, floor_to_hour
from recsys_spark.features.shared_history import compute_hourly_states
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.labels.events import with_key_columns
from recsys_spark.spark.aggregation import sum_by_key

KEYS = (CONSTANT_KEY,)


def with_hourly_totals(log: Log, features: Sequence[Feature]) -> Log:
    """Return `log` with the `hourly_totals` that `features` need."""
    measures = list(dict.fromkeys(item.measure for item in list_accumulators(features, "total")))
    stored_names = log.hourly_totals.column_names if log.hourly_totals is not None else []
    if all(measure.name in stored_names for measure in measures):
        return log
    hourly = log.map(lambda block: compute_hourly_states(block, KEYS, measures))
    totals = sum_by_key(hourly, [*KEYS, "ts"]).toArrow()
    return replace(log, hourly_totals=totals.sort_by("ts"))


def compute_total_states(log: LogBlock, rows: pa.Table, features: Sequence[Feature]) -> States:
    if not (accumulators := list_accumulators(features, "total")):
        return {}
    hour_starts, indices = np.unique(floor_to_hour(rows["ts"].to_numpy()), return_inverse=True)
    hours = with_key_columns(log, pa.table({"ts": hour_starts}), KEYS)
    states = accumulate_earlier_hours(log.hourly_totals, hours, KEYS, accumulators)
    return {item: state[indices] for item, state in states.items()}
