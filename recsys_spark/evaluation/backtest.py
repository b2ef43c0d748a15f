"""Scores one day's lists, and those of simple baselines, on what users did during that day."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    as_batch,
    compute_group_codes,
    decode_text_columns,
    to_float_array,
    with_columns,
    without_anonymous,
)
from recsys_spark.arrays.types import Array, Floats, Indices
from recsys_spark.definitions.features import Feature, define_history, get_pairs_column
from recsys_spark.definitions.targets import Label
from recsys_spark.features.snapshot import compute_ad_snapshot, compute_user_snapshot
from recsys_spark.features.totals import with_hourly_totals
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.labels.events import select_events, with_key_columns
from recsys_spark.labels.outcomes import compute_label
from recsys_spark.labels.sessions import get_session_key, with_sessions
from recsys_spark.models.pairs import PairKey
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.spark.blocks import Tables
from recsys_spark.stats.metrics import compute_cumulative_discounts, compute_discounts
from recsys_spark.stats.moments import Moments

MODEL = "model"
POLICY_TITLES = {
    MODEL: "the model",
    "popular": "all-time popularity",
    "popular_last_day": "the last day's popularity",
    "popular_last_hour": "the last hour's popularity",
    "smoothed_rate": "the smoothed rate",
    "repeat_own": "the user's own earlier outcomes",
}
# Each metric is a sum over users, divided by the sum of this column.
DENOMINATOR_BY_METRIC = {"hit_rate": "user_days", "ndcg": "user_days", "group_auc": "groups"}
ALPHA = 0.05
OWN_OUTCOMES_COLUMN = "backtest_pairs"


@dataclass(frozen=True)
class Outcome:
    """What counts as a hit: an `event` with the `key` of a listed ad."""

    event: str
    key: str

    def add_baseline_inputs(
        self, log: Log, timestamp_us: int, ads: pa.Table, users: Tables
    ) -> tuple[pa.Table, Tables]:
        """Add what the baselines rank by to a snapshot of `log`.

        Training uses a flag as soon as its row is in the log, so the baselines count it then too.
        """
        labels = log.metadata.labels.model_copy(
            update={"click_window_minutes": 0, "order_window_hours": 0}
        )
        metadata = log.metadata.model_copy(update={"labels": labels})
        log = replace(log, metadata=metadata, hourly_totals=None)
        features, pairs_column = self._define_features(), get_pairs_column(self.key)
        log = with_hourly_totals(log, features)
        ad_inputs = compute_ad_snapshot(log, features, timestamp_us, len(ads))
        user_inputs = compute_user_snapshot(log, features, timestamp_us, {}, {})
        ads = with_columns(ads, {item.name: ad_inputs[item.name] for item in features})
        users = users.zip(user_inputs).map(
            lambda pair: with_columns(pair[0], {OWN_OUTCOMES_COLUMN: pair[1][pairs_column]})
        )
        return ads, users

    def _define_features(self) -> list[Feature]:
        keys, event = (self.key,), self.event
        return [
            define_history("backtest_popular", keys, event, "count"),
            define_history("backtest_popular_last_day", keys, event, "count", window_hours=24),
            define_history("backtest_popular_last_hour", keys, event, "count", window_hours=1),
            define_history("backtest_smoothed_rate", keys, event, "rate"),
            define_history("backtest_repeat_own", ("user_id", *keys), event, "count"),
        ]


@dataclass(frozen=True)
class DayScorer:
    ranker: Ranker
    objective: str
    top_k: int
    outcome: Outcome
    group: str  # "request" or "session"
    start: int
    end: int
    unknown_user: pa.Table  # the snapshot's row for a user who first appears during the day

    def __call__(self, block: tuple[LogBlock, pa.Table]) -> tuple[pa.Table, Array]:
        """Return the sums of each user with an outcome, and policies x ads counts of listings."""
        log, users = block
        events = self._select_day(log, select_events(log, self.outcome.event))
        events = events.select(["user_id", self.outcome.key]).drop_null()
        user_ids = events["user_id"].unique()
        users = pa.concat_tables([self.unknown_user, decode_text_columns(users)])
        indices = pc.index_in(user_ids, users["user_id"].combine_chunks()).fill_null(0)
        users = with_columns(users.take(indices), {"user_id": user_ids})
        displays = self._select_labelled_displays(log)

        sums, list_counts = [], np.zeros((len(POLICY_TITLES), self.ranker.ad_count), np.int64)
        for batch in self.ranker.split_into_blocks(as_batch(users)):
            batch_sums, lists = self._score_users(batch, events, displays)
            sums.append(pa.table({"user_id": batch["user_id"]} | batch_sums))
            list_counts += [np.bincount(ads, minlength=self.ranker.ad_count) for ads in lists]
        schema = {"user_id": pa.string()} | dict.fromkeys(_list_sum_names(), pa.float64())
        return pa.concat_tables(sums or [pa.schema(schema).empty_table()]), list_counts

    def _select_day(self, log: LogBlock, rows: pa.Table) -> pa.Table:
        rows = rows.filter((pc.field("ts") >= self.start) & (pc.field("ts") < self.end))
        rows = with_key_columns(log, without_anonymous(rows), [self.outcome.key])
        return decode_text_columns(rows)

    def _select_labelled_displays(self, log: LogBlock) -> pa.Table:
        """Return `user_id`, `group`, `ad` and `label` for the day's displays of live ads."""
        log, settings = with_sessions(log), log.metadata.labels
        window_us = (
            settings.click_window if self.outcome.event == "click" else settings.order_window
        )
        label = Label(
            "", self.outcome.event, window_us, "ad" if self.outcome.key == "ad_id" else "product"
        )
        labels = compute_label(log, label, log.displays["ts"].to_numpy() + window_us)
        rows = self._select_day(log, with_columns(log.displays, {"label": labels}))
        keys = get_session_key(rows)
        if self.group == "request":
            rows, keys = rows.filter(rows["request_id"].is_valid()), ["user_id", "request_id"]
        ads = self.ranker.find_ad_rows(rows["ad_id"])
        columns = {"group": compute_group_codes(keys, rows), "ad": ads}
        return with_columns(rows.select(["user_id", "label"]), columns).filter(ads >= 0).drop_null()

    def _score_users(
        self, users: pa.RecordBatch, events: pa.Table, displays: pa.Table
    ) -> tuple[dict[str, Floats], list[Indices]]:
        ranker, key = self.ranker, PairKey(self.outcome.key, self.ranker.ads)
        events, event_users = _select_users(events, users)
        is_hit = np.zeros((len(users), key.code_count + 1), bool)
        is_hit[event_users, key.find_codes(events[key.name])] = True
        is_hit = is_hit[:, key.ad_codes]
        # Outcomes with ads that are not live cannot be listed, so the ideal list lacks them.
        ideal_gains = compute_cumulative_discounts(np.maximum(is_hit.sum(axis=1), 1), self.top_k)
        displays, display_users = _select_users(displays, users)
        display_ads = displays["ad"].to_numpy()

        sums: dict[str, Floats] = {"user_days": np.ones(len(users))}
        listed_ads = []
        for policy, scores in {MODEL: None, **self._compute_baseline_scores(users, key)}.items():
            if scores is None:
                lists = next(ranker.rank(users, self.objective, self.top_k))
                rows = pc.index_in(lists["user_id"], users["user_id"]).to_numpy()
                ads, ranks = ranker.find_ad_rows(lists["ad_id"]), lists["rank"].to_numpy()
                scored = ranker.score_ranked_pairs(
                    users, display_users, display_ads, display_ads, self.objective
                )
                display_scores = scored["score"].to_numpy()
            else:
                rows, ads, ranks = self._select_baseline_lists(users, scores)
                display_scores = scores[display_users, display_ads]
            gains = np.bincount(rows, is_hit[rows, ads] * compute_discounts(ranks), len(users))
            aucs, sums["groups"] = _sum_group_aucs(
                displays, display_scores, display_users, len(users)
            )
            sums[f"{policy}/hit_rate"] = (gains > 0) * 1.0
            sums[f"{policy}/ndcg"], sums[f"{policy}/group_auc"] = gains / ideal_gains, aucs
            listed_ads.append(ads)
        return {name: sums[name] for name in _list_sum_names()}, listed_ads

    def _compute_baseline_scores(self, users: pa.RecordBatch, key: PairKey) -> dict[str, Floats]:
        """Return users x ads scores. All-time popularity breaks the ties of the other counts."""
        ads = self.ranker.ads
        scores = {name: to_float_array(ads[f"backtest_{name}"]) for name in list(POLICY_TITLES)[1:]}
        entries, own_counts = (
            key.read_entries(users, OWN_OUTCOMES_COLUMN),
            np.zeros((len(users), key.code_count)),
        )
        own_counts[entries.user_indices, entries.codes] = entries.features["backtest_repeat_own"]
        scores["repeat_own"] = own_counts[:, key.ad_codes]
        tie_breaker = scores["popular"] / (scores["popular"].max() + 1)
        return {
            name: np.broadcast_to(
                values + tie_breaker * (name != "smoothed_rate"), (len(users), len(ads))
            )
            for name, values in scores.items()
        }

    def _select_baseline_lists(
        self, users: pa.RecordBatch, scores: Floats
    ) -> tuple[Array, Array, Array]:
        pairs = self.ranker.select_lists(
            users, scores, lambda rows, ads: {"score": scores[rows, ads]}, self.top_k
        )
        return pairs.user_indices, pairs.ad_indices, pairs.ranks


