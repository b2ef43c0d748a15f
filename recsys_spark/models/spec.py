"""The specification common to all trained models, which is stored in `model.json`."""

import math
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, Field, model_validator

from recsys_spark.arrays.tables import factorize_column, is_text, to_float_array
from recsys_spark.arrays.types import Floats
from recsys_spark.config import Declarations
from recsys_spark.definitions.default_features import define_context_totals, define_default_features
from recsys_spark.definitions.features import Feature, Side
from recsys_spark.definitions.objectives import DEFAULT_OBJECTIVES, Objective
from recsys_spark.definitions.targets import DEFAULT_TARGETS, Target
from recsys_spark.errors import UserError

FORMAT_VERSION = 1


class Encoder(BaseModel):
    """Encodes feature columns as the numeric input matrix of a model."""

    features: list[Feature]
    vocabularies: dict[str, list[str]]

    def get_indices(self, side: Side) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.side == side]

    def encode(self, columns: Any, indices: Sequence[int] | None = None) -> Floats:
        """Return the feature matrix of `columns`, an Arrow table or record batch.

        Nulls and unseen categories become NaN.
        """
        features = self.features if indices is None else [self.features[i] for i in indices]
        matrix = np.empty((len(columns), len(features)), order="F")
        for column_index, feature in enumerate(features):
            values = columns[feature.name]
            if feature.categorical:
                vocabulary = pa.array(self.vocabularies[feature.name], pa.string())
                categories, category_indices = factorize_column(
                    values if is_text(values) else values.cast(pa.string())
                )
                # A stored vocabulary can contain a category in two letter cases, each with its own
                # code, so an exact match takes precedence.
                codes = pc.coalesce(
                    pc.index_in(categories, vocabulary),
                    pc.index_in(pc.utf8_lower(categories), pc.utf8_lower(vocabulary)),
                )
                matrix[:, column_index] = np.append(to_float_array(codes), np.nan)[category_indices]
            else:
                matrix[:, column_index] = to_float_array(values)
        return matrix


def require_features(features: Iterable[Feature], *tables: pa.Table) -> None:
    columns = ((name, rows[name]) for rows in tables for name in rows.column_names)
    require_available_features(
        features, [Feature(name, "user", is_text(column)) for name, column in columns]
    )


def require_available_features(features: Iterable[Feature], available: Iterable[Feature]) -> None:
    is_categorical = {feature.name: feature.categorical for feature in available}
    if missing := [
        feature.name
        for feature in features
        if is_categorical.get(feature.name) != feature.categorical
    ]:
        raise UserError(
            f"The model needs {', '.join(missing[:8])}, which are missing from this log or "
            "have a different type. Pass the tables and configuration that the model was trained "
            "with, or train again."
        )


class Calibration(BaseModel):
    """Maps a margin to a probability, a sum, or seconds. A `slope` of 0 gives a constant."""

    binary: bool
    slope: float
    intercept: float = 0
    is_sum: bool = False

    def __call__(self, margins: Floats) -> Floats:
        if self.binary:
            return 1 / (1 + np.exp(margins * -self.slope - self.intercept))
        if self.is_sum:
            return np.exp(margins) * self.slope + self.intercept
        return np.expm1(np.maximum(margins, 0)) * self.slope + self.intercept


class Norm(BaseModel):
    """Maps `low` to 0 and `high` to 1: the 1st and 99th percentile of validation predictions."""

    low: float
    high: float

    def __call__(self, prediction: Any) -> Any:
        value_range = self.high - self.low
        return (prediction - self.low) * (1 / value_range if value_range else 0.0)


class Head(BaseModel):
    """The calibration, normalization and training statistics of one target's model."""

    calibration: Calibration
    norm: Norm
    training_mean: float
    training_rows: int
    trees: int

    @property
    def is_constant(self) -> bool:
        return self.calibration.slope == 0

    def as_constant(self) -> Head:
        """Return a head that predicts `training_mean` for every margin."""
        mean, is_binary = self.training_mean, self.calibration.binary
        intercept = math.log(mean / (1 - mean)) if is_binary else mean
        calibration = self.calibration.model_copy(update={"slope": 0, "intercept": intercept})
        return self.model_copy(
            update={"calibration": calibration, "norm": Norm(low=mean, high=mean)}
        )


class ModelSpec(BaseModel, validate_by_name=True, serialize_by_alias=True):
    format_version: int = FORMAT_VERSION
    id: str
    backend: str
    encoder: Encoder
    heads: dict[str, Head]
    unavailable: dict[str, str]
    notes: list[str]
    # The session, position and context values of a future display.
    default_values: dict[str, str | float | None] = Field(
        validation_alias="typical", serialization_alias="typical"
    )
    feature_settings: dict[str, Any]
    had_ads: bool = False
    unseen_from: int | None = None  # no training display is at or after this time
    log_end: int | None = None  # end time of the training log
    has_explicit_timezone: bool = False
    targets: tuple[Target, ...] = DEFAULT_TARGETS  # `heads` has those that could be trained
    objectives: tuple[Objective, ...] = DEFAULT_OBJECTIVES
    declarations: Declarations = Declarations()  # the settings that a new log is read with

    @model_validator(mode="before")
    @classmethod
    def _add_feature_definitions(cls, stored: Any) -> Any:
        """Version 0.1.0 stored no `source` or `aggregation`. Its features are default ones."""
        encoder = stored["encoder"] if isinstance(stored.get("encoder"), dict) else {"features": []}
        if all("source" in feature for feature in encoder.get("features", [])):
            return stored
        columns = {feature["name"]: feature["categorical"] for feature in encoder["features"]}
        recent_hours = stored["feature_settings"]["features"]["recent_hours"]
        defaults = define_default_features(columns, recent_hours)
        by_name = {item.name: item for item in defaults + define_context_totals(defaults)}
        return stored | {"encoder": encoder | {"features": list(map(by_name.get, columns))}}

    @property
    def trained_targets(self) -> list[Target]:
        return [target for target in self.targets if target.name in self.heads]

    @property
    def basis_digest(self) -> str | None:
        """The digest of the segment centres and caption axes, or None if no feature uses them."""
        has_vectors = any(feature.is_vector_component for feature in self.encoder.features)
        return self.feature_settings.get("vectors") if has_vectors else None

    def as_published(self) -> ModelSpec:
        """Return the spec for a new model that has also learned from the test period."""
        return self.model_copy(update={"id": uuid.uuid4().hex, "unseen_from": None})

    def calibrate_margins(self, margins: Mapping[str, Floats]) -> dict[str, Floats]:
        """Map margins by target name to predictions by output column name."""
        return {
            target.prediction: self.heads[target.name].calibration(margins[target.name])
            for target in self.targets
            if target.name in margins
        }

    def find_differing_settings(self, other_settings: dict[str, Any]) -> list[str]:
        """Return the keys of `feature_settings` whose values differ in `other_settings`.

        `vectors` is ignored, because the model stores its own feature basis.
        """
        settings = self.feature_settings
        return [
            key for key in settings if key != "vectors" and settings[key] != other_settings[key]
        ]

    def require_settings(self, other_settings: dict[str, Any]) -> None:
        if differing_keys := self.find_differing_settings(other_settings):
            raise UserError(
                f"The model was built with {differing_keys[0]} settings that differ from "
                "the current ones."
            )
