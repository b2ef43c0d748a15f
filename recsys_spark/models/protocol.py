"""The interface that ranking and evaluation require of a trained model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from recsys_spark.arrays.types import Floats, Indices
from recsys_spark.definitions.features import Feature
from recsys_spark.models.spec import ModelSpec


@dataclass(frozen=True)
class Margins:
    """One target's uncalibrated scores for a batch of users and all of a scorer's ads."""

    # Returns a users x ads matrix of tight upper bounds on the exact margins.
    compute_upper_bounds: Callable[[], Floats]
    # Returns the exact margins of (user, ad) pairs, given their user indices and ad indices.
    compute_exact: Callable[[Indices, Indices], Floats]
    max_error: float  # by which an upper bound can exceed the exact margin


class Scorer(Protocol):
    def score_users(self, users: pa.RecordBatch) -> dict[str, Margins]:
        """Return the margins of each target. `users` are rows of a snapshot."""


class Model(Protocol):
    @property
    def spec(self) -> ModelSpec:
        """The spec, whose `heads` name the model's targets and calibrate their margins."""

    @property
    def features(self) -> list[Feature]:
        """The columns that samples and snapshots must have."""

    def predict_margins(self, rows: pa.Table) -> dict[str, Floats]:
        """Return uncalibrated scores for rows of the samples, by target name."""

    def predict_columns(self, rows: pa.Table) -> dict[str, Floats]:
        """Return calibrated predictions for rows of the samples, by output column name."""

    def build_scorer(self, ads: pa.Table) -> Scorer:
        """Return a scorer for `ads`, which are rows of a snapshot.

        The scorer is serialized and sent to Spark tasks.
        """
