import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.special import expit

from recsys_spark.arrays.top_k import CategoryCap
from recsys_spark.config import ScoreSettings
from recsys_spark.definitions.objectives import OBJECTIVE_NAMES
from recsys_spark.errors import UserError
from recsys_spark.models.lightgbm.forest import Forest
from recsys_spark.models.lightgbm.grid import Grid
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.ranking.selection import select_exact_top_k
from tests.support.models import (
    NO_HISTORY,
    make_model,
    make_random_booster,
    make_random_grid,
    select_greedily,
)


@settings(max_examples=12)
@given(
    st.integers(0, 1000),
    st.sampled_from(OBJECTIVE_NAMES),
    st.sampled_from([(600, 11, 3), (9, 40, 100), (3, 2100, 20)]),
    st.sampled_from([2, 15, 40]),
)
def test_lists_match_brute_force_lightgbm_predictions(seed, objective, size, leaf_count):
    rng, (user_count, ad_count, top_k) = np.random.default_rng(seed), size
    boosters = {name: make_random_booster(rng, leaf_count) for name in ("ctr", "order", "dwell")}
    model = make_model({name: booster.model_to_string() for name, booster in boosters.items()})
    users, ads, grid = make_random_grid(rng, user_count, ad_count)
    ranker = Ranker(model, Objectives(model.spec, ScoreSettings()), ads)
    actual = pa.Table.from_batches(ranker.rank(users, objective, top_k)).to_pandas()

    ctr, order, dwell = (
        booster.predict(grid.reshape(-1, 6)).reshape(user_count, -1)
        for booster in boosters.values()
    )
    ctr, order, dwell = expit(0.8 * ctr - 1), expit(0.8 * order - 1), 0.8 * np.expm1(dwell).clip(0)
    score = {
        "ctr": ctr,
        "order": ctr * order,
        "dwell": 0.35 * ctr + 0.65 * (dwell - 0.1) / 8.9,
        "multi": 0.4 * (ctr - 0.1) / 0.5 + 0.4 * (order - 0.1) / 0.5 + 0.2 * (dwell - 0.1) / 8.9,
    }[objective]
    expected = [
        (user, index + 1, ad)
        for user in range(user_count)
        for index, ad in enumerate(
            sorted(range(ad_count), key=lambda ad: (-score[user, ad], str(ad)))[:top_k]
        )
    ]
    assert actual[["user_id", "rank", "ad_id"]].astype(int).values.tolist() == list(
        map(list, expected)
    )
    rows, _, columns = np.array(expected).T
    for name, values in {
        "score": score,
        "p_ctr": ctr,
        "p_order": order,
        "pred_dwell_sec": dwell,
    }.items():
        np.testing.assert_allclose(actual[name], values[rows, columns], rtol=0, atol=1e-6)


TIED_MATRICES = arrays(float, (5, 9), elements=st.sampled_from([0.0, 1.0, 2.0]), fill=st.nothing())


@given(
    TIED_MATRICES,
    TIED_MATRICES,
    arrays(bool, (5, 9), elements=st.sampled_from([True, True, False]), fill=st.nothing()),
    st.integers(1, 12),
    st.none() | st.integers(1, 3),
)
@settings(max_examples=200)
def test_top_k_equals_greedy_selection_when_upper_bounds_are_loose(
    scores, slack, is_eligible, k, max_count
):
    categories = ["x", "y", "X", None, "x", "y", None, "z", "x"]
    cap = max_count and CategoryCap.from_values(pa.array(categories), max_count)
    actual = select_exact_top_k(
        np.where(is_eligible, scores + slack, -np.inf),
        lambda *pair: {"score": scores[pair]},
        k,
        cap,
    )
    expected = [
        (user, rank, ad)
        for user in range(len(scores))
        for rank, ad in enumerate(
            select_greedily(scores[user], is_eligible[user], k, categories, max_count), 1
        )
    ]
    assert list(zip(actual.user_indices, actual.ranks, actual.ad_indices, strict=True)) == expected
    assert (actual.values["score"] == scores[actual.user_indices, actual.ad_indices]).all()


def test_grid_upper_bounds_are_tight():
    rng = np.random.default_rng(0)
    booster = make_random_booster(rng, leaves=31, trees=100)
    forest, (_, _, pairs) = Forest(booster.model_to_string()), make_random_grid(rng, 50, 60)
    pairs[:, :, 4:] = NO_HISTORY
    no_history = forest.get_reachable_leaves(np.array([NO_HISTORY]), [4, 5])
    grid = Grid(forest, forest.get_reachable_leaves(pairs[0, :, 2:4], [2, 3]) & no_history, [0, 1])
    upper_bounds = grid.compute_upper_bounds(forest.get_reachable_leaves(pairs[:, 0, :2], [0, 1]))
    excess = upper_bounds.ravel() - booster.predict(pairs.reshape(-1, 6))
    assert 0 < excess.min() <= excess.max() < excess.min() + 1e-5


def test_multi_weight_is_redistributed_when_model_is_missing():
    objectives = Objectives(make_model({"ctr": "", "dwell": ""}).spec, ScoreSettings())
    assert objectives.multi_weights == pytest.approx({"ctr": 2 / 3, "dwell": 1 / 3})
    assert objectives.available == ["ctr", "dwell", "multi"]
    with pytest.raises(UserError, match="order objective is unavailable: no order data"):
        objectives.require_available("order")
