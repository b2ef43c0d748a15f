"""Validation of the log and the policy for off-policy evaluation."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import compute_group_codes, is_repeat, to_float_array, with_columns
from recsys_spark.arrays.types import Array
from recsys_spark.errors import UserError
from recsys_spark.spark.aggregation import count_by_key
from recsys_spark.spark.blocks import Tables

SUM_TOLERANCE = 0.011  # accepts three probabilities of 0.33


def require_propensities(log: Tables, source_name: str) -> None:
    def is_invalid(rows: pa.Table) -> Array:
        propensities = to_float_array(rows["propensity"])
        return ~((propensities > 0) & (propensities <= 1))

    if row := _find_invalid_row(log.select(["ad_id", "propensity"]), is_invalid):
        raise UserError(
            f"{source_name}: a display of ad '{row['ad_id']}' "
            f"has the propensity {row['propensity']}.\n"
            "Each propensity must be the probability, in (0, 1], with which the ad was chosen. "
            "Dropping such rows would bias every estimate."
        )


def require_same_slots(log: Tables, policy: Tables) -> None:
    log_positions, policy_positions = (
        set(count_by_key(rows, "position").toArrow()["position"].drop_null().to_pylist())
        for rows in (log, policy)
    )
    if log_positions - policy_positions and policy_positions - log_positions:
        raise UserError(
            f"Position {min(log_positions - policy_positions):g} is only in the log, and position "
            f"{min(policy_positions - log_positions):g} is only in the policy. "
            "Use the same position numbering in both."
        )


def normalise_policy(policy: Tables, keys: list[str], source_name: str) -> Tables:
    """Validate `policy`, and scale the probabilities of each `keys` group to sum to 1.

    All rows with the same `keys` must be in the same block.
    """

    def with_total(rows: pa.Table) -> pa.Table:
        groups = compute_group_codes(keys, rows)
        return with_columns(rows, {"total": np.bincount(groups, rows["probability"])[groups]})

    def format_keys(row: dict[str, object]) -> str:
        return "".join(f", {key} {row[key]}" for key in keys)

    policy = policy.map(with_total)
    if row := _find_invalid_row(policy, lambda rows: rows["probability"].to_numpy() < 0):
        raise UserError(
            f"{source_name}{format_keys(row)}: ad '{row['ad_id']}' has a negative probability."
        )
    if row := _find_invalid_row(policy, lambda rows: is_repeat(rows, [*keys, "ad_id"])):
        raise UserError(
            f"{source_name}{format_keys(row)}: ad '{row['ad_id']}' is on several rows. Keep one."
        )
    if row := _find_invalid_row(
        policy, lambda rows: np.abs(rows["total"].to_numpy() - 1) > SUM_TOLERANCE
    ):
        raise UserError(
            f"{source_name}{format_keys(row)}: the probabilities add up to {row['total']:g}, not 1."
        )

    def normalise_block(rows: pa.Table) -> pa.Table:
        probabilities = rows["probability"].to_numpy() / rows["total"].to_numpy()
        return with_columns(rows.drop_columns("total"), {"probability": probabilities})

    return policy.map(normalise_block)


def _find_invalid_row(
    blocks: Tables, is_invalid: Callable[[pa.Table], Array]
) -> dict[str, object] | None:
    return next(
        iter(blocks.map(lambda rows: rows.filter(is_invalid(rows))[:1]).to_table().to_pylist()),
        None,
    )
