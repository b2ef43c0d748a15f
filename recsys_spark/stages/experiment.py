import logging
from functools import partial
from itertools import chain
from typing import Any, cast

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recsys_spark.arrays.tables import get_existing_columns
from recsys_spark.columns import MALFORMED, MAX_TIMESTAMP
from recsys_spark.decisions.experiments.analysis import (
    PRE_PERIOD_PREFIX,
    analyse_experiment,
    compute_arm_moments,
    merge_arms,
)
from recsys_spark.decisions.experiments.assignment import assign_arm
from recsys_spark.decisions.experiments.user_totals import (
    compute_user_totals,
    find_unreadable_amounts,
)
from recsys_spark.errors import UserError
from recsys_spark.ingest.schema import ARM, ARMS, USER, Field, Table
from recsys_spark.progress import log_step
from recsys_spark.spark.kernels import read_chunks
from recsys_spark.steps.inputs.input_files import (
    find_text_columns,
    parse_table_strictly,
    read_raw_table,
    read_table_strictly,
)
from recsys_spark.steps.inputs.log import ingest_log
from recsys_spark.steps.results import ExperimentResult
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_json, write_json, write_parquet
from recsys_spark.timestamps import format_time, get_next_second, parse_timestamp

logger = logging.getLogger(__name__)


DEFAULT_ARM_WEIGHTS = {"control": 1.0, "treatment": 1.0}


def run_experiment(
    run: Run,
    name: str,
    assign: bool,
    table_path: str | None,
    users_path: str | None,
    data_dir: str,
    start: str | None,
    end: str | None,
) -> ExperimentResult:
    """Assign or analyse, and return the result with its `path` in the artifact directory."""
    if (
        assign + bool(table_path) + bool(start) != 1
        or (end and not start)
        or (table_path and users_path)
    ):
        raise UserError(
            "Pass exactly one of: --assign to assign users to arms, --table FILE to analyse "
            "per-user metrics, or --start TIME to analyse the logs."
        )
    run.start_spark()
    settings = run.config.experiment
    arm_weights = {arm.lower(): weight for arm, weight in settings.arms.items()}
    arms_path = run.artifacts / f"experiments/{name}/assignment/_arms.json"
    if not arm_weights and arms_path.exists():
        arm_weights = read_json(arms_path)
    if assign:
        return cast(
            ExperimentResult,
            _assign_users(run, name, users_path, data_dir, arm_weights or DEFAULT_ARM_WEIGHTS),
        )
    rows = (
        _read_metrics_table(run, table_path)
        if table_path
        else _compute_metrics_from_logs(run, data_dir, users_path, str(start), end)
    )
    with log_step("analyse"):
        is_hashed = "arm" not in rows.columns
        if is_hashed and not arm_weights:
            raise UserError(
                "The input has no arm column, so it is unknown who was in which arm. Add the "
                "column (for the logs, in --users FILE).\nIf the arms were assigned by the hash "
                "of --name, set experiment.arms or run --assign first."
            )
        rows = rows.withColumn(
            "arm", assign_arm(F.col("user_id"), name, arm_weights) if is_hashed else F.lower("arm")
        )
        metric_names = [column for column in rows.columns if column not in ("user_id", "arm")]
        arm_moments = merge_arms(
            read_chunks(rows).map(partial(compute_arm_moments, names=metric_names)).collect()
        )
        arm_weights = arm_weights or dict.fromkeys(arm_moments, 1.0) or DEFAULT_ARM_WEIGHTS
        analysis = {"name": name, "arms_by_hash": is_hashed} | analyse_experiment(
            arm_moments, arm_weights, settings
        )
    path = f"experiments/{name}/analysis.json"
    with run.artifacts.stage_outputs(path) as staged:
        write_json(staged / path, analysis)
    return cast(ExperimentResult, analysis | {"path": path})


