from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import pytest

from recsys_spark.arrays.tables import decode_text_columns
from recsys_spark.columns import ACTIVITY, CLICK, DAY, DISPLAY
from recsys_spark.config import ScoreSettings
from recsys_spark.definitions.features import Feature
from recsys_spark.evaluation import backtest
from recsys_spark.features.snapshot import compute_ad_snapshot, compute_user_snapshot
from recsys_spark.models.spec import Encoder
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.ranker import Ranker
from tests.support.logs import T0, Rows, make_event, to_log
from tests.support.models import make_model

# One split on the price, so that the model orders the ads c, a, b.
MODEL_TEXT = """tree
Tree=0
split_feature=0
threshold=1.5
decision_type=2
left_child=-1
right_child=-2
leaf_value=0 1
"""


def make_request(minute, user, ads, clicked_ads):
    displays = [make_event(minute, DISPLAY, ad, user, request_id=f"r{minute}") for ad in ads]
    return displays + [make_event(minute + 1, CLICK, ad, user) for ad in clicked_ads]


def compute_snapshot(log, features):
    return compute_ad_snapshot(log, features, T0, 10), compute_user_snapshot(
        log, features, T0, {}, {}
    )


def test_baselines_count_an_order_flag_from_the_time_of_its_row(spark):
    log = to_log(Rows([make_event(-1, DISPLAY, "a", click=1, order=1)]), 1)
    ads, _ = backtest.Outcome("order", "ad_id").add_baseline_inputs(
        log, T0, *compute_snapshot(log, [])
    )
    assert ads["backtest_popular_last_hour"].to_pylist() == [1]


def test_day_metrics_equal_hand_computed_values(spark):
    # Before the day, a has 3 clicks and b has 2. Only b has any in the last hour.
    past = [*make_request(-3000, user, "ac", "a") for user in ("u", "x", "y")]
    past += [*make_request(-30, user, "b", "b") for user in ("v", "x")]
    day = [
        *make_request(10, "u", "abc", "a"),
        *make_request(20, "v", "bc", "b"),
        *make_request(30, "new", "abc", "bc"),
        *make_request(40, "y", "ab", ""),
        *make_request(24 * 60, "y", "ab", "a"),  # the next day
        make_event(25 * 60, ACTIVITY),
    ]
    rows = Rows(
        past + day,
        ads=[{"ad_id": ad, "product_id": ad} for ad in "abc"],
        products=[{"product_id": ad, "price": 2.0 if ad == "c" else 1.0} for ad in "abc"],
    )
    model, outcome = make_model({"ctr": MODEL_TEXT}), backtest.Outcome("click", "ad_id")
    model.spec.encoder = Encoder(features=[Feature("product_price", "ad")], vocabularies={})
    past_log = to_log(replace(rows, events=past), 1)
    ads, users = outcome.add_baseline_inputs(
        past_log, T0, *compute_snapshot(past_log, model.features)
    )
    users = decode_text_columns(users.to_table())
    ranker = Ranker(model, Objectives(model.spec, ScoreSettings()), ads)
    unknown_user = users.filter(pc.field("user_id").is_null())
    scorer = backtest.DayScorer(ranker, "ctr", 1, outcome, "request", T0, T0 + DAY, unknown_user)
    [block] = to_log(rows, 1).blocks.collect()
    user_sums, list_counts = scorer((block, users))

    policies = backtest.summarise_policies(backtest.compute_moments(user_sums))
    actual = {
        name: [values[metric]["value"] for metric in ("hit_rate", "group_auc")]
        for name, values in policies.items()
    }
    expected = {  # the AUCs are those of u, v and the new user
        "model": [1 / 3, (0.25 + 0 + 0.75) / 3],
        "popular": [1 / 3, (1 + 1 + 0) / 3],
        "popular_last_day": [2 / 3, (0.5 + 1 + 0.5) / 3],
        "popular_last_hour": [2 / 3, (0.5 + 1 + 0.5) / 3],
        "smoothed_rate": [1 / 3, (1 + 1 + 0) / 3],
        "repeat_own": [2 / 3, (1 + 1 + 0) / 3],
    }
    assert actual == {name: pytest.approx(values) for name, values in expected.items()}
    # The differences in hits are -1, -1 and 1, and t(0.975) with 2 degrees of freedom is 4.303.
    gain = policies["repeat_own"]["model_gain"]["hit_rate"]
    assert gain["high"] == pytest.approx(
        -1 / 3 + 4.303 * np.std([-1, -1, 1], ddof=1) / 3**0.5, 1e-3
    )
    exposure = backtest.summarise_exposure([(list_counts, 3)])
    assert exposure["model"] == pytest.approx({"coverage": 1 / 3, "overlap": 1})
    assert exposure["repeat_own"] == pytest.approx({"coverage": 2 / 3, "overlap": 1 / 3})
