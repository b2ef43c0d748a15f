"""IPS, SNIPS, direct-method and doubly robust estimates, with intervals clustered by user."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import (
    compute_group_codes,
    get_existing_columns,
    look_up,
    to_float_array,
)
from recsys_spark.arrays.types import Array
from recsys_spark.config import PolicySettings
from recsys_spark.decisions.off_policy.reward_model import RewardModel
from recsys_spark.errors import UserError
from recsys_spark.stats.moments import Estimate, Moments, compute_t_interval

MIN_EFFECTIVE_ROWS, MIN_EFFECTIVE_REWARDS = 100, 20


@dataclass(frozen=True)
class Estimator:
    """Computes the per-user terms of the estimates.

    `keys` are the columns on which the policy depends. `logged_actions` has each distinct `ad_id`
    of the log, per `position` if the log has that column.
    """

    keys: list[str]
    model: RewardModel
    logged_actions: pa.Table

    def compute_sums(self, rows: pa.Table, policy: pa.Table) -> Moments:
        """Return the moments of the per-user sums. `policy` must cover every row of `rows`."""
        group_ids = compute_group_codes(self.keys, rows, policy)
        log_group_ids, policy_group_ids = group_ids[: len(rows)], group_ids[len(rows) :]
        probabilities = look_up(policy, rows, [*self.keys, "ad_id"])["probability"].fill_null(0)
        weights, rewards = (
            to_float_array(probabilities) / to_float_array(rows["propensity"]),
            to_float_array(rows["reward"]),
        )
        direct = self.model.predict_under_policy(rows, log_group_ids, policy, policy_group_ids)
        terms = {
            "rows": np.ones(len(rows)),
            "reward": rewards,
            "squared_reward": rewards**2,
            "weight": weights,
            "squared_weight": weights**2,
            "weighted_reward": weights * rewards,
            "direct": direct,
            "robust": direct + weights * (rewards - self.model.predict_logged(rows)),
            "unsupported": self._compute_unsupported_mass(
                rows, log_group_ids, policy, policy_group_ids
            ),
        }
        users = np.arange(len(rows))
        if get_existing_columns(rows, "user_id"):  # a row without an id counts as a separate user
            has_user_id = np.asarray(rows["user_id"].is_valid())
            users = np.where(has_user_id, compute_group_codes(["user_id"], rows) + len(rows), users)
        users = np.unique(users, return_inverse=True)[1]
        return Moments.from_columns(
            {name: np.bincount(users, term) for name, term in terms.items()}
        )

    def _compute_unsupported_mass(
        self, rows: pa.Table, log_group_ids: Array, policy: pa.Table, policy_group_ids: Array
    ) -> Array:
        """Return each row's policy probability of ads never logged at the row's position."""
        action_columns = self.logged_actions.column_names
        if "position" not in self.keys and "position" in action_columns:
            positions = to_float_array(rows["position"])
            unsupported_mass = np.zeros(len(rows))
            for position in np.unique(positions):
                row_mask = positions == position if position == position else np.isnan(positions)
                position_column = pa.array(np.full(len(policy), position), from_pandas=True)
                unsupported_mass[row_mask] = self._sum_unsupported_by_group(
                    policy.append_column("position", position_column), policy_group_ids
                )[log_group_ids[row_mask]]
            return unsupported_mass
        return np.asarray(self._sum_unsupported_by_group(policy, policy_group_ids)[log_group_ids])

    def _sum_unsupported_by_group(self, policy: pa.Table, group_ids: Array) -> Array:
        is_unsupported = np.asarray(
            look_up(self.logged_actions, policy, self.logged_actions.column_names)[
                "ad_id"
            ].is_null()
        )
        return np.bincount(group_ids, policy["probability"].to_numpy() * is_unsupported)


def summarise_estimates(sums: Moments, settings: PolicySettings) -> dict[str, Any]:
    if sums.count < 2:
        raise UserError(
            "The log has only one user or one row. A confidence interval needs at least 2."
        )
    rows, weight, alpha = sums["rows"], sums["weight"], settings.alpha
    # The expected weight is 1 if the log supports the policy, so a significant deficit measures the
    # unsupported probability mass.
    weight_upper_bound = sums.compute_interval(weight / rows, 0.001)["high"]
    unsupported_share = min(max((sums["unsupported"] / rows).value, 1 - weight_upper_bound), 1)
    if not weight.value or unsupported_share > settings.max_unsupported_share:
        raise UserError(
            f"The log and the policy have too little overlap: {unsupported_share:.0%} of the "
            "policy's actions never occur in the log.\nCheck that both use the same ids and "
            "positions, or collect a log with rank.exploration.share above 0."
        )
    robust, logged = sums["robust"] / rows, sums["reward"] / rows
    effective_sample_size = sums.count * weight.value**2 / sums["squared_weight"].value
    weighted_reward = sums["weighted_reward"]
    is_sparse = weighted_reward.value**2 <= MIN_EFFECTIVE_REWARDS * sums.compute_variance(
        weighted_reward
    )
    # With few rewards, the sample variance can be near 0 by chance, so the reward variance of the
    # whole log sets a floor.
    variance_floor = (
        is_sparse
        * ((sums["squared_reward"] / rows).value - logged.value**2)
        / effective_sample_size
    )

    def compute_interval(estimate: Estimate) -> dict[str, float]:
        return compute_t_interval(
            estimate.value,
            max(sums.compute_variance(estimate), variance_floor),
            sums.count - 1,
            alpha,
        )

    direct, dr = (sums["direct"] / rows).value, compute_interval(robust)
    return {
        "estimates": {
            "ips": compute_interval(weighted_reward / rows),
            "snips": compute_interval(weighted_reward / weight),
            # The error of the direct method is the bias of the reward model, which only the
            # correction term of the doubly robust estimate measures.
            "dm": {"value": direct, "low": min(direct, dr["low"]), "high": max(direct, dr["high"])},
            "dr": dr,
        },
        "logged": sums.compute_interval(logged, alpha),
        "gain_over_logged": compute_interval(robust - logged),
        "confidence": 1 - alpha,
        "rows": round(rows.value * sums.count),
        "users": sums.count,
        "effective_sample_size": effective_sample_size,
        "mean_weight": (weight / rows).value,
        "unsupported_share": unsupported_share,
        "notes": _build_notes(
            effective_sample_size,
            is_sparse,
            unsupported_share,
            sums.compute_interval(weight / rows, 0.001)["low"],
        ),
    }


def _build_notes(
    effective_sample_size: float,
    is_sparse: bool,
    unsupported_share: float,
    weight_lower_bound: float,
) -> list[str]:
    notes = {
        "Few rewards were logged for the policy's actions. Intervals are approximate.": is_sparse,
        f"The effective sample size is only {effective_sample_size:.0f}, "
        "so the intervals may be too narrow.": (effective_sample_size < MIN_EFFECTIVE_ROWS),
        f"The log cannot support {unsupported_share:.0%} of the policy. IPS assigns that part "
        "zero reward, and the other estimators extrapolate it.": unsupported_share >= 0.01,
        "The mean weight is significantly above 1, so propensities are probably too small.": (
            weight_lower_bound > 1
        ),
    }
    return [note for note, applies in notes.items() if applies]
