import logging

import numpy as np
from pyspark.sql import DataFrame

from recsys_spark.artifacts.directory import mark_origin
from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.matrices import get_vector_columns, reorder_vector_columns
from recsys_spark.labels.split import find_split
from recsys_spark.progress import log_step
from recsys_spark.segments.behaviour import compute_user_vectors
from recsys_spark.segments.clustering import Centres, fit_centres, summarise_segments, with_segment
from recsys_spark.spark.dataframes import run_concurrently
from recsys_spark.steps.feature_basis import fit_ad_vectors
from recsys_spark.steps.inputs.input_files import read_user_vectors
from recsys_spark.steps.inputs.log import ingest_log
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_json, write_json, write_parquet
from recsys_spark.storage.paths import StoragePath

logger = logging.getLogger(__name__)


CENTRES_PATH, COLUMNS_PATH = "segments/centres.json", "segments/columns.json"


def segment_users(
    run: Run, users_path: str | None, data_dir: str, k: int | None, assign: bool
) -> str:
    """Cluster or assign users, and return the output path relative to the artifact directory."""
    if assign:
        return _assign_to_stored_segments(run, users_path)
    vectors = (
        read_user_vectors(run, users_path)
        if users_path
        else _compute_vectors_from_log(run, data_dir)
    )
    with log_step("segments"), run.artifacts.stage_outputs("segments") as staged:
        centres = fit_centres(vectors, run.config.segments.model_copy(update={"k": k} if k else {}))
        write_segments(run, vectors, centres, staged)
        if columns := get_vector_columns(vectors):
            write_json(staged / COLUMNS_PATH, columns)
        mark_origin(staged / "segments", "file" if users_path else "log")
    return "segments"


def write_segments(run: Run, vectors: DataFrame, centres: Centres, staged: StoragePath) -> None:
    assigned = with_segment(vectors, centres).localCheckpoint()
    summary = summarise_segments(assigned, centres.points.shape[1]).coalesce(1)
    run_concurrently(
        lambda: write_parquet(assigned.select("user_id", "segment"), staged / "segments/users"),
        lambda: write_parquet(
            summary.sortWithinPartitions("segment"), staged / "segments/centroids"
        ),
    )
    write_json(staged / CENTRES_PATH, centres.points.tolist())
    if centres.note:
        logger.info(f"{centres.note}")


def _compute_vectors_from_log(run: Run, data_dir: str) -> DataFrame:
    log = ingest_log(run, data_dir).log
    with log_step("behaviour vectors"):
        training_end_ts = find_split(log, run.config.split).get_training_end(log)
        log = fit_ad_vectors(run, log, training_end_ts).log
        return compute_user_vectors(log, training_end_ts, include_inactive=True).localCheckpoint()


def _assign_to_stored_segments(run: Run, users_path: str | None) -> str:
    if not users_path or run.artifacts.get_origin("segments") != "file":
        raise UserError("--assign needs --users, and segments made from --users in --artifact-dir.")
    centres = Centres(np.array(read_json(run.artifacts / CENTRES_PATH)))
    vectors = read_user_vectors(run, users_path)
    if (run.artifacts / COLUMNS_PATH).exists():
        vectors = reorder_vector_columns(
            vectors, read_json(run.artifacts / COLUMNS_PATH), users_path
        )
    if (dimension := len(vectors.head(1)[0].vector)) != centres.points.shape[1]:
        raise UserError(
            f"{users_path} has {dimension} numbers per user, but the stored segments have "
            f"{centres.points.shape[1]} dimensions."
        )
    output = "segments/assigned"
    with log_step("assign"), run.artifacts.stage_outputs(output) as staged:
        write_parquet(with_segment(vectors, centres).select("user_id", "segment"), staged / output)
    return output
