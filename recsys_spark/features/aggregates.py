"""The implementation of each aggregate: its accumulators, and the function that finalizes them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import to_nullable_array
from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY, HOUR, MAX_TIMESTAMP, SECOND
from recsys_spark.definitions.features import (
    CONSTANT_KEY,
    AggregateName,
    Aggregation,
    Feature,
    is_display_input,
)
from recsys_spark.features.facts import UNITS_PER_VALUE
from recsys_spark.features.measures import Accumulator, Measure, States, Statistic
from recsys_spark.ingest.log import LogBlock

# Pseudo-counts that set an overall rate to 1/20 until the log has enough displays.
PSEUDO_EVENT_COUNT, PSEUDO_DISPLAY_COUNT = 1, 20


@dataclass(frozen=True)
class Query:
    """The rows, with `ts`, for which `aggregation` is finalized."""

    aggregation: Aggregation
    log: LogBlock
    rows: pa.Table

    @property
    def times(self) -> Array:
        return np.asarray(self.rows["ts"].to_numpy())

    @property
    def units_per_value(self) -> float:
        return UNITS_PER_VALUE.get(f"{self.aggregation.event}_{self.aggregation.column}", 1)

    def decay_count(self, count: Array) -> Array:
        """Decay `count` from the start of the hour until the time of each row."""
        history = self.aggregation
        if not history.half_life_hours or history.is_hourly:
            return count
        return np.asarray(count * np.exp2(-(self.times % HOUR) / HOUR / history.half_life_hours))


@dataclass(frozen=True)
class Aggregate:
    define_accumulators: Callable[[Aggregation], list[Accumulator]]
    finalize: Callable[..., Any]  # takes a `Query`, and the state of each accumulator


def _define_statistics(history: Aggregation, *statistics: Statistic) -> list[Accumulator]:
    half_life_us = round(history.half_life_hours * HOUR) if history.half_life_hours else None
    return [
        Accumulator(
            Measure(history.event, statistic, history.column, history.where, half_life_us),
            history.keys,
            history.window_us,
            history.is_hourly,
        )
        for statistic in statistics
    ]


def _select_statistics(*statistics: Statistic) -> Callable[[Aggregation], list[Accumulator]]:
    return lambda history: _define_statistics(history, *statistics)


def _define_rate(history: Aggregation) -> list[Accumulator]:
    """Return the counts of events and displays for the keys, and then for all earlier hours."""
    [events] = _define_statistics(history, "count")
    columns = events.measure.condition_columns
    filters_displays = history.event != "display" and all(map(is_display_input, columns))
    where = history.where if filters_displays else None
    counts = [
        events,
        replace(events, measure=replace(events.measure, event="display", where=where)),
    ]
    measures = (replace(item.measure, half_life_us=None) for item in counts)
    return [*counts, *map(partial(Accumulator, keys=(CONSTANT_KEY,), is_hourly=True), measures)]


def _define_share(history: Aggregation) -> list[Accumulator]:
    """A share is of the user's own events if the keys have `user_id` and another column."""
    [events] = _define_statistics(history, "count")
    is_per_user = "user_id" in history.keys and len(history.keys) > 1
    return [events, replace(events, keys=("user_id",) if is_per_user else (CONSTANT_KEY,))]


def _finalize_count_per_day(query: Query, count: Array) -> Array:
    """Unlike a cumulative count, this does not make later users look more active."""
    return np.asarray(count / (np.maximum(query.times - query.log.metadata.start, 0) / DAY + 1))


def _finalize_mean(query: Query, total: Array, count: Array) -> pa.Array:
    return to_nullable_array(count > 0, total / np.maximum(count, 1) / query.units_per_value)


def _finalize_value(_: Query, value: Array) -> pa.Array:
    return to_nullable_array(np.isfinite(value), value)


def _finalize_rate(
    query: Query, count: Array, displays: Array, overall_count: Array, overall_displays: Array
) -> Array:
    """Smooth the rate toward the overall rate, which is rounded to two significant digits.

    Otherwise trees could identify the hour from the rate and overfit the noise of that hour.
    """
    overall_rate = (overall_count + PSEUDO_EVENT_COUNT) / (overall_displays + PSEUDO_DISPLAY_COUNT)
    scale = 10 ** (1 - np.floor(np.log10(overall_rate)))
    prior = np.floor(overall_rate * scale + 0.5 + 1e-9) / scale
    weight = query.log.metadata.features.smoothing_displays
    return np.asarray(
        (query.decay_count(count) + weight * prior) / (query.decay_count(displays) + weight)
    )


def _finalize_share(query: Query, count: Array, total: Array) -> Array:
    """A decayed total below a thousandth of an event counts as that much."""
    return np.asarray(query.decay_count(count) / np.maximum(query.decay_count(total), 1e-3))


def _finalize_seconds_since_last(query: Query, last_time: Array) -> pa.Array:
    return to_nullable_array(last_time > -MAX_TIMESTAMP, (query.times - last_time) / SECOND)


def _finalize_age(query: Query, first_time: Array) -> Array:
    """Return the seconds since the first event, or for an ad since any `start_time`, or 0."""
    if query.aggregation.keys == ("ad_id",):
        ads = query.log.look_up_ads(query.rows, ["start_time"])
        first_time = pc.coalesce(ads["start_time"], pa.array(first_time)).to_numpy()
    return np.asarray(np.maximum(query.times - first_time, 0) / SECOND)


AGGREGATES: dict[AggregateName, Aggregate] = {
    "count": Aggregate(_select_statistics("count"), lambda _, count: count),
    "count_per_day": Aggregate(_select_statistics("count"), _finalize_count_per_day),
    "decayed_count": Aggregate(_select_statistics("count"), Query.decay_count),
    "sum": Aggregate(_select_statistics("sum"), lambda query, total: total / query.units_per_value),
    "mean": Aggregate(_select_statistics("sum", "count"), _finalize_mean),
    "min": Aggregate(_select_statistics("min"), _finalize_value),
    "max": Aggregate(_select_statistics("max"), _finalize_value),
    "last": Aggregate(_select_statistics("last"), _finalize_value),
    "rate": Aggregate(_define_rate, _finalize_rate),
    "share": Aggregate(_define_share, _finalize_share),
    "seconds_since_last": Aggregate(_select_statistics("last_time"), _finalize_seconds_since_last),
    "age": Aggregate(_select_statistics("first_time"), _finalize_age),
}


def list_accumulators(features: Iterable[Feature], scope: str) -> list[Accumulator]:
    """Return the distinct accumulators of `features` that have this `Accumulator.scope`."""
    histories = (feature.aggregation for feature in features if feature.aggregation)
    accumulators = (*AGGREGATES[item.aggregate].define_accumulators(item) for item in histories)
    return list(dict.fromkeys(item for item in accumulators if item.scope == scope))


def finalize_states(history: Aggregation, states: States, log: LogBlock, rows: pa.Table) -> Any:
    aggregate = AGGREGATES[history.aggregate]
    inputs = (states[accumulator] for accumulator in aggregate.define_accumulators(history))
    return aggregate.finalize(Query(history, log, rows), *inputs)
