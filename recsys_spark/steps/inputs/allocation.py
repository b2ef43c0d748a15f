"""Reads the candidates and campaigns of `allocate`, from files or the stored model and log."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    as_batch,
    decode_text_columns,
    encode_text_columns,
    get_existing_columns,
    is_repeat,
    look_up,
    to_float_array,
    with_columns,
)
from recsys_spark.arrays.types import Floats, Indices
from recsys_spark.artifacts import snapshot_files
from recsys_spark.artifacts.history import load_log
from recsys_spark.artifacts.layout import HISTORY, SNAPSHOT
from recsys_spark.columns import HOUR
from recsys_spark.config import RuleSettings
from recsys_spark.decisions.allocation.delivery import with_recent_displays
from recsys_spark.definitions.declared_columns import find_diversity_column
from recsys_spark.definitions.objectives import LAMBDARANK
from recsys_spark.errors import UserError
from recsys_spark.ingest.schema import CANDIDATES
from recsys_spark.progress import log_step
from recsys_spark.ranking.distributed import rank_block
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.spark.block_files import read_blocks
from recsys_spark.spark.blocks import Tables
from recsys_spark.steps.inputs.campaigns import read_campaigns
from recsys_spark.steps.inputs.input_files import parse_blocks, read_raw_table
from recsys_spark.steps.ranking.context import RankingContext, load_ranking_context, load_rules
from recsys_spark.steps.ranking.snapshot import ensure_snapshot
from recsys_spark.steps.run import Run
from recsys_spark.timestamps import format_time, get_next_second, parse_timestamp

# The ranking objective that orders ads by each KPI. Revenue is clicks multiplied by the bid.
OBJECTIVE_BY_KPI = {"clicks": "ctr", "revenue": "ctr", "orders": "order", "dwell": "dwell"}


def read_inputs(
    run: Run,
    candidates_path: str | None,
    ads_path: str | None,
    timestamp: str | None,
    objective: str,
    top_k: int,
) -> tuple[Tables, pa.Table, dict[str, Any]]:
    """Return the candidates, the live campaigns, and metadata such as timestamp and model id."""
    settings, history_directory = run.config.allocate, run.artifacts / HISTORY
    context = None if candidates_path else load_ranking_context(run, timestamp, objective)
    if candidates_path and load_rules(run) != RuleSettings():
        raise UserError(
            "The rules cannot be applied to the candidates of a file. If they already follow the "
            "rules, pass --set 'rules={}'."
        )
    run.start_spark()
    log = load_log(run.spark, history_directory) if history_directory.exists() else None
    timezone = log.metadata.timezone if log else run.config.timezone
    run.config = run.config.model_copy(update={"timezone": timezone})
    now_ts = get_next_second(log.metadata.end) if log else None
    now_ts = parse_timestamp(timestamp, timezone) if timestamp else now_ts
    if context:
        ensure_snapshot(run, context)
    with log_step("candidates"):
        campaigns = read_campaigns(run, ads_path, log, now_ts)
        if context:
            candidates = _generate_candidates(run, context, campaigns, objective, top_k)
            campaigns = _apply_diversity(run, context.rules, campaigns)
        else:
            candidates = parse_blocks(
                run, *read_raw_table(run, str(candidates_path), CANDIDATES), CANDIDATES
            )
        if settings.frequency_cap and not get_existing_columns(candidates.empty, "recent_displays"):
            if not log or not now_ts:
                raise UserError(
                    "allocate.frequency_cap needs a recent_displays column, or a stored log."
                )
            window_start_ts = now_ts - round(settings.frequency_hours * HOUR)
            candidates = with_recent_displays(
                candidates.partition_by(["user_id"], log.events.block_count),
                log,
                window_start_ts,
                now_ts,
            )
    metadata: dict[str, Any] = {
        "timestamp": now_ts and format_time(now_ts, timezone),
        "model": context and context.model.spec.id,
        "ads": len(campaigns),
        "ads_with_budget": int(np.isfinite(campaigns["allowance"]).sum()),
    }
    return candidates, campaigns, metadata


def _apply_diversity(run: Run, rules: RuleSettings, campaigns: pa.Table) -> pa.Table:
    """Make `rules.diversity` the category cap of `run`, and its column the campaigns' category."""
    if not rules.diversity or not (column := find_diversity_column(rules)):
        return campaigns
    if run.config.allocate.category_cap:
        raise UserError("Set allocate.category_cap or rules.diversity, but not both.")
    settings = run.config.allocate.model_copy(update={"category_cap": rules.diversity.max_per_list})
    run.config = run.config.model_copy(update={"allocate": settings})
    ads = look_up(snapshot_files.read_ads(run.artifacts / SNAPSHOT), campaigns, ["ad_id"])
    categories = ads[column.find_name(ads.column_names)].cast(pa.string())
    return with_columns(campaigns, {"category": categories})


