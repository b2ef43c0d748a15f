from typing import Annotated, Any

from recsys_spark.cli.options import DataOptions, Objective, TopK, create_integer_parameter
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import print_line, show_files, show_table
from recsys_spark.steps.results import BacktestResult
lazy from recsys_spark.report.decision import assess_backtest
lazy from recsys_spark.stages import backtest as stage


def run_command(
    *,
    days: Annotated[
        int, create_integer_parameter(1, 60, "How many of the last days to score.")
    ] = 3,
    objective: Objective = "multi",
    top_k: TopK = 20,
    options: DataOptions = DataOptions(),
) -> None:
    """Score the lists of past days beside those of simple rules."""
    with open_run(options, is_short_job=True) as run:
        show_backtest(stage.run_backtest(run, options.data_dir, days, objective, top_k))
    show_files(run.artifacts, stage.OUTPUT_FILE)


def show_backtest(result: BacktestResult) -> None:
    def format_estimate(estimate: dict[str, Any] | None) -> str | None:
        if not estimate:
            return None
        return f"{estimate['value']:.3f} ±{estimate['high'] - estimate['value']:.3f}"

    show_table(
        f"The top {result['top_k']} by {result['objective']}, for {result['users']:,} users with "
        f"{result['outcome']}s and {result['groups']:,} {result['group']}s",
        ("ranked by", "hit rate", "NDCG", f"{result['group']} AUC", "coverage", "overlap"),
        (
            (
                name,
                *(format_estimate(values[metric]) for metric in ("hit_rate", "ndcg", "group_auc")),
                values["coverage"],
                values["overlap"],
            )
            for name, values in result["policies"].items()
        ),
    )
    for finding in assess_backtest(result):
        print_line(finding.text)
