"""Features use an event only once it is received, and an attribute only once it is in force."""

from dataclasses import replace

import pytest
from chispa import assert_df_equality

from recsys_spark.api import Logs, UserError
from recsys_spark.columns import CLICK, DISPLAY, MINUTE
from recsys_spark.config import Config
from recsys_spark.features.values import list_features
from tests.support.declarations import with_arrivals_and_versions
from tests.support.logs import T0, Rows, make_event, make_random_rows, to_log, to_rows, to_samples

WITHOUT_BASIS = {"features": {"segments_and_captions": False}}


def format_minute(minute):
    return minute if minute is None else f"2025-03-10 {10 + minute // 60}:{minute % 60:02}:07"


def create_table(spark, schema, rows):
    """Integers are minutes since the start."""
    rows = [[format_minute(v) if isinstance(v, int) else v for v in row] for row in rows]
    return spark.createDataFrame(rows, schema)


def assert_samples_equal(logs, names, expected_rows):
    actual = logs.samples.orderBy("event_time").select(*names)
    assert_df_equality(actual, actual.sparkSession.createDataFrame(expected_rows, actual.schema))


def test_history_counts_from_first_arrival_and_labels_from_event_time(spark):
    schema = (
        "user_id string, event_type string, ad_id string, event_time string, `Received Time` string"
    )
    events = [
        ("u", "display", "a", 0, None),
        ("u", "click", "a", 1, 50),  # after its click window
        ("u", "click", "a", 1, 70),  # delivered again
        ("u", "display", "a", 10, 5),  # clock skew
        ("u", "display", "a", 20, 55),
        ("u", "display", "a", 50, 50),
        ("u", "display", "a", 60, 60),
        ("u", "display", "a", 150, 150),
    ]
    assert_samples_equal(
        Logs(create_table(spark, schema, events), settings=WITHOUT_BASIS, quiet=True),
        ["label_click", "ad_prior_displays", "user_prior_clicks", "session_event_index"],
        [(1, 0, 0, 0), (0, 1, 0, 1), (0, 2, 0, 2), (0, 2, 0, 0), (0, 4, 1, 3), (None, 5, 1, 0)],
    )


def test_labels_stay_open_while_their_clicks_can_be_in_transit(spark):
    """Clicks take 100 minutes to arrive, and the export is from minute 300."""
    events = [
        make_event(minute, DISPLAY, str(minute), received_time=T0 + minute * MINUTE)
        for minute in range(0, 301, 20)
    ]
    events += [
        make_event(minute, CLICK, str(minute), received_time=T0 + (minute + 100) * MINUTE)
        for minute in range(0, 201, 20)
    ]
    labels = [row["label_click"] for row in to_rows(to_samples(to_log(Rows(events)), Config()))]
    assert labels == [1] * 9 + [None] * 7


def test_received_date_means_the_end_of_that_day(spark):
    schema = (
        "user_id string, event_type string, ad_id string, event_time string, received_time string"
    )
    events = [
        ("u", "display", "a", f"2025-03-{day} {hour}:00:07", f"2025-03-{day}")
        for day in (10, 11)
        for hour in (10, 20)
    ]
    logs = Logs(create_table(spark, schema, events), settings=WITHOUT_BASIS, quiet=True)
    assert_samples_equal(logs, ["user_prior_displays"], [(0,), (0,), (2,), (2,)])


@pytest.mark.nightly
def test_display_sees_the_versions_strictly_before_it(spark):
    schema = "user_id string, event_type string, ad_id string, event_time string"
    events = create_table(spark, schema, [("u", "display", "a", minute) for minute in range(6)])
    ad_schema = "ad_id string, product_id string, caption string, valid_from string"
    ads = [("a", "p", "Red shoes", 0), ("a", "q", "Blue hats", 3), ("a", "q", "Blue hats", 3)]
    products = [("p", 1.0, None), ("p", 2.0, 1), ("p", 9.0, 4), ("q", 3.0, 2), ("q", 4.0, 4)]
    users = [("u", "free", "1900-01-01 00:00:00"), ("u", "paid", 2), ("u", "gone", 99)]

    def create_logs(ad_rows, **settings):
        return Logs(
            events,
            ads=create_table(spark, ad_schema, ad_rows),
            products=create_table(
                spark, "product_id string, price double, valid_from string", products
            ),
            users=create_table(spark, "user_id string, plan string, since string", users),
            settings={
                "tables": {
                    "users": {"categorical": ["plan"], "columns": {"valid_from": "since"}},
                    **settings,
                }
            },
            quiet=True,
        )

    logs = create_logs(ads)
    assert_samples_equal(
        logs,
        ["has_ad_profile", "product_price", "user_attr_plan"],
        [
            (0, None, "free"),
            (1, 1.0, "free"),
            (1, 2.0, "free"),
            (1, 2.0, "paid"),
            (1, 3.0, "paid"),
            (1, 4.0, "paid"),
        ],
    )
    with pytest.raises(
        UserError, match=r"ad_id 'a' in rows that differ in caption.*own valid_from"
    ):
        create_logs([*ads, ("a", "q", "Green hats", 3)])
    with pytest.raises(UserError, match="ad_id 'a' in rows that differ"):
        create_logs(ads, ads={"columns": {"start_time": "valid_from"}})


@pytest.mark.nightly
@pytest.mark.parametrize("log_options", [{}, {"flags": True}, {"session_ids": True}])
def test_later_arrivals_and_versions_change_no_feature(spark, log_options):
    rows = with_arrivals_and_versions(make_random_rows(21, **log_options), 21)
    times = sorted(row["event_time"] for row in rows.events if row["kind"] == DISPLAY)
    cutoff = times[len(times) * 2 // 3]

    def select_known(table):
        return [row for row in table if row.get("received_time", row.get("valid_from")) <= cutoff]

    names = ("events", "orders", "ads", "products", "users")
    known_rows = replace(rows, **{name: select_known(getattr(rows, name)) for name in names})
    assert any(row["event_time"] < cutoff < row["received_time"] for row in rows.events)

    def compute_features(rows):
        log = to_log(rows)
        # Rates per day count from the first event, which could arrive late.
        log.metadata.start = times[0]
        names = [feature.name for feature in list_features(log)]
        samples = to_rows(to_samples(log, rows.config))
        return {(row["position"], name): row[name] for row in samples for name in names}

    expected, actual = compute_features(known_rows), compute_features(rows)
    assert len(expected) > 2000
    assert {key: actual[key] for key in expected} == expected
