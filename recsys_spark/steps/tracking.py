"""Logs the published model to MLflow. An MLflow failure does not fail the command."""

import logging

from recsys_spark.artifacts.directory import compute_fingerprint
from recsys_spark.artifacts.mlflow_runs import get_tracking_uri, log_run
from recsys_spark.artifacts.model_files import load_model
from recsys_spark.credentials import redact_secrets
from recsys_spark.evaluation.metric_values import flatten_metrics
from recsys_spark.evaluation.predictions import SPLITS
from recsys_spark.progress import log_step
from recsys_spark.spark.block_files import read_blocks
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_json, write_json

logger = logging.getLogger(__name__)


OUTPUT_FILE = "mlflow_run.json"


def track_model(run: Run) -> None:
    if not run.config.mlflow.enabled:
        return
    model, settings = load_model(run.artifacts / "model"), run.config.mlflow
    fingerprint = compute_fingerprint(
        model.spec.id, settings.experiment, redact_secrets(get_tracking_uri(settings) or "")
    )
    if (
        run.artifacts.is_up_to_date([OUTPUT_FILE], fingerprint)
        and (run.artifacts / OUTPUT_FILE).exists()
    ):
        return
    metrics = read_json(run.artifacts / "metrics.json")
    flat_metrics = flatten_metrics({split: metrics[split] for split in SPLITS})
    defined_metrics = [(name, value) for name, value, _ in flat_metrics if value is not None]
    schema = read_blocks(run.spark, run.artifacts / "samples").empty.schema
    with (
        log_step("record in MLflow"),
        run.artifacts.stage_outputs(OUTPUT_FILE, fingerprint=fingerprint) as staged,
    ):
        try:
            record = log_run(
                run.config, run.get_local_directory("mlflow"), model, defined_metrics, schema
            )
        except Exception as error:  # from MLflow, its database or artifact store, or the network
            # OUTPUT_FILE is not staged, so the commit deletes the previous model's record.
            cause = redact_secrets(f"{type(error).__name__}: {error}")[:500]
            logger.warning(
                f"MLflow did not record the model; the next run-all tries again. {cause}"
            )
        else:
            write_json(staged / OUTPUT_FILE, record)
