from functools import partial
from typing import Any, cast

import pyarrow as pa

from recsys_spark import __version__
from recsys_spark.artifacts.directory import compute_fingerprint
from recsys_spark.artifacts.history import load_basis, load_log, save_basis
from recsys_spark.artifacts.layout import HISTORY, NEXT_HISTORY
from recsys_spark.artifacts.lineage import find_sample_history, load_lineage
from recsys_spark.artifacts.model_files import has_model, load_evaluated_model, save_model
from recsys_spark.errors import ModelRejectedError, UserError
from recsys_spark.evaluation.metric_values import flatten_metrics
from recsys_spark.evaluation.metrics import evaluate_predictions
from recsys_spark.evaluation.predictions import SPLITS, choose_group, predict_samples
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.progress import log_step
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.spark.block_files import read_blocks, write_blocks
from recsys_spark.spark.blocks import Tables
from recsys_spark.stages.samples import ensure_samples, has_current_samples
from recsys_spark.steps.gate import evaluate_promotion_gate
from recsys_spark.steps.inputs.log import compute_input_fingerprint, find_sources
from recsys_spark.steps.ranking.context import apply_stored_rules
from recsys_spark.steps.results import ModelMetrics
from recsys_spark.steps.run import Run
from recsys_spark.steps.tracking import track_model
from recsys_spark.steps.training import finalize_models, fit_models
from recsys_spark.storage import paths
from recsys_spark.storage.formats import (
    read_json,
    write_arrow,
    write_json,
)
from recsys_spark.storage.paths import StoragePath
from recsys_spark.training.sampling import is_in_splits

OUTPUTS = ("model", "val_predictions", "test_predictions", "metrics.json", "evaluation")
REJECTED_MODEL_DIRECTORY = "set_aside"
METRIC_SCHEMA = pa.schema(
    [
        ("split", pa.string()),
        ("metric", pa.string()),
        ("value", pa.float64()),
        ("reason", pa.string()),
    ]
)


def train_models(run: Run, data_dir: str) -> ModelMetrics:
    ensure_samples(run, data_dir)
    _train_on_samples(run)
    track_model(run)
    return _read_metrics(run)


def ensure_model(run: Run) -> ModelMetrics:
    """Train unless the stored model matches the stored samples and settings. Return its metrics."""
    if not run.artifacts.is_up_to_date(OUTPUTS, _compute_model_fingerprint(run)):
        _train_on_samples(run)
    return _read_metrics(run)


def ensure_evaluated_model(run: Run, data_dir: str) -> LightGbmModel:
    """Return the model that was not trained on the test period of `data_dir`.

    Train one only if no model exists: a published model is never replaced.
    """
    apply_stored_rules(run)
    if not has_model(run.artifacts / "model"):
        train_models(run, data_dir)
    elif not is_trained_on_stored_samples(run) or not has_current_samples(
        run, compute_input_fingerprint(run, find_sources(run, data_dir))
    ):
        raise UserError(
            f"The model in {run.artifacts.root} was trained on other files or settings. Pass the "
            "same files and settings, or run `recsys-spark train` first."
        )
    return load_evaluated_model(run.artifacts / "model")


def is_trained_on_stored_samples(run: Run) -> bool:
    """Return whether the published model was trained on the currently stored samples."""
    metrics_path = run.artifacts / "metrics.json"
    lineage = load_lineage(find_sample_history(run.artifacts))
    return metrics_path.exists() and read_json(metrics_path).get("samples") == lineage.id


def _read_metrics(run: Run) -> ModelMetrics:
    return cast(ModelMetrics, read_json(run.artifacts / "metrics.json"))


def _compute_model_fingerprint(run: Run) -> str:
    settings = run.config.model_dump(include={"train", "scores", "objectives", "evaluation"})
    return compute_fingerprint(
        __version__, load_lineage(find_sample_history(run.artifacts)).id, settings
    )


def _train_on_samples(run: Run) -> None:
    spark, config, history_directory = run.spark, run.config, find_sample_history(run.artifacts)
    lineage = load_lineage(history_directory)
    promoted_outputs = [HISTORY, NEXT_HISTORY] if history_directory.name == NEXT_HISTORY else []
    with run.artifacts.stage_outputs(
        *OUTPUTS,
        *promoted_outputs,
        REJECTED_MODEL_DIRECTORY,
        fingerprint=_compute_model_fingerprint(run),
    ) as staged:
        with log_step("train and calibrate"):
            log, rows = (
                load_log(spark, history_directory),
                read_blocks(spark, run.artifacts / "samples"),
            )
            group = choose_group(rows, config.evaluation.group)
            model = fit_models(run, log, rows, lineage.test_start)
        with log_step("evaluate"):
            metrics = _write_evaluation(run, rows, model, group, staged)
            gate_result = (
                evaluate_promotion_gate(run, log, rows, model) if config.gate.enabled else None
            )
        failed_checks = gate_result["objections"] if gate_result else []
        refit = config.train.refit and not failed_checks
        model, evaluated = finalize_models(run, rows, model, metrics, refit)
        write_json(staged / "metrics.json", metrics | {"samples": lineage.id, "gate": gate_result})
        if evaluated:
            save_model(evaluated, staged / "model/evaluated")
        save_model(model, staged / "model")
        if log.metadata.vectors:
            save_basis(load_basis(history_directory), staged / "model")
        if failed_checks:
            _reject_model(run, staged, failed_checks)
        if promoted_outputs:
            paths.copy_directory(history_directory, staged / HISTORY)


def _reject_model(run: Run, staged: StoragePath, failed_checks: list[str]) -> None:
    with run.artifacts.stage_outputs(REJECTED_MODEL_DIRECTORY) as rejected_staged:
        for name in OUTPUTS:
            paths.move_path(staged / name, rejected_staged / REJECTED_MODEL_DIRECTORY / name)
    has_previous = has_model(run.artifacts / "model")
    raise ModelRejectedError(
        f"The new model is not published: {'; '.join(failed_checks)}.\n"
        f"It is in {run.artifacts / REJECTED_MODEL_DIRECTORY}"
        f"{', and the previous model is kept' if has_previous else ''}. "
        "To publish it anyway, set gate.enabled=false."
    )


def _write_evaluation(
    run: Run, rows: Tables, model: LightGbmModel, group: str, staged: StoragePath
) -> dict[str, Any]:
    objectives = Objectives(model.spec, run.config.scores)
    predictions = predict_samples(rows, model, objectives, group).persist_to_disk()
    for split in SPLITS:
        split_predictions = predictions.map(partial(_filter_split, split=split))
        write_blocks(split_predictions, staged / f"{split}_predictions")
    metrics = evaluate_predictions(predictions, objectives, group)
    predictions.unpersist()
    metric_rows = [
        dict(zip(METRIC_SCHEMA.names, (split, *metric), strict=True))
        for split in SPLITS
        for metric in flatten_metrics(metrics[split])
    ]
    write_arrow(
        staged / "evaluation/metrics.parquet", pa.Table.from_pylist(metric_rows, METRIC_SCHEMA)
    )
    return metrics


def _filter_split(rows: pa.Table, split: str) -> pa.Table:
    return rows.filter(is_in_splits(rows, [split]))
