"""Solves the allocation problem under budgets and floors."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from recsys_spark.arrays.types import Array
from recsys_spark.decisions.allocation.prices import Problem, find_prices
from recsys_spark.decisions.allocation.rounding import Solution, round_to_lists
from recsys_spark.decisions.allocation.slates import SelectionRules, Slates
from recsys_spark.errors import UserError
from recsys_spark.spark.blocks import Blocks

FLOOR_ATTEMPTS = 5


@dataclass(frozen=True)
class Solver:
    slates: Blocks[Slates]
    candidate_count: int
    budgets: Array
    rules: SelectionRules

    def solve_weighted(self, gain_index: int = 0, floors: Array | None = None) -> Solution:
        budgets = self.budgets
        floors = np.zeros(len(self.slates.empty.gains)) if floors is None else floors
        slates, problem = (
            self.slates.map(lambda block: block.limit_to_budgets(budgets)),
            Problem(gain_index, floors, budgets, self.rules),
        )
        return round_to_lists(slates, problem, find_prices(slates, self.candidate_count, problem))

    def solve_with_floors(
        self, without_floors: Solution, floor_fractions: dict[str, float]
    ) -> tuple[Solution, dict[str, Any]]:
        """Return the best solution that meets the floors, and a summary of each floor.

        `without_floors` is the solution under the other constraints. Each of `floor_fractions` is a
        fraction of the maximum that its KPI can reach.
        """
        kpi_optima = [
            self.solve_weighted(gain_index) for gain_index in range(1, len(floor_fractions) + 1)
        ]
        maxima = np.array(
            [result.gains[gain_index] for gain_index, result in enumerate(kpi_optima, 1)]
        )
        floors = np.append(0, maxima * list(floor_fractions.values()))

        def compute_shortfall(solution: Solution) -> Array:
            return np.where(floors > 0, np.maximum(floors - solution.gains, 0), 0)

        best, targets, prices = without_floors, floors, without_floors.prices
        for attempt in range(
            FLOOR_ATTEMPTS if max(floor_fractions.values(), default=0) <= 1 else 0
        ):
            if not compute_shortfall(best).any():
                break
            if attempt:  # rounding to lists undershoots the targets slightly, so raise them
                targets = (
                    targets
                    + compute_shortfall(best)
                    + (compute_shortfall(best) > 0) * 2e-4 * 2**attempt * floors
                )
            best = self.solve_weighted(0, targets)
            prices = prices if attempt else best.prices
        if not (
            feasible := [
                result for result in (best, *kpi_optima) if not compute_shortfall(result).any()
            ]
        ):
            raise _create_infeasible_error(
                floor_fractions, best.gains[1:] / np.maximum(maxima, 1e-300)
            )
        best = replace(max(feasible, key=lambda result: result.gains[0]), prices=prices)
        floor_rows = zip(
            floor_fractions,
            maxima,
            floors[1:],
            best.gains[1:],
            best.prices.weights[1:],
            strict=True,
        )
        return best, {
            name: dict(zip(("most", "floor", "reached", "price"), map(float, values), strict=True))
            for name, *values in floor_rows
        }


def _create_infeasible_error(
    floor_fractions: dict[str, float], reached_fractions: Array
) -> UserError:
    violations = (
        f"{name} reaches {reached:.1%} of its maximum, not {required:.1%}"
        for (name, required), reached in zip(
            floor_fractions.items(), reached_fractions, strict=True
        )
        if reached < required
    )
    names = " and ".join(f"allocate.floors.{name}" for name in floor_fractions)
    return UserError(
        f"Infeasible within the budgets and caps: {names}.\n"
        f"In the last attempt, {'; '.join(violations)}. Lower a floor."
    )


def compute_unconstrained_value(slates: Blocks[Slates], rules: SelectionRules) -> Array:
    """Return the total value and the number of filled slots, ignoring budgets and floors."""

    def compute_totals(block: Slates) -> Array:
        chosen = block.select_best(block.gains[0], block.allowed, rules)
        return np.array([block.gains[0][chosen].sum(dtype=np.float64), chosen.sum()])

    return slates.map(compute_totals).sum()
