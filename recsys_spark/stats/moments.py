"""Means over independent units, such as users, with intervals by the delta method."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from recsys_spark.arrays.types import Floats


@dataclass(frozen=True)
class Estimate:
    """The `value` of a function of the means, with its gradient in `slopes`."""

    value: float
    slopes: Floats

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.slopes - other.slopes)

    def __truediv__(self, other: Estimate) -> Estimate:
        value = self.value / other.value
        return Estimate(value, (self.slopes - value * other.slopes) / other.value)


@dataclass(frozen=True)
class Moments:
    """Means and cross products, centred so that a large mean causes no loss of precision.

    >>> halves = [Moments.from_columns({"x": np.array(part)}) for part in ([1.0, 2], [6.0])]
    >>> whole = Moments.merge_all(halves)
    >>> whole["x"].value, round(whole.compute_variance(whole["x"]) * 3, 9)
    (3.0, 7.0)
    """

    names: list[str]
    count: int
    means: Floats
    products: Floats

    @classmethod
    def from_columns(cls, columns: Mapping[str, ArrayLike]) -> Moments:
        values = np.array(list(columns.values()), np.float64)
        means = values.sum(axis=1) / max(values.shape[1], 1)
        values -= means[:, None]
        return cls(list(columns), values.shape[1], means, values @ values.T)

    @classmethod
    def merge_all(cls, parts: Iterable[Moments]) -> Moments:
        parts = list(parts)
        count = sum(part.count for part in parts)
        means = np.sum([part.count * part.means for part in parts], axis=0) / max(count, 1)
        products = (
            part.products + part.count * np.outer(part.means - means, part.means - means)
            for part in parts
        )
        return cls(parts[0].names, count, means, np.sum(list(products), axis=0))

    def __getitem__(self, name: str) -> Estimate:
        index = self.names.index(name)
        return Estimate(float(self.means[index]), np.eye(len(self.names))[index])

    def compute_variance(self, estimate: Estimate, ddof: int = 1) -> float:
        sum_of_squares = estimate.slopes @ self.products @ estimate.slopes
        return max(float(sum_of_squares), 0) / self.count / (self.count - ddof)

    def compute_interval(self, estimate: Estimate, alpha: float) -> dict[str, float]:
        return compute_t_interval(
            estimate.value, self.compute_variance(estimate), self.count - 1, alpha
        )


def compute_t_interval(
    value: float, variance: float, degrees_of_freedom: float, alpha: float
) -> dict[str, float]:
    half_width = float(stdtrit(degrees_of_freedom, 1 - alpha / 2)) * variance**0.5
    return {"value": value, "low": value - half_width, "high": value + half_width}
