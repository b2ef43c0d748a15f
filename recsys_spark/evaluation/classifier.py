"""The SVM's metrics: those of any click model, and its confusion matrix."""

from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import with_columns
from recsys_spark.definitions.targets import CLICK_TARGET
from recsys_spark.evaluation.metric_values import Undefined, serialize_metrics
from recsys_spark.evaluation.metrics import BINARY_METRIC_NAMES, SPLITS
from recsys_spark.evaluation.pointwise import compute_binary_metrics
from recsys_spark.models.svm.model import SvmModel
from recsys_spark.spark.aggregation import sum_by_key
from recsys_spark.spark.blocks import Tables
from recsys_spark.training.sampling import is_in_splits

CONFUSION_KEYS = {
    "true_positives": (1, True),
    "false_negatives": (1, False),
    "false_positives": (0, True),
    "true_negatives": (0, False),
}


def predict_clicks(samples: Tables, svm: SvmModel) -> Tables:
    def predict_block(rows: pa.Table) -> pa.Table:
        rows = rows.filter(is_in_splits(rows, SPLITS))
        p_ctr = svm.predict_columns(rows)["p_ctr"]
        key_columns = rows.select(["user_id", "ad_id", "event_time", "split", "label_click"])
        return with_columns(key_columns, {"p_ctr": p_ctr, "predicts_click": p_ctr >= svm.threshold})

    return samples.map(predict_block)


def evaluate_classifier(predictions: Tables, svm: SvmModel) -> dict[str, Any]:
    pointwise = compute_binary_metrics(
        predictions, {CLICK_TARGET: svm.spec.heads["ctr"].training_mean}
    )
    keys = ["split", "label_click", "predicts_click"]
    grouped = predictions.map(
        lambda rows: with_columns(rows.select(keys), {"n": np.ones(len(rows), int)})
    )
    counts = {
        tuple(map(row.get, keys)): row["n"]
        for row in sum_by_key(grouped, keys).toArrow().to_pylist()
    }
    metrics = {}
    for split in SPLITS:
        confusion = {name: counts.get((split, *key), 0) for name, key in CONFUSION_KEYS.items()}
        true_positives, false_negatives, false_positives, _ = confusion.values()
        undefined_metrics = dict.fromkeys(
            BINARY_METRIC_NAMES, Undefined(f"no {split} display has a label_click")
        )
        metrics[split] = pointwise.get((split, "ctr"), undefined_metrics) | {
            "confusion": confusion,
            "precision": _compute_ratio(
                true_positives, true_positives + false_positives, "no click is predicted"
            ),
            "recall": _compute_ratio(
                true_positives, true_positives + false_negatives, "no display is clicked"
            ),
            "f1": _compute_ratio(
                2 * true_positives,
                2 * true_positives + false_negatives + false_positives,
                "there is no click at all",
            ),
        }
    return serialize_metrics(metrics) | {"threshold": svm.threshold}


def _compute_ratio(numerator: int, denominator: int, reason: str) -> float | Undefined:
    return numerator / denominator if denominator else Undefined(reason)
