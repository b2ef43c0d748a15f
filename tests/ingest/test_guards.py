"""Input checks for logs that would silently produce an incorrect model."""

import numpy as np
import pandas as pd
import pytest

from recsys_spark.errors import UserError
from recsys_spark.stages.samples import publish_samples
from recsys_spark.steps.inputs.log import ingest_log
from recsys_spark.training.checks.target_leakage import score_single_feature
from tests.support.runs import make_run

pytestmark = pytest.mark.usefixtures("spark")

DISPLAYS = pd.DataFrame(
    {
        "user_id": [f"{number % 50:03}" for number in range(400)],
        "event_time": pd.date_range("2025-03-10", periods=400, freq="10min"),
        "event_type": "display",
        "ad_id": [f"a{number % 7}" for number in range(400)],
    }
)
CLICKS = DISPLAYS[::4].assign(event_type="click")


def write_input(data_directory, log=(DISPLAYS, CLICKS), **tables):
    for name, table in (tables | {"user_app_behavior": pd.concat(log)}).items():
        pd.DataFrame(table).to_csv(data_directory / f"{name}.csv", index=False)


def read_input(data_directory, *settings):
    return ingest_log(make_run(data_directory / "out", *settings), str(data_directory))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            {"log": (DISPLAYS, CLICKS.assign(event_time=CLICKS.event_time + pd.Timedelta("2h")))},
            "100 of 100 clicks follow no display",
        ),
        (
            {"user_order": {"order_id": [1, 2], "user_id": [7, 8], "order_time": "2025-03-11"}},
            "0 of the 2 user_ids in user_order .* One has '7', and the other '000'",
        ),
        (
            {
                "user_order": DISPLAYS[:200].rename(
                    columns={"event_time": "order_time", "ad_id": "order_id"}
                )
            },
            "user_order ends at 2025-03-11T09:10",
        ),
        ({"ads": {"ad_id": ["A0", "A1"]}}, "0 of the 7 ad_ids in user_app_behavior are in ads"),
        ({"ads": {"ad_id": ["a0"], "caption": ["x" * 10_001]}}, "'a0' is over the limit of 10,000"),
        ({"user_app_behavior (1)": DISPLAYS}, "for one table"),
        ({"user_app_behavior_late": DISPLAYS}, "could be a part of it or a backup"),
    ],
)
def test_ingest_fails_when_tables_are_inconsistent(tmp_path, tables, message):
    write_input(tmp_path, **tables)
    with pytest.raises(UserError, match=message):
        read_input(tmp_path)


def test_timestamp_outliers_are_rejected(tmp_path):
    outliers = DISPLAYS[:4].assign(
        event_time=["1970-01-01", "2001-01-01", "2037-05-05", "2099-12-31"]
    )
    write_input(tmp_path, (DISPLAYS, CLICKS, outliers, CLICKS[:1].assign(ad_id="unseen")))
    ingested = read_input(tmp_path)
    assert ingested.matches.orphan_clicks == 1
    assert [ingested.log.metadata.start, ingested.log.metadata.end] == [
        time.value // 1000 for time in DISPLAYS.event_time.iloc[[0, -1]]
    ]
    rejected = pd.read_parquet(tmp_path / "out/rejected/user_app_behavior")
    assert sorted(rejected.event_time) == list(outliers.event_time)


def test_as_of_equals_truncated_log(tmp_path):
    orders = DISPLAYS[::9].rename(columns={"event_time": "order_time"}).assign(order_id=range(45))
    end = "2025-03-11 12:00"
    write_input(tmp_path, user_order=orders)
    actual = read_input(tmp_path, f"as_of={end}").log
    actual_tables = [table.to_table() for table in (actual.events, actual.orders)]
    (truncated_directory := tmp_path / "cut").mkdir()
    log = (part[part.event_time <= end] for part in (DISPLAYS, CLICKS))
    write_input(truncated_directory, log, user_order=orders[orders.order_time <= end])
    expected = read_input(truncated_directory).log
    assert actual.metadata == expected.metadata
    assert actual_tables == [table.to_table() for table in (expected.events, expected.orders)]


def test_samples_fail_when_column_leaks_click_label(tmp_path):
    clicked = np.arange(400) % 4 == 0
    log = DISPLAYS.drop(columns="event_type").assign(click=clicked, screen=np.arange(400) % 3)
    write_input(tmp_path, [log.assign(watched=np.where(clicked, np.arange(400) + 1, None))])
    columns = "tables.user_app_behavior={numeric: [screen, watched]}"
    run = make_run(tmp_path / "out", columns, "features.segments_and_captions=false")
    with pytest.raises(
        UserError, match="'watched' of user_app_behavior alone predicts label_click"
    ):
        publish_samples(run, str(tmp_path))
    assert not (tmp_path / "out/samples").exists()


def test_strong_or_high_cardinality_feature_is_not_scored_as_leakage():
    rng = np.random.default_rng(0)
    labels = pd.Series(rng.integers(2, size=4000))
    assert score_single_feature(pd.Series(labels.index.astype(str)), labels, True) == 0.5
    assert 0.85 < score_single_feature(labels * 2 + rng.normal(size=4000), labels, True) < 0.95
    assert score_single_feature(labels.map({0: None, 1: "landing page"}), labels, True) == 1
