"""Ranked lists as flat arrays, and their blend by weighted reciprocal rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from recsys_spark.arrays.groups import rank_within_groups
from recsys_spark.arrays.types import Array

LIST_SCHEMA = "user_id string, rank int, item_id string, score double"
# Scores are rounded so that 1/2 + 1/3 + 1/6 ties with 1 in any summation order.
TIE_DIGITS = 12


@dataclass(frozen=True)
class Lists:
    """One entry per user and rank. `users` and `items` are indices, and `ranks` start at 1."""

    users: Array
    ranks: Array
    items: Array
    scores: Array

    @classmethod
    def select_best(cls, users: Array, items: Array, scores: Array, k: int) -> Lists:
        """Return each user's top `k`, sorted by user and rank. Ties go to the earlier entry."""
        order = np.lexsort((-scores, users))
        ranks = rank_within_groups(users[order])
        order, ranks = order[ranks <= k], ranks[ranks <= k]
        return cls(users[order], ranks, items[order], scores[order])

    @classmethod
    def concatenate(cls, parts: Sequence[Lists]) -> Lists:
        columns = zip(
            *((part.users, part.ranks, part.items, part.scores) for part in parts), strict=True
        )
        return cls(*map(np.concatenate, columns))


def fuse_lists(lists: Sequence[Lists], weights: Sequence[float], k: int) -> Lists:
    """Return each user's top `k` items by the sum of weight / rank over `lists`.

    Ties are broken by first occurrence in the concatenation of `lists`. Within a list, a user's
    entries must be sorted by rank. Every occurrence of a duplicate item contributes.
    """
    entries, max_weight = Lists.concatenate(lists), max(weights) or 1
    contributions = (
        np.repeat(np.divide(weights, max_weight), [len(part.users) for part in lists])
        / entries.ranks
    )
    pair_keys = entries.users.astype(np.int64) << 32 | entries.items
    _, first_indices, pair_codes = np.unique(pair_keys, return_index=True, return_inverse=True)
    order = np.argsort(first_indices)
    scores = np.bincount(pair_codes, contributions)[order].round(TIE_DIGITS) * max_weight
    return Lists.select_best(
        entries.users[first_indices[order]], entries.items[first_indices[order]], scores, k
    )
