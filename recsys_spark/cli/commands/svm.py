from recsys_spark.cli.options import (
    DataOptions,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import print_line, show_files, show_table
from recsys_spark.steps.results import SvmMetrics
lazy from recsys_spark.stages import svm as stage


def run_command(
    *,
    options: DataOptions = DataOptions(),
) -> None:
    """Train and evaluate an SVM click classifier."""
    with open_run(options) as run:
        _show_svm(stage.train_click_svm(run, options.data_dir))
    show_files(run.artifacts, "svm")


def _show_svm(metrics: SvmMetrics) -> None:
    test_metrics, features = metrics["test"], metrics["features"]
    rows = (
        (feature["feature"], feature["correlation"], feature["dropped"] or "kept")
        for feature in features
    )
    show_table("Correlation with the click", ("feature", "r", "verdict"), rows)
    hyperparameters = (
        f"{name} {value}" for name, value in metrics["chosen"].items() if value is not None
    )
    print_line(f"\nChosen: {', '.join(hyperparameters).replace('_', ' ')}.")
    confusion_counts = list(test_metrics["confusion"].values())
    show_table(
        f"On the test period, at p_ctr >= {metrics['threshold']:.4f}",
        ("", "predicted click", "predicted no click"),
        [("clicked", *confusion_counts[:2]), ("not clicked", *confusion_counts[2:])],
    )
    models = {"SVM": test_metrics, "LightGBM": metrics["lightgbm"] and metrics["lightgbm"]["test"]}
    metric_names = ("roc_auc", "pr_auc", "logloss")
    metric_rows = (
        (model, *map(model_metrics.get, metric_names))
        for model, model_metrics in models.items()
        if model_metrics
    )
    show_table("Click models", ("model", *metric_names), metric_rows)
