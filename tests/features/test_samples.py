import random
from dataclasses import replace

import pytest

from recsys_spark.columns import ACTIVITY, CLICK, DISPLAY
from recsys_spark.features.values import list_features
from tests.support.logs import make_random_rows, to_log, to_rows, to_samples
from tests.support.reference import compute_reference_samples


def index_by_position(rows):
    """Return `rows` keyed by `position`, which is unique per display in the random logs."""
    return {row["position"]: row for row in rows}


@pytest.mark.parametrize(
    ("seed", "block_count", "log_options"),
    [
        (1, 1, {}),
        (2, 7, {"own_product": True}),
        (3, 3, {"session_ids": True}),
        (4, 5, {"flags": True}),
    ],
)
def test_samples_equal_naive_reference(spark, seed, block_count, log_options):
    rows = make_random_rows(seed, **log_options)
    log = to_log(rows, block_count)
    samples = to_samples(log, rows.config)
    actual, expected = (
        index_by_position(to_rows(samples)),
        index_by_position(compute_reference_samples(rows)),
    )

    assert actual.keys() == expected.keys()
    feature_names = {feature.name for feature in list_features(log)}
    for position, expected_row in expected.items():
        assert feature_names <= expected_row.keys()
        # Dwell history has millisecond precision, and a decayed weight is a multiple of 2 ** -30.
        for name, value in expected_row.items():
            tolerance = 1e-3 if "mean" in name else 1e-7 if name == "ad_recent_clicks" else 1e-9
            assert actual[position][name] == pytest.approx(value, abs=tolerance), (position, name)


@pytest.mark.parametrize("log_options", [{}, {"session_ids": True}, {"flags": True}])
def test_features_are_independent_of_future_events(spark, log_options):
    rows, rng = make_random_rows(5, **log_options), random.Random(0)
    times = sorted(row["event_time"] for row in rows.events if row["kind"] == DISPLAY)
    cutoff = times[len(times) // 2]
    events = []
    for row in rows.events:
        if row["event_time"] < cutoff:
            events.append(row)
        elif row["event_time"] == cutoff and row["kind"] == DISPLAY:
            events.append(
                row | ({"click": 1 - row["click"], "dwell": 5.0} if "click" in row else {})
            )
        elif rng.random() < 0.5:
            kind = rng.choice([CLICK, ACTIVITY]) if "click" not in row else ACTIVITY
            events.append(
                row
                | {
                    "event_time": rng.choice([cutoff, row["event_time"]]),
                    "kind": kind,
                    "ad_id": "a",
                }
            )
    orders = [line | {"order_time": min(line["order_time"], cutoff)} for line in rows.orders]

    def compute_features_until_cutoff(rows):
        log = to_log(rows)
        samples = to_samples(log, rows.config)
        feature_names = [feature.name for feature in list_features(log)]
        return index_by_position(
            {name: row[name] for name in feature_names}
            for row in to_rows(samples)
            if row["ts"] <= cutoff
        )

    expected = compute_features_until_cutoff(rows)
    assert len(expected) > 50
    assert compute_features_until_cutoff(replace(rows, events=events, orders=orders)) == expected
