"""The mergeable state of history features, and its accumulation over the facts of one block.

The state of an accumulator is one number per key. States of disjoint sets of events merge by sum,
minimum or maximum, so blocks, hours and days can be accumulated separately.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.as_of_index import AsOfIndex, AsOfWindow
from recsys_spark.arrays.tables import decode_text_columns, is_repeat, to_float_array
from recsys_spark.arrays.types import Array
from recsys_spark.columns import HOUR, MAX_TIMESTAMP
from recsys_spark.definitions.conditions import (
    erase_null_type,
    evaluate_condition,
    list_column_paths,
)
from recsys_spark.definitions.features import (
    CONSTANT_KEY,
    PAIR_EVENT,
    is_ad_column,
    is_display_input,
)
from recsys_spark.features.facts import UNITS_PER_VALUE, FactSource
from recsys_spark.ingest.log import LogBlock
from recsys_spark.labels.events import find_column, with_key_columns

type Keys = tuple[str, ...]
type Merge = Literal["sum", "min", "max"]
type States = Mapping[Accumulator, Array]
type Statistic = Literal["count", "sum", "min", "max", "last", "first_time", "last_time"]

MERGE_BY_STATISTIC: dict[Statistic, Merge] = {
    "min": "min",
    "max": "max",
    "first_time": "min",
    "last_time": "max",
}
EMPTY_STATE_BY_STATISTIC: dict[Statistic, float] = {
    "min": math.inf,
    "max": -math.inf,
    "last": -math.inf,
    "first_time": MAX_TIMESTAMP,
    "last_time": -MAX_TIMESTAMP,
}
UFUNC_BY_MERGE: dict[Merge, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
# Decayed weights are multiples of this, so that their sums do not depend on the row order.
WEIGHT_QUANTUM = 2.0**-30


@dataclass(frozen=True)
class Measure:
    """A statistic of the events that meet `where` and have a value in `column`.

    The state of a count with `half_life_us` is its value at the start of the row's hour.
    """

    event: str
    statistic: Statistic
    column: str | None = None
    where: str | None = None
    half_life_us: int | None = None

    @cached_property
    def name(self) -> str:
        return f"measure_{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"

    @property
    def merge(self) -> Merge:
        return MERGE_BY_STATISTIC.get(self.statistic, "sum")

    @property
    def empty_state(self) -> float:
        return EMPTY_STATE_BY_STATISTIC.get(self.statistic, 0)

    @property
    def condition_columns(self) -> list[str]:
        return [path[0] for path in list_column_paths(self.where)] if self.where else []

    @property
    def fixed_point_column(self) -> str | None:
        name = f"{self.event}_{self.column}"
        return name if name in UNITS_PER_VALUE and self.statistic in ("count", "sum") else None

    @property
    def source(self) -> FactSource:
        columns = filter(None, [self.column, *self.condition_columns])
        reads_outcomes = not all(map(is_display_input, columns))
        is_ad_event = self.event in ("display", "click")
        return FactSource("display", reads_outcomes) if is_ad_event else FactSource(self.event)

    def compute_fact_states(
        self, log: LogBlock, facts: pa.Table, keys: Keys, reference_times: Array | None = None
    ) -> Array:
        """Return the state of each single fact. A decayed one is as of `reference_times`."""
        is_selected, times = np.asarray(facts[f"is_{self.event}"]), facts["ts"].to_numpy()
        for key in filter(is_ad_column, keys):  # ads without a category are no category
            if facts[key].null_count:
                is_selected = is_selected & np.asarray(facts[key].is_valid())
        if self.where:
            columns = {
                name: erase_null_type(find_column(log, facts, name))
                for name in self.condition_columns
            }
            rows = decode_text_columns(pa.table(columns or {"ts": times}))
            is_selected = is_selected & evaluate_condition(self.where, rows)
        values = times
        if name := self.fixed_point_column:
            values = facts[name].to_numpy()
        elif self.column:
            values = to_float_array(find_column(log, facts, self.column))
            if self.event == PAIR_EVENT:  # an empty version replaces the earlier one with null
                values = np.nan_to_num(values, nan=math.inf)
            is_selected = is_selected & ~np.isnan(values)
        if self.statistic != "count":
            if self.statistic == "last_time" and self.event == "order":
                is_selected = _select_first_lines(facts, keys, is_selected)
            return np.where(is_selected, values, self.empty_state)
        if self.event == "order" and (not self.column or self.fixed_point_column):
            is_selected = _select_first_lines(facts, keys, is_selected)
        elif self.event == "display":
            is_selected = is_selected & (facts["display_count"].to_numpy() == 1)
        if not self.half_life_us or reference_times is None:
            return is_selected.astype(np.int8)
        weights = np.exp2(np.minimum(times - reference_times, HOUR) / self.half_life_us)
        return np.asarray(is_selected * np.rint(weights / WEIGHT_QUANTUM) * WEIGHT_QUANTUM)

    def accumulate(self, window: AsOfWindow, states: Array, hour_starts: Array | None) -> Array:
        """Return the merged `states` of each window. They decay from `ts` until `hour_starts`."""
        if self.half_life_us and hour_starts is not None:
            return window.sum_decayed(states, self.half_life_us, hour_starts)
        if self.statistic in ("last", "first_time", "last_time"):
            return window.find_value(states, self.statistic != "first_time", self.empty_state)
        if states.dtype.kind == "i":
            return window.sum_integers(states)
        return window.reduce(states, UFUNC_BY_MERGE[self.merge], self.empty_state)


def _select_first_lines(lines: pa.Table, keys: Keys, is_selected: Array) -> Array:
    """Count an order once per key, at the first of its selected lines."""
    is_first = is_selected.copy()
    order_keys = list(dict.fromkeys(["user_id", "order_id", *keys]))
    is_first[is_selected] = ~is_repeat(lines.select(order_keys).filter(is_selected), order_keys)
    return is_first


@dataclass(frozen=True)
class Accumulator:
    """A measure over the window of an `Aggregation`. Several features can share one."""

    measure: Measure
    keys: Keys
    window_us: int | None = None
    is_hourly: bool = False

    @property
    def scope(self) -> Literal["user", "shared", "total"]:
        """Whether it needs one user's events, those of other users, or the hourly totals."""
        if "user_id" in self.keys:
            return "user"
        return "total" if self.keys == (CONSTANT_KEY,) and self.is_hourly else "shared"

    def limit_window(self, window: AsOfWindow, times: Array) -> AsOfWindow:
        """Return the part of `window` that is within `window_us` of `times`."""
        if not self.window_us:
            return window
        if self.scope == "user" and not self.is_hourly:
            return window.since(times - self.window_us)
        # A window that is no multiple of an hour grows to the next one.
        return window.since(floor_to_hour(floor_to_hour(times) - self.window_us))


