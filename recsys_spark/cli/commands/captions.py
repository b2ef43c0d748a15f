from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    DataOptions,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import show_files
lazy from recsys_spark.stages import captions as stage


def run_command(
    *,
    captions: Annotated[
        str | None,
        Parameter(help="A .txt file with a caption per line, or a table of ad_id and caption."),
    ] = None,
    options: DataOptions = DataOptions(),
) -> None:
    """Embed the ads' captions."""
    with open_run(options) as run:
        stage.publish_captions(run, captions, options.data_dir)
    show_files(run.artifacts, "captions")
