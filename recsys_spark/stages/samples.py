from recsys_spark.artifacts.directory import mark_origin
from recsys_spark.artifacts.history import save_basis, save_log
from recsys_spark.artifacts.layout import HISTORY, NEXT_HISTORY
from recsys_spark.artifacts.lineage import (
    HistoryLineage,
    find_sample_history,
    load_lineage,
    save_lineage,
)
from recsys_spark.artifacts.model_files import has_model
from recsys_spark.definitions.targets import define_targets
from recsys_spark.features.samples import build_samples
from recsys_spark.features.values import list_features
from recsys_spark.labels.split import Split, find_split
from recsys_spark.progress import log_step
from recsys_spark.segments.behaviour import compute_user_vectors
from recsys_spark.spark.block_files import read_blocks, write_blocks
from recsys_spark.stages.segments import write_segments
from recsys_spark.steps.caption_vectors import write_captions
from recsys_spark.steps.feature_basis import FittedBasis, fit_basis
from recsys_spark.steps.feature_checks import check_configured_features
from recsys_spark.steps.inputs.log import Input, compute_input_fingerprint, find_sources, ingest_log
from recsys_spark.steps.ranking.context import apply_stored_rules
from recsys_spark.steps.run import Run
from recsys_spark.storage.paths import StoragePath
from recsys_spark.training.checks.target_leakage import check_target_leakage


def publish_samples(run: Run, data_dir: str) -> None:
    apply_stored_rules(run)
    write_samples(run, ingest_log(run, data_dir))


def ensure_samples(run: Run, data_dir: str) -> None:
    """Build the samples, unless the stored ones come from the same input files and settings."""
    apply_stored_rules(run)
    if not has_current_samples(run, compute_input_fingerprint(run, find_sources(run, data_dir))):
        publish_samples(run, data_dir)


def has_current_samples(run: Run, fingerprint: str) -> bool:
    is_up_to_date = run.artifacts.is_up_to_date(["samples"], fingerprint)
    return is_up_to_date and load_lineage(find_sample_history(run.artifacts)).input == fingerprint


def write_samples(run: Run, ingested: Input) -> None:
    log, uses_basis = ingested.log, run.config.features.segments_and_captions
    # The ranker reads its copies in history/, so outputs built from a user's file are preserved.
    vector_outputs = [
        name
        for name in ("segments", "captions")
        if uses_basis and run.artifacts.get_origin(name) != "file"
    ]
    history_name = NEXT_HISTORY if has_model(run.artifacts / "model") else HISTORY
    outputs = dict.fromkeys(("samples", history_name, NEXT_HISTORY, *vector_outputs))
    with run.artifacts.stage_outputs(*outputs, fingerprint=ingested.fingerprint) as staged:
        with log_step("split"):
            check_configured_features(log, run.config)
            split = find_split(log, run.config.split)
        if uses_basis:
            log = (fitted := fit_basis(run, log, split)).log
            with log_step("write segments, captions"):
                save_basis(fitted.basis, staged / history_name)
                _write_vectors(run, fitted, split, staged, vector_outputs)
        with log_step("labels and features"):
            save_log(log, staged / history_name)
            save_lineage(
                HistoryLineage(input=ingested.fingerprint, test_start=split.test_start),
                staged / history_name,
            )
            features = list_features(log)
            write_blocks(build_samples(log, split, features), staged / "samples")
            rows = read_blocks(run.spark, staged / "samples")
            targets = define_targets(log.metadata.declarations)
            check_target_leakage(rows, features, targets, run.config.max_single_feature_fit)
    log.unpersist()


def _write_vectors(
    run: Run, fitted: FittedBasis, split: Split, staged: StoragePath, outputs: list[str]
) -> None:
    if fitted.captions and "captions" in outputs:
        write_captions(fitted.captions, staged)
    if "segments" in outputs:
        user_vectors = compute_user_vectors(
            fitted.log, split.get_training_end(fitted.log), include_inactive=True
        )
        write_segments(run, user_vectors, fitted.centres, staged)
        mark_origin(staged / "segments", "samples")
