"""Drops the terms that are uncorrelated with the click label or redundant with another term."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.types import Floats
from recsys_spark.config import SvmSettings
from recsys_spark.models.spec import Encoder
from recsys_spark.models.svm.terms import Term, build_term_matrix
from recsys_spark.spark.blocks import Tables


def compute_correlations(train: Tables, encoder: Encoder, terms: Sequence[Term]) -> Floats:
    """Return the Pearson correlation matrix of `terms`, with `label_click` as the last variable."""

    def compute_gram_matrix(rows: pa.Table) -> Floats:
        values = build_term_matrix(terms, encoder.encode(rows))
        values = np.column_stack([values, rows["label_click"], np.ones(len(rows))])
        return values.T @ values

    moments = train.map(compute_gram_matrix).sum()
    moments = moments / moments[-1, -1]
    covariance = moments[:-1, :-1] - np.outer(moments[-1, :-1], moments[-1, :-1])
    standard_deviations = np.sqrt(np.diag(covariance))
    return np.asarray(covariance / np.outer(standard_deviations, standard_deviations))


def screen_terms(
    terms: Sequence[Term], correlations: Floats, row_count: int, settings: SvmSettings
) -> tuple[list[Term], list[dict[str, Any]]]:
    """Return the kept terms, and a screening result for every term.

    The results are sorted by descending absolute correlation with the click label. The term with
    the highest is always kept.
    """
    min_correlation = settings.min_correlation
    if min_correlation is None:
        min_correlation = max(0.005, 2 / math.sqrt(row_count))  # two standard errors
    click_correlations = correlations[-1, :-1].round(9)
    kept_indices: list[int] = []
    results = []
    for index in np.argsort(-np.abs(click_correlations), kind="stable"):
        collinear = [
            other
            for other in kept_indices
            if abs(correlations[index, other]) > settings.max_redundancy
        ]
        if kept_indices and abs(click_correlations[index]) < min_correlation:
            reason = "near zero"
        elif collinear:
            reason = f"redundant with {terms[collinear[0]].name}"
        else:
            reason = None
            kept_indices.append(index)
        results.append(
            {
                "feature": terms[index].name,
                "correlation": click_correlations[index],
                "dropped": reason,
            }
        )
    return [terms[index] for index in sorted(kept_indices)], results
