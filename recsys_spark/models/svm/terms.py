"""The SVM's inputs. Each term is a scalar derived from one column of the samples."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel

from recsys_spark.arrays.types import Floats
from recsys_spark.definitions.features import Feature, Source
from recsys_spark.models.spec import Encoder

HOURS_PER_BUCKET = 4
TIER_STARTS = (0, 1, 2, 5, 10, 20, 50, 100, 300, 1000, 10_000, 100_000)
MAX_CATEGORIES = 30
COLUMN_SOURCES = (
    Source.POSITION,
    Source.CONTEXT,
    Source.AD_PROFILE,
    Source.AD_ATTRIBUTE,
    Source.PRODUCT_ATTRIBUTE,
)


class Term(BaseModel):
    """One input of the SVM.

    A `range` term is 1 for values in [`low`, `high`). `rate` and `number` terms are centred on
    `mean`. A missing value gives 0.
    """

    name: str
    column: int
    kind: Literal["range", "rate", "number"]
    low: float = 0
    high: float | None = None
    mean: float = 0
    spread: float = 1

    def __call__(self, values: Floats) -> Floats:
        if self.kind == "range":
            high = np.inf if self.high is None else self.high
            return ((values >= self.low) & (values < high)).astype(float)
        # Divide by two standard deviations, so that the scale matches that of a 0/1 range term.
        scaled = (_transform_values(values, self.kind) - self.mean) / (2 * self.spread)
        return np.nan_to_num(scaled).clip(-3, 3)


def select_svm_features(features: Sequence[Feature]) -> list[Feature]:
    return [
        feature
        for feature in features
        if feature.name == "hour"
        or (feature.source in COLUMN_SOURCES and feature.name != "has_ad_profile")
        or (_get_click_aggregate(feature) == "count" and feature.side == "user")
        or (_get_click_aggregate(feature) == "rate" and feature.side != "pair")
    ]


def _get_click_aggregate(feature: Feature) -> str | None:
    """Return the aggregate of a feature over all earlier displays or clicks, or else None."""
    history = feature.aggregation
    if not history or history.event not in ("display", "click") or history.where:
        return None
    return history.aggregate if history.is_cumulative else None


def propose_terms(encoder: Encoder, matrix: Floats) -> list[Term]:
    """Return the terms that are not constant in `matrix`, a sample of encoded training rows."""
    terms = (
        term
        for column, feature in enumerate(encoder.features)
        for term in _generate_terms(feature, column, encoder, matrix[:, column])
    )
    return [term for term in terms if np.ptp(term(matrix[:, term.column])) > 1e-9]


def build_term_matrix(terms: Sequence[Term], matrix: Floats) -> Floats:
    term_matrix = np.empty((len(matrix), len(terms)), order="F")
    for index, term in enumerate(terms):
        term_matrix[:, index] = term(matrix[:, term.column])
    return term_matrix


def _generate_terms(
    feature: Feature, column: int, encoder: Encoder, values: Floats
) -> Iterator[Term]:
    def make_range_term(range_name: str, low: float, high: float | None) -> Term:
        return Term(
            name=f"{feature.name}: {range_name}", column=column, kind="range", low=low, high=high
        )

    if feature.categorical:
        for code, value in enumerate(encoder.vocabularies[feature.name]):
            yield make_range_term(value, code, code + 1)
    elif feature.name == "hour":
        for start in range(0, 24, HOURS_PER_BUCKET):
            yield make_range_term(
                f"{start}-{start + HOURS_PER_BUCKET - 1}", start, start + HOURS_PER_BUCKET
            )
    elif _get_click_aggregate(feature) == "count":
        # The top tier has no upper bound, because counts keep growing after training ends.
        starts = [start for start in TIER_STARTS if start == 0 or (values >= start).mean() > 0.01]
        for low, high in zip(starts, [*starts[1:], None], strict=True):
            range_name = (
                f"{low}+" if high is None else str(low) if high == low + 1 else f"{low}-{high - 1}"
            )
            yield make_range_term(range_name, low, high)
    elif len(non_missing := values[~np.isnan(values)]):
        kind: Literal["rate", "number"] = (
            "rate" if _get_click_aggregate(feature) == "rate" else "number"
        )
        transformed = _transform_values(non_missing, kind)
        if (standard_deviation := transformed.std()) > 1e-9:
            yield Term(
                name=feature.name,
                column=column,
                kind=kind,
                mean=transformed.mean(),
                spread=standard_deviation,
            )


def _transform_values(values: Floats, kind: str) -> Floats:
    if kind == "rate":
        rate = values.clip(1e-6, 1 - 1e-6)
        return np.log(rate / (1 - rate))
    return np.arcsinh(values)
