from recsys_spark.cli.options import (
    DataOptions,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import show_files
lazy from recsys_spark.stages import samples as stage


def run_command(
    *,
    options: DataOptions = DataOptions(),
) -> None:
    """Build the labels and features of each display."""
    with open_run(options, is_short_job=True) as run:
        stage.publish_samples(run, options.data_dir)
    show_files(run.artifacts, "samples")
