import numpy as np
import pyarrow as pa
import pytest

from recsys_spark.config import ScoreSettings
from recsys_spark.ranking.explanations import explain_scores
from recsys_spark.ranking.exploration import Explorer, compute_propensities, explore_slots
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.ranker import Ranker
from tests.support.models import make_model, make_random_booster, make_random_grid


@pytest.mark.parametrize(
    ("top_ads", "ad_count", "exploration_rate"),
    [([4, 0, 2], 6, 0.4), ([2, 0, 1], 3, 0.5), ([1], 4, 0.2), ([3, 1], 5, 1)],
)
def test_propensities_match_empirical_frequencies(top_ads, ad_count, exploration_rate):
    user_count = 200_000
    lists = np.tile(top_ads, (user_count, 1))
    shown_ads = explore_slots(
        lists, ad_count, exploration_rate, *np.random.default_rng(0).random((2, *lists.shape))
    )
    assert (np.diff(np.sort(shown_ads), axis=1) > 0).all(), "no ad is listed twice"
    propensities = compute_propensities(lists, shown_ads, ad_count, exploration_rate)
    for slot in range(len(top_ads)):
        slot_propensities = [
            propensities[shown_ads[:, slot] == ad, slot][0] for ad in range(ad_count)
        ]
        assert sum(slot_propensities) == pytest.approx(1, abs=1e-12)
        assert np.bincount(shown_ads[:, slot]) / user_count == pytest.approx(
            slot_propensities, abs=0.004
        )


@pytest.fixture(scope="module")
def ranking_inputs():
    rng = np.random.default_rng(0)
    model = make_model(
        {name: make_random_booster(rng).model_to_string() for name in ("ctr", "order", "dwell")}
    )
    users, ads, grid = make_random_grid(rng, 600, 12)
    return model, Objectives(model.spec, ScoreSettings()), users, ads, grid


def test_explored_list_is_independent_of_other_users_and_has_exact_scores(ranking_inputs):
    model, objectives, users, ads, _ = ranking_inputs
    ranker = Ranker(model, objectives, ads)

    def rank_to_frame(users, ranker, top_k=4):
        return pa.Table.from_batches(ranker.rank(users, "multi", top_k)).to_pandas()

    actual = rank_to_frame(users, Explorer(ranker, 0.25, seed=1, timestamp_us=5))
    assert rank_to_frame(users[-1:], Explorer(ranker, 0.25, 1, 5)).equals(
        actual[-4:].reset_index(drop=True)
    )
    assert not rank_to_frame(users, Explorer(ranker, 0.25, 1, 6)).ad_id.equals(actual.ad_id)
    assert 0.19 < (actual.ad_id != rank_to_frame(users, ranker).ad_id).mean() < 0.25
    assert len(
        actual.merge(rank_to_frame(users, ranker, 12), on=["user_id", "ad_id", "score"])
    ) == len(actual)


@pytest.mark.parametrize("objective", ["order", "multi"])
def test_contributions_sum_to_score_difference_from_average_ad(ranking_inputs, objective):
    model, objectives, users, ads, grid = ranking_inputs
    user_index = 1 + int(np.argmax((grid[1:, :, 4] > 0).sum(axis=1)))
    records = explain_scores(
        model, objectives, objective, pa.table(users[user_index : user_index + 1]), ads, ["7", "3"]
    )
    margins = {
        name: forest.predict_margins(grid[user_index]) for name, forest in model.forests.items()
    }
    heads = model.spec.heads
    scores = objectives.score(
        objective, {name: heads[name].calibration(values) for name, values in margins.items()}
    )
    average_ad_score = objectives.score(
        objective,
        {name: heads[name].calibration(values.mean()) for name, values in margins.items()},
    )
    for ad in (7, 3):
        contributions = [record["contribution"] for record in records if record["ad_id"] == str(ad)]
        assert sum(contributions) == pytest.approx(scores[ad] - average_ad_score, abs=1e-7)
        assert contributions == sorted(contributions, key=abs, reverse=True)
