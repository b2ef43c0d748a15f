from typing import Annotated, Literal

from cyclopts import Parameter

from recsys_spark.cli.options import (
    CommonOptions,
    create_integer_parameter,
)
from recsys_spark.cli.runs import create_run
from recsys_spark.cli.terminal import show_files
from recsys_spark.errors import UserError
from recsys_spark.storage.paths import RemotePath, resolve_path
lazy from recsys_spark.stages import simulate as stage


def run_command(
    *,
    out: Annotated[str, Parameter(help="The directory to write to.")] = "simulated",
    users: Annotated[int, create_integer_parameter(1, 10**8, "The number of users.")] = 2000,
    ads: Annotated[int, create_integer_parameter(1, 10**6, "The number of ads.")] = 100,
    displays: Annotated[
        int, create_integer_parameter(1, 10**10, "The number of displays.")
    ] = 100_000,
    days: Annotated[int, create_integer_parameter(1, 3650, "The length of the log.")] = 14,
    format: Annotated[
        Literal["xlsx", "csv", "tsv", "jsonl", "parquet"], Parameter(help="The file format.")
    ] = "parquet",
    seed: Annotated[int, create_integer_parameter(0, 2**32, "The random seed.")] = 0,
    trending: Annotated[
        int, create_integer_parameter(0, 100, "The percentage of ads that trend briefly.")
    ] = 0,
    repeat_buyers: Annotated[
        int, create_integer_parameter(0, 100, "The percentage of users who rebuy one product.")
    ] = 0,
    options: CommonOptions = CommonOptions(),
) -> None:
    """Write logs with known true probabilities."""
    if isinstance(resolve_path(out), RemotePath):
        raise UserError("simulate writes to a local directory. Copy it from there.")
    run = create_run(options, out)
    with run.artifacts.acquire_run_lock():
        show_files(
            run.artifacts,
            *stage.simulate_logs(
                run, users, ads, displays, days, format, seed, trending, repeat_buyers
            ),
        )
