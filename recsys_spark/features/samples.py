"""Builds one sample per display, with its labels, features and split."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from recsys_spark.arrays.tables import (
    Columns,
    get_columns,
    get_event_times_us,
    get_existing_columns,
    is_text,
    look_up,
    to_timestamp_array,
    with_columns,
)
from recsys_spark.definitions.declared_columns import PREFIX_BY_ENTITY
from recsys_spark.definitions.features import Feature
from recsys_spark.definitions.targets import Target, define_targets
from recsys_spark.features.aggregates import list_accumulators
from recsys_spark.features.arrivals import compute_known_session_features
from recsys_spark.features.measures import States
from recsys_spark.features.shared_history import with_display_states
from recsys_spark.features.totals import with_hourly_totals
from recsys_spark.features.values import compute_features, list_features, look_up_segments
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.labels.outcomes import compute_labels
from recsys_spark.labels.sessions import with_sessions
from recsys_spark.labels.split import Split, compute_split_columns
from recsys_spark.spark.blocks import Blocks, Tables


def build_samples(
    log: Log, split: Split, features: Sequence[Feature], targets: Sequence[Target] | None = None
) -> Tables:
    """Return one sample per display. By default it has the targets that `log` declares.

    A block holds all displays of its users, so only shared history needs data from other blocks.
    """
    targets = targets or define_targets(log.metadata.declarations)
    return _compute_shared_states(log, features).map(
        partial(_build_block_samples, split=split, features=features, targets=targets)
    )


def with_history_features(samples: Tables, log: Log, features: Sequence[Feature]) -> Tables:
    """Add `features` to stored `samples`. They must be history features with context keys."""
    keys = ["ts", *dict.fromkeys(*f.aggregation.keys for f in features if f.aggregation)]

    def add_features(pair: tuple[tuple[LogBlock, States], pa.Table]) -> pa.Table:
        (block, states), rows = pair
        values = with_columns(
            block.displays.select(keys), compute_features(block, block.displays, features, states)
        )
        matches = look_up(values, with_columns(rows, {"ts": get_event_times_us(rows)}), keys)
        return with_columns(rows, get_columns(matches.drop_columns(keys)))

    blocks = _compute_shared_states(log, features)
    return blocks.zip(samples.partition_by(["user_id"], blocks.block_count)).map(add_features)


def with_basis_features(samples: Tables, log: Log, prefix: str) -> Tables:
    """Add the segment and caption features from `log` to `samples`, named with `prefix`."""
    features = [feature for feature in list_features(log) if feature.is_vector_component]

    def add_features(pair: tuple[LogBlock, pa.Table]) -> pa.Table:
        block, rows = pair
        query = with_columns(rows.select(["user_id", "ad_id"]), {"ts": get_event_times_us(rows)})
        query = with_columns(query, {"segment": look_up_segments(block, query)})
        vectors = compute_features(block, query, features, {})
        return with_columns(rows, {prefix + name: vector for name, vector in vectors.items()})

    return log.blocks.zip(samples.partition_by(["user_id"], log.events.block_count)).map(
        add_features
    )


def _compute_shared_states(
    log: Log, features: Sequence[Feature]
) -> Blocks[tuple[LogBlock, States]]:
    return with_display_states(
        with_hourly_totals(log, features), list_accumulators(features, "shared")
    )


def _look_up_objective_inputs(log: LogBlock, rows: pa.Table) -> Columns:
    """Return the ad's numeric declared columns, which objectives need to score a display."""
    names = [
        name
        for name in log.ads.column_names
        if name.startswith(PREFIX_BY_ENTITY["ad"]) and not is_text(log.ads[name])
    ]
    if not names or not log.metadata.declarations.objectives:
        return {}
    return get_columns(log.look_up_ads(rows, names))


def _build_block_samples(
    block: tuple[LogBlock, States],
    split: Split,
    features: Sequence[Feature],
    targets: Sequence[Target],
) -> pa.Table:
    log, shared_states = with_sessions(block[0]), block[1]
    rows = with_columns(log.displays, {"segment": look_up_segments(log, log.displays)})
    if log.has_column("received_time"):
        rows = with_columns(rows, compute_known_session_features(log))
    labels = compute_labels(log)
    split_columns = compute_split_columns(log, labels, split, targets)
    source_columns = get_existing_columns(rows, "request_id", "session_id", "propensity")
    return pa.table(
        {
            "user_id": rows["user_id"],
            "ad_id": rows["ad_id"],
            "event_time": to_timestamp_array(rows["ts"]),
            "split": split_columns.pop("split"),
            **get_columns(rows.select(source_columns)),
            "session_start": to_timestamp_array(rows["session_start"]),
            **({} if log.centres is None else {"segment": rows["segment"]}),
            **labels,
            **split_columns,
            **compute_features(log, rows, features, shared_states),
            **_look_up_objective_inputs(log, rows),
        }
    )
