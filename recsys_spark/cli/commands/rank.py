from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    ArtifactOptions,
    AsOf,
    DataOptions,
    Objective,
    Timestamp,
    TopK,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import show_files
from recsys_spark.errors import UserError
lazy from recsys_spark.stages import rank as stage


def run_command(
    *,
    data_dir: Annotated[
        str | None, Parameter(help="Fresh logs to rank from; by default the stored ones.")
    ] = None,
    as_of: AsOf = None,
    timestamp: Timestamp = None,
    objective: Objective = "multi",
    top_k: TopK = 20,
    options: ArtifactOptions = ArtifactOptions(),
) -> None:
    """Write every user's top K ads."""
    if data_dir:
        options = DataOptions(**vars(options), data_dir=data_dir, as_of=as_of)
    elif as_of:
        raise UserError("--as-of needs --data-dir. For the stored log, use --timestamp.")
    with open_run(options, is_short_job=True, require_artifacts=True) as run:
        output = stage.rank_ads(run, timestamp, objective, top_k, data_dir)
    show_files(run.artifacts, output)