def floor_to_hour(times: Array) -> Array:
    return np.asarray(times - times % HOUR)


def compute_states(
    log: LogBlock, rows: pa.Table, accumulators: Iterable[Accumulator], hour_start: int = 0
) -> States:
    """Accumulate the facts of `log` that precede each row's `ts`.

    `hour_start` is the hour of all `rows`, if given. The states of several blocks then merge
    without a rounding error.
    """
    times = rows["ts"].to_numpy()
    hour_starts, get_facts = floor_to_hour(times), cache(lambda source: source.get_facts(log))

    @cache
    def find_window(source: FactSource, keys: Keys, is_hourly: bool) -> AsOfWindow:
        tables = (with_key_columns(log, table, keys) for table in (get_facts(source), rows))
        index = AsOfIndex(next(tables), next(tables), keys)
        return index.find_before(hour_starts if is_hourly else times)

    states = {}
    for item in accumulators:
        window = item.limit_window(
            find_window(item.measure.source, item.keys, item.is_hourly), times
        )
        fact_states = item.measure.compute_fact_states(
            log, window.index.facts, item.keys, np.array(hour_start) if hour_start else None
        )
        states[item] = item.measure.accumulate(
            window, fact_states, None if hour_start else hour_starts
        )
    return states


def accumulate_earlier_hours(
    hourly: pa.Table, rows: pa.Table, keys: Keys, accumulators: Iterable[Accumulator]
) -> States:
    """Accumulate the hours before each of `rows`. In both tables, `ts` is the start of an hour."""
    times = rows["ts"].to_numpy()
    window = AsOfIndex(hourly, rows, keys).find_before(times)
    return {
        item: item.measure.accumulate(
            item.limit_window(window, times),
            read_state(hourly, item.measure.name, item.measure),
            times,
        )
        for item in accumulators
    }


def read_state(rows: pa.Table, name: str, measure: Measure) -> Array:
    """Return the column `name`. A null is the state of no events."""
    return np.asarray(rows[name].fill_null(measure.empty_state).to_numpy())
