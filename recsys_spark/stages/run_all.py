import logging
from dataclasses import dataclass

from recsys_spark.definitions.validation import require_objective
from recsys_spark.stages import samples
from recsys_spark.stages.profile import write_profile
from recsys_spark.stages.recommend import Recommendation, recommend_ads
from recsys_spark.stages.report import write_report
from recsys_spark.stages.train import ensure_model
from recsys_spark.steps.inputs.log import compute_input_fingerprint, find_sources, ingest_log
from recsys_spark.steps.ranking.context import apply_stored_rules
from recsys_spark.steps.ranking.outputs import write_rankings
from recsys_spark.steps.results import ModelMetrics, Profile
from recsys_spark.steps.run import Run
from recsys_spark.steps.tracking import track_model
from recsys_spark.storage.formats import read_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PipelineResult:
    profile: Profile
    metrics: ModelMetrics
    example_recommendation: Recommendation


def run_all(run: Run, data_dir: str, objective: str, top_k: int) -> PipelineResult:
    """Run each stage whose output is outdated, and recommend for the user with the most events."""
    require_objective(run.config, objective)
    apply_stored_rules(run)
    fingerprint = compute_input_fingerprint(run, find_sources(run, data_dir))
    has_profile = run.artifacts.is_up_to_date(["profile.json"], fingerprint)
    has_samples = samples.has_current_samples(run, fingerprint)
    if has_profile and has_samples:
        logger.info("The files and settings have not changed, so finished stages are skipped.")
    else:
        ingested = ingest_log(run, data_dir)
        if not has_profile:
            write_profile(run, ingested)
        if not has_samples:
            samples.write_samples(run, ingested)
        ingested.log.unpersist()
    profile, metrics = read_json(run.artifacts / "profile.json"), ensure_model(run)
    write_rankings(run, None, objective, top_k, skip_if_up_to_date=True)
    most_active_user_id = profile["hottest"]["users_by_events"][0]["user_id"]
    recommendation = recommend_ads(run, most_active_user_id, None, objective, top_k)
    write_report(run)
    track_model(run)  # last, so that a slow tracking server cannot delay the rankings
    return PipelineResult(profile, metrics, recommendation)
