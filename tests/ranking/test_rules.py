"""Lists under rules, declared objectives and attribute histories, against brute force."""

import lightgbm
import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit

from recsys_spark.arrays.top_k import CategoryCap
from recsys_spark.columns import ACTIVITY, CLICK, DISPLAY, MINUTE
from recsys_spark.config import Config, RuleSettings, ScoreSettings
from recsys_spark.definitions.features import Feature, define_history, get_pairs_column
from recsys_spark.features.snapshot import compute_user_snapshot
from recsys_spark.models.spec import Encoder
from recsys_spark.ranking.candidates import TwoStageRanker
from recsys_spark.ranking.explanations import explain_scores
from recsys_spark.ranking.exploration import Explorer, explore_eligible_ads, explore_one_slot
from recsys_spark.ranking.objectives import UNDEFINED_SCORE, Objectives
from recsys_spark.ranking.ranker import Ranker
from tests.support.logs import T0, Rows, make_event, make_order, to_log
from tests.support.models import make_model, select_greedily

USER_COUNT, AD_COUNT, TOP_K = 40, 90, 8
PAIR_KEYS = ("ad_id", "product_id", "product_category", "design_style")
FEATURES = [
    Feature("user_number", "user"),
    Feature("product_price", "ad"),
    *(define_history(f"{key}_clicks", ("user_id", key), "click", "count") for key in PAIR_KEYS),
]
RULES = {
    "eligibility": "ad.Status = 'ACTIVE' AND (ad.country IS NULL OR ad.country = user.country) "
    "AND user.age >= product.min_age",
    "diversity": {"column": "product_category", "max_per_list": 2},
}
EXPRESSIONS = {
    "ecpm": "1000 * bid * p_ctr",
    "mixed": "max(norm(p_ctr), 0.2) - p_order / (p_ctr - 0.4) + log(bid) * min(product_price, 1)",
}


@pytest.fixture(scope="module")
def inputs():
    """Return a model, a snapshot, and the predictions of LightGBM for every user x ad."""
    rng = np.random.default_rng(0)

    def choose_values(values, count=AD_COUNT):
        return [values[index] for index in rng.integers(len(values), size=count)]

    ads = {
        "ad_id": [f"a{index:02}" for index in range(AD_COUNT)],
        "product_id": choose_values([None, *map(str, range(50))]),
        "product_category": choose_values(["food", "Food", "toys", "books", "tools", None]),
        "design_style": choose_values(["bold", "plain"]),
        "product_price": rng.normal(size=AD_COUNT),
        "bid": choose_values([None, 0.5, 1.0, 3.0]),
        "ad_column_status": choose_values(["active", "Active", "paused", None]),
        "ad_column_country": choose_values(["DE", "fr", None]),
        "product_column_min_age": choose_values([0.0, 9.0, 18.0, 18.0]),
    }
    users = {
        "user_id": [f"u{index:02}" for index in range(USER_COUNT)],
        "user_number": rng.normal(size=USER_COUNT),
        "user_column_country": choose_values(["de", "FR", None], USER_COUNT),
        "user_column_age": choose_values([None, 5.0, 10.0, 100.0], USER_COUNT),
        "excluded_ads": [
            [{"ad_id": ad} for ad in choose_values([*ads["ad_id"], "gone"], 9)]
            for _ in range(USER_COUNT)
        ],
    }
    grid = np.zeros((USER_COUNT, AD_COUNT, len(FEATURES)))
    grid[:, :, 0], grid[:, :, 1] = users["user_number"][:, None], ads["product_price"]
    for column, key in enumerate(PAIR_KEYS, 2):
        values, name = [value and value.lower() for value in ads[key]], f"{key}_clicks"
        ads[name] = np.zeros(AD_COUNT)
        counts = [
            {
                value: rng.integers(1, 4)
                for value in choose_values([*filter(None, values), "gone"], 4)
            }
            for _ in range(USER_COUNT)
        ]
        users[get_pairs_column(key)] = [
            [{key: value, name: count} for value, count in row.items()] for row in counts
        ]
        grid[:, :, column] = [[row.get(value, 0) for value in values] for row in counts]

    matrix, trees, predicted = grid.reshape(-1, len(FEATURES)), {}, {}
    for name in ("ctr", "order"):
        labels = np.sin(matrix @ rng.normal(size=len(FEATURES))) + matrix[:, 0] * matrix[:, 4] / 3
        parameters = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 3}
        booster = lightgbm.train(parameters, lightgbm.Dataset(matrix, labels), 30)
        assert booster.feature_importance().all()
        trees[name] = booster.model_to_string()
        predicted[name] = expit(0.8 * booster.predict(matrix) - 1).reshape(USER_COUNT, -1)
    model = make_model(trees)
    model.spec.encoder = Encoder(features=FEATURES, vocabularies={})
    objectives = Objectives(model.spec, ScoreSettings(), EXPRESSIONS)
    return model, objectives, pa.record_batch(users), pa.table(ads), predicted


