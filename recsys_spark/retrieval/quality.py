"""Recall, NDCG and hit rate of ranked lists, computed from the ranks of the relevant items."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recsys_spark.arrays.types import Array
from recsys_spark.stats.metrics import compute_cumulative_discounts, compute_discounts

CONTEST_K = 25


def compute_ranking_metrics(
    users: Array, ranks: Array, relevant_counts: Array, k: int
) -> dict[str, float]:
    """Return recall, NDCG and hit rate at `k`.

    `users` and `ranks` have one entry per hit, and `relevant_counts` has one per user. The means
    are over all users with a relevant item, including those without a list.
    """
    users, ranks, user_count = (
        users[ranks <= k],
        ranks[ranks <= k],
        np.count_nonzero(relevant_counts),
    )
    max_hits = np.minimum(relevant_counts[users], k)
    gains = compute_discounts(ranks) / compute_cumulative_discounts(max_hits, k)
    return {
        f"recall@{k}": float((1 / max_hits).sum() / user_count),
        f"ndcg@{k}": float(gains.sum() / user_count),
        f"hr@{k}": len(np.unique(users)) / user_count,
    }


def compute_contest_score(users: Array, ranks: Array, relevant_counts: Array) -> float:
    recall, ndcg, _ = compute_ranking_metrics(users, ranks, relevant_counts, CONTEST_K).values()
    return 0.75 * recall + 0.25 * ndcg


def evaluate_lists(
    lists: Sequence[DataFrame], relevant: DataFrame, cutoffs: Sequence[int], catalogue_size: int
) -> list[dict[str, float]]:
    """Return the metrics of each of `lists`.

    Each collect is bounded by the row count of `relevant` or by `catalogue_size`.
    """
    users, counts = relevant.groupBy("user_id").count().toArrow().columns

    def compute_metrics(rows: DataFrame) -> dict[str, float]:
        rows = rows.where(F.col("rank") <= max(cutoffs))
        hits = rows.join(relevant, ["user_id", "item_id"], "left_semi").toArrow()
        hits = hits.sort_by([("user_id", "ascending"), ("rank", "ascending")])
        columns = (pc.index_in(hits["user_id"], users.combine_chunks()), hits["rank"], counts)
        hit_users, ranks, relevant_counts = (column.to_numpy() for column in columns)
        best_ranks = rows.groupBy("item_id").agg(F.min("rank")).toArrow()[1].to_numpy()
        metrics = {"score": compute_contest_score(hit_users, ranks, relevant_counts)}
        for k in cutoffs:
            metrics |= compute_ranking_metrics(hit_users, ranks, relevant_counts, k) | {
                f"coverage@{k}": (best_ranks <= k).sum() / catalogue_size
            }
        return metrics

    return [compute_metrics(rows) for rows in lists]