def _generate_candidates(
    run: Run, context: RankingContext, campaigns: pa.Table, objective: str, top_k: int
) -> Tables:
    """Return each user's top ads by `allocate.maximise` and by each KPI with a floor."""
    settings, ads = run.config.allocate, snapshot_files.read_ads(run.artifacts / SNAPSHOT)
    funded = campaigns.filter(pc.field("allowance") > 0)
    ads = ads.filter(pc.is_in(ads["ad_id"], funded["ad_id"].combine_chunks())).sort_by("ad_id")
    if not ads:
        raise UserError("No live ad in the snapshot has any remaining budget.")
    depth, rules = max(settings.candidates, top_k), context.rules
    if rules.diversity:  # the candidates are as diverse as the lists must be
        max_count = -(-rules.diversity.max_per_list * depth // top_k)
        diversity = rules.diversity.model_copy(update={"max_per_list": max_count})
        context = replace(context, rules=rules.model_copy(update={"diversity": diversity}))
    ranker, kpis = (
        # A campaign with a budget is due for delivery, even if it has not been shown lately.
        replace(context, excludes_stopped_ads=False).create_ranker(ads),
        list(dict.fromkeys([settings.maximise, *settings.floors])),
    )
    bids = np.nan_to_num(to_float_array(look_up(campaigns, ads, ["ad_id"])["bid"]))
    for kpi in kpis:
        context.objectives.require_available(OBJECTIVE_BY_KPI.get(kpi, objective))
    rankers = [
        (
            ranker.with_weights(bids) if kpi == "revenue" else ranker,
            OBJECTIVE_BY_KPI.get(kpi, objective),
        )
        for kpi in kpis
    ]
    users = read_blocks(run.spark, run.artifacts / SNAPSHOT / "users")
    candidates = users.map(
        partial(_rank_and_merge, rankers, context, objective, depth)
    ).persist_to_disk()
    candidates.count_rows()
    return candidates


def _rank_and_merge(
    rankers: list[tuple[Ranker, str]],
    context: RankingContext,
    objective: str,
    depth: int,
    users: pa.Table,
) -> pa.Table:
    users = users.filter(users["user_id"].is_valid())
    rows = encode_text_columns(
        pa.concat_tables(rank_block(users, *ranker, depth) for ranker in rankers)
    )
    if len(rankers) > 1:
        rows = rows.filter(~is_repeat(rows, ["user_id", "ad_id"]))
    predictions = {
        target.name: to_float_array(rows[target.prediction])
        for target in context.model.spec.targets
    }
    ranker = rankers[0][0]
    ad_indices = ranker.find_ad_rows(rows["ad_id"].cast(pa.string()))
    if objective == LAMBDARANK:  # the lists have no column for this head
        predictions[LAMBDARANK] = _predict_lambdarank(ranker, users, rows["user_id"], ad_indices)
    ad_inputs = context.objectives.read_ad_inputs(objective, ranker.ads)
    pair_inputs = {name: values[ad_indices] for name, values in ad_inputs.items()}
    scores = context.objectives.score_inputs(objective, predictions, pair_inputs)
    return with_columns(rows.drop_columns("rank"), {"score": scores})


def _predict_lambdarank(
    ranker: Ranker, users: pa.Table, user_ids: pa.Array, ad_indices: Indices
) -> Floats:
    scores = np.empty(len(ad_indices))
    for batch in ranker.split_into_blocks(as_batch(decode_text_columns(users))):
        user_indices = np.asarray(pc.index_in(user_ids, batch["user_id"]).fill_null(-1))
        pairs = np.flatnonzero(user_indices >= 0)
        scores[pairs] = ranker.predict_pairs(batch, user_indices[pairs], ad_indices[pairs])[
            LAMBDARANK
        ]
    return scores
