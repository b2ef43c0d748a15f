"""Kernel approximation by random features, which are appended to the terms of a linear SVM."""

import math

import numpy as np
from pydantic import BaseModel

from recsys_spark.arrays.types import Floats
from recsys_spark.config.training import Kernel


class RandomFeatures(BaseModel):
    """Feature j is `scale * g(terms @ directions[j] + offsets[j])`, with g a cosine or a power."""

    kernel: Kernel
    degree: int | None
    directions: list[list[float]]
    offsets: list[float]
    scale: float

    @classmethod
    def sample_features(
        cls, kernel: Kernel, degree: int | None, feature_count: int, terms: Floats, seed: int
    ) -> RandomFeatures:
        """Sample `feature_count` random features, or none for the linear kernel.

        Directions are scaled by the variance of `terms`, like scikit-learn's gamma='scale'.
        """
        rng, feature_count = np.random.default_rng(seed), 0 if kernel == "linear" else feature_count
        directions = rng.normal(size=(feature_count, terms.shape[1])) / math.sqrt(
            terms.var(axis=0).sum()
        )
        if kernel == "rbf":
            directions *= math.sqrt(2)
            offsets = rng.uniform(0, 2 * np.pi, feature_count)
        else:
            offsets = rng.normal(size=feature_count) - directions @ terms.mean(axis=0)
        features = cls(
            kernel=kernel,
            degree=degree,
            directions=directions.tolist(),
            offsets=offsets.tolist(),
            scale=1,
        )
        # Scale the random features to the same total variance as `terms`.
        if feature_count:
            feature_variance = features.expand_terms(terms)[:, terms.shape[1] :].var(axis=0).sum()
            features.scale = math.sqrt(terms.var(axis=0).sum() / feature_variance)
        return features

    def project_terms(self, terms: Floats) -> Floats:
        return terms @ np.reshape(self.directions, (-1, terms.shape[1])).T

    def expand_terms(self, terms: Floats) -> Floats:
        projections = self.project_terms(terms) + self.offsets
        nonlinear_features = projections**self.degree if self.degree else np.cos(projections)
        return np.hstack([terms, nonlinear_features * self.scale])

    def compute_factors(
        self, user_terms: Floats, ad_terms: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return user factors and ad factors, one row for each row of `user_terms` and `ad_terms`.

        The dot product of a user row and an ad row is the sum of the random features of `user_terms
        + ad_terms`, weighted by `weights`.
        """
        left, right = self.project_terms(user_terms) + self.offsets, self.project_terms(ad_terms)
        if degree := self.degree:  # the binomial theorem
            pairs = [
                (math.comb(degree, k) * left**k, right ** (degree - k)) for k in range(degree + 1)
            ]
        else:
            pairs = [(np.cos(left), np.cos(right)), (-np.sin(left), np.sin(right))]
        return (
            np.hstack([factor * weights * self.scale for factor, _ in pairs]),
            np.hstack([factor for _, factor in pairs]),
        )
