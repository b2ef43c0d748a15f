"""The exact top K for batches of users. Runs in Spark tasks, and without Spark."""

from collections.abc import Iterator
from copy import copy
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.types import Floats, Indices
from recsys_spark.config import RuleSettings
from recsys_spark.models.protocol import Margins, Model
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.rules import ListRules
from recsys_spark.ranking.selection import (
    RankedPairs,
    ScorePairs,
    select_top_pairs,
    select_with_fallback_ads,
)

LIST_COLUMNS = {
    "user_id": pa.string(),
    "rank": pa.int32(),
    "ad_id": pa.string(),
    "score": pa.float64(),
}
PAIRS_PER_BLOCK = 16_000_000
MAX_USERS_PER_BLOCK = 512


class Ranker:
    def __init__(
        self,
        model: Model,
        objectives: Objectives,
        ads: pa.Table,
        rules: RuleSettings | None = None,
    ) -> None:
        """`ads` and each batch of users must be rows of a snapshot at the same timestamp."""
        self.ads = ads = ads.sort_by("ad_id")  # ties are then broken by the lowest `ad_id`
        self._ad_ids, self.ad_count = ads["ad_id"].combine_chunks(), len(ads)
        self._objectives, self.weights = objectives, np.ones(len(ads))
        self._scorer, self.targets = model.build_scorer(ads), model.spec.targets
        self.rules = ListRules(rules or RuleSettings(), ads)
        predictions = {target.prediction: pa.float64() for target in self.targets}
        self.schema = pa.schema(LIST_COLUMNS | predictions)

    def with_weights(self, weights: Floats) -> Ranker:
        """Return a copy that multiplies each score by the ad's weight, such as a bid.

        `weights` must be sorted by `ad_id`.
        """
        ranker = copy(self)
        ranker.weights = weights
        return ranker

    def find_ad_rows(self, ad_ids: pa.Array) -> Indices:
        """Return the row index of each of `ad_ids`, or -1 for an ad that is not live."""
        return np.asarray(pc.index_in(ad_ids, self._ad_ids).fill_null(-1), np.intp)

    def split_into_blocks(self, users: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Yield slices of `users` whose users x ads matrices have a bounded size."""
        block_size = min(MAX_USERS_PER_BLOCK, max(1, PAIRS_PER_BLOCK // self.ad_count))
        for start in range(0, len(users), block_size):
            yield users[start : start + block_size]

    def rank(self, users: pa.RecordBatch, objective: str, top_k: int) -> Iterator[pa.RecordBatch]:
        """Yield batches with the `top_k` ads of each user, out of all eligible ads."""
        ad_inputs = self._objectives.read_ad_inputs(objective, self.ads)
        for block in self.split_into_blocks(users):
            margins = self._scorer.score_users(block)
            bounds = self._objectives.compute_upper_bounds(objective, margins, ad_inputs)
            score_pairs = partial(self._score_pairs, margins, objective)
            top_pairs = self.select_lists(block, bounds * self.weights, score_pairs, top_k)
            yield self._build_record_batch(block, top_pairs)

    def select_lists(
        self, users: pa.RecordBatch, upper_bounds: Floats, score_pairs: ScorePairs, top_k: int
    ) -> RankedPairs:
        """Apply the rules, and return each user's `top_k` by any score."""
        if (is_eligible := self.rules.find_eligible(users)) is not None:
            upper_bounds = np.where(is_eligible, upper_bounds, -np.inf)
        return select_with_fallback_ads(
            upper_bounds,
            score_pairs,
            top_k,
            self.rules.diversity,
            self.rules.find_stopped_pairs(users),
        )

    def rank_candidates(
        self,
        users: pa.RecordBatch,
        user_indices: Indices,
        ad_indices: Indices,
        objective: str,
        top_k: int,
    ) -> pa.RecordBatch:
        """Return each user's `top_k` out of the pairs (`user_indices[i]`, `ad_indices[i]`)."""
        is_kept = np.ones(len(ad_indices), bool)
        if (is_stopped := self.rules.find_stopped_pairs(users)) is not None:
            is_kept &= ~is_stopped[user_indices, ad_indices]
        if (is_eligible := self.rules.find_eligible(users)) is not None:
            is_kept &= is_eligible[user_indices, ad_indices]
        user_indices, ad_indices = user_indices[is_kept], ad_indices[is_kept]
        user_indices, ad_indices = np.divmod(
            np.sort(user_indices * np.int64(self.ad_count) + ad_indices), self.ad_count
        )
        margins = self._scorer.score_users(users)
        values = self._score_pairs(margins, objective, user_indices, ad_indices)
        top_pairs = select_top_pairs(user_indices, ad_indices, values, top_k, self.rules.diversity)
        return self._build_record_batch(users, top_pairs)

    def score_ranked_pairs(
        self,
        users: pa.RecordBatch,
        user_indices: Indices,
        ranks: Indices,
        ad_indices: Indices,
        objective: str,
    ) -> pa.RecordBatch:
        """Score the pairs (`user_indices[i]`, `ad_indices[i]`), keeping the given `ranks`."""
        margins = self._scorer.score_users(users)
        values = self._score_pairs(margins, objective, user_indices, ad_indices)
        return self._build_record_batch(users, RankedPairs(user_indices, ranks, ad_indices, values))

    def predict_pairs(
        self, users: pa.RecordBatch, user_indices: Indices, ad_indices: Indices
    ) -> dict[str, Floats]:
        """Return the output of each of the model's heads for the pairs, by the head's name."""
        return self._calibrate_pairs(self._scorer.score_users(users), user_indices, ad_indices)

    def _calibrate_pairs(
        self, margins: dict[str, Margins], user_indices: Indices, ad_indices: Indices
    ) -> dict[str, Floats]:
        return {
            name: head.calibration(margins[name].compute_exact(user_indices, ad_indices))
            for name, head in self._objectives.spec.heads.items()
        }

    def _score_pairs(
        self,
        margins: dict[str, Margins],
        objective: str,
        user_indices: Indices,
        ad_indices: Indices,
    ) -> dict[str, Floats]:
        predicted = self._calibrate_pairs(margins, user_indices, ad_indices)
        ad_inputs = self._objectives.read_ad_inputs(objective, self.ads)
        pair_inputs = {name: values[ad_indices] for name, values in ad_inputs.items()}
        scores = self._objectives.score_inputs(objective, predicted, pair_inputs)
        return predicted | {"score": scores * self.weights[ad_indices]}

    def _build_record_batch(self, users: pa.RecordBatch, pairs: RankedPairs) -> pa.RecordBatch:
        null_column = pa.nulls(len(pairs.ranks), pa.float64())
        return pa.record_batch(
            {
                "user_id": users["user_id"].take(pairs.user_indices),
                "rank": pairs.ranks,
                "ad_id": self._ad_ids.take(pairs.ad_indices),
                "score": pairs.values["score"],
                **{
                    target.prediction: pairs.values.get(target.name, null_column)
                    for target in self.targets
                },
            }
        ).cast(self.schema)
