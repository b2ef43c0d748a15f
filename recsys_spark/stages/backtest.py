import logging
from datetime import datetime, time, timedelta
from itertools import pairwise
from operator import itemgetter
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import decode_text_columns, sum_by
from recsys_spark.arrays.types import Array
from recsys_spark.columns import HOUR
from recsys_spark.definitions.validation import require_objective
from recsys_spark.errors import UserError
from recsys_spark.evaluation import backtest
from recsys_spark.evaluation.predictions import choose_group
from recsys_spark.features.values import list_order_keys
from recsys_spark.ingest.log import EventLogMetadata, Log
from recsys_spark.progress import log_step
from recsys_spark.spark.blocks import Blocks, Tables
from recsys_spark.stats.moments import Moments
from recsys_spark.steps.in_memory import compute_samples, prepare_log, train_and_evaluate
from recsys_spark.steps.inputs.log import find_sources, ingest_log, read_log
from recsys_spark.steps.ranking.context import apply_stored_rules, create_ranking_context
from recsys_spark.steps.ranking.snapshot import compute_snapshot
from recsys_spark.steps.results import BacktestResult
from recsys_spark.steps.run import Context, Run
from recsys_spark.storage.formats import write_json
from recsys_spark.timestamps import format_time, parse_timestamp

logger = logging.getLogger(__name__)

OUTPUT_FILE = "backtest.json"


def run_backtest(
    run: Run, data_dir: str, day_count: int, objective: str, top_k: int
) -> BacktestResult:
    """Train and rank as of the start of each of the last days, and score the lists on that day."""
    require_objective(run.config, objective)
    apply_stored_rules(run)
    log = ingest_log(run, data_dir).log
    outcome, group = (
        _choose_outcome(log, objective),
        choose_group(log.events, run.config.evaluation.group),
    )
    days, exposures = [], []
    user_sums: Blocks[list[pa.Table]] = log.events.map(lambda _: [])
    for start, end in pairwise(_list_day_starts(log.metadata, day_count)):
        start_text = format_time(start, log.metadata.timezone)
        logger.info(f"As of {start_text}:")
        scores = _score_day(run, data_dir, log, (start, end), outcome, group, objective, top_k)
        users = _merge_moments(day_sums := scores.map(itemgetter(0)))
        exposures.append((scores.map(itemgetter(1)).sum(), users.count))
        days.append(
            {
                "start": start_text,
                "users": users.count,
                "policies": backtest.summarise_policies(users),
            }
        )
        user_sums = user_sums.zip(day_sums).map(lambda pair: [*pair[0], pair[1]])
    users = _merge_moments(
        user_sums.map(lambda parts: sum_by(pa.concat_tables(parts), ["user_id"]))
    )
    if not users.count:
        raise UserError(f"No user has any {outcome.event} in the last {day_count} days of the log.")
    policies, exposure = backtest.summarise_policies(users), backtest.summarise_exposure(exposures)
    result: dict[str, Any] = {
        "objective": objective,
        "top_k": top_k,
        "outcome": outcome.event,
        "group": group,
        "confidence": 1 - backtest.ALPHA,
        "users": users.count,
        "groups": round(users["groups"].value * users.count),
        "policies": {name: values | exposure[name] for name, values in policies.items()},
        "days": days,
    }
    with run.artifacts.stage_outputs(OUTPUT_FILE) as staged:
        write_json(staged / OUTPUT_FILE, result)
    return cast(BacktestResult, result)


def _choose_outcome(log: Log, objective: str) -> backtest.Outcome:
    if objective != "order":
        return backtest.Outcome("click", "ad_id")
    if not (keys := list_order_keys(log)):
        raise UserError(
            "A backtest of orders needs an order flag, or a product_id in user_order and in ads."
        )
    return backtest.Outcome("order", keys[0])


def _list_day_starts(metadata: EventLogMetadata, day_count: int) -> list[int]:
    """Return `day_count` + 1 local midnights. A last day of under an hour is left out."""
    last_day = datetime.fromisoformat(format_time(metadata.end - HOUR, metadata.timezone)).date()
    days = (last_day + timedelta(offset) for offset in range(1 - day_count, 2))
    starts = [
        parse_timestamp(str(datetime.combine(day, time())), metadata.timezone) for day in days
    ]
    if starts[0] <= metadata.first_display:
        first_text = format_time(metadata.first_display, metadata.timezone)
        raise UserError(
            f"--days {day_count} leaves nothing to train on: the first display is at {first_text}."
        )
    return starts


def _score_day(
    run: Run,
    data_dir: str,
    log: Log,
    period: tuple[int, int],
    outcome: backtest.Outcome,
    group: str,
    objective: str,
    top_k: int,
) -> Blocks[tuple[pa.Table, Array]]:
    """The logs are read again up to the day's start, so that no later row affects any step."""
    start, timezone = period[0], log.metadata.timezone
    past = Context(run.config.model_copy(update={"as_of": format_time(start - 1, timezone)}))
    past.spark = run.spark
    prepared = prepare_log(past, read_log(past, find_sources(run, data_dir), lambda _: "").log)
    trained = train_and_evaluate(past, prepared, samples := compute_samples(past, prepared))
    with log_step("rank and score the day"):
        metadata = prepared.log.metadata.model_dump()
        context = create_ranking_context(
            past.config, trained.published, metadata, format_time(start, timezone), objective, ""
        )
        ads, users = compute_snapshot(prepared.log, context, run.config.rank.max_ads)
        ads, users = outcome.add_baseline_inputs(prepared.log, start, ads, users)
        users = users.persist_to_disk()
        unknown_user = users.map(lambda rows: rows.filter(pc.field("user_id").is_null())).to_table()
        scorer = backtest.DayScorer(
            context.create_ranker(ads),
            objective,
            top_k,
            outcome,
            group,
            *period,
            decode_text_columns(unknown_user),
        )
        # Both logs have the block count of the same source, so a user is in the same block.
        scores = log.blocks.zip(users).map(scorer).checkpoint()
    for cached in (users, samples, trained.predictions, prepared.log):
        cached.unpersist()
    return scores


def _merge_moments(user_sums: Tables) -> Moments:
    return Moments.merge_all(user_sums.map(backtest.compute_moments).collect())
