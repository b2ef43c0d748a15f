from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import pyarrow as pa

from recsys_spark.arrays.types import Floats
from recsys_spark.definitions.features import Feature
from recsys_spark.models.lightgbm.forest import Forest
from recsys_spark.models.lightgbm.scorer import TreeScorer
from recsys_spark.models.spec import ModelSpec

# Cached, because each task deserializes its own copy of the model and a worker runs many tasks.
_parse_forest = lru_cache(maxsize=16)(Forest)


@dataclass
class LightGbmModel:
    spec: ModelSpec
    trees: dict[str, str]  # LightGBM's model text, by target name

    @property
    def features(self) -> list[Feature]:
        return self.spec.encoder.features

    @cached_property
    def forests(self) -> dict[str, Forest]:
        return {name: _parse_forest(text) for name, text in self.trees.items()}

    def with_constant_heads(self, names: Iterable[str]) -> LightGbmModel:
        heads = self.spec.heads | {name: self.spec.heads[name].as_constant() for name in names}
        return LightGbmModel(self.spec.model_copy(update={"heads": heads}), self.trees)

    def without_targets(self, names: Iterable[str]) -> LightGbmModel:
        remaining_names = [name for name in self.trees if name not in names]
        spec = self.spec.model_copy(
            update={"heads": {name: self.spec.heads[name] for name in remaining_names}}
        )
        return LightGbmModel(spec, {name: self.trees[name] for name in remaining_names})

    def predict(self, matrix: Floats) -> dict[str, Floats]:
        """Return calibrated predictions for encoded rows, by target name."""
        return {
            name: head.calibration(self.forests[name].predict_margins(matrix))
            for name, head in self.spec.heads.items()
        }

    def predict_margins(self, rows: pa.Table) -> dict[str, Floats]:
        matrix = self.spec.encoder.encode(rows)
        return {name: forest.predict_margins(matrix) for name, forest in self.forests.items()}

    def predict_columns(self, rows: pa.Table) -> dict[str, Floats]:
        return self.spec.calibrate_margins(self.predict_margins(rows))

    def build_scorer(self, ads: pa.Table) -> TreeScorer:
        return TreeScorer(self.spec.encoder, self.forests, ads)
