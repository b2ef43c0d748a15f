import lightgbm
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recsys_spark.models.lightgbm.forest import Forest
from tests.support.models import make_random_booster, make_random_matrix


@given(st.integers(0, 1000), st.sampled_from([2, 7, 32, 33, 90]), st.sampled_from([0, 0.2]))
def test_margins_equal_lightgbm_predictions(seed, leaf_count, missing_in_training):
    rng = np.random.default_rng(seed)
    booster = make_random_booster(rng, leaf_count, trees=8, missing=missing_in_training)
    matrix = make_random_matrix(rng, 700)
    matrix[:20, 1], matrix[20:40, 3] = 500, -1
    matrix[40:50, 0], matrix[50:60, 2] = np.inf, -np.inf
    margins = Forest(booster.model_to_string()).predict_margins(matrix)
    np.testing.assert_allclose(margins, booster.predict(matrix), rtol=0, atol=1e-9)


def test_margin_is_constant_when_model_has_no_split():
    data = lightgbm.Dataset(np.arange(10.0)[:, None], np.arange(10.0))
    booster = lightgbm.train({"verbose": -1, "feature_pre_filter": False}, data, 3)
    assert Forest(booster.model_to_string()).predict_margins(np.zeros((2, 1))).tolist() == [
        4.5,
        4.5,
    ]