def _list_sum_names() -> list[str]:
    metric_names = (
        f"{policy}/{name}" for policy in POLICY_TITLES for name in DENOMINATOR_BY_METRIC
    )
    return ["user_days", "groups", *metric_names]


def _select_users(rows: pa.Table, users: pa.RecordBatch) -> tuple[pa.Table, Indices]:
    indices = pc.index_in(rows["user_id"], users["user_id"])
    return rows.filter(indices.is_valid()), indices.drop_null().to_numpy().astype(np.intp)


def _sum_group_aucs(
    displays: pa.Table, scores: Floats, users: Indices, user_count: int
) -> tuple[Floats, Floats]:
    """Return each user's sum of AUCs over the groups with both labels, and their count."""
    _, first_indices, groups = np.unique(displays["group"], return_index=True, return_inverse=True)
    labels = to_float_array(displays["label"])
    ranks = pd.Series(scores).groupby(groups).rank().to_numpy()
    positives, rank_sums = np.bincount(groups, labels), np.bincount(groups, labels * ranks)
    pair_counts = positives * (np.bincount(groups) - positives)
    aucs = (rank_sums - positives * (positives + 1) / 2) / np.maximum(pair_counts, 1)
    totals = (
        np.bincount(users[first_indices], values, user_count) for values in (aucs, pair_counts > 0)
    )
    return next(totals) * 1.0, next(totals) * 1.0


