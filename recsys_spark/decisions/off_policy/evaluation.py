"""Computes the off-policy estimates for a log and a policy."""

from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.hashing import hash_rows, hash_to_uniform
from recsys_spark.arrays.tables import compute_group_codes, get_existing_columns, with_columns
from recsys_spark.config import PolicySettings
from recsys_spark.decisions.off_policy.estimators import Estimator, summarise_estimates
from recsys_spark.decisions.off_policy.reward_model import FOLD_COUNT, RewardModel
from recsys_spark.errors import UserError
from recsys_spark.spark.aggregation import sum_by_key
from recsys_spark.spark.blocks import Blocks, Tables
from recsys_spark.stats.moments import Moments

FIT_SAMPLE_ROWS, MAX_LOGGED_ACTIONS = 300_000, 10_000_000  # both are collected to the driver


def evaluate_policy(
    log: Tables, policy: Tables | pa.Table, keys: list[str], settings: PolicySettings
) -> dict[str, Any]:
    """Estimate the mean reward of `policy`, which depends on the columns `keys`.

    `log` must be partitioned by user, and have a unique `line` per row. A policy that depends on
    the user must be partitioned like `log`. Any other policy is passed as one table.
    """
    pairs = log.zip(policy) if isinstance(policy, Blocks) else log.map(lambda rows: (rows, policy))
    pairs = pairs.map(
        lambda pair: (filter_covered_rows(with_folds(pair[0]), pair[1], keys), pair[1])
    ).persist_to_disk()
    rows = pairs.map(lambda pair: pair[0])
    if not (row_count := rows.count_rows()):
        raise UserError(
            f"The log and the policy have no overlap: no logged row has a {' and '.join(keys)} "
            "that the policy lists."
        )
    action_keys = get_existing_columns(log.empty, "ad_id", "position")
    distinct_actions = sum_by_key(rows.select(action_keys), action_keys)
    logged_actions = distinct_actions.limit(MAX_LOGGED_ACTIONS + 1).toArrow().combine_chunks()
    if len(logged_actions) > MAX_LOGGED_ACTIONS:
        raise UserError(f"The log has over {MAX_LOGGED_ACTIONS:,} pairs of an ad and a position.")
    contexts = [
        name for name in log.empty.column_names if name == "position" or name.startswith("context_")
    ]
    sample = rows.map(
        lambda block: block.filter(hash_to_uniform(block, ["line"]) < FIT_SAMPLE_ROWS / row_count)
    )
    model = RewardModel.fit(sample.to_table().sort_by("line"), contexts)
    estimator = Estimator(keys, model, logged_actions)
    summary = summarise_estimates(
        Moments.merge_all(pairs.map(lambda pair: estimator.compute_sums(*pair)).collect()), settings
    )
    pairs.unpersist()
    summary["rows_without_policy"] = excluded_count = log.count_rows() - row_count
    if excluded_count:
        summary["notes"].append(
            f"{excluded_count:,} logged rows are excluded: the policy has no entry for their keys."
        )
    return summary


def with_folds(rows: pa.Table) -> pa.Table:
    hashes = hash_rows(rows, ["line"], seed=1)
    if get_existing_columns(rows, "user_id"):
        hashes = np.where(rows["user_id"].is_valid(), hash_rows(rows, ["user_id"], seed=1), hashes)
    return with_columns(rows, {"fold": (hashes % np.uint64(FOLD_COUNT)).astype(np.int8)})


def filter_covered_rows(rows: pa.Table, policy: pa.Table, keys: list[str]) -> pa.Table:
    groups = compute_group_codes(keys, rows, policy)
    return rows.filter(np.isin(groups[: len(rows)], groups[len(rows) :]))
