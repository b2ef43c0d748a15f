from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    DataOptions,
    create_integer_parameter,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import show_files
from recsys_spark.columns import SEGMENT_IDS
lazy from recsys_spark.stages import segments as stage


def run_command(
    *,
    users: Annotated[
        str | None, Parameter(help="User vectors: a .npy file, or a table of numbers.")
    ] = None,
    k: Annotated[
        int | None,
        create_integer_parameter(
            1, SEGMENT_IDS, "The number of segments; by default 500, fewer on small data."
        ),
    ] = None,
    assign: Annotated[
        bool, Parameter(help="Assign --users to the stored segments, without a refit.")
    ] = False,
    options: DataOptions = DataOptions(),
) -> None:
    """Cluster users with KMeans."""
    with open_run(options) as run:
        show_files(run.artifacts, stage.segment_users(run, users, options.data_dir, k, assign))
