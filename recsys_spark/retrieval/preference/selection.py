"""Cross-validates each model on held-out banners, and predicts with their best blend."""

from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from recsys_spark.config import Config
from recsys_spark.errors import UserError
from recsys_spark.retrieval.preference.item_bias import estimate_item_bias
from recsys_spark.retrieval.preference.pairs import Baseline, Catalogue, Pairs, Vector
from recsys_spark.retrieval.preference.trees import build_segment_inputs, predict_tree_lifts
from recsys_spark.spark.vectors import MAX_FITTED_ROWS, Projection

CAPTION_COMPONENTS = 16
BLEND_WEIGHT_STEPS = 4


@dataclass(frozen=True)
class Models:
    catalogue: Catalogue
    config: Config
    with_neural: bool

    def predict(self, train: Pairs, queries: Pairs, names: list[str]) -> dict[str, Vector]:
        """Fit each model in `names` on `train` only, and return its predictions for `queries`."""
        captions = self.catalogue.caption_vectors
        baseline = Baseline(train, len(self.catalogue.sizes))
        segments = build_segment_inputs(self.catalogue, baseline)
        observed_bias, predicted_bias = estimate_item_bias(train, baseline, captions)
        train_captions = captions[np.unique(train.banner)[:MAX_FITTED_ROWS]]
        components = Projection.fit(train_captions, CAPTION_COMPONENTS)(captions)

        def predict_lifts(name: str) -> Vector:
            if name == "median":
                return np.zeros(len(queries.p))
            if name == "neural":
                from recsys_spark.retrieval.preference.neural import predict_neural_lifts

                return predict_neural_lifts(
                    train, queries, baseline, segments, components, self.config.train.seed
                )
            caption_features = components if name == "lightgbm_taste" else components[:, :0]
            inputs = (
                segments,
                np.c_[observed_bias, caption_features],
                np.c_[predicted_bias, caption_features],
            )
            return predict_tree_lifts(train, queries, baseline, inputs, self.config.train)

        low, high = train.p.min(), train.p.max()
        return {
            name: baseline.to_preference(queries, predict_lifts(name)).clip(low, high)
            for name in names
        }

    @property
    def names(self) -> list[str]:
        return ["median", "lightgbm", "lightgbm_taste", *(["neural"] if self.with_neural else [])]


def predict_preferences(
    models: Models, train: Pairs, queries: Pairs
) -> tuple[Vector, dict[str, Any]]:
    """Return the predictions for `queries`, and the validation results that chose the blend."""
    banners, banner_codes = np.unique(train.banner, return_inverse=True)
    if len(banners) < 3:
        raise UserError(
            f"Training needs at least 3 banners to validate on, and has {len(banners)}."
        )
    fold_count = min(models.config.preference.folds, len(banners))
    row_folds = (
        np.random.default_rng(models.config.train.seed).permutation(len(banners)) % fold_count
    )[banner_codes]
    out_of_fold = {name: np.empty(len(train.p)) for name in models.names}
    for index in range(fold_count):
        for name, values in models.predict(
            train[row_folds != index], train[row_folds == index], models.names
        ).items():
            out_of_fold[name][row_folds == index] = values

    weight_grid = (
        {name: combination.count(name) / BLEND_WEIGHT_STEPS for name in combination}
        for combination in combinations_with_replacement(models.names, BLEND_WEIGHT_STEPS)
    )
    best_weights = min(
        weight_grid,
        key=lambda weights: np.abs(_blend_predictions(out_of_fold, weights) - train.p).mean(),
    )
    out_of_fold["mix"] = _blend_predictions(out_of_fold, best_weights)
    validation = {
        "banners": len(banners),
        "pairs": len(train.p),
        "folds": fold_count,
        "models": {
            name: _compute_error_metrics(values, train.p) for name, values in out_of_fold.items()
        },
        "mix": best_weights,
    }
    return _blend_predictions(
        models.predict(train, queries, list(best_weights)), best_weights
    ), validation


def _blend_predictions(predictions: dict[str, Vector], weights: dict[str, float]) -> Vector:
    return np.asarray(sum(predictions[name] * weight for name, weight in weights.items()))


def _compute_error_metrics(predicted: Vector, actual: Vector) -> dict[str, float | None]:
    """Return MAE and R2. R2 is None if `actual` is constant."""
    errors = predicted - actual
    r2 = float(1 - np.mean(errors**2) / actual.var()) if np.ptp(actual) else None
    return {"mae": float(np.abs(errors).mean()), "r2": r2}
