"""Rounds the dual prices to lists that satisfy every budget.

Prices alone leave ties and small budget overruns. So in each round, users request ads, and each ad
grants the requests that fit its remaining budget. There are three phases: select at the dual
prices, fill empty slots, and swap in ads with a higher gain.
"""

from dataclasses import dataclass
from operator import itemgetter

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.groups import cumsum_within_groups
from recsys_spark.arrays.types import Array
from recsys_spark.decisions.allocation.prices import Prices, Problem
from recsys_spark.decisions.allocation.slates import Slates
from recsys_spark.spark.blocks import Blocks, return_to_blocks, with_block_index

MAX_ROUNDS_BY_PHASE = {"priced": 3, "fill": 20, "swap": 10}
# A phase ends after the first round that adds at most this fraction of the weighted gain.
CONVERGENCE_TOLERANCE = 2e-4
BUDGET_SAFETY_FACTOR = 1 - 1e-9  # allows for floating-point error in sums of costs


@dataclass(frozen=True)
class Solution:
    chosen: Blocks[Array]  # boolean masks over the slate matrices
    gains: Array
    spend: Array
    prices: Prices


def round_to_lists(slates: Blocks[Slates], problem: Problem, prices: Prices) -> Solution:
    gain_count, ad_count = len(problem.floors), len(problem.budgets)
    chosen, totals = (
        slates.map(lambda block: np.zeros_like(block.allowed)),
        np.zeros(gain_count + ad_count),
    )
    for phase, max_rounds in MAX_ROUNDS_BY_PHASE.items():
        for _ in range(max_rounds):
            remaining_budgets = problem.budgets * BUDGET_SAFETY_FACTOR - totals[gain_count:]
            current_round = _Round(problem, prices, remaining_budgets, phase)
            state = slates.zip(chosen)
            requests = with_block_index(state.map(current_round.request_ads))
            grants = requests.partition_by(["ad"]).map(current_round.grant_requests)
            grants = return_to_blocks(grants.kernel, grants.empty.schema, slates.block_count)
            next_state = state.zip(grants).map(current_round.apply_grants).checkpoint()
            previous_totals, totals = totals, next_state.map(itemgetter(1)).sum()
            chosen = next_state.map(itemgetter(0))
            if (
                prices.weights @ (totals - previous_totals)[:gain_count]
                <= CONVERGENCE_TOLERANCE * prices.weights @ totals[:gain_count]
            ):
                break
    return Solution(chosen, totals[:gain_count], totals[gain_count:], prices)


@dataclass(frozen=True)
class _Round:
    problem: Problem
    prices: Prices
    remaining_budgets: Array
    phase: str

    def request_ads(self, block: tuple[Slates, Array]) -> pa.Table:
        (slates, chosen), rules = block, self.problem.rules
        eligible = slates.allowed & ~chosen & (slates.costs <= self.remaining_budgets[slates.ads])
        if self.phase == "swap":
            scores = slates.weigh_gains(self.prices.weights)
            preferred = slates.select_best(scores, chosen | eligible, rules)
            alternative_scores = np.where(chosen & ~preferred, scores, 0).max(axis=1, keepdims=True)
            preferred &= scores > alternative_scores
        else:
            scores = slates.compute_net_gains(self.prices.weights, self.prices.ad_prices)
            eligible &= (scores > self.prices.slot_price) | (self.phase == "fill")
            preferred = slates.select_best(
                np.where(chosen, np.inf, scores), chosen | eligible, rules
            )
            alternative_scores = (
                np.where(eligible & ~preferred, scores, 0).max(axis=1, keepdims=True).clip(0)
            )
        flat_indices = np.flatnonzero(preferred & ~chosen)
        costs = slates.costs.ravel()[flat_indices]
        priority = (scores - alternative_scores).ravel()[flat_indices] / np.maximum(
            costs, np.float32(1e-20)
        )
        ads = slates.ads.ravel()[flat_indices]
        return pa.table(
            {"flat_index": flat_indices, "ad": ads, "cost": costs, "priority": priority}
        )

    def grant_requests(self, requests: pa.Table) -> pa.Table:
        """Return each ad's requests in descending `priority` while they fit its budget.

        `priority` is the score that the user would lose without the ad, per unit of cost.
        """
        ads, costs, priority = (requests[name].to_numpy() for name in ("ad", "cost", "priority"))
        granted = (np.bincount(ads, costs, len(self.remaining_budgets)) <= self.remaining_budgets)[
            ads
        ]
        order = np.flatnonzero(~granted)
        order = order[np.lexsort((costs[order], -priority[order], ads[order]))]
        # Normalise by budget, so that one ad's large costs do not reduce the precision of another
        # ad's cumulative sum.
        budget_fractions = costs[order] / self.remaining_budgets[ads[order]]
        granted[order] = cumsum_within_groups(budget_fractions, ads[order]) <= 1
        return requests.select(["block", "flat_index"]).filter(granted)

    def apply_grants(self, block: tuple[tuple[Slates, Array], pa.Table]) -> tuple[Array, Array]:
        (slates, chosen), grants = block
        chosen = chosen.copy()
        chosen.ravel()[grants["flat_index"].to_numpy()] = True
        if self.phase == "swap":
            chosen = slates.select_best(
                slates.weigh_gains(self.prices.weights), chosen, self.problem.rules
            )
        return chosen, slates.sum_chosen(chosen, len(self.remaining_budgets))
