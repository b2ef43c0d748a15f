"""Candidate generation: a few hundred ads per user, fused from inexpensive ranked lists."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from recsys_spark.arrays.groups import rank_within_groups
from recsys_spark.arrays.types import Array
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.retrieval.lists import Lists, fuse_lists

# With weight / rank fusion, each source supplies candidates roughly in proportion to its weight.
SOURCE_WEIGHTS = {
    "segment": 1,
    "everyone": 1,
    "preference": 0.5,
    "new": 0.15,
    "retrieved": 1,
    "clicked": 1,
}
USERS_PER_BLOCK = 512


@dataclass(frozen=True)
class SegmentLists:
    """One ranked list of ads for each of `segments`."""

    segments: pa.Array
    ranks: csr_array  # segments x ads; the empty last row is for unknown segments

    @classmethod
    def from_lists(cls, segments: pa.Array, lists: Lists, ad_count: int) -> SegmentLists:
        starts = np.searchsorted(lists.users, np.arange(len(segments) + 2))
        return cls(
            segments, csr_array((lists.ranks, lists.items, starts), (len(segments) + 1, ad_count))
        )

    def get_user_lists(self, segments: pa.Array) -> Lists:
        rows = pc.index_in(segments, self.segments).fill_null(len(self.segments)).to_numpy()
        entries = self.ranks[rows].tocoo()
        return Lists(entries.row, entries.data, entries.col, entries.data)


@dataclass(frozen=True)
class TwoStageRanker:
    """Generates candidates for each user, and ranks only those.

    The users must have a column for each key of `segment_lists`, and a `retrieved` column of ad ids
    in rank order.
    """

    ranker: Ranker
    segment_lists: dict[str, SegmentLists]
    global_lists: dict[str, Array]
    candidates_per_user: int

    @property
    def schema(self) -> pa.Schema:
        return self.ranker.schema

    def rank(self, users: pa.RecordBatch, objective: str, top_k: int) -> Iterator[pa.RecordBatch]:
        for start in range(0, len(users), USERS_PER_BLOCK):
            block = users[start : start + USERS_PER_BLOCK]
            candidates = self.propose_candidates(block)
            lists = self.ranker.rank_candidates(
                block, candidates.users, candidates.items, objective, top_k
            )
            # The rules can leave a user too few candidates. Such a user is ranked over all ads.
            user_indices = pc.index_in(lists["user_id"], block["user_id"]).to_numpy()
            lengths = np.bincount(user_indices, minlength=len(block))
            is_short = lengths < min(top_k, self.ranker.ad_count)
            yield lists.filter(~is_short[user_indices])
            yield from self.ranker.rank(block.filter(is_short), objective, top_k)

    def propose_candidates(self, users: pa.RecordBatch) -> Lists:
        lists = {
            name: source_lists.get_user_lists(users[name])
            for name, source_lists in self.segment_lists.items()
        }
        for name, ads in self.global_lists.items():
            lists[name] = _build_lists(
                np.arange(len(users)).repeat(len(ads)), np.tile(ads, len(users))
            )
        retrieved, pairs = users["retrieved"], users["pairs"]
        lists["retrieved"] = self._build_live_lists(retrieved, retrieved.flatten())
        pair_history = pairs.flatten()
        clicked_ad_ids = pc.if_else(
            pc.greater(pair_history.field("pair_prior_clicks"), 0),
            pair_history.field("ad_id"),
            None,
        )
        lists["clicked"] = self._build_live_lists(pairs, clicked_ad_ids)
        return fuse_lists(
            list(lists.values()), [SOURCE_WEIGHTS[name] for name in lists], self.candidates_per_user
        )

    def _build_live_lists(self, lists: pa.ListArray, ad_ids: pa.Array) -> Lists:
        users, ads = lists.value_parent_indices().to_numpy(), self.ranker.find_ad_rows(ad_ids)
        return _build_lists(users[ads >= 0], ads[ads >= 0])


def _build_lists(users: Array, ads: Array) -> Lists:
    ranks = rank_within_groups(users)
    return Lists(users, ranks, ads, ranks)
