"""Fills a fraction of the slots with random ads, so that logs support off-policy evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.top_k import CategoryCap
from recsys_spark.arrays.types import Array, Floats, Indices
from recsys_spark.config import ExplorationSettings
from recsys_spark.ranking.candidates import TwoStageRanker
from recsys_spark.ranking.ranker import Ranker


@dataclass(frozen=True)
class Explorer:
    """Replaces the ad in each slot with probability `exploration_rate`.

    The replacement is sampled uniformly from the eligible ads that were not kept.
    """

    ranker: Ranker | TwoStageRanker
    exploration_rate: float
    seed: int
    timestamp_us: int

    @property
    def schema(self) -> pa.Schema:
        return self.ranker.schema.append(pa.field("propensity", pa.float64()))

    def rank(self, users: pa.RecordBatch, objective: str, top_k: int) -> Iterator[pa.RecordBatch]:
        exact_ranker = self.ranker if isinstance(self.ranker, Ranker) else self.ranker.ranker
        slot_count = min(top_k, exact_ranker.ad_count)
        for block in exact_ranker.split_into_blocks(users):
            lists = pa.Table.from_batches(self.ranker.rank(block, objective, top_k))
            user_indices = pc.index_in(lists["user_id"], block["user_id"]).to_numpy()
            slots = (user_indices, lists["rank"].to_numpy() - 1)
            top_ads = np.full((len(block), slot_count), -1)
            top_ads[slots] = exact_ranker.find_ad_rows(lists["ad_id"])
            if (is_eligible := exact_ranker.rules.find_eligible(block)) is None:
                is_eligible = np.broadcast_to(True, (len(block), exact_ranker.ad_count))
            explore = explore_eligible_ads
            if cap := exact_ranker.rules.diversity:
                explore = partial(explore_one_slot, cap=cap)
            shown_ads, propensities = explore(
                top_ads, is_eligible, self.exploration_rate, self._draw_uniforms(block, slot_count)
            )
            rows, slot_indices = np.nonzero(is_filled := top_ads >= 0)
            scored = exact_ranker.score_ranked_pairs(
                block, rows, slot_indices + 1, shown_ads[is_filled], objective
            )
            yield scored.append_column("propensity", pa.array(propensities[is_filled]))

    def _draw_uniforms(self, users: pa.RecordBatch, slot_count: int) -> np.ndarray:
        """Return two uniform draws for each user and slot.

        `timestamp_us` is part of the hash key, so that each nightly run explores different ads.
        """
        # Imported lazily, because it loads pandas, which would slow the start of `recommend`.
        from recsys_spark.arrays.hashing import hash_to_uniform

        rows, draw_indices = np.indices((len(users), 2 * slot_count)).reshape(2, -1)
        user_ids = users["user_id"].dictionary_encode().take(rows)
        keys = pa.table(
            {"user": user_ids, "draw": draw_indices, "ts": np.full(len(rows), self.timestamp_us)}
        )
        return (
            hash_to_uniform(keys, keys.column_names, self.seed)
            .reshape(-1, 2, slot_count)
            .swapaxes(0, 1)
        )


def with_exploration(
    ranker: Ranker | TwoStageRanker, settings: ExplorationSettings, timestamp_us: int
) -> Ranker | TwoStageRanker | Explorer:
    return (
        Explorer(ranker, settings.share, settings.seed, timestamp_us) if settings.share else ranker
    )


def explore_eligible_ads(
    top_ads: Indices, is_eligible: Array, exploration_rate: float, draws: Floats
) -> tuple[Indices, Floats]:
    """Return the shown ads and their propensities. In `top_ads`, -1 is an empty slot."""
    shown_ads, propensities = top_ads.copy(), np.zeros(top_ads.shape)
    eligible_counts = is_eligible.sum(axis=1)
    for count in np.unique(eligible_counts[eligible_counts > 0]).tolist():
        rows, slots = np.flatnonzero(eligible_counts == count), slice(count)
        # These users' ads are numbered by their index among the user's eligible ads.
        offsets = np.arange(len(rows))[:, None]
        eligible_pairs = np.flatnonzero(is_eligible[rows])
        top_pairs = offsets * is_eligible.shape[1] + top_ads[rows, slots]
        top = np.searchsorted(eligible_pairs, top_pairs) - offsets * count
        shown = explore_slots(top, count, exploration_rate, *draws[:, rows, slots])
        shown_ads[rows, slots] = eligible_pairs[shown + offsets * count] % is_eligible.shape[1]
        propensities[rows, slots] = compute_propensities(top, shown, count, exploration_rate)
    return shown_ads, propensities


def explore_one_slot(
    top_ads: Indices, is_eligible: Array, exploration_rate: float, draws: Floats, cap: CategoryCap
) -> tuple[Indices, Floats]:
    """Like `explore_eligible_ads`, but explore at most one slot per list, within `cap`.

    With several slots, the propensities under a cap would have no closed form.
    """
    shown_ads, propensities = top_ads.copy(), np.zeros(top_ads.shape)
    users, slots = np.nonzero(top_ads >= 0)
    slot_rates = np.minimum(exploration_rate, 1 / np.maximum((top_ads >= 0).sum(axis=1), 1))
    is_unlisted, counts = is_eligible.copy(), np.zeros((len(top_ads), int(cap.codes.max()) + 1))
    is_unlisted[users, top_ads[users, slots]] = False
    np.add.at(counts, (users, cap.codes[top_ads[users, slots]]), 1)
    has_capacity = (counts < cap.max_count)[:, cap.codes]
    for slot in range(top_ads.shape[1]):
        ads = top_ads[rows := np.flatnonzero(top_ads[:, slot] >= 0), slot]
        is_option = is_unlisted[rows] & (has_capacity[rows] | (cap.codes == cap.codes[ads, None]))
        is_option[np.arange(len(rows)), ads] = True
        option_counts, rates = is_option.sum(axis=1), slot_rates[rows]
        is_explored = draws[0, rows, 0] // rates == slot
        option_indices = (draws[1, rows, 0] * option_counts)[is_explored, None].astype(int)
        drawn_ads = (is_option[is_explored].cumsum(axis=1) > option_indices).argmax(axis=1)
        shown_ads[rows[is_explored], slot] = drawn_ads
        is_kept = shown_ads[rows, slot] == ads
        propensities[rows, slot] = rates / option_counts + is_kept * (1 - rates)
    return shown_ads, propensities


def explore_slots(
    top_ads: Indices,
    ad_count: int,
    exploration_rate: float,
    explore_draws: np.ndarray,
    ad_draws: np.ndarray,
) -> Indices:
    """Return `top_ads` (users x slots) with random ads in the explored slots.

    `explore_draws` and `ad_draws` are uniform draws of the same shape. They select the slots to
    explore and the replacement ads.
    """
    # The sentinel index `ad_count` marks an open slot.
    shown_ads = np.where(explore_draws < exploration_rate, ad_count, top_ads)
    for slot in range(top_ads.shape[1]):
        rows = np.flatnonzero(shown_ads[:, slot] == ad_count)
        used_ads = np.sort(shown_ads[rows], axis=1)
        free_index = (ad_draws[rows, slot] * (ad_count - (used_ads < ad_count).sum(axis=1))).astype(
            np.intp
        )
        # Convert the index among unused ads to an ad index by skipping each used ad before it.
        is_before = (used_ads < ad_count) & (
            used_ads - np.arange(top_ads.shape[1]) <= free_index[:, None]
        )
        shown_ads[rows, slot] = free_index + is_before.sum(axis=1)
    return shown_ads


def compute_propensities(
    top_ads: Indices, shown_ads: Indices, ad_count: int, exploration_rate: float
) -> np.ndarray:
    """Return the exact probability of each of `shown_ads` in its slot."""
    from scipy.stats import binom

    slot_count = top_ads.shape[1]

    def compute_draw_probability(open_count: int) -> float:
        """Return the probability that a given unused ad is drawn for a given slot.

        This is the joint probability with `open_count` given slots being open, of which that slot
        is the first.
        """
        other_open_counts = np.arange(slot_count - open_count + 1)
        free_ad_counts = ad_count - slot_count + open_count + other_open_counts
        return exploration_rate**open_count * float(
            binom.pmf(other_open_counts, slot_count - open_count, exploration_rate)
            @ (1 / free_ad_counts)
        )

    offsets = np.arange(len(top_ads))[:, None] * ad_count
    is_moved = np.isin(shown_ads + offsets, top_ads + offsets)
    return np.where(
        shown_ads == top_ads,
        1 - exploration_rate + compute_draw_probability(1),
        np.where(is_moved, compute_draw_probability(2), compute_draw_probability(1)),
    )
