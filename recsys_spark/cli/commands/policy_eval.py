from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    DataOptions,
    Objective,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import format_value, print_line, show_files, show_table
from recsys_spark.steps.results import PolicyEvaluation
lazy from recsys_spark.stages import policy_eval as stage


def run_command(
    *,
    log: Annotated[
        str | None,
        Parameter(help="A table of ad_id, reward and propensity; optionally user_id and position."),
    ] = None,
    policy: Annotated[
        str | None,
        Parameter(help="A table of ad_id and probability; optionally user_id and position."),
    ] = None,
    objective: Objective = "multi",
    options: DataOptions = DataOptions(),
) -> None:
    """Estimate a policy's reward from the log of another."""
    with open_run(options) as run:
        show_policy_evaluation(
            stage.evaluate_off_policy(run, log, policy, options.data_dir, objective)
        )
    show_files(run.artifacts, "policy_eval.json")


def show_policy_evaluation(result: PolicyEvaluation) -> None:
    rows = {name.upper(): estimate for name, estimate in result["estimates"].items()}
    rows |= {"as logged": result["logged"], "DR - logged": result["gain_over_logged"]}
    show_table(
        f"Mean reward under {format_value(result['policy'])}, "
        f"with {result['confidence']:.0%} intervals",
        ("", "value", "low", "high"),
        ((name, *estimate.values()) for name, estimate in rows.items()),
    )
    print_line(
        f"{result['rows']:,} rows have an effective sample size of "
        f"{result['effective_sample_size']:,.0f}, and {result['unsupported_share']:.1%} of the "
        "policy has no support in the log."
    )
    for note in result["notes"]:
        print_line(note)
