"""Publishes ranked lists: live lists under rankings/, and past timestamps under backfills/."""

import logging
from copy import copy
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from recsys_spark import __version__
from recsys_spark.artifacts import snapshot_files
from recsys_spark.artifacts.directory import compute_fingerprint
from recsys_spark.artifacts.layout import HISTORY, SNAPSHOT
from recsys_spark.config import Config
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import Log
from recsys_spark.progress import log_step
from recsys_spark.ranking.candidates import TwoStageRanker
from recsys_spark.ranking.distributed import rank_users
from recsys_spark.ranking.exploration import with_exploration
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.spark.options import size_shuffles
from recsys_spark.steps.ranking.context import RankingContext, load_ranking_context
from recsys_spark.steps.ranking.snapshot import compute_snapshot, ensure_snapshot
from recsys_spark.steps.ranking.two_stage import prepare_two_stage_ranker
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_json, read_parquet, write_json, write_parquet
from recsys_spark.storage.paths import list_child_names
from recsys_spark.timestamps import parse_timestamp

logger = logging.getLogger(__name__)


METADATA_FILE = "_ranking.json"


def write_rankings(
    run: Run, timestamp: str | None, objective: str, top_k: int, skip_if_up_to_date: bool = False
) -> str:
    """Publish the lists of `objective`, and refresh the outdated lists of other objectives."""
    output_path = _write_live_lists(run, timestamp, objective, top_k, skip_if_up_to_date)
    for name, stored_metadata in read_live_metadata(run).items():
        if name != objective:
            _renew_lists(run, timestamp, name, stored_metadata)
    return output_path


def _write_live_lists(
    run: Run, timestamp: str | None, objective: str, top_k: int, skip_if_up_to_date: bool = False
) -> str:
    context, output_path = (
        load_ranking_context(run, timestamp, objective),
        f"rankings/objective={objective}",
    )
    settings = run.config.model_dump(include={"rank", "scores", "objectives"})
    fingerprint = compute_fingerprint(__version__, context.identity, top_k, settings)
    if not (skip_if_up_to_date and run.artifacts.is_up_to_date([output_path], fingerprint)):
        spark, snapshot_directory = run.spark, run.artifacts / SNAPSHOT
        size_shuffles(spark, read_json(run.artifacts / HISTORY / "log.json")["events"])
        ensure_snapshot(run, context)
        ads, users = (
            snapshot_files.read_ads(snapshot_directory),
            read_parquet(spark, snapshot_directory / "users"),
        )
        _publish_lists(run, context, ads, users, objective, top_k, output_path, fingerprint)
    return output_path


def write_backfill(run: Run, context: RankingContext, log: Log, objective: str, top_k: int) -> str:
    """Publish lists under backfills/, without modifying the live lists, history or snapshot."""
    utc_time = datetime.fromisoformat(context.timestamp_text).astimezone(UTC)
    output_path = f"backfills/timestamp={utc_time:%Y%m%dT%H%M%SZ}/objective={objective}"
    size_shuffles(run.spark, log.metadata.events)
    with log_step("features at the timestamp"):
        ads, users = compute_snapshot(log, context, run.config.rank.max_ads)
    _publish_lists(
        run, context, ads, users.persist_to_disk().to_dataframe(), objective, top_k, output_path
    )
    return output_path


