"""model/: one LightGBM text file per target, and model.json."""

from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel, ValidationError

from recsys_spark.errors import UserError
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.models.spec import FORMAT_VERSION, ModelSpec
from recsys_spark.models.svm.model import SvmModel
from recsys_spark.storage.formats import read_json, write_json
from recsys_spark.storage.paths import StoragePath


def save_svm(model: SvmModel, directory: StoragePath) -> None:
    write_json(directory / "model.json", model.model_dump())


def save_model(model: LightGbmModel, directory: StoragePath) -> None:
    write_json(directory / "model.json", model.spec.model_dump())
    for name, text in model.trees.items():
        (directory / f"{name}.txt").write_bytes(text.encode())


def has_model(directory: StoragePath) -> bool:
    return (directory / "model.json").exists()


def load_model(directory: StoragePath) -> LightGbmModel:
    if not has_model(directory):
        raise UserError(
            f"{directory} holds no model. Run `recsys-spark train` with this --artifact-dir."
        )
    stored = read_json(directory / "model.json")
    spec = _validate_stored_model(ModelSpec, stored, stored, directory)
    trees = {name: (directory / f"{name}.txt").read_bytes().decode() for name in spec.heads}
    names = " ".join(feature.name for feature in spec.encoder.features)
    for name, text in trees.items():
        if f"\nfeature_names={names}\n" not in text or "\nend of trees" not in text:
            raise UserError(
                f"{directory / name}.txt is truncated, or has a different feature list "
                "than model.json. Move the directory, and train again."
            )
    return LightGbmModel(spec, trees)


def load_evaluated_model(directory: StoragePath) -> LightGbmModel:
    """Load the model from before the refit, which was not trained on the test period."""
    return load_model(directory / "evaluated" if (directory / "evaluated").exists() else directory)


def load_svm(directory: StoragePath) -> SvmModel:
    if not has_model(directory):
        raise UserError(
            f"{directory} holds no model. Run `recsys-spark svm` with this --artifact-dir."
        )
    stored = read_json(directory / "model.json")
    return _validate_stored_model(SvmModel, stored, stored.get("spec", {}), directory)


def _validate_stored_model[T: BaseModel](
    model_class: type[T], stored: Any, spec: dict[str, Any], directory: StoragePath
) -> T:
    if (version := spec.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"{directory} has format version {version}, and this release reads {FORMAT_VERSION}. "
            "Upgrade recsys-spark, or train again."
        )
    try:
        return model_class.model_validate(stored)
    except ValidationError:
        raise UserError(f"{directory}/model.json is invalid. Move it, and train again.") from None


class _PandasModel:
    def __init__(self, model: LightGbmModel) -> None:
        self._model = model

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """Return the predictions for `model_input`, a DataFrame of rows from samples/."""
        return model_input[[]].assign(
            **self._model.predict_columns(pa.Table.from_pandas(model_input))
        )


def _load_pyfunc(path: str) -> _PandasModel:
    """MLflow calls this to load a logged model, which therefore needs no pickle."""
    return _PandasModel(load_model(Path(path)))
