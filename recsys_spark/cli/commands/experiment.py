from typing import Annotated, Any

from cyclopts import Parameter

from recsys_spark.cli.options import (
    DataOptions,
    create_converter,
    parse_directory_name,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import format_value, print_line, show_files, show_table
from recsys_spark.steps.results import ExperimentResult
lazy from recsys_spark.stages import experiment as stage


def run_command(
    *,
    name: Annotated[
        str,
        Parameter(
            converter=create_converter(parse_directory_name),
            help="Salts the hash, and names the output.",
        ),
    ] = "experiment",
    assign: Annotated[bool, Parameter(help="Assign the log's users, or --users, to arms.")] = False,
    table: Annotated[
        str | None, Parameter(help="Analyse a table of user_id, arm, metrics and pre_<metric>.")
    ] = None,
    users: Annotated[
        str | None, Parameter(help="The users to assign; with --start, a table of user_id and arm.")
    ] = None,
    start: Annotated[str | None, Parameter(help="Analyse the logs from this ISO time.")] = None,
    end: Annotated[
        str | None, Parameter(help="Analyse up to this ISO time; by default the log's end.")
    ] = None,
    options: DataOptions = DataOptions(),
) -> None:
    """Assign users to the arms of an A/B test, or analyse one."""
    with open_run(options) as run:
        result = stage.run_experiment(run, name, assign, table, users, options.data_dir, start, end)
    show_experiment(result)
    show_files(run.artifacts, result["path"])


def show_experiment(result: ExperimentResult) -> None:
    def build_row(name: str, metric: dict[str, Any], verdict: str) -> list[Any]:
        lift = metric.get("lift") and "{value:+.1%} ({low:+.1%}, {high:+.1%})".format(
            **metric["lift"]
        )
        return [
            name,
            metric.get("control"),
            metric.get("treatment"),
            lift,
            metric.get("p_value"),
            verdict,
        ]

    sample_ratio = result.get("sample_ratio")
    show_table("Users", ("arm", "users"), (sample_ratio or result)["users"].items())
    for arm, metrics in result.get("metrics", {}).items():
        show_table(
            f"{format_value(arm)} against {format_value(result['control'])}, "
            f"at {result['confidence']:.1%}",
            ("metric", "control", "treatment", "lift", "p", "guardrail"),
            (
                build_row(name, metric, result["guardrails"][arm].get(name, ""))
                for name, metric in metrics.items()
            ),
        )
    if result.get("arms_by_hash"):
        print_line(f"The arms come from the hash of --name {result['name']}.")
    if sample_ratio and not sample_ratio["is_sound"]:
        print_line(
            f"Sample ratio mismatch (p = {sample_ratio['p_value']:.1g}): the arm sizes do not "
            "match experiment.arms, or equal sizes if that is unset. The metrics are unreliable "
            "until the cause is known."
        )
