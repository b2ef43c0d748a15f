"""Estimates a banner's item bias, shared by all segments, by kernel ridge regression on captions.

Even a table of many pairs has only a few hundred distinct captions. Trees that split on caption
components memorise them, so the caption's effect is estimated per banner, with strong
regularisation.
"""

from itertools import product

import numpy as np
from sklearn.metrics.pairwise import euclidean_distances

from recsys_spark.retrieval.preference.pairs import Baseline, Pairs, Vector
from recsys_spark.spark.vectors import Matrix

GAMMA_GRID = (0.25, 0.5, 1, 2, 4)
PENALTY_GRID = (0.1, 0.3, 1, 3, 30)
# At this number of pairs, noise is half the variance of a banner's observed mean.
PRIOR_PAIR_COUNT = 20
MAX_BANNERS = 1000


def estimate_item_bias(train: Pairs, baseline: Baseline, captions: Matrix) -> tuple[Vector, Vector]:
    """Return each banner's observed bias, and that bias shrunk toward the caption's prediction."""
    lift = baseline.to_lift(train) - baseline.mean_lift[train.segment]
    counts = np.bincount(train.banner, minlength=len(captions))
    observed_bias = np.bincount(train.banner, lift, len(captions)) / np.maximum(counts, 1)
    train_banners = np.argsort(-counts, kind="stable")[: min(MAX_BANNERS, np.count_nonzero(counts))]
    noise = 1 + PRIOR_PAIR_COUNT / counts[train_banners]
    mean = np.average(observed_bias[train_banners], weights=1 / noise)
    distances = euclidean_distances(captions, captions[train_banners], squared=True)
    distances /= np.median(distances[train_banners]) or 1

    def fit_kernel_ridge(gamma: float, penalty: float) -> tuple[float, float, Vector]:
        inverse = np.linalg.inv(
            np.exp(-gamma * distances[train_banners]) + np.diag(penalty * noise)
        )
        weights = inverse @ (observed_bias[train_banners] - mean)
        leave_one_out_error = np.average(
            (weights / np.diag(inverse)) ** 2, weights=counts[train_banners]
        )
        return float(leave_one_out_error), gamma, weights

    fits = (fit_kernel_ridge(*parameters) for parameters in product(GAMMA_GRID, PENALTY_GRID))
    _, gamma, weights = min(fits, key=lambda result: result[0])
    caption_bias = np.exp(-gamma * distances) @ weights + mean
    return observed_bias, (counts * observed_bias + PRIOR_PAIR_COUNT * caption_bias) / (
        counts + PRIOR_PAIR_COUNT
    )
