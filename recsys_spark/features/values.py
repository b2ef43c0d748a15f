"""Computes declared features for rows of one block. Samples and snapshots both use it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.tables import (
    Columns,
    argsort_by_keys,
    get_columns,
    get_existing_columns,
    is_text,
    to_local_time,
)
from recsys_spark.arrays.types import Array
from recsys_spark.arrays.versions import look_up_version
from recsys_spark.columns import DAY, HOUR, SEGMENT_IDS
from recsys_spark.definitions.custom_features import define_custom_features
from recsys_spark.definitions.default_features import define_default_features
from recsys_spark.definitions.features import (
    PAIR_ATTRIBUTE_PREFIX,
    PAIR_EVENT,
    Feature,
    Source,
    define_history,
    is_ad_column,
)
from recsys_spark.features.aggregates import finalize_states, list_accumulators
from recsys_spark.features.measures import States, compute_states
from recsys_spark.features.totals import compute_total_states
from recsys_spark.ingest.log import Log, LogBlock

EPOCH_WEEKDAY = 3  # 1970-01-01 was a Thursday, and Monday is 0


def list_features(log: Log, model_features: Sequence[Feature] = ()) -> list[Feature]:
    """Return the default and custom features of `log`, and the history features of a model.

    A model's own definition takes precedence, so that it is scored on what it was trained on. One
    whose key is not a categorical column of `log` is left out.
    """
    block = log.blocks.empty
    tables = (block.events, block.users, block.centres, block.ads)
    columns = {**get_columns(table) for table in tables if table is not None}
    is_categorical = {name: is_text(column) for name, column in columns.items()}
    features = define_default_features(
        is_categorical, log.metadata.features.recent_hours, list_order_keys(log)
    )
    features += define_custom_features(log.metadata.declarations, is_categorical)
    features += _define_pair_attributes(log)
    features += [
        feature
        for feature in model_features
        if (history := feature.aggregation)
        and history.event != PAIR_EVENT
        and all(map(is_categorical.get, history.keys))
    ]
    return list({feature.name: feature for feature in features}.values())


def _define_pair_attributes(log: Log) -> list[Feature]:
    names = log.pair_features.empty.column_names if log.pair_features else []
    keys = ("user_id", *filter(is_ad_column, names))
    attributes = (name for name in names if name.startswith(PAIR_ATTRIBUTE_PREFIX))
    return [define_history(name, keys, PAIR_EVENT, "last", name) for name in attributes]


def list_order_keys(log: Log) -> list[str]:
    """Return the columns by which an order can be matched to an ad."""
    if not log.orders:
        return ["ad_id"] if log.has_column("order") else []
    names = get_existing_columns(log.orders.empty, "product_id", "product_category")
    return get_existing_columns(log.ads, *names) if log.ads else []


def compute_features(
    log: LogBlock, rows: pa.Table, features: Sequence[Feature], shared_states: States
) -> Columns:
    """Return a column per feature.

    `rows` has `ts`, `segment`, the features' ids, and any position, context and session features.
    `shared_states` has the states that need other users' events.
    """
    states = {
        **shared_states,
        **compute_total_states(log, rows, features),
        **compute_states(log, rows, list_accumulators(features, "user")),
    }

    @cache
    def compute_source_columns(source: Source) -> Columns:
        match source:
            case Source.CALENDAR:
                return _compute_calendar_columns(rows["ts"].to_numpy(), log.metadata.timezone)
            case Source.POSITION | Source.CONTEXT | Source.SESSION | Source.EXTERNAL:
                return get_columns(rows)
            case Source.USER_ATTRIBUTE if log.users is not None:
                return get_columns(look_up_version(log.users, rows, "user_id"))
            case Source.SEGMENT if log.centres is not None:
                return get_columns(log.centres.take(rows["segment"]))
            case Source.AD_PROFILE:
                ads = look_up_version(log.ads, rows, "ad_id")
                return get_columns(ads) | {"has_ad_profile": ads["ad_id"].is_valid().cast("int32")}
        return {}

    def compute_feature(feature: Feature) -> Any:
        if feature.aggregation:
            return finalize_states(feature.aggregation, states, log, rows)
        # All of the ad's other features are in one table.
        source = Source.AD_PROFILE if feature.side == "ad" else feature.source
        return compute_source_columns(source)[feature.name]

    return {feature.name: compute_feature(feature) for feature in features}


def look_up_segments(log: LogBlock, rows: pa.Table) -> pa.Array:
    """Return the user's latest segment that was known strictly before each row's `ts`."""
    if log.segments is None:
        return pa.nulls(len(rows), pa.int32())
    facts = log.segments.take(argsort_by_keys(log.segments["dated_segment"].to_numpy()))
    segments = (facts["dated_segment"].to_numpy() % SEGMENT_IDS).astype(np.int32)
    window = AsOfIndex(facts, rows, ["user_id"]).find_before(rows["ts"].to_numpy())
    return pa.array(segments).take(window.last)


def _compute_calendar_columns(times: Array, timezone: str) -> Columns:
    local_times = to_local_time(times, timezone)
    hour = (local_times // HOUR % 24).astype(np.int32)
    weekday = ((local_times // DAY + EPOCH_WEEKDAY) % 7).astype(np.int32)
    return {
        "hour": hour,
        # With this feature, one tree split can group the hours around midnight, when nightly jobs
        # rank.
        "hours_since_noon": (hour + 12) % 24,
        "weekday": weekday,
        "is_weekend": (weekday >= 5).astype(np.int32),
    }
