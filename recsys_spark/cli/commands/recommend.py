import re
from itertools import groupby, islice
from operator import itemgetter
from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    ArtifactOptions,
    Objective,
    Timestamp,
    TopK,
    create_converter,
)
from recsys_spark.cli.runs import create_run, relocate_mlflow_store
from recsys_spark.cli.terminal import print_line, show_files, show_table
from recsys_spark.columns import FLOAT_INTEGER_PATTERN
lazy from recsys_spark.stages import recommend as stage

TOP_FEATURE_COUNT = 3


def parse_user_id(text: str) -> str:
    if not text.strip():
        raise ValueError("is not valid: the id is empty")
    return re.sub(FLOAT_INTEGER_PATTERN, r"\1", text.strip())


def run_command(
    *,
    user_id: Annotated[
        str,
        Parameter(
            converter=create_converter(parse_user_id),
            allow_leading_hyphen=True,
            help="The user to recommend to.",
        ),
    ],
    timestamp: Timestamp = None,
    objective: Objective = "multi",
    top_k: TopK = 20,
    explain: Annotated[bool, Parameter(help="Show the features behind each score.")] = False,
    options: ArtifactOptions = ArtifactOptions(),
) -> None:
    """Show one user's top K ads."""
    run = create_run(options, options.artifact_dir, is_short_job=True, require_artifacts=True)

    def recommend_ads() -> stage.Recommendation:
        return stage.recommend_ads(run, user_id, timestamp, objective, top_k, explain)

    # `recommend` does not acquire the run lock, so that it works while another run is training.
    if run.artifacts.check_writable():
        with run.artifacts.acquire_commit_lock():
            relocate_mlflow_store(run)
            recommendation = recommend_ads()
    else:
        recommendation = run.artifacts.read_consistently(recommend_ads)
    show_recommendation(recommendation)
    if recommendation.contributions:
        _show_contributions(recommendation)
    if recommendation.files:
        show_files(run.artifacts, *recommendation.files)
    elif recommendation.rows:
        print_line(f"\nNo CSV is written, since {run.artifacts.root} is read-only.")


def show_recommendation(recommendation: stage.Recommendation) -> None:
    rows = recommendation.rows
    columns = [
        name
        for name in (rows[0] if rows else ())
        if name != "user_id" and any(row[name] is not None for row in rows)
    ]
    title = (
        f"Top {len(recommendation.rows)} for user {recommendation.user_id} by "
        f"{recommendation.objective}, at {recommendation.timestamp}"
    )
    if rows:
        show_table(title, columns, ([row[name] for name in columns] for row in rows))
    else:
        print_line(f"The rules leave no eligible ad for user {recommendation.user_id}.")
    if not recommendation.is_known:
        print_line(
            f"User {recommendation.user_id} is unknown, so this list comes from an empty history."
        )


def _show_contributions(recommendation: stage.Recommendation) -> None:
    show_table(
        "Feature contributions to each score, relative to this user's average ad",
        ("ad_id", "feature", "value", "contribution"),
        (
            (
                ad_id if not index else "",
                contribution["description"],
                contribution["value"],
                f"{contribution['contribution']:+.4f}",
            )
            for ad_id, contributions in groupby(recommendation.contributions, itemgetter("ad_id"))
            for index, contribution in enumerate(islice(contributions, TOP_FEATURE_COUNT))
        ),
    )
