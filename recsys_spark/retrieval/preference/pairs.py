"""The inputs of the preference models, as arrays on the driver."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from recsys_spark.spark.vectors import Matrix

type Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Catalogue:
    """Arrays indexed by segment or by banner. `segment_vectors` may have zero columns."""

    sizes: Vector
    segment_vectors: Matrix
    caption_vectors: Matrix


@dataclass(frozen=True)
class Pairs:
    segment: NDArray[np.intp]
    banner: NDArray[np.intp]
    p: Vector

    def __getitem__(self, rows: Any) -> Pairs:
        return Pairs(self.segment[rows], self.banner[rows], self.p[rows])


class Baseline:
    """Each segment's median preference, and the conversion of preferences to lifts over it.

    A lift is a difference of arcsinh values. It approximates a log ratio for typical preferences,
    and is also defined for zero and negative ones.
    """

    def __init__(self, train: Pairs, segment_count: int) -> None:
        self.median = _aggregate_by_segment(train.p, train, "median", segment_count)
        magnitudes = np.abs(train.p[train.p != 0])
        self._scale = np.quantile(magnitudes, 0.01) / 2 if len(magnitudes) else 1.0
        self.level = np.arcsinh(self.median / self._scale)
        self.mean_lift = _aggregate_by_segment(self.to_lift(train), train, "mean", segment_count)

    def to_lift(self, pairs: Pairs) -> Vector:
        return np.arcsinh(pairs.p / self._scale) - self.level[pairs.segment]

    def to_preference(self, pairs: Pairs, lift: Vector) -> Vector:
        return np.sinh(self.level[pairs.segment] + lift) * self._scale

    def get_weights(self, pairs: Pairs) -> Vector:
        """Return weights under which absolute error in lift approximates that in preference."""
        slope = np.cosh(self.level[pairs.segment])
        return np.asarray(slope / slope.mean())


def _aggregate_by_segment(
    values: Vector, pairs: Pairs, statistic: str, segment_count: int
) -> Vector:
    series = pd.Series(values)
    aggregates = series.groupby(pairs.segment).agg(statistic)
    return np.asarray(aggregates.reindex(range(segment_count), fill_value=series.agg(statistic)))
