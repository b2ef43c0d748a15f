"""Loads the candidate sources of a two-stage `rank`."""

import logging
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from recsys_spark.artifacts.layout import HISTORY
from recsys_spark.errors import UserError
from recsys_spark.ingest.schema import PREFERENCES
from recsys_spark.ranking.candidates import TwoStageRanker
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.ranking.two_stage import build_two_stage_ranker
from recsys_spark.retrieval.blending import group_items_by_user
from recsys_spark.spark.dataframes import collect_up_to
from recsys_spark.steps.inputs.input_files import read_table_strictly
from recsys_spark.steps.ranking.context import RankingContext
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_json, read_parquet

logger = logging.getLogger(__name__)


MAX_PREFERENCES = 5_000_000


def prepare_two_stage_ranker(
    run: Run,
    context: RankingContext,
    users: DataFrame,
    ads: pa.Table,
    ranker: Ranker,
    objective: str,
    top_k: int,
) -> tuple[DataFrame, TwoStageRanker, dict[str, Any]]:
    settings, preferences = run.config.rank.candidates, None
    if path := settings.preference:
        preferences = collect_up_to(
            read_table_strictly(run, path, PREFERENCES), MAX_PREFERENCES, "preferences"
        )
        segments_directory = run.artifacts / "segments/users"
        if not segments_directory.exists():
            raise UserError(
                f"rank.candidates.preference needs the users' segments in {segments_directory}."
            )
        user_segments = read_parquet(run.spark, segments_directory).selectExpr(
            "user_id", "string(segment) preference"
        )
        users = users.join(user_segments, "user_id", "left")
    if retrieved := _load_retrieval_lists(run, context):
        users = users.join(retrieved, "user_id", "left")
    else:
        users = users.selectExpr("*", "CAST(NULL AS array<string>) retrieved")
    is_new = (pc.field("ad_prior_displays") == 0) | (
        pc.field("ad_age_sec") < settings.new_ad_hours * 3600
    )
    two_stage_ranker, audit = build_two_stage_ranker(
        users, ranker, ads.filter(is_new)["ad_id"], preferences, objective, top_k, settings
    )
    if "audited_users" in audit:
        logger.info(
            f"Two-stage ranking keeps {audit['exact_ads_kept']:.0%} of the exact top {top_k}, and "
            f"{audit['score_gain_kept']:.1%} of its score gain over random ads."
        )
    return users, two_stage_ranker, audit | {"uses_retrieval": retrieved is not None}


def _load_retrieval_lists(run: Run, context: RankingContext) -> DataFrame | None:
    directory = run.artifacts / "retrieval"
    if not (directory / "lists").exists():
        logger.warning(
            "No retrieval lists are stored. `retrieve --data-dir` adds them to the candidates."
        )
        return None
    latest_ts = read_json(directory / "metrics.json")["newest_interaction_micros"]
    if (latest_ts or read_json(run.artifacts / HISTORY / "log.json")["end"]) >= context.ts:
        logger.warning(
            "The retrieval lists are ignored, because they may be trained on events at or after "
            "the ranking timestamp."
        )
        return None
    lists = group_items_by_user(read_parquet(run.spark, directory / "lists"))
    return lists.withColumnRenamed("items", "retrieved")
