from functools import partial
from typing import Any, cast

from recsys_spark.ingest.profile import profile_columns, profile_log
from recsys_spark.progress import log_step
from recsys_spark.spark.dataframes import run_concurrently
from recsys_spark.steps.inputs.log import IngestedTable, Input, ingest_log
from recsys_spark.steps.results import Profile
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import write_json


def profile_input(run: Run, data_dir: str) -> Profile:
    ingested = ingest_log(run, data_dir, skip_validation=True)
    profile = write_profile(run, ingested)
    ingested.log.unpersist()
    return profile


def write_profile(run: Run, ingested: Input) -> Profile:
    with (
        log_step("profile"),
        run.artifacts.stage_outputs("profile.json", fingerprint=ingested.fingerprint) as staged,
    ):
        profile, *table_profiles = run_concurrently(
            partial(profile_log, ingested.log, ingested.matches),
            *(partial(_profile_table, table) for table in ingested.tables.values()),
        )
        profile["tables"] = dict(zip(ingested.tables, table_profiles, strict=True))
        write_json(staged / "profile.json", profile)
    return cast(Profile, profile)


def _profile_table(table: IngestedTable) -> dict[str, Any]:
    cleaned = table.cleaned
    return {
        "format": table.source.format,
        "rows": cleaned.read,
        "duplicates": cleaned.duplicates,
        "rejected": cleaned.rejected,
        "kept": cleaned.kept,
        **profile_columns(table.raw, table.raw_chunks, cleaned.read, table.parsed.kinds),
    }