def compute_moments(user_sums: pa.Table) -> Moments:
    return Moments.from_columns({name: user_sums[name].to_numpy() for name in _list_sum_names()})


def summarise_policies(users: Moments) -> dict[str, dict[str, Any]]:
    """Return each policy's metrics, and for a baseline the model's gain over it, with intervals."""

    def estimate_interval(metric: str, policy: str, baseline: str | None = None) -> Any:
        denominator = users[DENOMINATOR_BY_METRIC[metric]]
        if users.count < 2 or not denominator.value:
            return None
        total = users[f"{policy}/{metric}"]
        total = total - users[f"{baseline}/{metric}"] if baseline else total
        return users.compute_interval(total / denominator, ALPHA)

    policies: dict[str, dict[str, Any]] = {}
    for policy in POLICY_TITLES:
        policies[policy] = {name: estimate_interval(name, policy) for name in DENOMINATOR_BY_METRIC}
        if policy != MODEL:
            gains = {name: estimate_interval(name, MODEL, policy) for name in DENOMINATOR_BY_METRIC}
            policies[policy]["model_gain"] = gains
    return policies


def summarise_exposure(days: Iterable[tuple[Array, int]]) -> dict[str, dict[str, float | None]]:
    """Return the mean coverage and overlap, from each day's counts of listings and of users.

    The overlap is the fraction of a user's list that is also in the list of another random user.
    """
    values = [
        [
            (counts > 0).mean(axis=1),
            (counts * (counts - 1.0)).sum(axis=1)
            / np.maximum(counts.sum(axis=1), 1)
            / (user_count - 1),
        ]
        for counts, user_count in days
        if user_count > 1
    ]
    means = np.mean(values, axis=0).T.tolist() if values else [[None, None]] * len(POLICY_TITLES)
    return {
        policy: {"coverage": coverage, "overlap": overlap}
        for policy, (coverage, overlap) in zip(POLICY_TITLES, means, strict=True)
    }
