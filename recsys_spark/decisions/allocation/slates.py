"""A block's candidates as users x candidates matrices, and top-K selection on them."""

from dataclasses import dataclass, replace

import numpy as np

from recsys_spark.arrays.groups import find_run_starts, rank_within_groups
from recsys_spark.arrays.top_k import CategoryCap, select_lowest
from recsys_spark.arrays.types import Array


@dataclass(frozen=True)
class SelectionRules:
    top_k: int
    cap: CategoryCap | None = None


@dataclass(frozen=True)
class Slates:
    ads: Array
    # Shape gains x users x candidates: the maximised KPI, then each KPI that has a floor.
    gains: Array
    costs: Array
    allowed: Array  # also false for padding

    @classmethod
    def from_pairs(
        cls, users: Array, ads: Array, gains: Array, costs: Array, allowed: Array
    ) -> Slates:
        """Build slates from one entry per candidate. A user's entries must be contiguous."""
        rows, columns = get_matrix_indices(users)

        def to_padded_matrix(values: Array, dtype: type) -> Array:
            shape = (*values.shape[:-1], rows.max(initial=-1) + 1, columns.max(initial=0) + 1)
            matrix: Array = np.zeros(shape, dtype)
            matrix[..., rows, columns] = values
            return matrix

        # Round up, so that costs that fit a budget in float32 also fit it in float64.
        float32_costs = costs.astype(np.float32)
        float32_costs = np.where(
            float32_costs < costs, np.nextafter(float32_costs, np.float32(np.inf)), float32_costs
        )
        parts = (ads, np.int32), (gains, np.float32), (float32_costs, np.float32), (allowed, bool)
        return cls(*(to_padded_matrix(*part) for part in parts))

    @classmethod
    def concatenate(cls, parts: list[Slates]) -> Slates:
        width = max(part.ads.shape[1] for part in parts)

        def pad_columns(matrix: Array) -> Array:
            return np.pad(matrix, [*[(0, 0)] * (matrix.ndim - 1), (0, width - matrix.shape[-1])])

        fields = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(
            *(np.concatenate(list(map(pad_columns, matrices)), axis=-2) for matrices in fields)
        )

    def take_every(self, step: int) -> Slates:
        return Slates(*(matrix[..., ::step, :] for matrix in vars(self).values()))

    def limit_to_budgets(self, budgets: Array) -> Slates:
        return replace(self, allowed=self.allowed & (self.costs <= budgets[self.ads]))

    def subtract_gain(self, gain_index: int, amount: float) -> Slates:
        gains = self.gains.copy()
        gains[gain_index] -= amount
        return replace(self, gains=gains)

    def weigh_gains(self, weights: Array) -> Array:
        return np.tensordot(weights.astype(np.float32), self.gains, 1)

    def compute_net_gains(self, weights: Array, prices: Array) -> Array:
        return np.asarray(
            self.weigh_gains(weights) - prices.astype(np.float32)[self.ads] * self.costs
        )

    def select_best(self, scores: Array, eligible: Array, rules: SelectionRules) -> Array:
        """Return the mask of each user's top K `eligible` candidates by `scores`."""
        return select_lowest(np.where(eligible, -scores, np.inf), rules.top_k, rules.cap, self.ads)

    def sum_chosen(self, chosen: Array, ad_count: int) -> Array:
        """Return the total of each gain, followed by the spend of each ad."""
        flat_indices = np.flatnonzero(chosen)
        gains = self.gains.reshape(len(self.gains), -1)[:, flat_indices].sum(
            axis=1, dtype=np.float64
        )
        return np.append(
            gains,
            np.bincount(self.ads.ravel()[flat_indices], self.costs.ravel()[flat_indices], ad_count),
        )


def get_matrix_indices(users: Array) -> tuple[Array, Array]:
    return find_run_starts(users).cumsum() - 1, rank_within_groups(users) - 1
