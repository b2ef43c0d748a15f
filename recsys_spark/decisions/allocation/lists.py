"""Computes each user's list, each ad's spend, and the cost of each constraint."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import to_float_array, with_columns
from recsys_spark.arrays.top_k import CategoryCap
from recsys_spark.arrays.types import Array
from recsys_spark.config import AllocationSettings
from recsys_spark.decisions.allocation.candidates import CandidateConverter, validate_summaries
from recsys_spark.decisions.allocation.rounding import Solution
from recsys_spark.decisions.allocation.slates import SelectionRules
from recsys_spark.decisions.allocation.solver import Solver, compute_unconstrained_value
from recsys_spark.spark.blocks import Tables

CONSTRAINTS = ("frequency_cap", "category_cap", "budgets", "floors")


@dataclass(frozen=True)
class Allocation:
    lists: Tables
    ads: pa.Table
    summary: dict[str, Any]


def allocate_lists(
    candidates: Tables, campaigns: pa.Table, top_k: int, settings: AllocationSettings
) -> Allocation:
    """Allocate up to `top_k` ads to each user.

    `campaigns` has the live ads, sorted by `ad_id`, with `bid`, `category` and the `allowance` of
    this run. `candidates` must be partitioned by user, and must have `recent_displays` if
    `settings.frequency_cap` is set.
    """
    ids, bids = campaigns["ad_id"].combine_chunks(), np.nan_to_num(to_float_array(campaigns["bid"]))
    converter = CandidateConverter(ids, bids, settings)
    prepared = candidates.map(converter.prepare_block).persist_to_disk()
    candidate_count, not_live_count, user_count, min_value = validate_summaries(
        prepared.map(converter.summarise_block).collect()
    )
    # Scores can be negative. The offset makes them positive, so that a filled slot always has a
    # higher value than an empty one.
    converter = replace(converter, offset=0 if min_value > 0 else 1e-6 - min_value)
    slates = prepared.map(converter.to_slates).persist_to_disk()
    uncapped_rules = rules = SelectionRules(top_k)
    if settings.category_cap:
        cap = CategoryCap.from_values(campaigns["category"], settings.category_cap)
        rules = SelectionRules(top_k, cap)
    solver = Solver(slates, candidate_count, campaigns["allowance"].to_numpy(), rules)
    without_floors = solver.solve_weighted()
    solution, floor_summary = solver.solve_with_floors(
        without_floors, {str(name): fraction for name, fraction in settings.floors.items()}
    )

    # The constraints are added one at a time, so their costs sum to the total loss of value.
    step_totals = [compute_unconstrained_value(slates, uncapped_rules)] * 3
    if settings.frequency_cap:
        step_totals[0] = compute_unconstrained_value(
            prepared.map(replace(converter, is_capped=False).to_slates), uncapped_rules
        )
    if settings.category_cap:
        step_totals[2] = compute_unconstrained_value(slates, rules)
    length_histograms = [
        _count_list_lengths(result, top_k) for result in (without_floors, solution)
    ]
    step_totals += [
        np.array([result.gains[0], histogram @ np.arange(top_k + 1)])
        for result, histogram in zip((without_floors, solution), length_histograms, strict=True)
    ]
    values, filled_slots = np.transpose(step_totals)
    values, empty_slots = (
        values - converter.offset * filled_slots,
        -np.diff(filled_slots, prepend=user_count * top_k).astype(int),
    )
    gap = max(solution.prices.bound - solution.gains[0], 0)
    summary = {
        "maximised": settings.maximise,
        "total": values[-1],
        "unconstrained": values[0],
        "gap_to_bound": gap / (abs(values[-1]) + gap) if gap else 0.0,
        "costs": dict(zip(CONSTRAINTS, (0.0 - np.diff(values)).tolist(), strict=True)),
        "floors": floor_summary,
        "expected_spend": float(solution.spend.sum()),
        "users": user_count,
        "candidates_not_live": not_live_count,
        "short_lists": int(length_histograms[1][:-1].sum()),
        "slots_left_empty_by": dict(
            zip(("candidates", *CONSTRAINTS), empty_slots.tolist(), strict=True)
        ),
    }
    ad_columns = {"expected_spend": solution.spend, "price": solution.prices.ad_prices}
    lists = prepared.zip(solution.chosen).map(converter.to_lists)
    return Allocation(lists, with_columns(campaigns, ad_columns), summary)


def _count_list_lengths(solution: Solution, top_k: int) -> Array:
    """Return a histogram whose element `i` is the number of lists with `i` ads."""
    return solution.chosen.map(
        lambda chosen: np.bincount(chosen.sum(axis=1), minlength=top_k + 1)
    ).sum()
