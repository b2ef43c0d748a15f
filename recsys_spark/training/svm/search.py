"""Selects the kernel, class weight and regularisation by time-series cross-validation."""

from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.classification import LinearSVC
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as F
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score

from recsys_spark.arrays.tables import get_event_times_us
from recsys_spark.arrays.types import Array, Floats
from recsys_spark.config import SvmSettings
from recsys_spark.config.training import Kernel
from recsys_spark.models.spec import Encoder
from recsys_spark.models.svm.kernels import RandomFeatures
from recsys_spark.models.svm.model import Hyperplane
from recsys_spark.models.svm.terms import Term, build_term_matrix
from recsys_spark.spark.blocks import Tables
from recsys_spark.spark.vectors import as_lists


@dataclass(frozen=True)
class Hyperparameters:
    kernel: Kernel
    degree: int | None
    class_weight: float
    regularisation: float


def fit_hyperplane(
    rows: Tables,
    encoder: Encoder,
    terms: list[Term],
    features: RandomFeatures,
    parameters: Hyperparameters,
    max_iterations: int,
) -> Hyperplane:
    """Fit a hyperplane to `rows` with Spark ML's LinearSVC."""

    def expand_block(block: pa.Table) -> pa.Table:
        expanded = features.expand_terms(build_term_matrix(terms, encoder.encode(block)))
        weights = _compute_row_weights(block, parameters)
        return pa.table({"x": as_lists(expanded), "label": block["label_click"], "weight": weights})

    expanded = rows.map(expand_block).to_dataframe().withColumn("x", array_to_vector(F.col("x")))
    fitted = LinearSVC(
        featuresCol="x",
        weightCol="weight",
        regParam=parameters.regularisation,
        maxIter=max_iterations,
        tol=1e-4,
        # Standardization would weaken the penalty on rare tiers relative to common ones.
        standardization=False,
    ).fit(expanded.localCheckpoint())
    weights = fitted.coefficients.toArray().tolist()
    return Hyperplane(terms=terms, features=features, weights=weights, intercept=fitted.intercept)


def fit_trial_weights(
    x: Floats, rows: pa.Table, parameters: Hyperparameters, max_iterations: int
) -> Floats:
    """Minimise LinearSVC's loss on a small sample, locally, and return the weights.

    Spark ML would run one job per iteration.
    """
    signs, row_weights = (
        rows["label_click"].to_numpy() * 2.0 - 1,
        _compute_row_weights(rows, parameters),
    )
    row_weights = row_weights / row_weights.sum()
    # As in Spark ML, the optimizer works on centred columns of unit variance.
    scale = 1 / np.where(x.std(axis=0) > 0, x.std(axis=0), np.inf)
    x = ((x - x.mean(axis=0)) * scale).astype(np.float32)

    def compute_loss(coefficients: Floats) -> tuple[float, Floats]:
        weights = coefficients[:-1] * scale
        slack = 1 - signs * (x @ coefficients[:-1].astype(np.float32) + coefficients[-1])
        margin_gradients = np.where(slack > 0, -signs * row_weights, 0)
        gradient = (
            margin_gradients.astype(np.float32) @ x + parameters.regularisation * weights * scale
        )
        value = row_weights @ slack.clip(0) + parameters.regularisation * (weights @ weights) / 2
        return value, np.append(gradient, margin_gradients.sum())

    initial_coefficients = np.zeros(x.shape[1] + 1)
    result = minimize(
        compute_loss,
        initial_coefficients,
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": max_iterations},
    )
    return np.asarray(result.x[:-1] * scale)


def _compute_row_weights(rows: pa.Table, parameters: Hyperparameters) -> Floats:
    is_click = rows["label_click"].to_numpy() == 1
    return np.asarray(np.where(is_click, parameters.class_weight, 1.0) * rows["weight"].to_numpy())


class HyperparameterSearch:
    """Evaluates each fold with a model of the rows whose label window closed before the fold."""

    def __init__(
        self,
        sample: pa.Table,
        encoder: Encoder,
        terms: list[Term],
        click_window: int,
        settings: SvmSettings,
    ) -> None:
        self._sample, self._terms, self._settings = sample, terms, settings
        self._matrix, self._clicks = encoder.encode(sample), sample["label_click"].to_numpy()
        times = get_event_times_us(sample)
        fold_starts = np.sort(times)[
            np.linspace(0, len(times), settings.folds + 2, dtype=int)[1:-1]
        ]
        self._folds = [
            (train_mask, test_mask)
            for start, end in zip(fold_starts, [*fold_starts[1:], times.max() + 1], strict=True)
            for train_mask, test_mask in [
                (times < start - click_window, (times >= start) & (times < end))
            ]
            if all(len(set(self._clicks[mask])) == 2 for mask in (train_mask, test_mask))
        ]
        self.auc_by_parameters: dict[Hyperparameters, float] = {}

    def find_best_parameters(self) -> Hyperparameters:
        """Return the hyperparameters with the highest mean AUC, searching in two steps.

        The kernel is selected with the first class weight and regularisation. Those two are then
        searched with that kernel.
        """
        settings = self._settings
        kernels = [
            Hyperparameters(kernel, degree, settings.class_weights[0], settings.regularisations[0])
            for kernel in settings.kernels
            for degree in (settings.degrees if kernel == "polynomial" else [None])
        ]
        if not self._folds:
            return kernels[0]
        for parameters in kernels:
            self._evaluate_candidates([parameters])
        best_kernel = max(self.auc_by_parameters, key=self.auc_by_parameters.__getitem__)
        pairs = product(settings.class_weights, settings.regularisations)
        candidates = [
            replace(best_kernel, class_weight=class_weight, regularisation=regularisation)
            for class_weight, regularisation in pairs
        ]
        self._evaluate_candidates(
            [parameters for parameters in candidates if parameters != best_kernel]
        )
        return max(self.auc_by_parameters, key=self.auc_by_parameters.__getitem__)

    def list_trials(self) -> list[dict[str, Any]]:
        return [
            asdict(parameters) | {"roc_auc": auc}
            for parameters, auc in self.auc_by_parameters.items()
        ]

    def sample_features(self, parameters: Hyperparameters) -> RandomFeatures:
        terms, settings = build_term_matrix(self._terms, self._matrix), self._settings
        return RandomFeatures.sample_features(
            parameters.kernel, parameters.degree, settings.random_features, terms, settings.seed
        )

    def compute_margins(self, plane: Hyperplane) -> Floats:
        return plane.compute_margins(self._matrix)

    def _evaluate_candidates(self, candidates: list[Hyperparameters]) -> None:
        """Record the mean AUC of each of `candidates`, which must all have the same kernel."""
        if not candidates:
            return
        features = self.sample_features(candidates[0])
        expanded = features.expand_terms(build_term_matrix(self._terms, self._matrix))

        def compute_auc(parameters: Hyperparameters, train_mask: Array, test_mask: Array) -> float:
            rows = self._sample.filter(train_mask)
            weights = fit_trial_weights(
                expanded[train_mask], rows, parameters, self._settings.rounds
            )
            return float(roc_auc_score(self._clicks[test_mask], expanded[test_mask] @ weights))

        for parameters in candidates:
            self.auc_by_parameters[parameters] = float(
                np.mean([compute_auc(parameters, *fold) for fold in self._folds])
            )
