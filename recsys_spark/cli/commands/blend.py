from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    SparkOptions,
    TopK,
    create_converter,
)
from recsys_spark.cli.runs import create_run
from recsys_spark.cli.terminal import show_files
from recsys_spark.storage.paths import resolve_path
lazy from recsys_spark.stages import blend as stage


def parse_weights(text: str) -> list[float]:
    try:
        weights = list(map(float, text.replace(",", " ").split()))
    except ValueError:
        weights = [-1]
    if not all(0 <= weight < 1e100 for weight in weights):
        raise ValueError("is not a number of 0 or more")
    return weights


def run_command(
    files: Annotated[list[str] | None, Parameter(help="Parquet lists or contest CSVs.")] = None,
    /,
    *,
    weights: Annotated[
        list[float] | None,
        Parameter(
            converter=create_converter(parse_weights),
            consume_multiple=True,
            help="One weight for each file; by default equal.",
        ),
    ] = None,
    top_k: TopK = 25,
    template: Annotated[
        str | None, Parameter(help="Write a contest CSV for this file's users.")
    ] = None,
    out: Annotated[
        str, Parameter(help="A contest CSV if it ends in .csv, or else a Parquet directory.")
    ] = "blended.csv",
    options: SparkOptions = SparkOptions(),
) -> None:
    """Merge lists by weighted reciprocal rank."""
    output = resolve_path(out)
    run = create_run(options, output.parent)
    with run.artifacts.acquire_run_lock():
        stage.blend_files(run, files or [], weights or [], top_k, template, output.name)
    show_files(run.artifacts, output.name)
