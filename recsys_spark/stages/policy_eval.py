from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    decode_text_columns,
    encode_text_columns,
    get_existing_columns,
)
from recsys_spark.artifacts.history import load_log
from recsys_spark.artifacts.layout import HISTORY
from recsys_spark.artifacts.lineage import load_lineage
from recsys_spark.artifacts.model_files import load_model
from recsys_spark.decisions.off_policy import own_policy
from recsys_spark.decisions.off_policy.checks import (
    normalise_policy,
    require_propensities,
    require_same_slots,
)
from recsys_spark.decisions.off_policy.evaluation import evaluate_policy
from recsys_spark.definitions.validation import require_objective
from recsys_spark.errors import UserError
from recsys_spark.ingest.schema import POLICY, POLICY_LOG, PROPENSITY
from recsys_spark.progress import log_step
from recsys_spark.ranking.distributed import rank_block
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.spark.block_files import read_blocks
from recsys_spark.spark.blocks import Blocks
from recsys_spark.stages.train import ensure_evaluated_model
from recsys_spark.steps.inputs.input_files import parse_blocks, read_raw_table
from recsys_spark.steps.ranking.context import create_ranking_context
from recsys_spark.steps.ranking.snapshot import NoLiveAdError, compute_snapshot
from recsys_spark.steps.results import PolicyEvaluation
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import write_json

OUTPUT_FILE = "policy_eval.json"
MAX_SHARED_POLICY_ROWS = 2_000_000


def evaluate_off_policy(
    run: Run, log_path: str | None, policy_path: str | None, data_dir: str, objective: str
) -> PolicyEvaluation:
    if bool(log_path) != bool(policy_path):
        raise UserError("Pass both --log and --policy, or neither to evaluate the trained model.")
    result = (
        _evaluate_from_files(run, log_path, policy_path)
        if log_path and policy_path
        else _evaluate_trained_model(run, data_dir, objective)
    )
    with run.artifacts.stage_outputs(OUTPUT_FILE) as staged:
        write_json(staged / OUTPUT_FILE, result)
    return cast(PolicyEvaluation, result)


def _evaluate_from_files(run: Run, log_path: str, policy_path: str) -> dict[str, Any]:
    run.start_spark()
    with log_step("read"):
        settings = run.config.tables.policy_log
        source, raw = read_raw_table(run, log_path, POLICY_LOG, settings=settings)
        if not {*PROPENSITY.spellings} & {*raw.columns} and "propensity" not in settings.columns:
            raise UserError(_format_missing_propensity_error(log_path))
        log = parse_blocks(run, source, raw, POLICY_LOG, settings=settings, with_line_numbers=True)
        require_propensities(log, log_path)
        policy = parse_blocks(
            run, *read_raw_table(run, policy_path, POLICY), POLICY, count=log.block_count
        )
        keys = get_existing_columns(policy.empty, "user_id", "position")
        for key in set(keys) - set(log.empty.column_names):
            raise UserError(f"{policy_path} depends on {key}, which {log_path} does not have.")
        if "position" in keys:
            require_same_slots(log, policy)
    with log_step("estimate"):
        if "user_id" in keys:
            result = evaluate_policy(
                log, normalise_policy(policy, keys, policy_path), keys, run.config.policy
            )
        elif policy.count_rows() > MAX_SHARED_POLICY_ROWS:
            raise UserError(
                f"{policy_path} has over {MAX_SHARED_POLICY_ROWS:,} rows and no user_id."
            )
        else:
            shared_policy = normalise_policy(
                policy.partition_by([], 1), keys, policy_path
            ).to_table()
            result = evaluate_policy(log, shared_policy, keys, run.config.policy)
    return {"policy": policy_path, "reward": "reward"} | result


def _evaluate_trained_model(run: Run, data_dir: str, objective: str) -> dict[str, Any]:
    """Evaluate the model from before the refit on the test period, re-ranking periodically."""
    require_objective(run.config, objective)
    model, history_directory = ensure_evaluated_model(run, data_dir), run.artifacts / HISTORY
    (
        objectives := Objectives(model.spec, run.config.scores, run.config.objectives)
    ).require_available(objective)
    log, samples = (
        load_log(run.spark, history_directory),
        read_blocks(run.spark, run.artifacts / "samples"),
    )
    if not get_existing_columns(samples.empty, "propensity"):
        raise UserError(_format_missing_propensity_error(f"The log in {data_dir}"))
    test_start_ts, settings = (
        load_lineage(history_directory).test_start or log.metadata.end,
        run.config.policy,
    )
    refresh_times = own_policy.choose_refresh_times(
        test_start_ts, log.metadata.end, settings.max_refreshes
    )
    context = create_ranking_context(
        run.config, model, log.metadata.model_dump(), None, objective, ""
    )
    top_slot = float(model.spec.default_values.get("position") or 0)
    with log_step("rank the test period"):
        logged_rows = samples.map(
            lambda rows: own_policy.build_logged_rows(
                rows, objectives, objective, refresh_times, top_slot
            )
        )
        logged_rows = logged_rows.partition_by(
            ["user_id"], log.events.block_count
        ).persist_to_disk()
        if not logged_rows.count_rows():
            raise UserError(f"No test display has the closed labels that {objective} needs.")
        require_propensities(logged_rows, f"The log in {data_dir}")
        slot_count = max(
            logged_rows.map(lambda rows: pc.max(rows["position"]).as_py() or 1).collect()
        )
        policy: Blocks[list[pa.Table]] = logged_rows.map(lambda _: [])
        for period, refresh_ts in enumerate(refresh_times.tolist()):
            with suppress(NoLiveAdError):
                period_context = replace(context, ts=refresh_ts, context_features={})
                ads, users = compute_snapshot(log, period_context, run.config.rank.max_ads)
                append_lists = partial(
                    _append_period_lists,
                    context.create_ranker(ads),
                    objective,
                    int(slot_count),
                    period,
                )
                policy = policy.zip(users.zip(logged_rows)).map(append_lists).checkpoint()
        if not policy.empty:
            raise UserError("No ad is live in the test period. Check start_time and end_time.")
        lists = policy.map(lambda parts: encode_text_columns(pa.concat_tables(parts)))
        logged_rows = (
            logged_rows.zip(lists)
            .map(lambda pair: own_policy.with_list_scores(*pair))
            .persist_to_disk()
        )
        logged_rows.count_rows()
    with log_step("estimate"):
        result = evaluate_policy(logged_rows, lists, own_policy.KEYS, settings)
    return {
        "policy": f"the {objective} ranking",
        "reward": objective,
        "model": load_model(run.artifacts / "model").spec.id,
    } | result


def _append_period_lists(
    ranker: Ranker, objective: str, slot_count: int, period: int, block: Any
) -> list[pa.Table]:
    """Append the top `slot_count` lists of the users who have a display in `period`."""
    previous_lists, (users, logged_rows) = block
    period_rows = decode_text_columns(logged_rows.filter(pc.field("period") == period))
    active_ids = period_rows["user_id"].unique()
    lists = rank_block(
        users.filter(pc.is_in(users["user_id"], active_ids)), ranker, objective, slot_count
    )
    return [*previous_lists, own_policy.convert_to_policy(lists, period)]


def _format_missing_propensity_error(source_name: str) -> str:
    return (
        f"{source_name} has no propensity column, so the probability of each display is unknown.\n"
        "Map the column under tables.<name>.columns, or serve lists from `rank` with "
        "rank.exploration.share above 0 and log their propensity."
    )
