from recsys_spark.cli.options import (
    ArtifactOptions,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import show_files
lazy from recsys_spark.stages import report as stage


def run_command(
    *,
    options: ArtifactOptions = ArtifactOptions(),
) -> None:
    """Write the results as one HTML page."""
    with open_run(options, is_short_job=True, require_artifacts=True) as run:
        show_files(run.artifacts, stage.write_report(run))
