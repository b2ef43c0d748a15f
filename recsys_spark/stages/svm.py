from typing import Any, cast

from recsys_spark.artifacts.history import load_log
from recsys_spark.artifacts.lineage import (
    find_sample_history,
    load_lineage,
)
from recsys_spark.artifacts.model_files import save_svm
from recsys_spark.definitions.default_features import define_context_totals
from recsys_spark.definitions.objectives import define_objectives
from recsys_spark.evaluation.classifier import evaluate_classifier, predict_clicks
from recsys_spark.evaluation.metrics import SPLITS
from recsys_spark.features.samples import with_history_features
from recsys_spark.features.values import list_features
from recsys_spark.progress import log_step
from recsys_spark.spark.block_files import read_blocks, write_blocks
from recsys_spark.spark.options import size_shuffles
from recsys_spark.stages.samples import ensure_samples
from recsys_spark.steps.results import SvmMetrics
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_json, write_json
from recsys_spark.training.svm.trainer import train_svm


def train_click_svm(run: Run, data_dir: str) -> SvmMetrics:
    ensure_samples(run, data_dir)
    spark, history_directory = run.spark, find_sample_history(run.artifacts)
    with run.artifacts.stage_outputs("svm") as staged:
        with log_step("search and train"):
            log = load_log(spark, history_directory)
            size_shuffles(spark, log.metadata.events)
            rows, features = read_blocks(spark, run.artifacts / "samples"), list_features(log)
            if context_totals := define_context_totals(features):
                rows = with_history_features(rows, log, context_totals).persist_to_disk()
            model, search_results = train_svm(
                rows, features + context_totals, log.metadata, run.config.svm
            )
            lineage = load_lineage(history_directory)
            model.history_id, model.spec.log_end = lineage.id, log.metadata.end
            model.spec.unseen_from = lineage.test_start
            model.spec.objectives = define_objectives(run.config.scores, run.config.objectives)
            model.spec.declarations = run.config.declarations
            save_svm(model, staged / "svm")
        with log_step("evaluate"):
            write_blocks(
                predict_clicks(rows, model), predictions_directory := staged / "svm/predictions"
            )
            metrics = evaluate_classifier(read_blocks(spark, predictions_directory), model)
            metrics |= {"lightgbm": _read_lightgbm_metrics(run, model.history_id)} | search_results
            write_json(staged / "svm/metrics.json", metrics)
    return cast(SvmMetrics, metrics)


def _read_lightgbm_metrics(run: Run, history_id: str | None) -> dict[str, Any] | None:
    """Return LightGBM's click metrics if it was evaluated on the samples of `history_id`."""
    path = run.artifacts / "metrics.json"
    if not path.exists() or (metrics := read_json(path)).get("samples") != history_id:
        return None
    return {split: metrics[split]["ctr"] for split in SPLITS}
