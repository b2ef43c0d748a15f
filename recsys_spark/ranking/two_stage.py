"""Builds the candidate lists from one sample of users, and audits them on another."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recsys_spark.arrays.types import Array
from recsys_spark.config import CandidateSettings
from recsys_spark.ranking.candidates import SegmentLists, TwoStageRanker
from recsys_spark.ranking.distributed import rank_users
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.retrieval.lists import Lists, fuse_lists
from recsys_spark.spark.executors import get_parallelism

PROBE_FRACTION, PROBE_COUNT_RANGE = 0.01, (50, 3000)
AUDIT_USER_COUNT = 100
RANDOM_ADS_PER_USER = 500


def build_two_stage_ranker(
    users: DataFrame,
    ranker: Ranker,
    new_ads: pa.Array,
    preferences: pa.Table | None,
    objective: str,
    top_k: int,
    settings: CandidateSettings,
) -> tuple[TwoStageRanker, dict[str, Any]]:
    """Return a two-stage ranker, and the results of its audit against exact ranking.

    A sample of probe users is ranked over all ads. Their top ads become the candidates of their
    segment.
    """
    candidates_per_user, user_count = max(settings.per_user, 2 * top_k), users.count()
    probe_count = min(
        int(np.clip(user_count * PROBE_FRACTION, *PROBE_COUNT_RANGE)), -(-user_count // 2)
    )
    sampled = (
        users.orderBy(F.xxhash64("user_id")).limit(probe_count + AUDIT_USER_COUNT).localCheckpoint()
    )
    sample = sampled.toArrow().combine_chunks().to_batches()[0]
    task_count = get_parallelism(users.sparkSession)
    exact_lists = rank_users(
        sampled.repartition(task_count), ranker, objective, candidates_per_user
    ).toArrow()
    exact_lists = exact_lists.sort_by([("user_id", "ascending"), ("rank", "ascending")])
    user_indices = pc.index_in(exact_lists["user_id"], sample["user_id"]).to_numpy()
    ad_indices, ranks = ranker.find_ad_rows(exact_lists["ad_id"]), exact_lists["rank"].to_numpy()

    def aggregate_top_ads(groups: Array) -> Lists:
        """Rank each group's ads by their sum of 1 / rank over the lists of its probe users."""
        is_included = (user_indices < probe_count) & (groups[user_indices] >= 0)
        pooled = Lists(
            groups[user_indices[is_included]],
            ranks[is_included],
            ad_indices[is_included],
            ranks[is_included],
        )
        return fuse_lists([pooled], [1], candidates_per_user)

    segments = sample["segment"].dictionary_encode()
    segment_top_ads = aggregate_top_ads(segments.indices.fill_null(-1).to_numpy().astype(np.int64))
    segment_lists = {
        "segment": SegmentLists.from_lists(segments.dictionary, segment_top_ads, ranker.ad_count)
    }
    if preferences:
        segment_lists["preference"] = _build_preference_lists(
            preferences, ranker, candidates_per_user
        )
    new_ad_indices = ranker.find_ad_rows(new_ads)
    # The list is for all users, so the rules of the one who scores it must not apply.
    zeros = np.zeros_like(new_ad_indices)
    new_ad_scores = ranker.score_ranked_pairs(sample[:1], zeros, zeros, new_ad_indices, objective)
    new_ad_order = np.argsort(-new_ad_scores["score"].to_numpy(), kind="stable")
    global_lists = {
        "everyone": aggregate_top_ads(np.zeros(len(sample), np.int64)).items,
        "new": new_ad_indices[new_ad_order[:candidates_per_user]],
    }
    two_stage = TwoStageRanker(ranker, segment_lists, global_lists, candidates_per_user)
    audit = {"candidates_per_user": candidates_per_user, "probed_users": probe_count}
    if exact_top_k := exact_lists.filter((user_indices >= probe_count) & (ranks <= top_k)):
        audit |= _audit_two_stage(two_stage, sample[probe_count:], exact_top_k, objective, top_k)
    return two_stage, audit


def _build_preference_lists(
    table: pa.Table, ranker: Ranker, candidates_per_user: int
) -> SegmentLists:
    segments, ads = table["i"].combine_chunks().dictionary_encode(), ranker.find_ad_rows(table["j"])
    columns = (segments.indices.to_numpy(), ads, table["p"].to_numpy())
    rows, items, scores = (column[ads >= 0] for column in columns)
    lists = Lists.select_best(rows, items, scores, candidates_per_user)
    return SegmentLists.from_lists(segments.dictionary, lists, ranker.ad_count)


def _audit_two_stage(
    two_stage: TwoStageRanker,
    users: pa.RecordBatch,
    exact_lists: pa.Table,
    objective: str,
    top_k: int,
) -> dict[str, Any]:
    two_stage_lists = pa.Table.from_batches(two_stage.rank(users, objective, top_k))
    user_indices = np.arange(len(users)).repeat(RANDOM_ADS_PER_USER)
    ad_indices = np.random.default_rng(0).integers(
        two_stage.ranker.ad_count, size=len(user_indices)
    )
    random_lists = two_stage.ranker.rank_candidates(
        users, user_indices, ad_indices, objective, RANDOM_ADS_PER_USER
    )
    two_stage_mean, exact_mean, random_mean = (
        pc.mean(lists["score"]).as_py() or 0
        for lists in (two_stage_lists, exact_lists, random_lists)
    )
    overlap = two_stage_lists.select(["user_id", "ad_id"]).join(
        exact_lists, ["user_id", "ad_id"], join_type="inner"
    )
    return {
        "audited_users": len(users),
        "exact_ads_kept": len(overlap) / len(exact_lists),
        "score_gain_kept": min(1.0, (two_stage_mean - random_mean) / (exact_mean - random_mean))
        if exact_mean > random_mean
        else 1.0,
    }
