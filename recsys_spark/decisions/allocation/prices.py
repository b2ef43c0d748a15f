"""The Lagrangian dual: a price on each ad's spend, and a bonus on each KPI that has a floor.

Given these multipliers, each user's optimal list is independent of the other users.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import minimize

from recsys_spark.arrays.types import Array
from recsys_spark.decisions.allocation.slates import SelectionRules, Slates
from recsys_spark.spark.blocks import Blocks

SAMPLED_CANDIDATES = 600_000  # the sample is collected to the driver
CORRECTION_PASSES, MAX_RESTARTS, MAX_EVALUATIONS = 3, 4, 80
# Relative to the magnitude of the maximised gain. A floor that needs more is infeasible.
MAX_BONUS = 1000
# Revenue and clicks are proportional to spend, so at one price all candidates of an ad tie, and the
# optimiser stalls. Charging each slot this fraction of the mean gain breaks the tie.
SLOT_PRICE = 0.005


@dataclass(frozen=True)
class Problem:
    """Maximise the gain at `gain_index`, subject to `floors` per gain, `budgets` and `rules`."""

    gain_index: int
    floors: Array
    budgets: Array
    rules: SelectionRules


@dataclass(frozen=True)
class Prices:
    weights: Array  # one per gain
    ad_prices: Array
    bound: float  # upper bound on the objective of any feasible solution
    slot_price: float


def find_prices(slates: Blocks[Slates], candidate_count: int, problem: Problem) -> Prices:
    """Solve the dual on a sample of users, correcting its limits with passes over all users."""
    step = -(-candidate_count // SAMPLED_CANDIDATES)
    sample = Slates.concatenate(slates.map(lambda block: block.take_every(step)).collect())
    gain_magnitudes = np.abs(sample.gains[problem.gain_index][sample.allowed])
    slot_price = SLOT_PRICE * float(gain_magnitudes.sum()) / max(len(gain_magnitudes), 1)
    subtract_slot_price = partial(
        Slates.subtract_gain, gain_index=problem.gain_index, amount=slot_price
    )
    sample, charged_slates = subtract_slot_price(sample), slates.map(subtract_slot_price)
    dual, iterates = _Dual(sample, problem), []

    def compute_bound_and_slack(blocks: Blocks[Slates], point: Array) -> tuple[float, Array]:
        weights, prices = dual.split_variables(point)
        totals = blocks.map(
            partial(_compute_demand, weights=weights, prices=prices, problem=problem)
        ).sum()
        slack = dual.limits - dual.compute_usage(totals)
        return float(totals[problem.gain_index] + point @ slack), slack

    limits, point = dual.limits / step, np.zeros(len(dual.limits))
    for _ in range(CORRECTION_PASSES if step > 1 else 1):
        point = dual.solve(limits, point)
        bound, slack = compute_bound_and_slack(charged_slates, point)
        iterates.append((bound, point))
        limits = (
            dual.compute_usage(_compute_demand(sample, *dual.split_variables(point), problem))
            + slack / step
        )
    point = min(iterates, key=lambda iterate: iterate[0])[1]
    return Prices(
        *dual.split_variables(point),
        bound=compute_bound_and_slack(slates, point)[0],
        slot_price=slot_price,
    )


def _compute_demand(slates: Slates, weights: Array, prices: Array, problem: Problem) -> Array:
    net_gains = slates.compute_net_gains(weights, prices)
    return slates.sum_chosen(
        slates.select_best(net_gains, slates.allowed & (net_gains > 0), problem.rules), len(prices)
    )


class _Dual:
    """The dual problem, with one variable per constraint of the form `usage <= limit`."""

    def __init__(self, sample: Slates, problem: Problem) -> None:
        self._sample, self._problem, gain_count = sample, problem, len(problem.floors)
        self._constrained_indices = np.flatnonzero(
            np.append(problem.floors > 0, np.isfinite(problem.budgets))
        )
        self._signs = np.where(self._constrained_indices < gain_count, -1, 1)
        self.limits = (
            np.append(problem.floors, problem.budgets)[self._constrained_indices] * self._signs
        )

        # Scale the variables so that the curvature of the dual is about equal along each.
        ads, costs = sample.ads[sample.allowed], sample.costs[sample.allowed].astype(float)
        gains = sample.gains[:, sample.allowed].astype(float)
        squared_sums = np.append(
            (gains**2).sum(axis=1), np.bincount(ads, costs**2, len(problem.budgets))
        )
        self._is_in_sample = squared_sums[self._constrained_indices] > 0
        self._mean_gain = float(np.abs(gains[problem.gain_index]).mean()) if len(ads) else 0
        self._scales = (self._mean_gain or 1) / np.sqrt(
            np.where(squared_sums > 0, squared_sums, 1)[self._constrained_indices]
        )
        self._upper_bounds = np.where(self._signs < 0, MAX_BONUS * len(ads) ** 0.5, np.inf)

    def compute_usage(self, totals: Array) -> Array:
        return np.asarray(totals[self._constrained_indices] * self._signs)

    def split_variables(self, point: Array) -> tuple[Array, Array]:
        variables = np.zeros(len(self._problem.floors) + len(self._problem.budgets))
        variables[self._constrained_indices] = point
        variables[self._problem.gain_index] += 1
        return variables[: len(self._problem.floors)], variables[len(self._problem.floors) :]

    def solve(self, limits: Array, start: Array) -> Array:
        if not len(limits) or not self._mean_gain:
            return start
        # A correction can make a small budget negative, which would make its price unbounded.
        limits = np.where(self._signs > 0, np.maximum(limits, 0), limits)

        def compute_objective(scaled: Array) -> tuple[float, Array]:
            point = scaled * self._scales
            totals = _compute_demand(self._sample, *self.split_variables(point), self._problem)
            slack = (limits - self.compute_usage(totals)) * self._is_in_sample
            value = totals[self._problem.gain_index] + point @ slack
            return value / self._mean_gain, slack * self._scales / self._mean_gain

        scaled, best_value = start / self._scales, np.inf
        bounds = np.c_[np.zeros(len(limits)), self._upper_bounds]
        for _ in range(MAX_RESTARTS):  # the dual is not smooth, so L-BFGS-B can stall
            options = {"maxfun": MAX_EVALUATIONS, "ftol": 1e-7}
            result = minimize(
                compute_objective,
                scaled,
                jac=True,
                method="L-BFGS-B",
                bounds=bounds,
                options=options,
            )
            scaled, has_converged = result.x, result.fun > best_value - 1e-4 * abs(result.fun)
            if has_converged or start.any():
                break
            best_value = result.fun
        return np.asarray(scaled * self._scales)