def _publish_lists(
    run: Run,
    context: RankingContext,
    ads: pa.Table,
    users: DataFrame,
    objective: str,
    top_k: int,
    output_path: str,
    fingerprint: str | None = None,
) -> None:
    settings, users = run.config.rank, users.where("user_id IS NOT NULL")
    if (is_two_stage := settings.two_stage) is None:
        is_two_stage = len(ads) > settings.candidates.above_ads
    # Two-stage lists depend on files that `fingerprint` omits, so they are never up to date.
    staging = run.artifacts.stage_outputs(
        output_path, fingerprint=None if is_two_stage else fingerprint
    )
    with log_step(f"rank by {objective}"), staging as staged:
        ranker: Ranker | TwoStageRanker = (exact_ranker := context.create_ranker(ads))
        if stopped_count := int(exact_ranker.rules.is_stopped.sum()):
            logger.info(
                f"{stopped_count:,} of {len(ads):,} live ads are no longer shown, and only fill "
                "short lists. To rank them too, set rank.exclude_stopped_ads=false."
            )
        metadata: dict[str, Any] = {"top_k": top_k, "click_model": settings.click_model}
        metadata["exploration"] = settings.exploration.model_dump()
        metadata["settings"] = run.config.model_dump(include={"rank", "scores"}, exclude_unset=True)
        definition = context.objectives.definitions[objective]
        if definition.expression and definition not in context.model.spec.objectives:
            metadata["settings"]["objectives"] = {objective: definition.expression}
        if is_two_stage:
            users, ranker, metadata["two_stage"] = prepare_two_stage_ranker(
                run, context, users, ads, exact_ranker, objective, top_k
            )
        serving_ranker = with_exploration(ranker, settings.exploration, context.ts)
        write_parquet(rank_users(users, serving_ranker, objective, top_k), staged / output_path)
        # A mistyped value in `rules.eligibility` must not replace all lists with empty ones.
        if context.rules.eligibility and read_parquet(run.spark, staged / output_path).isEmpty():
            raise UserError(
                f"None of the {len(ads):,} live ads meets rules.eligibility for any user: "
                f"{context.rules.eligibility}"
            )
        write_json(staged / output_path / METADATA_FILE, context.identity | metadata)


def read_live_metadata(run: Run) -> dict[str, dict[str, Any]]:
    directory = run.artifacts / "rankings"
    paths = {
        name.removeprefix("objective="): directory / name / METADATA_FILE
        for name in list_child_names(directory)
    }
    return {name: read_json(path) for name, path in paths.items() if path.exists()}


def is_backfill(run: Run, context: RankingContext, timestamp: str | None) -> bool:
    """Return whether `timestamp` or `as_of` selects a time in the past.

    Such a time is not after the end of the stored log, and is before the timestamp of a live list.
    """
    if not (timestamp or run.config.as_of):
        return False
    log_metadata_path = run.artifacts / HISTORY / "log.json"
    if not log_metadata_path.exists() or context.ts > read_json(log_metadata_path)["end"]:
        return False
    live_times = (
        stored_metadata["timestamp"] for stored_metadata in read_live_metadata(run).values()
    )
    return any(parse_timestamp(text, "UTC") > context.ts for text in live_times)


def _renew_lists(
    run: Run, timestamp: str | None, objective: str, stored_metadata: dict[str, Any]
) -> None:
    """Recompute the lists with their stored settings if their timestamp or inputs are outdated."""
    rank_settings: dict[str, Any] = {
        key: stored_metadata[key]
        for key in ("click_model", "exploration")
        if key in stored_metadata
    }
    rank_settings["context"] = {
        name.removeprefix("context_"): value for name, value in stored_metadata["context"].items()
    }
    settings = Config.model_validate(stored_metadata.get("settings", {"rank": rank_settings}))
    update: dict[str, Any] = {"rank": settings.rank, "scores": settings.scores}
    update["objectives"] = settings.objectives | run.config.objectives
    run = copy(run)
    run.config = run.config.model_copy(update=update)
    try:
        context = load_ranking_context(run, timestamp, objective)
        is_older = parse_timestamp(stored_metadata["timestamp"], "UTC") < context.ts
        if is_older or any(
            context.identity.get(key) != stored_metadata.get(key)
            for key in ("model", "history", "rules")
        ):
            _write_live_lists(run, timestamp, objective, stored_metadata["top_k"])
    except UserError as error:
        with run.artifacts.stage_outputs(f"rankings/objective={objective}"):
            logger.warning(f"The outdated {objective} lists are deleted: {error}")
