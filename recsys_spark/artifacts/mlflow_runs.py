"""Records a training run in MLflow."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
lazy import mlflow
lazy from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

import recsys_spark
from recsys_spark.artifacts import model_files
from recsys_spark.artifacts.mlflow_store import DATABASE, is_store_initialized, relocate_store
from recsys_spark.config import Config, MlflowSettings
from recsys_spark.config.section import flatten_settings
from recsys_spark.models.lightgbm.model import LightGbmModel

# Paths, URIs and Spark options are left out, since they can hold credentials.
LOGGED_SETTINGS = {
    "timezone",
    "as_of",
    "labels",
    "split",
    "features",
    "segments",
    "train",
    "scores",
    "evaluation",
}
MODEL_REQUIREMENTS = ("numpy", "pandas", "pyarrow", "pydantic", "pyyaml")
ENVIRONMENT_DEFAULTS = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow's own default waits for minutes on a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
}


def get_tracking_uri(settings: MlflowSettings) -> str | None:
    return settings.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")


def log_run(
    config: Config,
    local_store: Path,
    model: LightGbmModel,
    metrics: Iterable[tuple[str, float]],
    sample_schema: pa.Schema,
) -> dict[str, str]:
    """Return the run id and the model id. Without a tracking URI, log to `local_store`."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads this on import.
    for name, value in ENVIRONMENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    import_module("mlflow")  # Import now, because the import sets the level of its logger.
    # An example row would copy a user's features to the tracking server.
    warnings.filterwarnings("ignore", "(?s).*An input example was not provided")
    for name in ("mlflow", "alembic"):
        logging.getLogger(name).setLevel(logging.ERROR)
    settings, location = config.mlflow, None
    if not (tracking_uri := get_tracking_uri(settings)):
        _create_store(local_store)
        relocate_store(local_store)
        tracking_uri = _get_database_uri(local_store / DATABASE)
        location = (local_store / "artifacts").as_uri()
    with _use_tracking_uri(tracking_uri):
        existing_experiment = mlflow.get_experiment_by_name(settings.experiment)
        experiment_id = (
            existing_experiment.experiment_id
            if existing_experiment
            else mlflow.create_experiment(settings.experiment, location)
        )
        with (
            mlflow.start_run(experiment_id=experiment_id) as run,
            TemporaryDirectory() as temporary_directory,
        ):
            model_files.save_model(model, model_dir := Path(temporary_directory, "model"))
            parameters = dict(flatten_settings(config.model_dump(include=LOGGED_SETTINGS)))
            mlflow.log_params(parameters | {"train.backend": model.spec.backend})
            logged_model = mlflow.pyfunc.log_model(
                name="model",
                loader_module=model_files.__name__,
                data_path=str(model_dir),
                code_paths=[path for path in recsys_spark.__path__ if Path(path).is_dir()],
                pip_requirements=[f"{name}=={version(name)}" for name in MODEL_REQUIREMENTS],
                signature=_build_signature(model, sample_schema),
            )
            mlflow.log_metrics({name.replace("@", "_at_"): value for name, value in metrics})
    return {"run_id": run.info.run_id, "model_id": logged_model.model_id}


@contextmanager
def _use_tracking_uri(uri: str) -> Iterator[None]:
    """Restore the URI on exit. MLflow exports it, and a later run would read it as configured."""
    previous = os.environ.get("MLFLOW_TRACKING_URI")
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(previous)


def _create_store(directory: Path) -> None:
    """Create the database under another name, since MLflow cannot resume an interrupted set-up."""
    if not is_store_initialized(directory):
        with TemporaryDirectory(dir=directory) as temporary_directory:
            temporary_database = Path(temporary_directory, DATABASE)
            SqlAlchemyStore(
                _get_database_uri(temporary_database), (directory / "artifacts").as_uri()
            )
            (directory / f"{DATABASE}-journal").unlink(missing_ok=True)
            temporary_database.replace(directory / DATABASE)


def _get_database_uri(path: Path) -> str:
    return f"sqlite:///{path}"


def _build_signature(model: LightGbmModel, sample_schema: pa.Schema) -> Any:
    """The inputs have the types of `samples/`. Each may be null."""
    types = {
        pa.int32(): "integer",
        pa.int64(): "long",
        pa.float32(): "float",
        pa.float64(): "double",
    }
    inputs = [
        mlflow.types.ColSpec(
            types.get(sample_schema.field(feature.name).type, "string"),
            feature.name,
            required=False,
        )
        for feature in model.spec.encoder.features
    ]
    outputs = [
        mlflow.types.ColSpec("double", target.prediction) for target in model.spec.trained_targets
    ]
    return mlflow.models.ModelSignature(mlflow.types.Schema(inputs), mlflow.types.Schema(outputs))
