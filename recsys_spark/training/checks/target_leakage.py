"""Detects target leakage: a configured feature that alone predicts a label almost perfectly."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa

from recsys_spark.arrays.hashing import hash_to_uniform
from recsys_spark.arrays.tables import to_float_array, with_columns
from recsys_spark.arrays.types import Array
from recsys_spark.definitions.features import TABLE_BY_SOURCE, Feature, Source
from recsys_spark.definitions.targets import Target
from recsys_spark.errors import UserError
from recsys_spark.spark.blocks import Tables
from recsys_spark.training.sampling import get_display_keys, is_in_splits

ROWS_PER_CLASS, MIN_ROWS_PER_CLASS = 10_000, 20


def check_target_leakage(
    samples: Tables, features: Sequence[Feature], targets: Sequence[Target], max_fit: float
) -> None:
    features = [feature for feature in features if feature.source in TABLE_BY_SOURCE]
    names = [feature.name for feature in features]
    if not names or max_fit == 1:
        return
    for target in targets:
        rows = _sample_by_class(samples, target, names)
        for feature in features:
            # For a user attribute, keep one row per `user_id`. Otherwise the tree can memorize the
            # few users who ordered and overstate the score.
            feature_rows = (
                rows.drop_duplicates("user_id") if feature.source == Source.USER_ATTRIBUTE else rows
            )
            if (
                score := score_single_feature(
                    feature_rows[feature.name], feature_rows[target.label], target.binary
                )
            ) > max_fit:
                raise UserError(
                    f"The column '{feature.configured_name}' of {TABLE_BY_SOURCE[feature.source]} "
                    f"alone predicts {target.label} "
                    f"({'AUC' if target.binary else 'R2'} {score:.3f}), so it is "
                    "probably recorded after the display.\nRemove it from the features, or if it "
                    "is known beforehand, set max_single_feature_fit=1."
                )


def score_single_feature(values: pd.Series, labels: pd.Series, is_binary: bool) -> float:
    """Return the AUC, or the R2 on log1p, of a small tree that predicts `labels` from `values`.

    The tree is trained on half of the rows and evaluated on the other half.
    """
    from sklearn.metrics import r2_score, roc_auc_score
    from sklearn.tree import DecisionTreeRegressor

    minority_count = min(labels.sum(), (1 - labels).sum()) if is_binary else labels.nunique()
    if minority_count < MIN_ROWS_PER_CLASS:
        return 0
    y, is_train = np.log1p(labels), np.arange(len(labels)) % 2 == 0
    if not pd.api.types.is_numeric_dtype(values):
        values = values.fillna("")
        values = values.map(y[is_train].groupby(values[is_train]).mean()).fillna(y.mean())
    x = values.astype(float).rank(method="dense").fillna(0).to_frame()
    tree = DecisionTreeRegressor(max_leaf_nodes=64, min_samples_leaf=3).fit(
        x[is_train], y[is_train]
    )
    metric = roc_auc_score if is_binary else r2_score
    return float(
        metric(labels[~is_train] if is_binary else y[~is_train], tree.predict(x[~is_train]))
    )


def _sample_by_class(samples: Tables, target: Target, names: list[str]) -> pd.DataFrame:
    """Return about `ROWS_PER_CLASS` training rows of each class, in random order."""
    keys = get_display_keys(samples.empty)
    class_blocks = samples.select(["split", target.label]).map(
        partial(_assign_classes, target=target)
    )
    class_sizes = np.sum(
        class_blocks.map(lambda classes: np.bincount(classes, minlength=3)).collect(), axis=0
    )
    sampling_rates = np.append(ROWS_PER_CLASS / np.maximum(class_sizes[:2], 1), 0)

    def sample_block(rows: pa.Table) -> pa.Table:
        draws = hash_to_uniform(rows, keys) / np.maximum(
            sampling_rates[_assign_classes(rows, target)], 1e-300
        )
        return with_columns(rows, {"draw": draws}).filter(draws < 1)

    sampled = samples.select(["split", target.label, *keys, *names]).map(sample_block)
    return sampled.to_table().sort_by("draw").to_pandas()


def _assign_classes(rows: pa.Table, target: Target) -> Array:
    """Return each row's class: 1 if positive, 0 if negative or dwell, 2 if the row is unused."""
    labels = to_float_array(rows[target.label])
    is_used = is_in_splits(rows, ["train"]) & ~np.isnan(labels)
    return np.where(is_used, (labels == 1) & target.binary, 2)
