"""The comparison that decides whether a new model is published."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

from recsys_spark.evaluation.gate import PUBLISHED, compare_with_baselines
from tests.support.logs import to_blocks
from tests.support.models import (
    make_model,
    make_random_booster,
    make_random_matrix,
    to_feature_values,
)

pytestmark = pytest.mark.usefixtures("spark")

ROW_COUNT = 3000


@pytest.fixture(scope="module")
def model():
    return make_model({"ctr": make_random_booster(np.random.default_rng(0)).model_to_string()})


@pytest.fixture(scope="module")
def rows(model):
    """Rows whose click probability is `true_ctr`.

    The baseline predicts it exactly, and the model overestimates it.
    """
    rng = np.random.default_rng(1)
    matrix = make_random_matrix(rng, ROW_COUNT)
    rows = pd.DataFrame(
        to_feature_values(row[:2], "user")
        | to_feature_values(row[2:4], "ad")
        | to_feature_values(row[4:], "pair")
        for row in matrix
    )
    p_ctr = model.predict_columns(pa.table(rows))["p_ctr"]
    true_ctr = 0.6 * p_ctr
    return rows.join(rows.add_prefix(PUBLISHED)).assign(
        user_id=rng.integers(100, size=ROW_COUNT).astype(str),
        p_ctr=p_ctr,
        ad_prior_ctr=true_ctr,
        label_click=np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.random(ROW_COUNT) < true_ctr),
        is_unseen=np.arange(ROW_COUNT) < 1000,
    )


def compare_with_baseline(rows, model, tolerance=0.005):
    [comparison] = compare_with_baselines(to_blocks(rows), model, None, tolerance)
    return comparison


def test_losses_and_clustered_error_equal_the_reference(rows, model):
    actual, labelled = compare_with_baseline(rows, model), rows.dropna(subset="label_click")
    assert actual.rows == len(labelled)
    assert actual.loss == pytest.approx(log_loss(labelled.label_click, labelled.p_ctr))
    assert actual.baseline_loss == pytest.approx(
        log_loss(labelled.label_click, labelled.ad_prior_ctr)
    )

    def get_likelihood(probability):
        return probability.where(labelled.label_click == 1, 1 - probability)

    gaps = np.log(get_likelihood(labelled.ad_prior_ctr) / get_likelihood(labelled.p_ctr))
    residuals = (gaps - gaps.mean()).groupby(labelled.user_id).sum()
    assert actual.standard_error == pytest.approx(np.sqrt((residuals**2).sum()) / len(labelled))


def test_model_is_rejected_only_when_gap_exceeds_tolerance(rows, model):
    strict = compare_with_baseline(rows, model)
    relative_gap = strict.loss / strict.baseline_loss - 1
    assert compare_with_baseline(rows, model, relative_gap * 0.99).is_clearly_worse
    assert not compare_with_baseline(rows, model, relative_gap * 1.01).is_clearly_worse


def test_model_is_not_rejected_within_three_standard_errors(rows, model):
    actual = compare_with_baseline(rows[300:400], model)
    assert (
        0.005 * actual.baseline_loss
        < actual.loss - actual.baseline_loss
        < 3 * actual.standard_error
    )
    assert not actual.is_clearly_worse


@pytest.mark.parametrize(("user_count", "is_rejected"), [(29, False), (30, True)])
def test_rejection_needs_thirty_users(rows, model, user_count, is_rejected):
    rows = rows.assign(user_id=(rows.index % user_count).astype(str))
    assert compare_with_baseline(rows, model).is_clearly_worse == is_rejected


def test_published_model_is_compared_on_unseen_rows_only(rows, model):
    _, actual = compare_with_baselines(to_blocks(rows), model, model, 0.005)
    assert actual.rows == rows.label_click[:1000].count()
    assert (actual.loss, actual.is_clearly_worse) == (actual.baseline_loss, False)
