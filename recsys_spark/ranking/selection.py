"""The exact top K from upper bounds on the scores."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recsys_spark.arrays.top_k import CategoryCap, rank_pairs, select_lowest
from recsys_spark.arrays.types import Array, Floats, Indices

type ScorePairs = Callable[[Indices, Indices], dict[str, Floats]]


@dataclass(frozen=True)
class RankedPairs:
    """One entry per user and rank, sorted by both. `values` has "score" and the predictions."""

    user_indices: Indices
    ranks: Array
    ad_indices: Indices
    values: dict[str, Floats]


def select_top_pairs(
    users: Indices,
    ads: Indices,
    values: dict[str, Floats],
    k: int,
    cap: CategoryCap | None,
    is_last: Array | None = None,
) -> RankedPairs:
    indices, ranks = rank_pairs(users, ads, values["score"], k, cap, is_last)
    top_values = {name: column[indices] for name, column in values.items()}
    return RankedPairs(users[indices], ranks, ads[indices], top_values)


def select_exact_top_k(
    upper_bounds: Floats, score_pairs: ScorePairs, k: int, cap: CategoryCap | None = None
) -> RankedPairs:
    """Return each user's top `k` ads. A pair whose upper bound is -inf is not eligible.

    `score_pairs(users, ads)` returns a dictionary of arrays, including the exact "score", which
    must not exceed `upper_bounds`. It is called only for pairs that can be in the top `k`. Ties are
    broken by the lower ad index.
    """
    user_count, ad_count = upper_bounds.shape
    is_selected = select_lowest(-upper_bounds, k, cap, np.arange(ad_count))
    users, ads = np.divmod(np.flatnonzero(is_selected), ad_count)
    values = score_pairs(users, ads)

    # Another ad must beat the worst selected ad of its category if that is full, or else of all.
    thresholds = _compute_thresholds(users, values["score"], user_count, k)[:, None]
    if cap:
        code_count = int(cap.codes.max()) + 1
        category_thresholds = _compute_thresholds(
            users * code_count + cap.codes[ads],
            values["score"],
            user_count * code_count,
            cap.max_count,
        )
        thresholds = np.maximum(
            thresholds, category_thresholds.reshape(user_count, -1)[:, cap.codes]
        )
    extra_pairs = np.divmod(np.flatnonzero((upper_bounds >= thresholds) & ~is_selected), ad_count)
    extra_values = score_pairs(*extra_pairs)
    values = {name: np.append(column, extra_values[name]) for name, column in values.items()}
    users, ads = np.append(users, extra_pairs[0]), np.append(ads, extra_pairs[1])
    return select_top_pairs(users, ads, values, k, cap)


def select_with_fallback_ads(
    upper_bounds: Floats,
    score_pairs: ScorePairs,
    k: int,
    cap: CategoryCap | None,
    is_fallback: Array | None,
) -> RankedPairs:
    """Like `select_exact_top_k`, but the pairs in `is_fallback` only fill short lists."""
    if is_fallback is None:
        return select_exact_top_k(upper_bounds, score_pairs, k, cap)
    lists = select_exact_top_k(np.where(is_fallback, -np.inf, upper_bounds), score_pairs, k, cap)
    is_short = np.bincount(lists.user_indices, minlength=len(upper_bounds)) < k
    if not is_short.any():
        return lists
    # Under `cap`, each listed ad blocks at most one fallback ad, so the top `k` of them suffice.
    fallback_bounds = np.where(is_short[:, None] & is_fallback, upper_bounds, -np.inf)
    fallbacks = select_exact_top_k(fallback_bounds, score_pairs, k, cap)
    users = np.append(lists.user_indices, fallbacks.user_indices)
    ads = np.append(lists.ad_indices, fallbacks.ad_indices)
    values = {
        name: np.append(column, fallbacks.values[name]) for name, column in lists.values.items()
    }
    return select_top_pairs(users, ads, values, k, cap, is_fallback[users, ads])


def _compute_thresholds(groups: Indices, scores: Floats, group_count: int, size: int) -> Floats:
    """Return the lowest score of each group with `size` members, and else the lowest float."""
    minima = np.full(group_count, np.inf)
    np.minimum.at(minima, groups, scores)
    return np.where(np.bincount(groups, minlength=group_count) >= size, minima, np.finfo(float).min)
