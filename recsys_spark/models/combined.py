"""A model composed of several models, each of which predicts different targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from recsys_spark.arrays.types import Floats
from recsys_spark.definitions.features import Feature
from recsys_spark.models.protocol import Margins, Model, Scorer
from recsys_spark.models.spec import ModelSpec


@dataclass
class CombinedModel:
    parts: Sequence[Model]

    @cached_property
    def spec(self) -> ModelSpec:
        """The spec of the first of `parts`, with the heads of all parts."""
        specs = [part.spec for part in self.parts]
        heads = {**spec.heads for spec in specs}
        update = {
            "id": "+".join(spec.id for spec in specs),
            "default_values": {**spec.default_values for spec in reversed(specs)},
            "heads": heads,
            "unavailable": {
                name: reason for name, reason in specs[0].unavailable.items() if name not in heads
            },
        }
        return specs[0].model_copy(update=update)

    @property
    def features(self) -> list[Feature]:
        return [*part.features for part in self.parts]

    def predict_margins(self, rows: pa.Table) -> dict[str, Floats]:
        return {**part.predict_margins(rows) for part in self.parts}

    def predict_columns(self, rows: pa.Table) -> dict[str, Floats]:
        return {**part.predict_columns(rows) for part in self.parts}

    def build_scorer(self, ads: pa.Table) -> CombinedScorer:
        return CombinedScorer([part.build_scorer(ads) for part in self.parts])


@dataclass(frozen=True)
class CombinedScorer:
    parts: Sequence[Scorer]

    def score_users(self, users: pa.RecordBatch) -> dict[str, Margins]:
        return {**part.score_users(users) for part in self.parts}
