"""The terms of log loss and of NDCG."""

import numpy as np

from recsys_spark.arrays.types import Array, Floats

EPSILON = 2.0**-52  # as in scikit-learn


def compute_log_losses(labels: Array, probabilities: Array) -> Floats:
    clipped = probabilities.clip(EPSILON, 1 - EPSILON)
    return np.asarray(-labels * np.log(clipped) - (1 - labels) * np.log1p(-clipped))


def compute_discounts(ranks: Array) -> Floats:
    """Return NDCG's discount for each 1-based rank.

    >>> compute_discounts(np.array([1, 3])).tolist()
    [1.0, 0.5]
    """
    return np.asarray(1 / np.log2(ranks + 1))


def compute_cumulative_discounts(ranks: Array, k: int) -> Floats:
    """Return the sum of the discounts of ranks 1 to `min(ranks, k)`."""
    return np.append(0, compute_discounts(np.arange(1, k + 1)).cumsum())[np.minimum(ranks, k)]
