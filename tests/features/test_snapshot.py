from dataclasses import replace

import pytest

from recsys_spark.columns import ACTIVITY, DISPLAY, MINUTE
from recsys_spark.features.snapshot import compute_ad_snapshot, compute_user_snapshot
from recsys_spark.features.values import list_features
from tests.support.declarations import with_arrivals_and_versions
from tests.support.logs import (
    T0,
    Rows,
    join_snapshot_rows,
    make_event,
    make_order,
    make_random_rows,
    to_log,
    to_rows,
    to_samples,
)

FIRST_DISPLAY = {"session_event_index": 0.0, "session_elapsed_sec": 0.0}


@pytest.mark.parametrize(
    ("log_options", "has_arrivals"), [({}, False), ({"flags": True}, False), ({}, True)]
)
def test_snapshot_features_equal_sample_features_at_same_timestamp(
    spark, log_options, has_arrivals
):
    rows = make_random_rows(6, **log_options)
    times = sorted(row["event_time"] for row in rows.events)
    timestamp_us = times[len(times) * 2 // 3]
    outcome = {"click": 1, "order": 1, "dwell": 9.0} if log_options else {}
    display_events = [
        make_event(
            (timestamp_us - T0) / MINUTE,
            DISPLAY,
            ad,
            user,
            position=0.0,
            context_screen="x",
            **outcome,
        )
        for user in ("u1", "u2", "u3", "007", "buyer", "idle")
        for ad in ("a", "b", "c", "never shown")
    ]
    rows = replace(
        rows, events=rows.events + display_events, ads=[*rows.ads, {"ad_id": "never shown"}]
    )
    log = to_log(with_arrivals_and_versions(rows, 6) if has_arrivals else rows)
    samples = to_samples(log, rows.config)

    ads = {
        row["ad_id"]: row
        for row in compute_ad_snapshot(log, list_features(log), timestamp_us, 10).to_pylist()
    }
    default_values = FIRST_DISPLAY | {"position": 0.0, "context_screen": "y"}
    users = compute_user_snapshot(
        log,
        list_features(log),
        timestamp_us,
        default_values,
        {"context_screen": "x"},
    )
    users = {row["user_id"]: row for row in users.to_table().to_pylist()}

    displays = [row for row in to_rows(samples) if row["position"] == 0]
    assert len(displays) == len(display_events)
    assert any(row["session_event_index"] for row in displays)
    assert any(row["pair_prior_clicks"] for row in displays)
    features = list_features(log)
    for row in displays:
        snapshot = join_snapshot_rows(users[row["user_id"]], ads[row["ad_id"]], features)
        for feature in features:
            expected = row[feature.name]
            if feature.aggregation and feature.aggregation.half_life_hours:
                expected = pytest.approx(expected, abs=1e-7)  # each weight is rounded to 2 ** -30
            assert snapshot[feature.name] == expected, feature.name


def test_snapshot_has_active_ads_and_all_users_with_last_context(spark):
    timestamp_us = T0 + 100 * MINUTE
    rows = Rows(
        [
            make_event(0, DISPLAY, "old", "gone", session_id="s1", context_screen="feed"),
            make_event(1, DISPLAY, "old", "gone", session_id="s1", context_screen="search"),
            make_event(100, DISPLAY, "old", "gone", session_id="s2", context_screen="future"),
            make_event(10, ACTIVITY, None, "here", session_id="s3"),
            make_event(70, ACTIVITY, None, "here", session_id="s3"),
        ],
        [make_order(5, "o", "buyer")],
        ads=[
            {"ad_id": "old", "end_time": timestamp_us},
            {"ad_id": "starts now", "start_time": timestamp_us},
            {"ad_id": "starts later", "start_time": timestamp_us + 1},
            {"ad_id": "always"},
        ],
        users=[{"user_id": "listed"}],
    )
    log = to_log(rows)
    assert compute_ad_snapshot(log, list_features(log), timestamp_us, 2)["ad_id"].to_pylist() == [
        "always",
        "starts now",
    ]
    assert compute_ad_snapshot(replace(log, ads=None), list_features(log), timestamp_us, 2)[
        "ad_id"
    ].to_pylist() == ["old"]

    default_values = {
        "session_event_index": 1.0,
        "session_elapsed_sec": 4.0,
        "context_screen": "common",
    }
    users = compute_user_snapshot(log, list_features(log), timestamp_us, default_values, {}).select(
        ["user_id", *default_values, "prior_orders"]
    )
    assert {row[0]: row[1:] for row in users.to_dataframe().collect()} == {
        "gone": (1, 4, "search", 0),
        "here": (2, 90 * 60, "common", 0),
        "buyer": (1, 4, "common", 1),
        "listed": (1, 4, "common", 0),
        None: (1, 4, "common", 0),
    }
