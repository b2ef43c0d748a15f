"""Pointwise metrics of each model, with the same definitions as in scikit-learn."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.groups import cumsum_within_groups, find_run_bounds, find_run_starts
from recsys_spark.arrays.tables import compute_group_codes, sum_by, to_float_array
from recsys_spark.arrays.types import Array
from recsys_spark.definitions.targets import Target
from recsys_spark.evaluation.metric_values import Undefined
from recsys_spark.evaluation.predictions import SPLITS
from recsys_spark.spark.aggregation import sum_by_key
from recsys_spark.spark.blocks import Tables
from recsys_spark.stats.metrics import compute_log_losses
from recsys_spark.training.sampling import is_in_splits

# The leading bits of a float64 probability increase monotonically with its value. Dropping 42 bits
# gives 1,024 buckets between consecutive powers of two.
DROPPED_BITS = 42

type MetricsBySplitAndTarget = dict[tuple[str, str], dict[str, Any]]


class BinaryMetricSums(NamedTuple):
    row_count: float
    positives: float
    prediction_sum: float
    loss_sum: float
    gauc_row_count: float
    weighted_auc_sum: float
    ordered_pairs: float
    precision_sum: float


def compute_binary_metrics(
    predictions: Tables, training_means: Mapping[Target, float]
) -> MetricsBySplitAndTarget:
    """Return the metrics by (split, target).

    The baseline predicts the rate in `training_means` for every display.
    """
    split_targets = [
        (split, target) for split in SPLITS for target in training_means if target.binary
    ]
    if not split_targets:
        return {}
    additive_sums = predictions.map(
        lambda rows: [
            _compute_additive_sums(*_get_labelled_arrays(rows, *key)) for key in split_targets
        ]
    )
    sums = np.c_[
        np.sum(additive_sums.collect(), axis=0), _compute_curve_sums(predictions, split_targets)
    ]
    return {
        (split, target.name): _compute_metrics_from_sums(
            BinaryMetricSums(*values), training_means[target]
        )
        for (split, target), values in zip(split_targets, sums.tolist(), strict=True)
        if values[0]
    }


def compute_regression_metrics(
    predictions: Tables, target: Target, training_mean: float
) -> MetricsBySplitAndTarget:
    """Return RMSE and MAE by (split, target). The baseline always predicts `training_mean`."""

    def sum_errors(rows: pa.Table, split: str) -> list[float]:
        _, predicted, labels = _get_labelled_arrays(rows, split, target)
        errors = np.abs([predicted - labels, training_mean - labels])
        return [len(labels), *(errors**2).sum(axis=1), *errors.sum(axis=1)]

    totals = np.sum(
        predictions.map(lambda rows: [sum_errors(rows, split) for split in SPLITS]).collect(),
        axis=0,
    )
    return {
        (split, target.name): {
            "rows": int(row_count),
            "rmse": math.sqrt(squares / row_count),
            "mae": errors / row_count,
            "baseline": {
                "rmse": math.sqrt(baseline_squares / row_count),
                "mae": baseline_errors / row_count,
            },
        }
        for split, (row_count, squares, baseline_squares, errors, baseline_errors) in zip(
            SPLITS, totals.tolist(), strict=True
        )
        if row_count
    }


def _get_labelled_arrays(rows: pa.Table, split: str, target: Target) -> tuple[Array, Array, Array]:
    """Return the user codes, predictions and labels of the labelled rows of `split`."""
    labels = to_float_array(rows[target.label])
    is_selected = is_in_splits(rows, [split]) & ~np.isnan(labels)
    users = compute_group_codes(["user_id"], rows)
    return (
        users[is_selected],
        to_float_array(rows[target.prediction])[is_selected],
        labels[is_selected],
    )


def _compute_additive_sums(users: Array, predicted: Array, labels: Array) -> list[float]:
    """Return the first six fields of `BinaryMetricSums` for one block.

    The GAUC sums weight each user's AUC by display count, over the users who have both classes.
    """
    loss = compute_log_losses(labels, predicted).sum()
    order = np.lexsort((predicted, users))
    users, predicted, labels = users[order], predicted[order], labels[order]
    mid_ranks = (
        np.mean(find_run_bounds(find_run_starts(users, predicted)), axis=0)
        - find_run_bounds(find_run_starts(users))[0]
        + 1
    )
    totals = np.array(
        [
            np.bincount(users, weights)
            for weights in (np.ones(len(labels)), labels, labels * mid_ranks)
        ]
    )
    row_counts, positives, rank_sums = totals[:, (totals[1] > 0) & (totals[1] < totals[0])]
    auc = (rank_sums - positives * (positives + 1) / 2) / (positives * (row_counts - positives))
    return [len(labels), labels.sum(), predicted.sum(), loss, row_counts.sum(), row_counts @ auc]


def _compute_curve_sums(predictions: Tables, split_targets: list[tuple[str, Target]]) -> Array:
    """Return `ordered_pairs` and `precision_sum` for each of `split_targets`.

    The sums are exact: they run over every distinct prediction in descending order. Each task sorts
    complete buckets.
    """

    def count_by_threshold(rows: pa.Table, series_index: int) -> pa.Table:
        _, predicted, labels = _get_labelled_arrays(rows, *split_targets[series_index])
        bucket = (series_index + 1 << 32) - 1 - (predicted.view(np.int64) >> DROPPED_BITS)
        counts = {"positives": labels.astype(np.int64), "n": np.ones(len(labels), np.int64)}
        return sum_by(pa.table({"bucket": bucket, "p": predicted, **counts}), ["bucket", "p"])

    series_count = len(split_targets)
    thresholds = predictions.map(
        lambda rows: pa.concat_tables(
            count_by_threshold(rows, series_index) for series_index in range(series_count)
        )
    )
    thresholds = (
        thresholds.partition_by(["bucket"])
        .map(partial(sum_by, keys=["bucket", "p"]))
        .persist_to_disk()
    )
    totals = sum_by_key(thresholds.select(["bucket", "positives", "n"]), ["bucket"]).toArrow()
    buckets, *counts = (column.to_numpy() for column in totals.sort_by("bucket").columns)
    preceding_counts = [
        cumsum_within_groups(bucket_counts, buckets >> 32) - bucket_counts
        for bucket_counts in counts
    ]

    def sum_curve_terms(rows: pa.Table) -> Array:
        rows = rows.sort_by([("bucket", "ascending"), ("p", "descending")])
        bucket, _, positives, row_counts = (column.to_numpy() for column in rows.columns)
        cumulative_positives, cumulative_rows = (
            preceding[np.searchsorted(buckets, bucket)]
            + cumsum_within_groups(threshold_counts, bucket)
            for preceding, threshold_counts in zip(
                preceding_counts, (positives, row_counts), strict=True
            )
        )
        ordered_pairs = (row_counts - positives) * (cumulative_positives - positives / 2)
        terms = (ordered_pairs, positives * (cumulative_positives / cumulative_rows))
        return np.column_stack([np.bincount(bucket >> 32, term, series_count) for term in terms])

    curve_sums = np.sum(thresholds.map(sum_curve_terms).collect(), axis=0)
    thresholds.unpersist()
    return np.asarray(curve_sums)


def _compute_metrics_from_sums(sums: BinaryMetricSums, training_rate: float) -> dict[str, Any]:
    positives, negatives, rate = (
        sums.positives,
        sums.row_count - sums.positives,
        sums.positives / sums.row_count,
    )
    one_class = Undefined(f"every label in this split is {rate:g}")
    no_users = Undefined("no user has both outcomes in this split")
    has_gauc = sums.gauc_row_count > 0

    def build_metrics(
        roc_auc: float, pr_auc: float, loss: float, mean_prediction: float, gauc: float
    ) -> dict[str, Any]:
        return {
            "roc_auc": roc_auc if positives and negatives else one_class,
            "pr_auc": pr_auc if positives else one_class,
            "logloss": loss,
            "positive_rate": rate,
            "predicted_over_observed": mean_prediction / rate if positives else one_class,
            "user_gauc": gauc if has_gauc else no_users,
        }

    model_metrics = build_metrics(
        sums.ordered_pairs / max(positives * negatives, 1),
        sums.precision_sum / max(positives, 1),
        sums.loss_sum / sums.row_count,
        sums.prediction_sum / sums.row_count,
        sums.weighted_auc_sum / max(sums.gauc_row_count, 1),
    )
    constant_loss = -rate * math.log(training_rate) - (1 - rate) * math.log1p(-training_rate)
    return {
        "rows": int(sums.row_count),
        **model_metrics,
        "baseline": build_metrics(0.5, rate, constant_loss, training_rate, 0.5),
    }
