"""Trains and calibrates a LightGBM model on the samples."""

import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.hashing import hash_to_uniform
from recsys_spark.arrays.tables import with_columns
from recsys_spark.arrays.types import Floats
from recsys_spark.columns import ALL_SPLITS
from recsys_spark.config import TrainSettings
from recsys_spark.definitions.features import Feature
from recsys_spark.definitions.objectives import LAMBDARANK
from recsys_spark.definitions.targets import DEFAULT_TARGETS, Target, list_outcome_columns
from recsys_spark.errors import UserError
from recsys_spark.models.lightgbm.forest import Forest
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.models.spec import Encoder, Head, ModelSpec
from recsys_spark.spark.blocks import Tables
from recsys_spark.training.calibration import collect_margins, fit_calibration
from recsys_spark.training.inputs import fit_encoder_and_defaults
from recsys_spark.training.lightgbm.boosting import TrainingJob, choose_backend, fit_forests
from recsys_spark.training.lightgbm.lambdarank import with_lambdarank
from recsys_spark.training.sampling import (
    SamplingPlan,
    get_display_keys,
    plan_targets,
    sample_rows,
)


def train_model(
    samples: Tables,
    features: Sequence[Feature],
    feature_settings: dict[str, Any],
    settings: TrainSettings,
    targets: Sequence[Target] = DEFAULT_TARGETS,
) -> LightGbmModel:
    """Train one model for each target that is trainable on `samples`."""
    plans, unavailable = plan_targets(samples, targets, settings)
    if not plans:
        raise UserError("No model can be trained: " + "; ".join(unavailable.values()) + ".")
    has_validation_labels = any(plan.validation_count for plan in plans)
    if (
        not has_validation_labels
        and not sample_rows(samples, ["val"], 1000, ["split"]).count_rows()
    ):
        raise UserError(
            "The log has too few distinct display times to hold any out for validation."
        )
    encoder, default_values = fit_encoder_and_defaults(
        samples, ["train"], features, settings.max_categories
    )
    trees = _fit_target_forests(samples, plans, encoder, settings, {})
    notes = [
        f"The {plan.target.name} model has no early stopping or calibration: the validation "
        f"period is shorter than {plan.target.label}'s window."
        for plan in plans
        if not plan.validation_count
    ]
    spec = ModelSpec(
        id=uuid.uuid4().hex,
        backend=choose_backend(settings),
        encoder=encoder,
        heads=_fit_heads(samples, ["val"], plans, encoder, trees, settings.seed, {}),
        unavailable=unavailable,
        notes=notes,
        default_values=default_values,
        feature_settings=feature_settings,
        targets=tuple(targets),
    )
    model = LightGbmModel(spec, trees)
    return with_lambdarank(model, samples, settings) if settings.lambdarank else model


def refit_model(
    samples: Tables, evaluated: LightGbmModel, settings: TrainSettings
) -> LightGbmModel:
    """Retrain the models of `evaluated` on every row whose label window has closed.

    No validation rows remain, so tree counts, calibration slopes and norms are kept. Only the
    calibration intercept (for dwell, the factor) is refitted, on the newest rows.
    """
    spec = evaluated.spec
    plans = plan_targets(samples, spec.trained_targets, settings, is_refit=True)[0]
    features = spec.encoder.features
    encoder, default_values = fit_encoder_and_defaults(
        samples, ALL_SPLITS, features, settings.max_categories
    )
    trees = _fit_target_forests(samples, plans, encoder, settings, spec.heads)
    heads = _fit_heads(samples, ["val", "test"], plans, encoder, trees, settings.seed, spec.heads)
    changes = {"encoder": encoder, "default_values": default_values, "heads": heads}
    model = LightGbmModel(spec.as_published().model_copy(update=changes), trees)
    head = spec.heads.get(LAMBDARANK)
    return with_lambdarank(model, samples, settings, head) if head else model


def _fit_target_forests(
    samples: Tables,
    plans: list[SamplingPlan],
    encoder: Encoder,
    settings: TrainSettings,
    previous_heads: Mapping[str, Head],
) -> dict[str, str]:
    names, keys = [feature.name for feature in encoder.features], get_display_keys(samples.empty)
    outcomes = list_outcome_columns(plan.target for plan in plans)

    # All targets use the same random draw, so their samples overlap and are encoded together.
    def encode_block(rows: pa.Table) -> pa.Table:
        draws = hash_to_uniform(rows, keys, settings.seed)
        is_needed = np.any([plan.select_rows(rows, draws) for plan in plans], axis=0)
        rows = rows.filter(is_needed)
        inputs = dict(zip(names, encoder.encode(rows).T.astype(np.float32), strict=True))
        return with_columns(rows.select(outcomes), inputs | {"draw": draws[is_needed]})

    def select_target_rows(rows: pa.Table, plan: SamplingPlan) -> pa.Table:
        rows = rows.filter(plan.select_rows(rows, rows["draw"].to_numpy()))
        return with_columns(rows.drop_columns(outcomes), plan.get_training_columns(rows))

    encoded = samples.select([*names, *keys, *outcomes]).map(encode_block).persist_to_disk()
    # Materialize the cache once, before several models read it.
    encoded.count_rows()
    jobs = [
        TrainingJob(
            encoded.map(partial(select_target_rows, plan=plan)),
            plan.sampled_count,
            encoder.features,
            "binary" if plan.target.binary else "tweedie" if plan.target.is_sum else "regression",
            previous_heads[plan.target.name].trees if previous_heads else settings.trees,
            plan.has_few_outcomes,
            plan.validation_count > 0,
        )
        for plan in plans
    ]
    trees = fit_forests(jobs, settings)
    encoded.unpersist()
    return {plan.target.name: text for plan, text in zip(plans, trees, strict=True)}


def _fit_heads(
    samples: Tables,
    splits: Sequence[str],
    plans: list[SamplingPlan],
    encoder: Encoder,
    trees: dict[str, str],
    seed: int,
    previous_heads: Mapping[str, Head],
) -> dict[str, Head]:
    forests = {name: Forest(text) for name, text in trees.items()}

    def predict_margins(matrix: Floats) -> dict[str, Floats]:
        return {name: forest.predict_margins(matrix) for name, forest in forests.items()}

    margins = collect_margins(
        samples, splits, [plan.target for plan in plans], encoder, predict_margins, seed + 1
    )
    heads = {}
    for plan in plans:
        name, previous_head = plan.target.name, previous_heads.get(plan.target.name)
        calibration, norm = fit_calibration(
            margins, plan, previous_head.calibration.slope if previous_head else None
        )
        heads[name] = Head(
            calibration=calibration,
            norm=previous_head.norm if previous_head else norm,
            training_mean=plan.label_mean,
            training_rows=plan.sampled_count,
            trees=trees[name].count("\nTree="),
        )
    return heads
