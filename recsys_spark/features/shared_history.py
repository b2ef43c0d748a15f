"""The states of accumulators over all users' events, for example per ad.

One ad can account for most displays, so single events are never partitioned by their key alone. A
state is that of the earlier hours, merged with a running state within the event's hour.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.tables import (
    Columns,
    aggregate_by,
    get_columns,
    is_repeat,
    look_up,
    to_nullable_array,
    with_columns,
)
from recsys_spark.columns import HOUR
from recsys_spark.features.facts import FactSource
from recsys_spark.features.measures import (
    UFUNC_BY_MERGE,
    Accumulator,
    Keys,
    Measure,
    States,
    accumulate_earlier_hours,
    compute_states,
    floor_to_hour,
    read_state,
)
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.labels.events import with_key_columns
from recsys_spark.spark.aggregation import aggregate_by_key
from recsys_spark.spark.blocks import Blocks, Tables, return_to_blocks, with_block_index
from recsys_spark.spark.kernels import get_arrow_schema, read_chunks

DISPLAY_SOURCE = FactSource("display")


def with_display_states(
    log: Log, accumulators: Sequence[Accumulator]
) -> Blocks[tuple[LogBlock, States]]:
    """Pair each block with the states strictly before each of its displays."""
    blocks: Blocks[tuple[LogBlock, States]] = log.map(lambda block: (block, {}))
    for keys, group in group_by_keys(accumulators).items():
        states = compute_display_states(log, keys, group)
        if states.block_count > 1:
            states = return_to_blocks(states.kernel, states.empty.schema, states.block_count)
        blocks = blocks.zip(states).map(
            partial(_add_states, accumulators=group, count_rows=lambda block: len(block.displays))
        )
    return blocks


def with_states_at(
    rows: Blocks[tuple[LogBlock, pa.Table]],
    log: Log,
    timestamp_us: int,
    accumulators: Sequence[Accumulator],
) -> Blocks[tuple[tuple[LogBlock, pa.Table], States]]:
    """Pair each block of `rows` with the states of its keys at `timestamp_us`."""
    blocks: Blocks[tuple[tuple[LogBlock, pa.Table], States]] = rows.map(lambda block: (block, {}))
    for keys, group in group_by_keys(accumulators).items():
        queries = with_block_index(rows.map(partial(_select_row_keys, keys=keys))).to_dataframe()
        joined = queries.join(compute_states_at(log, timestamp_us, keys, group), list(keys))
        joined = joined.drop(*keys)
        states = return_to_blocks(read_chunks(joined), get_arrow_schema(joined), rows.block_count)
        blocks = blocks.zip(states).map(
            partial(_add_states, accumulators=group, count_rows=lambda block: len(block[1]))
        )
    return blocks


def compute_display_states(log: Log, keys: Keys, accumulators: Sequence[Accumulator]) -> Tables:
    """Return `block`, `row` and a `state_<index>` per accumulator, for each display with a key."""
    measures = list(dict.fromkeys(item.measure for item in accumulators))
    exact_measures = list(
        dict.fromkeys(item.measure for item in accumulators if not item.is_hourly)
    )
    hour_keys = [*keys, "hour"]

    def accumulate_hours(partial_states: pa.Table) -> pa.Table:
        hourly = _merge_hours(partial_states, keys, measures)
        states = accumulate_earlier_hours(hourly, hourly, keys, accumulators)
        columns = {f"state_{index}": states[item] for index, item in enumerate(accumulators)}
        return with_columns(hourly.select(keys), {"hour": _get_hour_indices(hourly)} | columns)

    def accumulate_events(block: tuple[pa.Table, pa.Table]) -> pa.Table:
        facts, earlier_hours = block
        displays = facts.select([*hour_keys, "ts", "block", "row"]).filter(facts["row"].is_valid())
        states = dict(read_states(look_up(earlier_hours, displays, hour_keys), accumulators))
        window = AsOfIndex(facts, displays, hour_keys).find_before(displays["ts"].to_numpy())
        hour_states = {
            item: item.accumulate(window, read_state(facts, item.name, item), None)
            for item in exact_measures
        }
        for item in (item for item in accumulators if not item.is_hourly):
            merge = UFUNC_BY_MERGE[item.measure.merge]
            states[item] = merge(states[item], hour_states[item.measure])
        columns = {f"state_{index}": states[item] for index, item in enumerate(accumulators)}
        return with_columns(displays.select(["block", "row"]), columns)

    hourly = log.map(lambda block: compute_hourly_states(block, keys, measures))
    earlier_hours = hourly.partition_by(keys).map(accumulate_hours).partition_by(hour_keys)
    facts = with_block_index(
        log.map(lambda block: _compute_fact_states(block, keys, exact_measures))
    )
    return facts.partition_by(hour_keys).zip(earlier_hours).map(accumulate_events)


def compute_states_at(
    log: Log, timestamp_us: int, keys: Keys, accumulators: Sequence[Accumulator]
) -> DataFrame:
    """Return `keys` and a `state_<index>` per accumulator, for each key of any fact."""
    sources = dict.fromkeys([DISPLAY_SOURCE, *(item.measure.source for item in accumulators)])

    def compute_block_states(block: LogBlock) -> pa.Table:
        parts = (with_key_columns(block, source.get_facts(block), keys) for source in sources)
        rows = pa.concat_tables(part.select(keys) for part in parts).drop_null()
        rows = rows.filter(~is_repeat(rows, keys)).combine_chunks()
        query = with_columns(rows, {"ts": np.full(len(rows), timestamp_us)})
        states = compute_states(block, query, accumulators, timestamp_us - timestamp_us % HOUR)
        return with_columns(
            rows, {f"state_{index}": states[item] for index, item in enumerate(accumulators)}
        )

    functions = {f"state_{index}": item.measure.merge for index, item in enumerate(accumulators)}
    return aggregate_by_key(log.map(compute_block_states), keys, functions)


def read_states(rows: pa.Table, accumulators: Sequence[Accumulator]) -> States:
    """Return the `state_<index>` columns of `rows`."""
    return {
        item: read_state(rows, f"state_{i}", item.measure) for i, item in enumerate(accumulators)
    }


def compute_hourly_states(log: LogBlock, keys: Keys, measures: Sequence[Measure]) -> pa.Table:
    """Return `keys`, the start of the hour as `ts`, and the merged state of each measure."""
    facts = _compute_fact_states(log, keys, measures)
    hour_starts = floor_to_hour(facts["ts"].to_numpy())
    return _merge_hours(with_columns(facts, {"ts": hour_starts}), keys, measures)


def _merge_hours(states: pa.Table, keys: Keys, measures: Sequence[Measure]) -> pa.Table:
    return aggregate_by(states, [*keys, "ts"], {item.name: item.merge for item in measures})


def _get_hour_indices(rows: pa.Table) -> pa.Array:
    return pa.array((rows["ts"].to_numpy() // HOUR).astype(np.int32))


def _compute_fact_states(log: LogBlock, keys: Keys, measures: Sequence[Measure]) -> pa.Table:
    """Return `keys`, `ts`, `hour` and the measures of each fact that has a key.

    Every display is included, with its index in `log.displays` as `row`.
    """

    def select_keys_and_times(rows: pa.Table) -> Columns:
        return get_columns(rows.select([*keys, "ts"])) | {"hour": _get_hour_indices(rows)}

    parts, has_arrivals = [], log.has_column("received_time")
    if has_arrivals:  # a display needs its states before it is a fact itself
        displays = with_key_columns(log, log.displays, keys)
        parts.append(
            pa.table(
                select_keys_and_times(displays) | {"row": np.arange(len(displays), dtype=np.int32)}
            )
        )
    for source in dict.fromkeys([DISPLAY_SOURCE, *(item.source for item in measures)]):
        facts = with_key_columns(log, source.get_facts(log), keys)
        columns = select_keys_and_times(facts)
        if source == DISPLAY_SOURCE and not has_arrivals:
            is_display = np.asarray(facts["is_display"])
            columns["row"] = to_nullable_array(is_display, is_display.cumsum(dtype=np.int32) - 1)
        hour_starts = floor_to_hour(facts["ts"].to_numpy())
        columns |= {
            item.name: item.compute_fact_states(log, facts, keys, hour_starts)
            for item in measures
            if item.source == source
        }
        parts.append(pa.table(columns))
    rows = pa.concat_tables(parts, promote_options="default")
    for key in keys:
        rows = rows.filter(rows[key].is_valid()) if rows[key].null_count else rows
    return rows


def group_by_keys(accumulators: Iterable[Accumulator]) -> dict[Keys, list[Accumulator]]:
    groups: dict[Keys, list[Accumulator]] = {}
    for item in accumulators:
        groups.setdefault(item.keys, []).append(item)
    return groups


def _select_row_keys(block: tuple[LogBlock, pa.Table], keys: Keys) -> pa.Table:
    key_columns = with_key_columns(*block, keys).select(keys)
    return with_columns(key_columns, {"row": np.arange(len(key_columns), dtype=np.int32)})


def _add_states[T](
    block: tuple[tuple[T, States], pa.Table],
    accumulators: Sequence[Accumulator],
    count_rows: Callable[[T], int],
) -> tuple[T, States]:
    (value, states), new_states = block
    aligned_states = _sort_by_row(new_states, count_rows(value))
    return value, {**states, **read_states(aligned_states, accumulators)}


def _sort_by_row(states: pa.Table, row_count: int) -> pa.Table:
    """Return the entry of `states` for each `row` from 0 to `row_count`, or else nulls."""
    indices = np.full(row_count, -1)
    indices[states["row"].to_numpy()] = np.arange(len(states))
    return states.take(to_nullable_array(indices >= 0, indices))
