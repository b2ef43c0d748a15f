from recsys_spark.cli.commands.profile import show_profile
from recsys_spark.cli.commands.recommend import show_recommendation
from recsys_spark.cli.commands.train import show_metrics
from recsys_spark.cli.options import (
    DataOptions,
    Objective,
    TopK,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import show_files
lazy from recsys_spark.stages import run_all as stage


def run_command(
    *,
    objective: Objective = "multi",
    top_k: TopK = 20,
    options: DataOptions = DataOptions(),
) -> None:
    """Run profile, samples, train, rank and report. This is the default command."""
    with open_run(options, is_short_job=True) as run:
        result = stage.run_all(run, options.data_dir, objective, top_k)
    show_profile(result.profile)
    show_metrics(result.metrics)
    show_recommendation(result.example_recommendation)
    rankings = f"rankings/objective={objective}"
    outputs = ("metrics.json", "model", "samples", "profile.json")
    show_files(
        run.artifacts, "report.html", rankings, *result.example_recommendation.files, *outputs
    )
