from recsys_spark.artifacts.history import load_basis, save_log
from recsys_spark.artifacts.layout import HISTORY
from recsys_spark.artifacts.lineage import HistoryLineage, load_lineage, save_lineage
from recsys_spark.config import Config
from recsys_spark.definitions.features import Feature
from recsys_spark.errors import UserError
from recsys_spark.features.values import list_features
from recsys_spark.ingest.log import Log
from recsys_spark.models.spec import ModelSpec, require_available_features
from recsys_spark.progress import log_step
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.steps.feature_basis import apply_feature_basis
from recsys_spark.steps.inputs.log import compute_input_fingerprint, find_sources, ingest_log
from recsys_spark.steps.ranking.context import load_ranking_context, load_ranking_model, load_rules
from recsys_spark.steps.ranking.outputs import is_backfill, write_backfill, write_rankings
from recsys_spark.steps.ranking.snapshot import load_ranking_log
from recsys_spark.steps.run import Run
from recsys_spark.timestamps import parse_timestamp


def rank_ads(
    run: Run, timestamp: str | None, objective: str, top_k: int, data_dir: str | None = None
) -> str:
    """Publish the ranked lists, and return their path relative to the artifact directory."""
    if data_dir:
        model = load_ranking_model(run)
        Objectives(model.spec, run.config.scores, run.config.objectives).require_available(
            objective
        )
        if timestamp:
            parse_timestamp(timestamp, run.config.timezone)
        if log := _read_fresh_log(run, data_dir, model.spec, model.features):
            context = load_ranking_context(run, timestamp, objective, log.metadata.model_dump())
            if is_backfill(run, context, timestamp):
                return write_backfill(run, context, log, objective, top_k)
            with log_step("history"), run.artifacts.stage_outputs(HISTORY) as staged:
                save_log(log, staged / HISTORY)
                save_lineage(HistoryLineage(), staged / HISTORY)
            log.unpersist()
    if is_backfill(run, context := load_ranking_context(run, timestamp, objective), timestamp):
        return write_backfill(run, context, load_ranking_log(run, context), objective, top_k)
    return write_rankings(run, timestamp, objective, top_k)


def _read_fresh_log(
    run: Run, data_dir: str, spec: ModelSpec, features: list[Feature]
) -> Log | None:
    """Read `data_dir` with the time zone, window settings and declarations of the model.

    Return None if the stored history was built from the same files and settings.
    """
    settings = run.config.model_dump(exclude_unset=True)
    model_settings = {
        key: value for key, value in spec.feature_settings.items() if key != "vectors"
    }
    if model_settings["timezone"] == Config().timezone and not spec.has_explicit_timezone:
        # Leave `timezone` unset, so that timestamps with an ambiguous zone are still detected.
        del model_settings["timezone"]
    for key, value in model_settings.items():
        settings[key] = (
            value | settings.get(key, {}) if isinstance(value, dict) else settings.get(key, value)
        )
    spec.require_settings(
        Config.model_validate(settings).model_dump(exclude={"features": {"custom"}})
    )
    declared = spec.declarations.model_dump()
    settings["features"]["custom"] = settings["features"].get("custom", {}) | declared["features"]
    settings["targets"] = settings.get("targets", {}) | declared["targets"]
    settings["objectives"] = declared["objectives"] | settings.get("objectives", {})
    run.config = Config.model_validate(settings | {"rules": load_rules(run, spec)})
    if load_lineage(run.artifacts / HISTORY).input == compute_input_fingerprint(
        run, find_sources(run, data_dir)
    ):
        return None
    basis = load_basis(run.artifacts / "model") if spec.basis_digest else None
    ingested = ingest_log(run, data_dir)
    if spec.had_ads and not ingested.log.ads:
        raise UserError(f"The model needs the ads table, which {data_dir} lacks.")
    with log_step("caption vectors, segments"):
        log = apply_feature_basis(run, ingested.log, basis) if basis else ingested.log
    require_available_features(features, list_features(log, features))
    return log
