from recsys_spark.cli.options import (
    DataOptions,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import print_line, show_files, show_table
from recsys_spark.steps.results import ModelMetrics
lazy from recsys_spark.stages import train as stage

SHOWN_METRICS = ("roc_auc", "logloss", "predicted_over_observed", "rmse", "mae")
TOP1_METRIC_HEADERS = {
    "top1_click_rate": "click rate",
    "top1_order_rate_24h": "order rate",
    "top1_avg_dwell_sec": "dwell (s)",
    "top1_multi_utility": "utility",
}


def run_command(
    *,
    options: DataOptions = DataOptions(),
) -> None:
    """Train and evaluate the click, order and dwell models."""
    with open_run(options, is_short_job=True) as run:
        show_metrics(stage.train_models(run, options.data_dir))
    show_files(run.artifacts, "metrics.json", "model", "test_predictions")


def show_metrics(metrics: ModelMetrics) -> None:
    test_metrics = metrics["test"]
    show_table(
        "On the test period",
        ("model", "metric", "value", "a constant"),
        (
            (target, name, values[name], values["baseline"][name])
            for target, values in test_metrics.items()
            for name in SHOWN_METRICS
            if target != "ranking" and values.get(name) is not None
        ),
    )
    ranking_metrics = {
        name: values for name, values in test_metrics["ranking"].items() if values["groups"]
    }
    notes = [*metrics["notes"]]
    if ranking_metrics:
        first_objective = next(iter(ranking_metrics.values()))
        show_table(
            f"The top ad of {first_objective['groups']:,} test {metrics['group']}s",
            ("ranked by", *TOP1_METRIC_HEADERS.values()),
            (
                (name, *(values[metric_name] for metric_name in TOP1_METRIC_HEADERS))
                for name, values in (
                    ranking_metrics | {"random": first_objective["random"]}
                ).items()
            ),
        )
        notes += first_objective["notes"]
    for name, reason in metrics["unavailable_objectives"].items():
        notes.append(f"The {name} objective is unavailable: {reason}.")
    for note in notes:
        print_line(note)
