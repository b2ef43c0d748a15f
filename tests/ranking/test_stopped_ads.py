import numpy as np
import pyarrow as pa
import pytest

from recsys_spark.arrays.top_k import CategoryCap
from recsys_spark.columns import DAY, DISPLAY
from recsys_spark.config import RuleSettings
from recsys_spark.features.snapshot import compute_ad_snapshot
from recsys_spark.ranking.rules import ListRules
from recsys_spark.ranking.selection import select_with_fallback_ads
from tests.support.logs import T0, Rows, make_event, to_log
from tests.support.models import select_greedily

MINUTES_PER_DAY = 24 * 60


def test_ad_is_stopped_when_idle_for_a_day_and_20_displays_are_missing(spark):
    first_day = range(0, MINUTES_PER_DAY, 60)
    minutes_by_ad = {
        "stopped": first_day,
        "in flight": first_day,
        "restarted": first_day,
        "rare": first_day[:4],
        "mornings": [3 * MINUTES_PER_DAY + 60 + minute for minute in range(300)],
        "shown": [0, 4 * MINUTES_PER_DAY],
    }
    ads = [{"ad_id": ad} for ad in (*minutes_by_ad, "never shown")]
    ads[1]["end_time"], ads[2]["start_time"] = T0 + 99 * DAY, T0 + 3 * DAY
    ads[0]["start_time"] = T0 - 700 * DAY
    events = [
        *(make_event(minute, DISPLAY, ad) for minute in minutes)
        for ad, minutes in minutes_by_ad.items()
    ]
    log = to_log(Rows(events, ads=ads))
    for days in (4, 50):  # the time after the end of the log does not count as idle
        snapshot = compute_ad_snapshot(log, [], T0 + days * DAY + 1, 10)
        assert snapshot["ad_id"].filter(snapshot["is_stopped"]).to_pylist() == ["stopped"]


@pytest.mark.parametrize("max_per_list", [1, 2, 99])
def test_stopped_ads_fill_the_end_of_short_lists(max_per_list):
    rng, top_k = np.random.default_rng(0), 6
    scores, is_stopped = rng.random((200, 30)), rng.random((200, 30)) < 0.6
    is_eligible, categories = (
        rng.random(scores.shape) < rng.random((200, 1)),
        rng.integers(7, size=30),
    )
    lists = select_with_fallback_ads(
        np.where(is_eligible, scores + 0.1 * rng.random(scores.shape), -np.inf),
        lambda users, ads: {"score": scores[users, ads]},
        top_k,
        CategoryCap(categories, max_per_list),
        is_stopped,
    )
    names = [f"c{code}" for code in categories]
    for user, user_scores in enumerate(scores - is_stopped):
        expected = select_greedily(user_scores, is_eligible[user], top_k, names, max_per_list)
        assert lists.ad_indices[lists.user_indices == user].tolist() == list(expected)
    assert 0.1 < is_stopped[lists.user_indices, lists.ad_indices].mean() < 0.6


def test_stopped_ad_is_ranked_as_usual_for_a_buyer_of_its_product():
    ads = pa.table(
        {"ad_id": list("abc"), "product_id": list("ppq"), "is_stopped": [True, False, True]}
    )
    pairs = [[{"product_id": "p", "user_product_orders": count}] for count in (0, 2)]
    users = pa.record_batch({"user_id": ["u", "v"], "pairs_product_id": pairs})
    is_stopped = ListRules(RuleSettings(), ads).find_stopped_pairs(users)
    assert is_stopped.tolist() == [[True, False, True], [False, False, True]]
