"""Feature importance, and feature drift between the training and test periods."""

from typing import Any

import numpy as np
import pandas as pd

from recsys_spark.definitions.features import Feature
from recsys_spark.models.lightgbm.forest import sum_split_gains
from recsys_spark.models.lightgbm.model import LightGbmModel

MAX_FEATURES = 10
BIN_COUNT = 10
CALENDAR_PERIOD_FEATURES = ("weekday", "is_weekend")


def compute_feature_importance(model: LightGbmModel) -> dict[str, list[tuple[str, float]]]:
    """Return, for each target, the features with the largest fraction of the split gain."""
    families = [feature.family for feature in model.spec.encoder.features]
    importance = {}
    for name, model_text in model.trees.items():
        gains = pd.Series(sum_split_gains(model_text, len(families))).groupby(families).sum()
        importance[name] = list((gains[gains > 0] / gains.sum()).nlargest(MAX_FEATURES).items())
    return importance


def compute_drift(
    train: pd.DataFrame, test: pd.DataFrame, features: list[Feature]
) -> list[dict[str, Any]]:
    stability_indices = pd.Series(
        [compute_stability_index(train[feature.name], test[feature.name]) for feature in features],
        [feature.family for feature in features],
    )
    expected_names = {feature.name for feature in features if _is_drift_expected(feature)}
    largest = stability_indices.groupby(level=0).max().nlargest(MAX_FEATURES + 5)
    return [
        {"name": name, "index": index, "is_expected": name in expected_names}
        for name, index in largest.items()
    ]


def _is_drift_expected(feature: Feature) -> bool:
    """Return whether `feature` is cumulative or depends on the calendar period."""
    if history := feature.aggregation:
        return history.aggregate in ("count", "sum", "age") and history.is_cumulative
    return feature.name in CALENDAR_PERIOD_FEATURES


def compute_stability_index(before: pd.Series, after: pd.Series) -> float:
    """Return the population stability index.

    Missing values form a separate bin.

    >>> round(compute_stability_index(pd.Series([*"ab"] * 500), pd.Series([*"abbb"] * 250)), 2)
    0.27
    """
    combined = pd.concat([before, after], ignore_index=True)
    if not pd.api.types.is_numeric_dtype(combined):
        bins = pd.Index(before.value_counts().index[:BIN_COUNT]).get_indexer(combined) + 1
    else:
        edges = before.astype(float).quantile(np.arange(1, BIN_COUNT) / BIN_COUNT).to_numpy()
        bins = np.searchsorted(np.unique(edges), combined.astype(float))
    bins = np.where(combined.isna(), BIN_COUNT + 1, bins)
    counts = np.array(
        [
            np.bincount(period_bins, minlength=BIN_COUNT + 2)
            for period_bins in np.split(bins, [len(before)])
        ]
    )
    smoothed = counts[:, counts.any(axis=0)] + 0.5
    before_fractions, after_fractions = smoothed / smoothed.sum(axis=1, keepdims=True)
    return float((after_fractions - before_fractions) @ np.log(after_fractions / before_fractions))