def is_eligible(user, ad):
    country = ad["ad_column_country"]
    return (
        (ad["ad_column_status"] or "").lower() == "active"
        and (country is None or country.lower() == (user["user_column_country"] or "").lower())
        and user["user_column_age"] is not None
        and user["user_column_age"] >= ad["product_column_min_age"]
        and {"ad_id": ad["ad_id"]} not in user["excluded_ads"]
    )


def compute_expected_lists(inputs, objective, max_per_list=2):
    _, _, users, ads, predicted = inputs
    ctr, order, bids = *predicted.values(), ads["bid"].fill_null(0).to_numpy()
    bid_term = np.log(np.where(bids, bids, 1)) * np.minimum(ads["product_price"], 1)
    mixed = np.maximum((ctr - 0.1) / 0.5, 0.2) - order / (ctr - 0.4) + bid_term
    scores = {
        "order": ctr * order,
        "ecpm": 1000 * bids * ctr,
        "mixed": np.where(bids, mixed, UNDEFINED_SCORE),
    }[objective]
    ad_rows, categories = ads.to_pylist(), ads["product_category"].to_pylist()
    return [
        (user["user_id"], rank, ad_rows[ad]["ad_id"], pytest.approx(user_scores[ad], rel=1e-5))
        for user, user_scores in zip(users.to_pylist(), scores, strict=True)
        for mask in [[is_eligible(user, ad) for ad in ad_rows]]
        for rank, ad in enumerate(
            select_greedily(user_scores, mask, TOP_K, categories, max_per_list), 1
        )
    ]


def rank_to_tuples(ranker, users, objective):
    lists = pa.Table.from_batches(ranker.rank(users, objective, TOP_K))
    return sorted(
        zip(*lists.select(["user_id", "rank", "ad_id", "score"]).to_pydict().values(), strict=True)
    )


def create_ranker(inputs, **rules):
    model, objectives, _, ads, _ = inputs
    return Ranker(model, objectives, ads, RuleSettings.model_validate(RULES | rules))


@pytest.mark.parametrize("objective", ["order", *EXPRESSIONS])
def test_lists_equal_brute_force_prediction_and_filter(inputs, objective):
    expected = compute_expected_lists(inputs, objective)
    lengths = [sum(row[0] == user for row in expected) for user in inputs[2]["user_id"].to_pylist()]
    assert {0, TOP_K} < set(lengths), "some lists are empty, some short and some full"
    assert rank_to_tuples(create_ranker(inputs), inputs[2], objective) == expected
    uncapped = rank_to_tuples(create_ranker(inputs, diversity=None), inputs[2], objective)
    assert uncapped == compute_expected_lists(inputs, objective, None) != expected


def test_user_with_too_few_eligible_candidates_is_ranked_over_all_ads(inputs):
    retrieved = pa.array([["a01"]] * USER_COUNT)
    pairs = pa.array(
        [
            [pair | {"pair_prior_clicks": 0} for pair in row]
            for row in inputs[2]["pairs"].to_pylist()
        ]
    )
    users = (
        inputs[2]
        .drop_columns("pairs")
        .append_column("pairs", pairs)
        .append_column("retrieved", retrieved)
    )
    ranker = TwoStageRanker(create_ranker(inputs), {}, {"everyone": np.arange(5)}, 300)
    assert rank_to_tuples(ranker, users, "ecpm") == compute_expected_lists(inputs, "ecpm")


