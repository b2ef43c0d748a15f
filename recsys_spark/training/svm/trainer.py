"""Trains and calibrates an SVM on the samples."""

import uuid
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.hashing import hash_to_uniform
from recsys_spark.arrays.tables import with_columns
from recsys_spark.config import SvmSettings, TrainSettings
from recsys_spark.definitions.features import Feature
from recsys_spark.definitions.targets import (
    CLICK_TARGET,
    DEFAULT_TARGETS,
    list_outcome_columns,
)
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import EventLogMetadata
from recsys_spark.models.spec import Head, ModelSpec
from recsys_spark.models.svm.model import Hyperplane, SvmModel
from recsys_spark.models.svm.terms import MAX_CATEGORIES, propose_terms, select_svm_features
from recsys_spark.spark.blocks import Tables, choose_block_count
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.training.calibration import (
    MARGIN_DIGITS,
    bin_margins,
    collect_margins,
    fit_calibration,
)
from recsys_spark.training.inputs import fit_encoder_and_defaults
from recsys_spark.training.sampling import (
    SamplingPlan,
    compute_class_sampling_rates,
    get_display_keys,
    get_train_validation_masks,
    plan_targets,
)
from recsys_spark.training.svm.screening import compute_correlations, screen_terms
from recsys_spark.training.svm.search import HyperparameterSearch, fit_hyperplane

EXPANDED_ROW_SIZE_FACTOR = 4  # size of an expanded row relative to a sample row


def train_svm(
    samples: Tables, features: Sequence[Feature], metadata: EventLogMetadata, settings: SvmSettings
) -> tuple[SvmModel, dict[str, Any]]:
    """Return the model, and the results of term screening and hyperparameter search."""
    plans, unavailable = plan_targets(samples, [CLICK_TARGET], TrainSettings())
    if reason := unavailable.get("ctr"):
        raise UserError(f"No SVM can be trained: {reason}.")
    if not (plan := plans[0]).validation_count:
        raise UserError("No SVM can be calibrated: the validation period has no closed label.")
    encoder, default_values = fit_encoder_and_defaults(
        samples, ["train"], select_svm_features(features), MAX_CATEGORIES
    )
    keys = get_display_keys(samples.empty)

    def filter_train_rows(rows: pa.Table) -> pa.Table:
        return rows.filter(get_train_validation_masks(rows, plan.target, is_refit=False)[0])

    train = samples.select(
        [
            *keys,
            *list_outcome_columns([CLICK_TARGET]),
            *(feature.name for feature in encoder.features),
        ]
    ).map(filter_train_rows)

    def sample_train_rows(limit: int, task_count: int) -> Tables:
        positive_rate, negative_rate = compute_class_sampling_rates(
            plan.row_count, plan.label_mean, min(limit, plan.row_count)
        )

        def sample_block(rows: pa.Table) -> pa.Table:
            rates = np.where(rows["label_click"].to_numpy() == 1, positive_rate, negative_rate)
            draws = hash_to_uniform(rows, keys, settings.seed)
            return with_columns(rows, {"draw": draws, "weight": 1 / rates}).filter(draws < rates)

        return (
            train.map(sample_block)
            .partition_by(["draw"], task_count)
            .map(lambda rows: rows.sort_by("draw"))
        )

    sample = sample_train_rows(settings.search_rows, 1).to_table()
    if not (terms := propose_terms(encoder, encoder.encode(sample))):
        raise UserError("No SVM can be trained: every feature is constant on the training rows.")
    terms, screening_results = screen_terms(
        terms, compute_correlations(train, encoder, terms), plan.row_count, settings
    )
    search = HyperparameterSearch(sample, encoder, terms, metadata.labels.click_window, settings)
    parameters = search.find_best_parameters()

    task_count = choose_block_count(
        min(settings.max_rows, plan.row_count) * EXPANDED_ROW_SIZE_FACTOR,
        get_parallelism(samples.spark),
    )
    rows = sample_train_rows(settings.max_rows, task_count)
    plane = fit_hyperplane(
        rows, encoder, terms, search.sample_features(parameters), parameters, settings.rounds
    )
    plane = _standardise_margins(plane, search.compute_margins(plane))

    margins = collect_margins(
        samples,
        ["val"],
        [CLICK_TARGET],
        encoder,
        lambda matrix: {"ctr": plane.compute_margins(matrix)},
        settings.seed,
    )
    # A hinge loss gives no log odds, so the calibration's prior is centred on the training rate.
    calibration, norm = fit_calibration(
        margins,
        replace(plan, sampling_rate=plan.label_mean, positive_sampling_rate=1 - plan.label_mean),
    )
    head = Head(
        calibration=calibration,
        norm=norm,
        training_mean=plan.label_mean,
        training_rows=rows.count_rows(),
        trees=0,
    )
    spec = ModelSpec(
        id=uuid.uuid4().hex,
        backend="svm",
        encoder=encoder,
        heads={"ctr": head},
        unavailable={
            target.name: "only the SVM is trained"
            for target in DEFAULT_TARGETS
            if target != CLICK_TARGET
        },
        notes=[],
        default_values=default_values,
        feature_settings=metadata.feature_settings,
    )
    threshold = float(calibration(np.array(_find_best_f1_margin(margins, plan))))
    report = {
        "chosen": asdict(parameters),
        "search": search.list_trials(),
        "features": screening_results,
    }
    return SvmModel(spec=spec, plane=plane, threshold=threshold), report


def _standardise_margins(plane: Hyperplane, margins: Any) -> Hyperplane:
    """Rescale `plane` so that `margins` have zero mean and unit variance.

    With few clicks, the margins can be tiny even though they rank the rows well.
    """
    standard_deviation = margins.std() if margins.std() > 1e-12 else 1.0
    weights = (np.array(plane.weights) / standard_deviation).tolist()
    intercept = float((plane.intercept - margins.mean()) / standard_deviation)
    return plane.model_copy(update={"weights": weights, "intercept": intercept})


def _find_best_f1_margin(margins: pa.Table, plan: SamplingPlan) -> float:
    bin_values, _, label_counts, click_counts = (
        values[::-1] for values in bin_margins(margins, plan)
    )
    best_index = np.argmax(
        click_counts.cumsum() / np.maximum(label_counts.cumsum() + click_counts.sum(), 1)
    )
    return float(bin_values[best_index] - 0.5 / 10**MARGIN_DIGITS)
