"""A declaration alone gives a feature in the samples and in the snapshot."""

import pytest
from chispa import assert_approx_df_equality

from recsys_spark.api import Logs, UserError
from recsys_spark.columns import ACTIVITY, CLICK, DISPLAY, MINUTE
from recsys_spark.config import Config
from recsys_spark.definitions.features import define_history
from recsys_spark.features.snapshot import compute_ad_snapshot, compute_user_snapshot
from recsys_spark.features.values import list_features
from recsys_spark.ingest import products
from tests.support.declarations import (
    ReferenceHistory,
    make_declared_rows,
    with_arrivals_and_versions,
)
from tests.support.logs import (
    Rows,
    join_snapshot_rows,
    make_event,
    make_order,
    to_log,
    to_rows,
    to_samples,
)


def assert_columns_equal(samples, names, expected_rows):
    actual = samples.orderBy("event_time", "user_id").select(*names)
    expected = samples.sparkSession.createDataFrame(expected_rows, actual.schema)
    assert_approx_df_equality(actual, expected, 1e-9)


def test_default_and_declared_features_equal_hand_computed_values(spark):
    rows = Rows(
        [
            make_event(0, DISPLAY, "a", "u"),
            make_event(1, CLICK, "a", "u"),
            make_event(1, DISPLAY, "a", "v"),  # the click at the same time is not yet known
            make_event(59, DISPLAY, "b", "u"),
            make_event(61, DISPLAY, "a", "u"),
            make_event(150, DISPLAY, "a", "v"),
        ],
        [make_order(30, "o1", quantity=2.0), make_order(30, "o1", quantity=1.0)],
    )
    declared = [
        define_history("user_displays_1h", ("user_id",), "display", "count", window_hours=1),
        define_history("ad_displays_1h", ("ad_id",), "display", "count", window_hours=1),
        define_history("ad_click_recency", ("ad_id",), "click", "seconds_since_last"),
        define_history("user_items", ("user_id",), "order", "sum", "quantity"),
        define_history("line_quantity", ("user_id",), "order", "mean", "quantity"),
    ]
    samples = to_samples(to_log(rows), rows.config, declared).to_dataframe()
    assert_columns_equal(
        samples,
        [feature.name for feature in declared],
        [
            (0, 0, None, 0.0, None),
            (0, 1, None, 0.0, None),
            (1, 0, None, 3.0, 1.5),
            # The user's window is exact, and the ad's starts on the hour.
            (1, 2, 3600.0, 3.0, 1.5),
            (0, 1, 8940.0, 0.0, None),
        ],
    )
    assert_columns_equal(
        samples,
        ["ad_prior_displays", "ad_prior_clicks", "ad_age_sec", "pair_prior_ctr", "prior_orders"],
        [
            (0, 0, 0.0, 0.05, 0),
            (1, 0, 60.0, 0.05, 0),
            (0, 0, 0.0, 0.05, 1),
            # The overall rate is 2 / 23 after the first hour, and 2 / 24 after the second.
            (2, 1, 3660.0, (1 + 10 * 0.087) / 11, 1),
            (3, 1, 9000.0, 10 * 0.083 / 11, 0),
        ],
    )


