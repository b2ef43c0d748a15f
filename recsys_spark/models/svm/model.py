"""A trained SVM, which is serialized entirely as JSON."""

from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from recsys_spark.arrays.types import Floats, Indices
from recsys_spark.definitions.features import Feature, Side
from recsys_spark.models.lightgbm.forest import ROWS_PER_CHUNK
from recsys_spark.models.protocol import Margins
from recsys_spark.models.spec import Encoder, ModelSpec
from recsys_spark.models.svm.kernels import RandomFeatures
from recsys_spark.models.svm.terms import Term, build_term_matrix


class Hyperplane(BaseModel):
    terms: list[Term]
    features: RandomFeatures
    weights: list[float]  # term weights, followed by random feature weights
    intercept: float

    def compute_margins(self, matrix: Floats) -> Floats:
        expanded = self.features.expand_terms(build_term_matrix(self.terms, matrix))
        return np.asarray(expanded @ self.weights + self.intercept)

    def compute_side_factors(self, encoder: Encoder, rows: Any, side: Side) -> Floats:
        """Return factors for `side`; a pair's margin is its user row dot its ad row."""
        matrix = np.full((len(rows), len(encoder.features)), np.nan)
        matrix[:, encoder.get_indices(side)] = encoder.encode(rows, encoder.get_indices(side))
        terms, ones = build_term_matrix(self.terms, matrix), np.ones(len(rows))
        term_weights, kernel_weights = np.split(np.array(self.weights), [len(self.terms)])
        if side == "user":
            factors = self.features.compute_factors(terms, terms[:0], kernel_weights)[0]
            return np.column_stack([factors, terms @ term_weights + self.intercept, ones])
        return np.column_stack(
            [
                self.features.compute_factors(terms[:0], terms, kernel_weights)[1],
                ones,
                terms @ term_weights,
            ]
        )


class SvmModel(BaseModel):
    """An SVM click model. `spec` has only a `ctr` head."""

    spec: ModelSpec
    plane: Hyperplane
    threshold: float  # decision threshold on `p_ctr`
    history_id: str | None = None

    @property
    def features(self) -> list[Feature]:
        return self.spec.encoder.features

    def predict_margins(self, rows: pa.Table) -> dict[str, Floats]:
        return {"ctr": self.plane.compute_margins(self.spec.encoder.encode(rows))}

    def predict_columns(self, rows: pa.Table) -> dict[str, Floats]:
        return self.spec.calibrate_margins(self.predict_margins(rows))

    def build_scorer(self, ads: pa.Table) -> SvmScorer:
        return SvmScorer(self.plane, self.spec.encoder, ads)


class SvmScorer:
    # Factors are rounded to this many decimals, so that BLAS rounding cannot break ties.
    DIGITS = 10

    def __init__(self, plane: Hyperplane, encoder: Encoder, ads: pa.Table) -> None:
        self._plane, self._encoder = plane, encoder
        self._ad_factors = plane.compute_side_factors(encoder, ads, "ad").round(self.DIGITS)

    def score_users(self, users: pa.RecordBatch) -> dict[str, Margins]:
        factors = self._plane.compute_side_factors(self._encoder, users, "user").round(self.DIGITS)

        def compute_exact(user_indices: Indices, ad_indices: Indices) -> Floats:
            margins = np.empty(len(user_indices))
            for start in range(0, len(user_indices), ROWS_PER_CHUNK):
                chunk = slice(start, start + ROWS_PER_CHUNK)
                margins[chunk] = (
                    factors[user_indices[chunk]] * self._ad_factors[ad_indices[chunk]]
                ).sum(axis=1)
            return margins

        return {"ctr": Margins(lambda: factors @ self._ad_factors.T + 1e-8, compute_exact, 2e-8)}
