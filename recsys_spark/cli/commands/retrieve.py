from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    DataOptions,
    TopK,
    create_integer_parameter,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import show_files, show_table
from recsys_spark.steps.results import RetrievalMetrics
lazy from recsys_spark.stages import retrieve as stage


def run_command(
    *,
    interactions: Annotated[
        str | None,
        Parameter(help="A table of user_id, item_id and event_time; by default the log's clicks."),
    ] = None,
    users: Annotated[str | None, Parameter(help="A table of user_id and any attributes.")] = None,
    items: Annotated[str | None, Parameter(help="A table of item_id and any attributes.")] = None,
    test: Annotated[
        str | None, Parameter(help="The user_id, item_id pairs to evaluate the lists on.")
    ] = None,
    candidates: Annotated[
        str | None, Parameter(help="The only user_id, item_id pairs to list.")
    ] = None,
    template: Annotated[
        str | None, Parameter(help="Write a contest CSV for this file's users.")
    ] = None,
    top_k: TopK = 25,
    seed: Annotated[
        int | None, create_integer_parameter(0, 2**31 - 1, "Run only this seed's NeuMF.")
    ] = None,
    fold: Annotated[
        int | None, create_integer_parameter(0, 99, "Run only this fold's NeuMF, from 0.")
    ] = None,
    predict_only: Annotated[bool, Parameter(help="Use the saved members, and train none.")] = False,
    options: DataOptions = DataOptions(),
) -> None:
    """List items for each user with an ensemble of NeuMF, ALS and popularity."""
    with open_run(options) as run:
        metrics = stage.retrieve_items(
            run,
            interactions,
            options.data_dir,
            users,
            items,
            test,
            candidates,
            template,
            top_k,
            seed,
            fold,
            predict_only,
        )
    _show_retrieval(metrics)
    show_files(run.artifacts, *metrics["outputs"])


def _show_retrieval(metrics: RetrievalMetrics) -> None:
    top_k, weights = metrics["top_k"], metrics["weights"]
    metric_names = [f"{name}@{top_k}" for name in ("recall", "ndcg", "hr", "coverage")] + ["score"]
    if test := metrics.get("test"):
        rows = (
            (name, weights.get(name), *(values[metric_name] for metric_name in metric_names))
            for name, values in (test["members"] | {"blend": test["blend"]}).items()
        )
        show_table("On the test pairs", ("member", "weight", *metric_names), rows)
    else:
        show_table("The blend", ("member", "weight"), weights.items())