@pytest.mark.parametrize("rules", [{}, {"diversity": None}])
def test_explored_lists_follow_the_rules_and_keep_their_length(inputs, rules):
    users, ads = (
        {row[key]: row for row in inputs[index].to_pylist()}
        for index, key in ((2, "user_id"), (3, "ad_id"))
    )
    ranker = create_ranker(inputs, **rules)
    exact, explored = (
        rank_to_tuples(item, inputs[2], "order") for item in (ranker, Explorer(ranker, 0.5, 0, 0))
    )
    assert [row[:2] for row in explored] == [row[:2] for row in exact]
    assert explored != exact
    assert all(is_eligible(users[user], ads[ad]) for user, _, ad, _ in explored)
    assert len({(user, ad) for user, _, ad, _ in explored}) == len(explored)
    categories = [
        (user, name.lower()) for user, _, ad, _ in explored if (name := ads[ad]["product_category"])
    ]
    assert (max(map(categories.count, categories)) <= 2) == (not rules)


@pytest.mark.parametrize("cap", [None, CategoryCap(np.array([0, 0, 0, 1, 1, 2, 2]), 1)])
def test_propensities_under_rules_match_empirical_frequencies(cap):
    user_count = 100_000
    top_ads = np.tile([[1, 4], [6, -1]], (user_count, 1))
    mask = np.tile(np.array([[1, 1, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 0, 1]], bool), (user_count, 1))
    arguments = (top_ads, mask, 0.3, np.random.default_rng(0).random((2, *top_ads.shape)))
    shown_ads, propensities = (
        explore_one_slot(*arguments, cap) if cap else explore_eligible_ads(*arguments)
    )
    assert (shown_ads[1::2] == [6, -1]).all()
    assert propensities[1::2, 0] == pytest.approx(np.ones(user_count))
    for slot in range(2):
        ads, first_indices, counts = np.unique(
            shown_ads[::2, slot], return_index=True, return_counts=True
        )
        assert ads.tolist() == ([[0, 1, 6], [3, 4, 6]][slot] if cap else [0, 1, 3, 4, 6])
        assert counts / user_count == pytest.approx(
            propensities[::2][first_indices, slot], abs=0.005
        )


def test_explanation_credits_the_bid_and_sums_to_the_gap_from_the_average_ad(inputs):
    model, objectives, users, ads, predicted = inputs
    bids = ads["bid"].fill_null(0).to_numpy()
    ad = int(bids.argmax())
    records = explain_scores(model, objectives, "ecpm", pa.table(users[:1]), ads, [f"a{ad:02}"])
    average_ctr = expit(np.log(predicted["ctr"][0] / (1 - predicted["ctr"][0])).mean())
    gap = 1000 * (bids[ad] * predicted["ctr"][0, ad] - bids.mean() * average_ctr)
    assert sum(record["contribution"] for record in records) == pytest.approx(gap)
    assert (records[0]["description"], records[0]["value"]) == ("The ad's bid", 3.0)


def test_exclusions_and_frequency_cap_equal_hand_computed_values(spark):
    rules = {
        "exclude": {"click": "1h", "order": "2h"},
        "frequency_cap": {"displays": 2, "window": "30m"},
    }
    rows = Rows(
        [
            make_event(139, CLICK, "a", "clicked"),  # a minute too early
            make_event(140, CLICK, "b", "clicked"),
            make_event(200, CLICK, "c", "clicked"),  # not yet known
            *(make_event(minute, DISPLAY, "a", "capped") for minute in (170, 199)),
            *(make_event(minute, DISPLAY, "b", "capped") for minute in (169, 199)),
            make_event(199, ACTIVITY, "b", "capped"),
        ],
        [
            make_order(80, "o1", "buyer", product_id="p"),
            make_order(79, "o2", "buyer", product_id="q"),
        ],
        ads=[
            {"ad_id": ad, "product_id": product} for ad, product in zip("abc", "pqp", strict=True)
        ],
        config=Config.model_validate({"rules": rules}),
    )
    users = compute_user_snapshot(to_log(rows), [], T0 + 200 * MINUTE, {}, {}).to_table()
    assert {
        row["user_id"]: [pair["ad_id"] for pair in row["excluded_ads"]] for row in users.to_pylist()
    } == {"clicked": ["b"], "capped": ["a"], "buyer": ["a", "c"], None: []}
