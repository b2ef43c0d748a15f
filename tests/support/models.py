"""Random LightGBM models over features of each side."""

import lightgbm
import numpy as np
import pyarrow as pa

from recsys_spark.definitions.features import Feature
from recsys_spark.definitions.targets import DEFAULT_TARGETS
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.models.spec import Calibration, Encoder, Head, ModelSpec, Norm

FEATURES = [
    Feature("user_number", "user"),
    Feature("user_kind", "user", categorical=True),
    Feature("ad_number", "ad"),
    Feature("ad_kind", "ad", categorical=True),
    Feature("pair_count", "pair"),
    Feature("pair_rate", "pair"),
]
CATEGORIES = [f"k{index}" for index in range(70)]


def make_random_matrix(rng, rows, missing=0.1):
    matrix = rng.normal(size=(rows, len(FEATURES))).round(1)
    matrix[:, [1, 3]] = rng.integers(len(CATEGORIES), size=(rows, 2))
    matrix[:, 4] = rng.poisson(1, rows)
    matrix[rng.random(matrix.shape) < missing] = np.nan
    return matrix


def make_random_booster(rng, leaves=15, trees=20, missing=0.1):
    matrix = make_random_matrix(rng, 3000, missing)
    x = np.nan_to_num(matrix, nan=1.5)
    label = x[:, 0] * x[:, 2] + (x[:, 1] % 3 == x[:, 3] % 2) + x[:, 4] * (x[:, 5] > x[:, 0])
    parameters = {
        "num_leaves": leaves,
        "min_data_in_leaf": 3,
        "min_data_per_group": 5,
        "verbose": -1,
    }
    label, names = label + rng.normal(size=len(x)), [feature.name for feature in FEATURES]
    data = lightgbm.Dataset(matrix, label, feature_name=names, categorical_feature=[1, 3])
    return lightgbm.train(parameters | {"num_threads": 1}, data, trees)


def make_model(trees):
    heads = {
        target.name: Head(
            calibration=Calibration(binary=target.binary, slope=0.8, intercept=-target.binary),
            norm=Norm(low=0.1, high=0.6 if target.binary else 9),
            training_mean=0.3,
            training_rows=1,
            trees=1,
        )
        for target in DEFAULT_TARGETS
        if target.name in trees
    }
    spec = ModelSpec(
        id="test",
        backend="barrier",
        encoder=Encoder(
            features=FEATURES, vocabularies={"user_kind": CATEGORIES, "ad_kind": CATEGORIES}
        ),
        heads=heads,
        unavailable={
            target.name: f"no {target.name} data"
            for target in DEFAULT_TARGETS
            if target.name not in trees
        },
        notes=[],
        default_values={},
        feature_settings={},
    )
    return LightGbmModel(spec, trees)


NO_HISTORY = [0.0, 0.3]


def to_feature_values(values, side):
    features = [feature for feature in FEATURES if feature.side == side]
    return {
        feature.name: None
        if np.isnan(value)
        else CATEGORIES[int(value)]
        if feature.categorical
        else value
        for feature, value in zip(features, values, strict=True)
    }


def make_random_grid(rng, users, ads):
    """Return the ranker's two inputs, and the equivalent users x ads x features matrix."""
    grid = np.empty((users, ads, 6))
    grid[:, :, :2] = make_random_matrix(rng, users)[:, None, :2]
    grid[:, :, 2:4] = make_random_matrix(rng, ads)[:, 2:4]
    grid[:, 1, 2:4] = grid[:, 0, 2:4]  # Two identical ads, whose scores tie.
    grid[:, :, 4:] = NO_HISTORY
    has_history = rng.random((users, ads)) < 0.15
    has_history[0] = False
    grid[has_history, 4:] = make_random_matrix(rng, has_history.sum())[:, 4:]
    expired_pair = {"ad_id": "no longer live"} | to_feature_values([3.0, 1.0], "pair")
    user_rows = [
        {
            "user_id": str(user_index),
            **to_feature_values(grid[user_index, 0, :2], "user"),
            "pairs": None,
        }
        | (
            {
                "pairs": [
                    expired_pair,
                    *(
                        {
                            "ad_id": str(ad_index),
                            **to_feature_values(grid[user_index, ad_index, 4:], "pair"),
                        }
                        for ad_index in np.flatnonzero(has_history[user_index])
                    ),
                ]
            }
            if user_index
            else {}
        )
        for user_index in range(users)
    ]
    ad_rows = [
        {
            "ad_id": str(ad_index),
            **to_feature_values(grid[0, ad_index, 2:4], "ad"),
            **to_feature_values(NO_HISTORY, "pair"),
        }
        for ad_index in range(ads)
    ]
    return pa.RecordBatch.from_pylist(user_rows), pa.Table.from_pylist(ad_rows), grid


def select_greedily(scores, is_eligible, k, categories, max_count):
    """Return the indices of one user's list: a reference for selection under the rules."""
    selected = []
    for ad in sorted(np.flatnonzero(is_eligible), key=lambda ad: -scores[ad]):
        listed = [(categories[other] or "").lower() for other in selected]
        if not max_count or not categories[ad] or listed.count(categories[ad].lower()) < max_count:
            selected.append(ad)
    return selected[:k]
