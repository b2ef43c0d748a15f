"""Trains the model to evaluate, and derives the model to publish. The Python API uses it too."""

from typing import Any

from recsys_spark.definitions.objectives import define_objectives
from recsys_spark.definitions.targets import define_targets
from recsys_spark.errors import require_extra
from recsys_spark.evaluation.metrics import find_uninformative_targets
from recsys_spark.features.values import list_features
from recsys_spark.ingest.log import Log
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.progress import log_step
from recsys_spark.spark import jars
from recsys_spark.spark.blocks import Tables
from recsys_spark.spark.classpath import add_library
from recsys_spark.steps.run import Context
from recsys_spark.training.lightgbm.boosting import choose_backend
from recsys_spark.training.lightgbm.trainer import refit_model, train_model


def add_training_jars(run: Context) -> None:
    run.start_spark()
    if choose_backend(run.config.train) == "synapseml":
        require_extra("synapseml", "synapse")
        add_library(run.spark, jars.SYNAPSEML)


def fit_models(run: Context, log: Log, samples: Tables, test_start: int | None) -> LightGbmModel:
    add_training_jars(run)
    model = train_model(
        samples,
        list_features(log),
        log.metadata.feature_settings,
        run.config.train,
        define_targets(log.metadata.declarations),
    )
    model.spec.unseen_from, model.spec.had_ads = test_start, log.ads is not None
    model.spec.log_end = log.metadata.end
    model.spec.objectives = define_objectives(
        run.config.scores, run.config.objectives, run.config.train.lambdarank
    )
    model.spec.declarations = run.config.declarations
    model.spec.has_explicit_timezone = "timezone" in run.config.model_fields_set
    return model


def finalize_models(
    run: Context, samples: Tables, trained: LightGbmModel, metrics: dict[str, Any], refit: bool
) -> tuple[LightGbmModel, LightGbmModel | None]:
    """Return the model to publish, and the evaluated model if it differs. Add notes to `metrics`.

    The evaluated model scores the test period, so the test metrics must not influence it.
    """
    uninformative = find_uninformative_targets(metrics, ("val", "test"))
    uninformative_in_validation = find_uninformative_targets(metrics, ("val",))
    metrics["notes"] = metrics["notes"] + [
        f"The {name} trees are no better than a constant on held-out displays, so the published "
        f"model predicts the mean, and multi gives {name} no weight."
        for name in uninformative
    ]
    evaluated = trained.with_constant_heads(uninformative_in_validation)
    if refit:
        with log_step("refit on all labels"):
            published = refit_model(samples, trained, run.config.train)
    elif uninformative != uninformative_in_validation:
        published = LightGbmModel(trained.spec.as_published(), trained.trees)
    else:
        return evaluated, None
    return published.with_constant_heads(uninformative), evaluated
