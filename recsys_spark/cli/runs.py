"""Creates a `Run` from a command's options, and acquires the lock of the artifact directory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.artifacts.layout import HISTORY
from recsys_spark.artifacts.mlflow_store import try_relocate_store
from recsys_spark.cli.options import ArtifactOptions, CommonOptions, DataOptions, SparkOptions
from recsys_spark.config import Config, load_config
from recsys_spark.credentials import extract_uri_credentials
from recsys_spark.definitions.validation import validate_declarations
from recsys_spark.errors import UserError
from recsys_spark.steps.run import Run
from recsys_spark.storage.paths import RemotePath, StoragePath, resolve_path
from recsys_spark.timestamps import parse_timestamp

SMALL_LOG_BYTES = 8_000_000


@contextmanager
def open_run(
    options: ArtifactOptions, *, is_short_job: bool = False, require_artifacts: bool = False
) -> Iterator[Run]:
    """Yield a run that holds the lock of --artifact-dir."""
    run = create_run(options, options.artifact_dir, is_short_job, require_artifacts)
    with run.artifacts.acquire_run_lock():
        relocate_mlflow_store(run)
        yield run


def create_run(
    options: CommonOptions,
    directory: str | StoragePath,
    is_short_job: bool = False,
    require_artifacts: bool = False,
) -> Run:
    """Create a `Run`. With `is_short_job` and a small log, its JVM uses only the C1 compiler."""
    config, artifacts = _load_settings(options), Artifacts(directory)
    master = options.master if isinstance(options, SparkOptions) else None
    uses_s3 = options.s3_options is not None or "s3a://" in config.model_dump_json(
        exclude={"spark", "mlflow"}
    )
    log_directory = options.data_dir if isinstance(options, DataOptions) else artifacts / HISTORY
    use_c1_compiler_only = is_short_job and _is_small_log(config, resolve_path(log_directory))
    run = Run(config, artifacts, master, options.verbose, uses_s3, use_c1_compiler_only)
    if isinstance(artifacts.root, RemotePath):
        run.start_spark()  # reads the file system options of spark-submit and spark-defaults.conf
    if require_artifacts and not artifacts.root.exists():
        raise UserError(f"{artifacts.root} contains no model. Run `recsys-spark train` first.")
    return run


def relocate_mlflow_store(run: Run) -> None:
    if isinstance(store := run.artifacts / "mlflow", Path):
        try_relocate_store(store)


def _load_settings(options: CommonOptions) -> Config:
    overrides = list(options.set)
    if isinstance(options, DataOptions) and options.as_of:
        overrides.append(f"as_of={options.as_of}")
    settings = load_config(options.conf, overrides).model_dump(exclude_unset=True)
    spark, mlflow = settings.pop("spark", {}), settings.pop("mlflow", {})
    settings = extract_uri_credentials(settings, spark)
    spark |= options.s3_options or {}
    if isinstance(options, SparkOptions) and options.remote:
        spark["spark.remote"] = options.remote
    config = Config.model_validate(settings | {"spark": spark, "mlflow": mlflow})
    validate_declarations(config)
    if config.as_of:
        parse_timestamp(config.as_of, config.timezone, "--as-of")
    return config


def _is_small_log(config: Config, directory: StoragePath) -> bool:
    log_settings = config.tables.user_app_behavior
    if (
        not isinstance(directory, Path)
        or log_settings.table
        or re.match(r"[/~.]|\w+:", log_settings.path or "")
    ):
        return False
    sizes = (file.stat().st_size for file in directory.rglob("*") if file.is_file())
    return all(total < SMALL_LOG_BYTES for total in accumulate(sizes))
