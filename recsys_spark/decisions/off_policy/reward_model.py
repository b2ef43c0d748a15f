"""Predicts the reward from the ad, the position, the context, and their interactions with the ad.

The model is linear in one-hot features, so its mean under a policy is one sparse product, for any
number of ads. It is cross-fitted: each user's rows are predicted by a fit that excludes them.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.sparse.linalg import lsqr

from recsys_spark.arrays.tables import (
    count_by,
    is_text,
    select_most_frequent,
    to_float_array,
    with_lowercase,
)
from recsys_spark.arrays.types import Array

FOLD_COUNT = 3
# Each penalty is equivalent to that many pseudo-observations of zero effect per coefficient.
RIDGE_PENALTIES = (300, 30, 3)
MAX_ADS, MAX_LEVELS, QUANTILE_COUNT = 2000, 30, 8


@dataclass(frozen=True)
class LevelEncoder:
    """Encodes a column by its most frequent values, or by quantiles if it has many numbers.

    Nulls and all other strings share the last level.
    """

    name: str
    levels: pa.Array

    @classmethod
    def from_rows(cls, rows: pa.Table, name: str, limit: int) -> LevelEncoder:
        rows = with_lowercase(rows, [name] if name.startswith("context_") else [])
        levels = select_most_frequent(count_by(rows, name).drop_null(), name, limit + 1)[name]
        if is_text(levels):
            return cls(name, levels[:limit].combine_chunks())
        if len(levels) > limit:
            levels = np.nanquantile(
                to_float_array(rows[name]), np.arange(QUANTILE_COUNT) / QUANTILE_COUNT
            )
        return cls(name, pa.array(np.unique(levels), pa.float64()))

    def __len__(self) -> int:
        return len(self.levels) + 1

    def __call__(self, rows: pa.Table) -> Array:
        if is_text(self.levels):
            rows = with_lowercase(rows, [self.name] if self.name.startswith("context_") else [])
            return np.asarray(pc.index_in(rows[self.name], self.levels).fill_null(len(self.levels)))
        values = to_float_array(rows[self.name])
        codes = np.maximum(np.searchsorted(self.levels, values, "right") - 1, 0)
        return np.where(np.isnan(values), len(self.levels), codes)


@dataclass(frozen=True)
class RewardModel:
    ads: LevelEncoder
    contexts: list[LevelEncoder]
    effects: Array  # folds x ads x features; a prediction is the sum over the row's active features

    @classmethod
    def fit(cls, sample: pa.Table, contexts: list[str]) -> RewardModel:
        """Fit on `sample`, which has `ad_id`, `reward`, `fold` and the columns `contexts`."""
        ads = LevelEncoder.from_rows(sample, "ad_id", MAX_ADS)
        encoders = [LevelEncoder.from_rows(sample, name, MAX_LEVELS) for name in contexts]
        feature_count, feature_indices, ad_codes = (
            _count_features(encoders),
            _encode_features(encoders, sample),
            ads(sample),
        )
        # The first `feature_count` coefficients are shared, and each ad has one more such set.
        column_indices = np.hstack(
            [feature_indices, feature_indices + (ad_codes[:, None] + 1) * feature_count]
        )
        row_offsets = np.arange(len(column_indices) + 1) * column_indices.shape[1]
        shape = (len(column_indices), (len(ads) + 1) * feature_count)
        design_matrix = csr_array(
            (np.ones(column_indices.size), column_indices.ravel(), row_offsets), shape
        )
        rewards, folds = to_float_array(sample["reward"]), sample["fold"].to_numpy()

        def fit_fold(fold: int, penalty: float) -> Array:
            train_rows = np.flatnonzero(folds != fold)
            mean = rewards[train_rows].mean() if len(train_rows) else 0
            coefficients = lsqr(
                design_matrix[train_rows], rewards[train_rows] - mean, penalty**0.5, iter_lim=50
            )[0]
            coefficients = coefficients.reshape(-1, feature_count)
            coefficients[0, 0] += mean
            return np.asarray(coefficients[0] + coefficients[1:])

        def compute_squared_error(model: RewardModel) -> float:
            return float(((model.predict_logged(sample) - rewards) ** 2).sum())

        effects_by_penalty = (
            np.array([fit_fold(fold, penalty) for fold in range(FOLD_COUNT)])
            for penalty in RIDGE_PENALTIES
        )
        return min(
            (cls(ads, encoders, effects) for effects in effects_by_penalty),
            key=compute_squared_error,
        )

    def predict_logged(self, rows: pa.Table) -> Array:
        return self._sum_effects(self.effects, self.ads(rows), rows)

    def predict_under_policy(
        self, rows: pa.Table, log_group_ids: Array, policy: pa.Table, policy_group_ids: Array
    ) -> Array:
        """Return each row's expected prediction under the policy of the row's group."""
        group_count = max(log_group_ids.max(initial=0), policy_group_ids.max(initial=0)) + 1
        entries = policy["probability"].to_numpy(), (policy_group_ids, self.ads(policy))
        probabilities = csr_array(entries, (group_count, len(self.ads)))
        return self._sum_effects(
            np.array([probabilities @ fold_effects for fold_effects in self.effects]),
            log_group_ids,
            rows,
        )

    def _sum_effects(self, effects: Array, effect_indices: Array, rows: pa.Table) -> Array:
        folds = rows["fold"].to_numpy()[:, None]
        return np.asarray(
            effects[folds, effect_indices[:, None], _encode_features(self.contexts, rows)].sum(
                axis=1
            )
        )


def _count_features(encoders: list[LevelEncoder]) -> int:
    return 1 + sum(map(len, encoders))


def _encode_features(encoders: list[LevelEncoder], rows: pa.Table) -> Array:
    """Return the active one-hot index for each row and encoder, after the intercept index 0."""
    indices = (
        _count_features(encoders[:index]) + encoder(rows) for index, encoder in enumerate(encoders)
    )
    return np.column_stack([np.zeros(len(rows), np.int64), *indices])
