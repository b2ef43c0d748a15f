"""Builds samples and models without writing files, for the Python API and for `backtest`."""

from dataclasses import dataclass
from typing import Any

from recsys_spark.definitions.targets import define_targets
from recsys_spark.evaluation.metrics import evaluate_predictions
from recsys_spark.evaluation.predictions import choose_group, predict_samples
from recsys_spark.features.samples import build_samples
from recsys_spark.features.values import list_features
from recsys_spark.ingest.log import Log
from recsys_spark.labels.split import Split, find_split
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.progress import log_step
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.segments.basis import Basis
from recsys_spark.spark.blocks import Tables
from recsys_spark.steps.feature_basis import fit_basis
from recsys_spark.steps.feature_checks import check_configured_features
from recsys_spark.steps.run import Context
from recsys_spark.steps.training import finalize_models, fit_models
from recsys_spark.training.checks.target_leakage import check_target_leakage


@dataclass(frozen=True)
class PreparedLog:
    log: Log  # with the segments and caption vectors of `basis`
    basis: Basis | None
    split: Split


@dataclass(frozen=True)
class TrainingResult:
    published: LightGbmModel
    evaluated: LightGbmModel | None
    metrics: dict[str, Any]
    predictions: Tables


def prepare_log(context: Context, log: Log) -> PreparedLog:
    split = find_split(log, context.config.split)
    if not context.config.features.segments_and_captions:
        return PreparedLog(log, None, split)
    fitted = fit_basis(context, log, split)
    return PreparedLog(fitted.log, fitted.basis, split)


def compute_samples(context: Context, prepared: PreparedLog) -> Tables:
    log, config = prepared.log, context.config
    with log_step("labels and features"):
        check_configured_features(log, config)
        features, targets = list_features(log), define_targets(log.metadata.declarations)
        samples = build_samples(log, prepared.split, features).persist_to_disk()
        samples.count_rows()
        check_target_leakage(samples, features, targets, config.max_single_feature_fit)
    return samples


def train_and_evaluate(context: Context, prepared: PreparedLog, samples: Tables) -> TrainingResult:
    config = context.config
    with log_step("train and evaluate"):
        group = choose_group(samples, config.evaluation.group)
        model = fit_models(context, prepared.log, samples, prepared.split.test_start)
        objectives = Objectives(model.spec, config.scores)
        predictions = predict_samples(samples, model, objectives, group).persist_to_disk()
        metrics = evaluate_predictions(predictions, objectives, group)
    models = finalize_models(context, samples, model, metrics, config.train.refit)
    return TrainingResult(*models, metrics, predictions)