@pytest.mark.parametrize(
    ("seed", "block_count", "has_arrivals"), [(11, 3, False), (12, 1, False), (13, 2, True)]
)
def test_random_declarations_equal_naive_reference_in_samples_and_snapshot(
    spark, seed, block_count, has_arrivals
):
    rows = make_declared_rows(seed)
    rows = with_arrivals_and_versions(rows, seed) if has_arrivals else rows
    log = to_log(rows, block_count)
    features = list_features(log)
    queries = to_rows(to_samples(log, rows.config))
    assert len(queries) == sum(row["kind"] == DISPLAY for row in rows.events)

    timestamp_us = sorted(row["ts"] for row in queries)[len(queries) // 2] + MINUTE
    ads = compute_ad_snapshot(log, features, timestamp_us, 10).to_pylist()
    users = compute_user_snapshot(log, features, timestamp_us, {}, {}).to_table().to_pylist()
    assert len(users) * len(ads) > 12
    queries += [
        join_snapshot_rows(user, ad, features) | {"ts": timestamp_us}
        for user in users
        for ad in ads
    ]
    # The reference sees only the events before each query, so later events change no value.
    reference = ReferenceHistory(rows)
    for feature in (feature for feature in features if feature.name in rows.config.features.custom):
        expected = [reference.compute_value(query, feature.aggregation) for query in queries]
        actual = [query[feature.name] for query in queries]
        assert actual == pytest.approx(expected, abs=1e-5), feature.aggregation


def test_declared_targets_equal_hand_computed_values(spark):
    def make_cart_event(minute, ad, user="u", **columns):
        return make_event(minute, ACTIVITY, ad, user, event_type="cart", **columns)

    targets = {
        "cart": {"event": "cart", "window": "1h", "match": "ad"},
        "cart_product": {"event": "cart", "window": "1h", "match": "product"},
        "revenue": {"event": "order", "window": "2h", "match": "product", "column": "amount"},
        "spend": {"event": "order", "window": "2h", "match": "user", "column": "amount"},
    }
    rows = Rows(
        [
            make_event(0, DISPLAY, "a"),
            make_event(1, DISPLAY, "b"),
            make_event(2, DISPLAY, "no product"),
            make_event(3, DISPLAY, "a", "v"),
            make_event(200, DISPLAY, "a"),  # its windows are still open
            make_cart_event(60, "a"),  # the last instant of the first window
            make_cart_event(64, "a", "v"),  # a minute too late
            make_cart_event(30, None, event_column_product_id="q"),
            make_cart_event(201, "a"),
        ],
        [
            make_order(-1, "before", product_id="p", event_column_amount=100.0),
            make_order(10, "o1", product_id="p", event_column_amount=5.0),
            make_order(10, "o1", product_id="r", event_column_amount=7.0),
            make_order(20, "o2", product_id="p", event_column_amount=2.5),
            make_order(20, "o2", product_id="q", event_column_amount=None),
        ],
        ads=[{"ad_id": "a", "product_id": "p"}, {"ad_id": "b", "product_id": "q"}],
        config=Config.model_validate({"targets": targets}),
    )
    assert_columns_equal(
        to_samples(to_log(rows), rows.config).to_dataframe(),
        [f"label_{name}" for name in targets],
        [
            (1, 1, 7.5, 14.5),
            (0, 1, 0.0, 14.5),
            (0, None, None, 14.5),
            (0, 0, 0.0, 0.0),
            (None,) * 4,
        ],
    )


@pytest.mark.parametrize(("flags", "delay_minutes"), [({}, 30), ({"order": 0}, 24 * 60)])
def test_further_columns_of_a_flag_log_are_known_when_its_windows_close(
    spark, flags, delay_minutes
):
    history = {"aggregate": "sum", "column": "amount"}
    custom = {
        "of_user": history | {"keys": ["user_id"], "event": "click"},
        "of_ad": history | {"keys": ["ad_id"], "event": "display"},
    }
    events = [
        make_event(minute, DISPLAY, "a", click=1, event_column_amount=minute + 1.0, **flags)
        for minute in (0, 1, delay_minutes + 1, delay_minutes + 2)
    ]
    rows = Rows(events, config=Config.model_validate({"features": {"custom": custom}}))
    samples = to_samples(to_log(rows), rows.config).to_dataframe()
    assert_columns_equal(samples, list(custom), [(0.0, 0.0), (0.0, 0.0), (1.0, 1.0), (3.0, 3.0)])


def test_pair_features_are_those_of_the_version_strictly_before_the_display(spark):
    def create_logs(
        versions, columns="user_id string, design_style string, valid_from string, fit double"
    ):
        events = [
            (user, f"2025-03-10 10:0{minute}", "display", ad)
            for minute, (user, ad) in enumerate(["ua", "ua", "ua", "ub", "va", "ua", "ua"])
        ]
        return Logs(
            spark.createDataFrame(events, ["user_id", "event_time", "event_type", "ad_id"]),
            ads=spark.createDataFrame([("a", "Bold"), ("b", "plain")], ["ad_id", "design_style"]),
            pair_features=spark.createDataFrame(versions, columns),
            settings={
                "tables": {"pair_features": {"numeric": ["fit"]}},
                "features": {"segments_and_captions": False},
            },
            quiet=True,
        )

    versions = [
        ("u", "bold", f"2025-03-10 10:0{minute}", fit)
        for minute, fit in ((1, 0.5), (4, -2.0), (5, None))
    ]
    actual = [
        row.pair_attr_fit for row in create_logs(versions).samples.orderBy("event_time").collect()
    ]
    assert actual == [None, None, 0.5, None, None, -2.0, None]
    with pytest.raises(UserError, match="differing rows with one valid_from for user 'u'"):
        create_logs([*versions, ("u", "BOLD", "2025-03-10 10:01", 0.6)])
    with pytest.raises(UserError, match="needs exactly one of ad_id"):
        create_logs(versions, "user_id string, style string, valid_from string, fit double")


def test_large_product_table_gives_the_same_orders(spark, monkeypatch):
    rows = make_declared_rows(3)
    expected = to_log(rows, 3).orders.to_table().to_pylist()
    assert {line["product_category"] for line in expected} == {"Food", "food", None}
    monkeypatch.setattr(products, "MAX_BROADCAST_PRODUCTS", 1)
    assert to_log(rows, 3).orders.to_table().to_pylist() == expected


def test_model_definition_replaces_the_default_of_the_same_name(spark):
    log = to_log(Rows([make_event(0, DISPLAY, "a")]))
    stored = define_history("prior_orders", ("user_id",), "order", "count", window_hours=2)
    unavailable = define_history("per_city", ("context_city",), "display", "count")
    actual = list_features(log, [stored, unavailable])
    assert [feature.name for feature in actual] == [feature.name for feature in list_features(log)]
    assert stored in actual
