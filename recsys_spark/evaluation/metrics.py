"""Computes all metrics of a model, in the format of metrics.json."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import to_float_array
from recsys_spark.definitions.targets import CLICK_TARGET
from recsys_spark.evaluation.listwise import METRIC_NAMES, RANDOM, compute_ranking_metrics
from recsys_spark.evaluation.metric_values import Undefined, serialize_metrics
from recsys_spark.evaluation.pointwise import compute_binary_metrics, compute_regression_metrics
from recsys_spark.evaluation.predictions import SPLITS
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.spark.blocks import Tables
from recsys_spark.spark.dataframes import run_concurrently
from recsys_spark.training.sampling import is_in_splits

BINARY_METRIC_NAMES = (
    "roc_auc",
    "pr_auc",
    "logloss",
    "positive_rate",
    "predicted_over_observed",
    "user_gauc",
)


def evaluate_predictions(predictions: Tables, objectives: Objectives, group: str) -> dict[str, Any]:
    spec = objectives.spec
    training_means = {item: spec.heads[item.name].training_mean for item in spec.trained_targets}
    ranking, order_rates_7d, *pointwise_parts = run_concurrently(
        lambda: compute_ranking_metrics(predictions, objectives),
        lambda: _compute_7d_order_rates(predictions),
        lambda: compute_binary_metrics(predictions, training_means),
        *(
            partial(compute_regression_metrics, predictions, target, mean)
            for target, mean in training_means.items()
            if not target.binary
        ),
    )
    pointwise = {**part for part in pointwise_parts}
    metrics: dict[str, Any] = {}
    for split in SPLITS:
        metrics[split] = split_metrics = {}
        for target in spec.targets:
            reason = spec.unavailable.get(target.name, f"no {split} display has a {target.label}")
            split_metrics[target.name] = pointwise.get(
                (split, target.name)
            ) or _build_undefined_metrics(
                BINARY_METRIC_NAMES if target.binary else ("rmse", "mae"), "baseline", reason
            )
        rate = order_rates_7d.get(split)
        split_metrics["order"]["positive_rate_7d"] = (
            Undefined(f"no {split} display has a label_order_7d") if rate is None else rate
        )
        split_metrics["ranking"] = {}
        for name in objectives.definitions:
            reason = (
                objectives.get_unavailable_reason(name) or f"no {group} has two or more displays"
            )
            split_metrics["ranking"][name] = ranking.get((split, name)) or (
                {"groups": 0, **_build_undefined_metrics(METRIC_NAMES, RANDOM, reason), "notes": []}
            )
    unavailable = {
        name: unavailable_reason
        for name in objectives.definitions
        if (unavailable_reason := objectives.get_unavailable_reason(name))
    }
    metadata = {"group": group, "unavailable_objectives": unavailable, "notes": spec.notes}
    return serialize_metrics(metrics) | metadata


def _compute_7d_order_rates(predictions: Tables) -> dict[str, float]:
    def count_labels(rows: pa.Table) -> list[list[int]]:
        labels = to_float_array(rows["label_order_7d"])
        return [
            [int((labels[is_in_splits(rows, [split])] == label).sum()) for label in (0, 1)]
            for split in SPLITS
        ]

    counts_by_split = zip(
        SPLITS, np.sum(predictions.map(count_labels).collect(), axis=0).tolist(), strict=True
    )
    return {
        split: positives / (negatives + positives)
        for split, (negatives, positives) in counts_by_split
        if negatives + positives
    }


def _build_undefined_metrics(
    names: Iterable[str], baseline_key: str, reason: str
) -> dict[str, Any]:
    metrics = dict.fromkeys(names, Undefined(reason))
    return {**metrics, baseline_key: metrics}


def find_uninformative_targets(metrics: dict[str, Any], splits: Sequence[str]) -> list[str]:
    """Return the targets besides clicks whose model is no better than a constant in any split.

    `multi` would normalize such predictions, amplifying their noise to the target's full weight.
    """

    def is_uninformative(values: dict[str, Any]) -> bool:
        loss = "rmse" if "rmse" in values else "logloss"
        if values[loss] is None or values["baseline"][loss] is None:
            return False
        # Drift in the positive rate raises the log loss even of a model that ranks well.
        auc = values.get("roc_auc", 0)  # None if the period has one class only
        return values[loss] >= values["baseline"][loss] and auc is not None and auc <= 0.5

    return [
        name
        for name in metrics["val"]
        if name not in (CLICK_TARGET.name, "ranking")
        and any(is_uninformative(metrics[split][name]) for split in splits)
    ]
