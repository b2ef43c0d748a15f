import logging
from functools import partial

from recsys_spark.errors import UserError
from recsys_spark.progress import log_step
from recsys_spark.retrieval.blending import blend_lists
from recsys_spark.spark.block_files import write_blocks
from recsys_spark.spark.dataframes import run_concurrently
from recsys_spark.steps.inputs.list_files import read_lists, read_template, write_contest_csv
from recsys_spark.steps.run import Run

logger = logging.getLogger(__name__)


def blend_files(
    run: Run,
    files: list[str],
    weights: list[float],
    top_k: int,
    template_path: str | None,
    output_name: str,
) -> None:
    """Blend `files` into `output_name` in the artifact directory.

    The output is a contest CSV if the name ends in .csv, and otherwise a Parquet directory.
    """
    settings, is_csv = run.config.blend, output_name.lower().endswith(".csv")
    file_weights = weights
    if not (files and settings.files):  # otherwise `blend.weights` refers to other files
        file_weights = file_weights or settings.weights
    if not (files := files or settings.files):
        raise UserError("No files to blend. Pass them as arguments of `blend`, or set blend.files.")
    file_weights = file_weights or [1.0] * len(files)
    if len(file_weights) != len(files) or not any(file_weights):
        raise UserError(
            f"{len(files)} files need {len(files)} weights, not all 0. Got {file_weights}."
        )
    if template_path and not is_csv:
        raise UserError("--template writes a contest CSV, so --out must end in .csv.")

    run.start_spark()
    with log_step("blend"), run.artifacts.stage_outputs(output_name) as staged:
        inputs = run_concurrently(*(partial(read_lists, run, path) for path in files))
        lists, row_counts = zip(*inputs, strict=True)
        blended = blend_lists(lists, file_weights, top_k, sum(row_counts))
        if not is_csv:
            write_blocks(blended, staged / output_name)
        elif empty_list_count := write_contest_csv(
            staged / output_name,
            blended.to_dataframe(),
            read_template(run, template_path) if template_path else None,
        ):
            logger.warning(
                f"{empty_list_count:,} of the template's users are in no file, and get an empty "
                "list."
            )
