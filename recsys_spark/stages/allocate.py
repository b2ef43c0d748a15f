from typing import cast

from recsys_spark.decisions.allocation.lists import allocate_lists
from recsys_spark.progress import log_step
from recsys_spark.spark.block_files import write_blocks
from recsys_spark.steps.inputs.allocation import read_inputs
from recsys_spark.steps.results import AllocationSummary
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import write_arrow, write_json


def allocate_budgets(
    run: Run,
    candidates_path: str | None,
    ads_path: str | None,
    timestamp: str | None,
    objective: str,
    top_k: int,
) -> AllocationSummary:
    candidates, campaigns, metadata = read_inputs(
        run, candidates_path, ads_path, timestamp, objective, top_k
    )
    with log_step("allocate"), run.artifacts.stage_outputs("allocation") as staged:
        allocation = allocate_lists(candidates, campaigns, top_k, run.config.allocate)
        summary = metadata | {"top_k": top_k} | allocation.summary
        write_blocks(allocation.lists, staged / "allocation/lists")
        write_arrow(staged / "allocation/ads.parquet", allocation.ads)
        write_json(staged / "allocation/summary.json", summary)
    return cast(AllocationSummary, summary)
