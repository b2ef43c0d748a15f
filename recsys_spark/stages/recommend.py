from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import pyarrow as pa

from recsys_spark.arrays.tables import as_batch, with_columns
from recsys_spark.artifacts import snapshot_files
from recsys_spark.artifacts.layout import SNAPSHOT
from recsys_spark.errors import UserError
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.progress import log_step
from recsys_spark.ranking import explanations
from recsys_spark.ranking.exploration import with_exploration
from recsys_spark.steps.ranking.context import RankingContext, load_ranking_context
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import write_spreadsheet_safe_csv
lazy from recsys_spark.steps.ranking.snapshot import compute_snapshot_from_history

MAX_USER_ID_LENGTH = 150  # characters of the quoted user id in a file name


@dataclass(frozen=True)
class Recommendation:
    user_id: str
    is_known: bool
    timestamp: str
    objective: str
    rows: list[dict[str, Any]]
    contributions: list[dict[str, Any]]
    files: list[str]


def recommend_ads(
    run: Run, user_id: str, timestamp: str | None, objective: str, top_k: int, explain: bool = False
) -> Recommendation:
    context = load_ranking_context(run, timestamp, objective)
    if explain and not isinstance(context.model, LightGbmModel):
        raise UserError("--explain uses the LightGBM trees, so it needs rank.click_model=lightgbm.")
    ads, user = _load_features(run, context, user_id)
    is_known, user = user["user_id"][0].is_valid, with_columns(user, {"user_id": [user_id]})
    ranker = with_exploration(context.create_ranker(ads), run.config.rank.exploration, context.ts)
    rows = next(ranker.rank(as_batch(user), objective, top_k)).to_pylist()
    captions = dict(zip(ads["ad_id"].to_pylist(), ads["caption"].to_pylist(), strict=True))
    rows = [row | {"caption": captions[row["ad_id"]]} for row in rows]

    contributions = []
    if explain and rows and isinstance(context.model, LightGbmModel):
        ad_ids = [row["ad_id"] for row in rows]
        contributions = explanations.explain_scores(
            context.model, context.objectives, objective, user, ads, ad_ids
        )

    stem = f"one_click_recommendations_{quote(user_id, safe='')[:MAX_USER_ID_LENGTH]}_{objective}"
    tables = {f"{stem}.csv": rows, f"{stem}_explained.csv": contributions}
    files = _write_tables(run, tables) if run.artifacts.is_writable else []
    return Recommendation(
        user_id, is_known, context.timestamp_text, objective, rows, contributions, files
    )


def _write_tables(run: Run, tables: dict[str, list[dict[str, Any]]]) -> list[str]:
    with run.artifacts.stage_outputs(*tables) as staged:
        for name in (files := [name for name, rows in tables.items() if rows]):
            rows = tables[name]
            write_spreadsheet_safe_csv(staged / name, list(rows[0]), (row.values() for row in rows))
    return files


def _load_features(run: Run, context: RankingContext, user_id: str) -> tuple[pa.Table, pa.Table]:
    """Return the live ads, and the row of `user_id` or else the default row for unknown users."""
    directory = run.artifacts / SNAPSHOT
    if run.artifacts.is_up_to_date([SNAPSHOT], context.fingerprint):
        user = snapshot_files.read_user(directory, user_id) or snapshot_files.read_user(
            directory, None
        )
        return snapshot_files.read_ads(directory), user.combine_chunks()

    run.start_spark()
    with log_step("features at the timestamp"):
        ads, users = compute_snapshot_from_history(run, context, only_user_id=user_id)
        return ads, users.to_table().sort_by("user_id").slice(0, 1).combine_chunks()
