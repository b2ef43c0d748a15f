from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    ArtifactOptions,
    Objective,
    Timestamp,
    TopK,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import print_line, show_files, show_table
from recsys_spark.steps.results import AllocationSummary
lazy from recsys_spark.stages import allocate as stage


def run_command(
    *,
    candidates: Annotated[
        str | None,
        Parameter(help="A table of user_id, ad_id, score and p_ctr; by default the model's."),
    ] = None,
    ads: Annotated[
        str | None,
        Parameter(help="A table of ad_id, bid, budget and more; by default the stored one."),
    ] = None,
    timestamp: Timestamp = None,
    objective: Objective = "multi",
    top_k: TopK = 20,
    options: ArtifactOptions = ArtifactOptions(),
) -> None:
    """Choose every user's ads under budgets, caps and floors."""
    with open_run(options) as run:
        show_allocation(stage.allocate_budgets(run, candidates, ads, timestamp, objective, top_k))
    show_files(run.artifacts, "allocation")


def show_allocation(summary: AllocationSummary) -> None:
    timestamp_clause = f" at {summary['timestamp']}" if summary["timestamp"] else ""
    print_line(
        f"\n{summary['ads_with_budget']:,} of the {summary['ads']:,} ads live{timestamp_clause} "
        "have a budget."
    )
    if summary["candidates_not_live"]:
        print_line(
            f"{summary['candidates_not_live']:,} candidates refer to no live ad, and are ignored."
        )
    empty_slots = summary["slots_left_empty_by"]
    rows: list[tuple[str, float | None, int]] = [
        ("too few candidates", None, empty_slots["candidates"])
    ]
    rows += [
        (name.replace("_", " "), cost, empty_slots[name]) for name, cost in summary["costs"].items()
    ]
    show_table("Cost of each constraint", ("", summary["maximised"], "empty slots"), rows)
    print_line(
        f"The total {summary['maximised']} is {summary['total']:,.2f}, within "
        f"{summary['gap_to_bound']:.2%} of the optimum for these candidates, for an expected spend "
        f"of {summary['expected_spend']:,.2f}."
    )
    for name, floor in summary["floors"].items():
        print_line(
            f"Expected {name}: {floor['reached']:,.2f}, over a floor of {floor['floor']:,.2f}."
        )
    if summary["short_lists"]:
        print_line(
            f"{summary['short_lists']:,} of {summary['users']:,} lists have under "
            f"{summary['top_k']} ads. More candidates may fill them."
        )