def _assign_users(
    run: Run, name: str, users_path: str | None, data_dir: str, arm_weights: dict[str, float]
) -> dict[str, Any]:
    path = f"experiments/{name}/assignment"
    if users_path:
        rows = read_table_strictly(run, users_path, Table("members", (USER,))).distinct()
    else:
        rows = (
            ingest_log(run, data_dir)
            .log.map(lambda log: pa.table({"user_id": log.user_ids}))
            .to_dataframe()
        )
    with log_step("assign"), run.artifacts.stage_outputs(path) as staged:
        rows = rows.withColumn(
            "arm", assign_arm(F.col("user_id"), name, arm_weights)
        ).localCheckpoint()
        write_parquet(rows, staged / path)
        write_json(staged / path / "_arms.json", arm_weights)
    return {"path": path, "users": dict(sorted(map(tuple, rows.groupBy("arm").count().collect())))}


def _read_metrics_table(run: Run, path: str) -> DataFrame:
    """Read each numeric column as a metric, and `pre_<metric>` as its pre-experiment value."""
    with log_step("read"):
        source, raw = read_raw_table(run, path, ARMS)
        reserved_columns = {*USER.spellings, *ARM.spellings, MALFORMED}
        other_columns = [column for column in raw.columns if column not in reserved_columns]
        text_columns = find_text_columns(raw, other_columns, parse_booleans_as_numbers=True)
        if text_columns:
            logger.warning(
                f"Non-numeric columns are not analysed as metrics: {', '.join(text_columns)}."
            )
        metric_fields = [
            _create_metric_field(column, raw)
            for column in other_columns
            if column not in text_columns
        ]
        if not metric_fields:
            raise UserError(f"{path} has no numeric column other than user_id and arm.")
        arm_fields = [ARM] if {*ARM.spellings} & {*raw.columns} else []
        rows = parse_table_strictly(
            run, source, raw, Table("metrics", (USER, *arm_fields, *metric_fields), key="user_id")
        )
        return rows.localCheckpoint()


def _create_metric_field(column: str, raw: DataFrame) -> Field:
    """Only pre-experiment metrics may be empty, since empty could mean 0 or a missing user."""
    stem = column.removesuffix("_pre")
    name = PRE_PERIOD_PREFIX + stem if stem != column and stem in raw.columns else column
    return Field(name, "amount", required=not name.startswith(PRE_PERIOD_PREFIX), aliases=(column,))


def _compute_metrics_from_logs(
    run: Run, data_dir: str, users_path: str | None, start: str, end: str | None
) -> DataFrame:
    timezone, decimal = run.config.timezone, run.config.tables.user_order.decimal
    start_ts = parse_timestamp(start, timezone, "--start")
    end_ts = parse_timestamp(end, timezone, "--end") if end else MAX_TIMESTAMP
    log = ingest_log(run, data_dir).log
    end_ts = min(end_ts, get_next_second(log.metadata.end))
    if end_ts <= max(start_ts, log.metadata.start):
        log_range = " to ".join(
            format_time(time, timezone) for time in (log.metadata.start, log.metadata.end)
        )
        raise UserError(f"The log, from {log_range}, has no events between --start and --end.")
    for outcome, gaps in log.metadata.outcome_gaps.items():
        for gap_start, gap_end in gaps:
            gap_start, gap_end = max(gap_start, start_ts), min(gap_end, end_ts)
            if gap_start + 1 < gap_end:
                raise UserError(
                    f"The input has no {outcome} from {format_time(gap_start, timezone)} to "
                    f"{format_time(gap_end, timezone)}, so the metrics would be too low. Export "
                    "that period again, or leave it out with --start and --end."
                )
    if log.orders and get_existing_columns(log.orders.empty, "amount"):
        for amount in chain(
            *log.orders.map(partial(find_unreadable_amounts, decimal=decimal)).collect()
        ):
            raise UserError(
                f"user_order has the amount '{amount}', which is not an unambiguous number."
            )
    rows = log.map(
        partial(compute_user_totals, start=start_ts, end=end_ts, decimal=decimal)
    ).to_dataframe()
    if users_path:  # include every assigned user, active or not
        rows = (
            read_table_strictly(run, users_path, ARMS)
            .join(rows, "user_id", "left")
            .localCheckpoint()
        )
        if rows.where("is_active").isEmpty():
            raise UserError(
                f"No user of {users_path} has an event in the experiment period. Check the ids and "
                "times."
            )
        return rows.drop("is_active")
    return rows.where("is_active").drop("is_active")
