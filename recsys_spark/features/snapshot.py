"""The features that a display at a given timestamp would have, for every user and active ad."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.tables import (
    Columns,
    argsort_by_keys,
    as_batch,
    compute_group_codes,
    decode_text_columns,
    factorize_sorted,
    get_columns,
    get_existing_columns,
    is_text,
    look_up,
    sum_by,
    with_columns,
    without_anonymous,
)
from recsys_spark.arrays.types import Array
from recsys_spark.arrays.versions import look_up_version, select_versions
from recsys_spark.columns import SECOND
from recsys_spark.definitions.declared_columns import is_declared_column
from recsys_spark.definitions.features import Feature, get_pairs_column, group_pair_features
from recsys_spark.errors import UserError
from recsys_spark.features.aggregates import list_accumulators
from recsys_spark.features.arrivals import with_arrival_sessions
from recsys_spark.features.exclusions import find_excluded_pairs
from recsys_spark.features.measures import Accumulator, States
from recsys_spark.features.shared_history import (
    compute_states_at,
    group_by_keys,
    read_states,
    with_states_at,
)
from recsys_spark.features.stopped_ads import ACTIVITY_FEATURES, find_stopped_ads
from recsys_spark.features.totals import with_hourly_totals
from recsys_spark.features.values import compute_features, look_up_segments
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.ingest.parsing.values import parse_number
from recsys_spark.labels.events import with_key_columns
from recsys_spark.labels.sessions import get_session_key, with_sessions
from recsys_spark.spark.blocks import Tables
from recsys_spark.spark.dataframes import create_dataframe

type FeatureValues = Mapping[str, str | float | None]


def compute_ad_snapshot(
    log: Log, features: Sequence[Feature], timestamp_us: int, max_ad_count: int
) -> pa.Table:
    """Return one row per ad that is active at `timestamp_us`.

    It has the ad features, the features of a pair without history, `caption`, `product_id`, `bid`,
    `is_stopped` and the declared columns.
    """
    features = [feature for feature in features if feature.side != "user"]
    log = with_hourly_totals(log, features)
    if log.ads is None:
        ad_ids = compute_states_at(log, timestamp_us, ("ad_id",), []).limit(max_ad_count + 1)
        ads = look_up(log.ad_profiles, ids := ad_ids.toArrow(), ["ad_id"])
        ads = with_columns(ads, get_columns(ids))
    else:
        ads = select_live_ads(select_versions(log.ad_profiles, "ad_id", timestamp_us), timestamp_us)
    _require_ad_count(len(ads), max_ad_count)
    # In an empty block, no pair has history.
    ads, empty_block = ads.sort_by("ad_id"), log.blocks.empty
    rows = _with_timestamp(pa.table({"ad_id": ads["ad_id"], "user_id": ads["ad_id"]}), timestamp_us)
    states: dict[Accumulator, Array] = {}
    accumulators = list_accumulators([*features, *ACTIVITY_FEATURES], "shared")
    for keys, group in group_by_keys(accumulators).items():
        key_rows = decode_text_columns(with_key_columns(empty_block, rows, keys).select(keys))
        live_states = compute_states_at(log, timestamp_us, keys, group).join(
            create_dataframe(log.events.spark, key_rows), list(keys), "left_semi"
        )
        states |= read_states(look_up(live_states.toArrow(), key_rows, keys), group)
    names = ["ad_id", "caption", "product_id", *filter(is_declared_column, ads.column_names)]
    columns = get_columns(ads.select(names))
    if get_existing_columns(ads, "bid"):
        columns["bid"] = parse_number(ads["bid"].cast(pa.string()).combine_chunks(), ".")
    activity = compute_features(empty_block, rows, ACTIVITY_FEATURES, states)
    columns["is_stopped"] = find_stopped_ads(ads, activity, timestamp_us, log.metadata)
    columns |= compute_features(empty_block, rows, features, states)
    return decode_text_columns(pa.table(columns))


def _require_ad_count(ad_count: int, max_ad_count: int) -> None:
    if ad_count > max_ad_count:
        raise UserError(
            f"More than {max_ad_count:,} ads are live, the limit that rank.max_ads sets."
        )


def compute_user_snapshot(
    log: Log,
    features: Sequence[Feature],
    timestamp_us: int,
    default_values: FeatureValues,
    context: FeatureValues,
    only_user_id: str | None = None,
) -> Tables:
    """Return each user's features and declared columns at `timestamp_us`.

    `pairs` holds the pair features for each ad that the user has interacted with, and `pairs_<key>`
    those for each value of another column of the ad. `excluded_ads` has the ads that the rules of
    `log` exclude. One extra row, with a null `user_id`, represents any unknown user.
    `default_values` fills the missing session, position and context values of the hypothetical
    display. `context` overrides both the observed and the default values.
    """
    features = [feature for feature in features if feature.side != "ad"]
    log = with_hourly_totals(log, features)
    builder = _UserSnapshotBuilder(features, timestamp_us, default_values, context)
    blocks = (log if only_user_id is None else log.filter_user(only_user_id)).blocks
    rows = blocks.with_index().map(builder.build_query_rows)
    accumulators = list_accumulators(features, "shared")
    return with_states_at(rows, log, timestamp_us, accumulators).map(builder.build_users)


@dataclass(frozen=True)
class _UserSnapshotBuilder:
    features: Sequence[Feature]
    timestamp_us: int
    default_values: FeatureValues
    context: FeatureValues

    def build_query_rows(self, block: tuple[int, LogBlock]) -> tuple[LogBlock, pa.Table]:
        """Return the log before the timestamp, and a hypothetical display for each user."""
        block_index, log = block
        ids = pa.concat_arrays([log.user_ids, pa.nulls(int(block_index == 0), pa.string())])
        events = without_anonymous(log.events.filter(pc.field("ts") < self.timestamp_us))
        log = with_sessions(replace(log, events=events))
        known_log = with_arrival_sessions(log, self.timestamp_us)
        rows = _with_timestamp(pa.table({"user_id": ids}), self.timestamp_us)
        observed_columns = self._compute_active_session_features(known_log, rows)
        observed_columns |= self._get_last_context(known_log, rows)
        observed_columns |= {
            name: pa.nulls(len(rows), pa.float64())
            for name in get_existing_columns(log.events, "position")
        }
        columns = {name: self._fill_column(name, value) for name, value in observed_columns.items()}
        return log, with_columns(rows, columns | {"segment": look_up_segments(log, rows)})

    def build_users(self, block: tuple[tuple[LogBlock, pa.Table], States]) -> pa.Table:
        (log, rows), shared_states = block
        user_features = [feature for feature in self.features if feature.side == "user"]
        columns = {
            "user_id": rows["user_id"],
            "segment": rows["segment"].cast(pa.string()),
            **{
                get_pairs_column(key): self._compute_pair_lists(log, rows, key, features)
                for key, features in group_pair_features(self.features).items()
            },
            **compute_features(log, rows, user_features, shared_states),
        }
        if log.users is not None:
            users = look_up_version(log.users, rows, "user_id")
            columns |= {
                name: users[name] for name in filter(is_declared_column, users.column_names)
            }
        if (excluded := find_excluded_pairs(log, self.timestamp_us)) is not None:
            columns["excluded_ads"] = _group_by_user(excluded, rows)
        return decode_text_columns(pa.table(columns))

    def _fill_column(self, name: str, observed: pa.Array) -> pa.Array:
        data_type = pa.string() if is_text(observed) else pa.float64()
        # A value of the wrong type (text or number) becomes null. The model is then incompatible
        # with this log, which its own check reports.
        override, default = (
            pa.scalar(value if isinstance(value, str) == is_text(observed) else None, data_type)
            for value in (self.context.get(name), self.default_values.get(name))
        )
        return pc.coalesce(override, observed.cast(data_type), default)

    def _compute_active_session_features(self, log: LogBlock, rows: pa.Table) -> Columns:
        min_session_end = self.timestamp_us - log.metadata.labels.session_gap
        events = log.events.filter(pc.field("session_end") >= min_session_end)
        session_codes = compute_group_codes(get_session_key(events), events)
        start_times = events["session_start"].to_numpy()
        event_counts = np.bincount(session_codes)[session_codes]
        features = {
            "session_event_index": event_counts,
            "session_elapsed_sec": (self.timestamp_us - start_times) / SECOND,
        }
        events = with_columns(events.select(["user_id", "ts"]), features)
        events = events.take(argsort_by_keys(start_times, event_counts))
        latest_indices = AsOfIndex(events, rows, ["user_id"]).find_before(self.timestamp_us).last
        return {name: events[name].take(latest_indices) for name in features}

    def _get_last_context(self, log: LogBlock, rows: pa.Table) -> Columns:
        def get_last_values(name: str) -> pa.Array:
            displays = log.displays.select(["user_id", "ts", name]).filter(
                pc.field(name).is_valid()
            )
            return displays[name].take(
                AsOfIndex(displays, rows, ["user_id"]).find_before(self.timestamp_us).last
            )

        return {name: get_last_values(name) for name in log.context}

    def _compute_pair_lists(
        self, log: LogBlock, users: pa.Table, key: str, features: Sequence[Feature]
    ) -> pa.Array:
        keys = ["user_id", key]
        accumulators = (item for item in list_accumulators(features, "user") if key in item.keys)
        sources = dict.fromkeys(item.measure.source for item in accumulators)
        facts = (with_key_columns(log, source.get_facts(log), keys) for source in sources)
        pairs = pa.concat_tables(table.select(keys) for table in facts).drop_null()
        pairs = decode_text_columns(sum_by(pairs, keys))
        if key != "ad_id":  # most ordered products may have no ad
            ad_values = with_key_columns(log, log.ads, [key])[key].cast(pa.string())
            pairs = pairs.filter(pc.is_in(pairs[key], ad_values.combine_chunks()))
        values = compute_features(log, _with_timestamp(pairs, self.timestamp_us), features, {})
        return _group_by_user(with_columns(pairs, values), users)


def _group_by_user(rows: pa.Table, users: pa.Table) -> pa.Array:
    """Return a list of structs for each of `users`, sorted by the column after `user_id`."""
    matches = pc.index_in(rows["user_id"], users["user_id"].combine_chunks())
    rows = decode_text_columns(rows.drop_columns("user_id").filter(matches.is_valid()))
    user_indices = matches.drop_null().to_numpy()
    rows = rows.take(argsort_by_keys(user_indices, factorize_sorted(rows.column(0))[1]))
    end_offsets = np.bincount(user_indices, minlength=len(users)).cumsum()
    structs = as_batch(rows).to_struct_array()
    return pa.ListArray.from_arrays(np.append(0, end_offsets).astype(np.int32), structs)


def _with_timestamp(rows: pa.Table, timestamp_us: int) -> pa.Table:
    return with_columns(rows, {"ts": np.full(len(rows), timestamp_us)})


def select_live_ads(ads: pa.Table, timestamp_us: int) -> pa.Table:
    """Return the ads with `start_time <= timestamp_us < end_time`. A null bound is open."""
    start_time, end_time = pc.field("start_time"), pc.field("end_time")
    return ads.filter(
        (start_time.is_null() | (start_time <= timestamp_us))
        & (end_time.is_null() | (end_time > timestamp_us))
    )
