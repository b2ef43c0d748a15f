"""Computes the features of every user and live ad at the ranking timestamp."""

from dataclasses import replace

import pyarrow as pa

from recsys_spark.artifacts import snapshot_files
from recsys_spark.artifacts.history import load_basis, load_log
from recsys_spark.artifacts.layout import HISTORY, SNAPSHOT
from recsys_spark.definitions.declared_columns import list_rule_columns
from recsys_spark.errors import UserError
from recsys_spark.features.snapshot import compute_ad_snapshot, compute_user_snapshot
from recsys_spark.features.totals import with_hourly_totals
from recsys_spark.features.values import list_features
from recsys_spark.ingest.log import Log
from recsys_spark.models.spec import require_features
from recsys_spark.progress import log_step
from recsys_spark.spark.blocks import Tables
from recsys_spark.steps.feature_basis import apply_feature_basis
from recsys_spark.steps.ranking.context import RankingContext
from recsys_spark.steps.run import Run


class NoLiveAdError(UserError):
    pass


def ensure_snapshot(run: Run, context: RankingContext) -> None:
    if not run.artifacts.is_up_to_date([SNAPSHOT], context.fingerprint):
        with (
            log_step("features at the timestamp"),
            run.artifacts.stage_outputs(SNAPSHOT, fingerprint=context.fingerprint) as staged,
        ):
            snapshot_files.save_snapshot(
                staged / SNAPSHOT, *compute_snapshot_from_history(run, context)
            )


def compute_snapshot_from_history(
    run: Run, context: RankingContext, only_user_id: str | None = None
) -> tuple[pa.Table, Tables]:
    return compute_snapshot(
        load_ranking_log(run, context), context, run.config.rank.max_ads, only_user_id
    )


def load_ranking_log(run: Run, context: RankingContext) -> Log:
    """Return the stored history with the segments and caption vectors that the model expects."""
    log = load_log(run.spark, run.artifacts / HISTORY)
    if context.model.spec.basis_digest not in (None, log.metadata.vectors):
        log = apply_feature_basis(run, log, load_basis(run.artifacts / "model"))
    return log


def compute_snapshot(
    log: Log,
    context: RankingContext,
    max_ads: int,
    only_user_id: str | None = None,
) -> tuple[pa.Table, Tables]:
    """Return the features of the live ads, up to `max_ads`, and the features of the users."""
    features = list_features(log, context.model.features)
    declarations = log.metadata.declarations.model_copy(update={"rules": context.rules})
    log = replace(log, metadata=log.metadata.model_copy(update={"declarations": declarations}))
    log = with_hourly_totals(log, features)
    ads = compute_ad_snapshot(log, features, context.ts, max_ads)
    if not len(ads):
        raise NoLiveAdError(
            f"No ad is live at {context.timestamp_text}. Check --timestamp, start_time and "
            "end_time."
        )
    users = compute_user_snapshot(
        log,
        features,
        context.ts,
        context.model.spec.default_values,
        context.context_features,
        only_user_id,
    )
    require_features([f for f in context.model.features if f.side != "user"], ads)
    require_features([f for f in context.model.features if f.side == "user"], users.empty)
    for column in list_rule_columns(context.rules):
        column.find_name((users.empty if column.entity == "user" else ads).column_names)
    return ads, users
