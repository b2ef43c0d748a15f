"""Ranking metrics of each objective over the displays of one request or session."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.groups import find_run_bounds, find_run_starts
from recsys_spark.arrays.tables import compute_group_codes, find_first_in_group, to_float_array
from recsys_spark.arrays.types import Array
from recsys_spark.evaluation.metric_values import Undefined
from recsys_spark.evaluation.predictions import SPLITS
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.spark.blocks import Tables
from recsys_spark.stats.metrics import compute_cumulative_discounts
from recsys_spark.training.sampling import is_in_splits

CUTOFFS = (5, 10)
# NDCG maps a metric name to its outcome and cutoff, and TOP1 maps one to its outcome.
NDCG = {f"ndcg@{k}_{outcome}": (outcome, k) for outcome in ("click", "order") for k in CUTOFFS}
TOP1 = {
    "top1_click_rate": "click",
    "top1_order_rate_24h": "order",
    "top1_avg_dwell_sec": "dwell",
    "top1_multi_utility": "utility",
}
METRIC_NAMES = (*NDCG, *TOP1)
RANDOM = "random"


def compute_ranking_metrics(
    predictions: Tables, objectives: Objectives
) -> dict[tuple[str, str], Any]:
    """Return the metrics by (split, objective), each with those of a random order.

    Tied displays get the average discount of their ranks, as in scikit-learn, so a constant score
    gives exactly the expectation of a random order.
    """
    metrics: dict[tuple[str, str], Any] = {}
    blocks = predictions.map(
        lambda rows: [_compute_block_sums(rows, split, objectives) for split in SPLITS]
    ).collect()
    for split, split_sums in zip(SPLITS, zip(*blocks, strict=True), strict=True):
        sums = Counter[Any]()
        for block_sums in split_sums:
            sums.update(block_sums)
        if sums["groups"]:
            metrics |= {
                (split, name): _compute_policy_metrics(sums, name) for name in objectives.available
            }
    return metrics


def select_multi_row_groups(rows: pa.Table) -> tuple[pa.Table, Array]:
    """Return the rows whose group has at least two rows, and their dense group codes."""
    rows = rows.filter(rows["group_id"].is_valid())
    groups = compute_group_codes(["group_id"], rows)
    is_multi_row = np.bincount(groups)[groups] > 1
    return rows.filter(is_multi_row), np.unique(groups[is_multi_row], return_inverse=True)[1]


def compute_tie_averaged_discounts(
    groups: Array, scores: Array, cutoffs: tuple[int, ...]
) -> dict[int, Array]:
    """Return, for each cutoff, each row's discount when its group is sorted by `scores`."""
    order = np.lexsort((-scores, groups))
    sorted_indices, starts = np.argsort(order), find_run_bounds(find_run_starts(groups[order]))[0]
    first, last = find_run_bounds(find_run_starts(groups[order], scores[order]))
    preceding_counts, last_tied_ranks = (
        (first - starts)[sorted_indices],
        (last - starts + 1)[sorted_indices],
    )
    return {
        k: (
            compute_cumulative_discounts(last_tied_ranks, k)
            - compute_cumulative_discounts(preceding_counts, k)
        )
        / (last_tied_ranks - preceding_counts)
        for k in cutoffs
    }


def _compute_block_sums(rows: pa.Table, split: str, objectives: Objectives) -> dict[Any, float]:
    """Return the sums and counts of one block from which the metrics are computed.

    A group counts for an outcome only if all its labels are known. The others are marked by NaN.
    """
    rows, groups = select_multi_row_groups(rows.filter(is_in_splits(rows, [split])))
    labels = {target.name: to_float_array(rows[target.label]) for target in objectives.spec.targets}
    utility = (
        objectives.score_outcomes("multi", labels)
        if objectives.multi_weights
        else np.full(len(rows), np.nan)
    )
    outcomes = {
        "click": labels["ctr"],
        "order": labels["order"],
        "dwell": labels["dwell"],
        "utility": utility,
    }
    sum_by_group = partial(np.bincount, groups)

    sums: dict[Any, Any] = {"groups": len(sum_by_group())}
    for name, outcome in outcomes.items():
        is_known = ~np.isnan(sum_by_group(outcome))
        varies = sum_by_group(outcome != outcome[find_first_in_group(groups)]) > 0
        sums |= {(name, "known"): is_known.sum(), (name, "varies"): (is_known & varies).sum()}
    scores = {name: to_float_array(rows[f"group_score_{name}"]) for name in objectives.available}
    for policy, score in (scores | {RANDOM: np.zeros(len(rows))}).items():
        discounts = compute_tie_averaged_discounts(groups, score, (1, *CUTOFFS))
        group_metrics: dict[str, Array] = {
            name: sum_by_group(outcomes[outcome_name] * discounts[1])
            for name, outcome_name in TOP1.items()
        }
        for name, (outcome_name, k) in NDCG.items():
            ideal_dcg = compute_cumulative_discounts(
                np.nan_to_num(sum_by_group(outcomes[outcome_name])).astype(int), k
            )
            group_metrics[name] = (
                sum_by_group(outcomes[outcome_name] * discounts[k])[ideal_dcg > 0]
                / ideal_dcg[ideal_dcg > 0]
            )
        for name, values in group_metrics.items():
            sums |= {(policy, name): np.nansum(values), name: np.isfinite(values).sum()}
    return sums


def _compute_policy_metrics(sums: Counter[Any], policy: str) -> dict[str, Any]:
    outcome_by_metric = {name: outcome for name, (outcome, _) in NDCG.items()} | TOP1

    def compute_metric(name: str, source_policy: str) -> Any:
        if not sums[outcome_by_metric[name], "known"]:
            return Undefined(
                f"no group has a known {outcome_by_metric[name]} for all of its displays"
            )
        if not sums[name]:
            return Undefined(f"no group has a positive {outcome_by_metric[name]}")
        return float(
            sums[source_policy if sums[outcome_by_metric[name], "varies"] else RANDOM, name]
            / sums[name]
        )

    return {
        "groups": sums["groups"],
        **{name: compute_metric(name, policy) for name in METRIC_NAMES},
        RANDOM: {name: compute_metric(name, RANDOM) for name in METRIC_NAMES},
        "notes": [
            f"The {outcome} outcome never varies within a group, so this log cannot evaluate it."
            for outcome in TOP1.values()
            if sums[outcome, "known"] and not sums[outcome, "varies"]
        ],
    }
