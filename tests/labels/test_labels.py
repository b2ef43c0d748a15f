import pytest
from chispa import assert_df_equality

from recsys_spark.columns import CLICK, DISPLAY, MAX_TIMESTAMP, MINUTE
from recsys_spark.config import SplitSettings
from recsys_spark.labels.sessions import with_sessions
from recsys_spark.labels.split import Split, find_split
from tests.support.logs import T0, Rows, make_event, make_order, to_log, to_samples

DAY = 24 * 60


def assert_rows_equal(actual, expected_rows):
    expected = actual.sparkSession.createDataFrame(expected_rows, actual.schema)
    assert_df_equality(actual, expected, ignore_row_order=True)


def test_labels_equal_precomputed_values(spark):
    rows = Rows(
        [
            make_event(0, DISPLAY, "replaced"),
            make_event(5, DISPLAY, "replaced"),
            make_event(5, CLICK, "replaced"),
            make_event(10, DISPLAY, "on the edge"),
            make_event(40, CLICK, "on the edge"),
            make_event(20, DISPLAY, "late"),
            make_event(51, CLICK, "late"),
            make_event(2 * DAY, DISPLAY, "in the week"),
            make_event(10 * DAY - 10, DISPLAY, "still open"),
            make_event(10 * DAY, CLICK, "still open"),
        ],
        [
            make_order(10 + DAY, "o1"),
            make_order(8 * DAY, "o2"),
            make_order(1, "o3", user="another"),
        ],
    )
    samples = to_samples(to_log(rows), rows.config).to_dataframe()
    assert_rows_equal(
        samples.select(
            "ad_id", "label_click", "label_order_24h", "label_order_7d", "label_dwell_sec"
        ),
        [
            ("replaced", 0, 0, 1, 51 * 60.0),
            ("replaced", 1, 0, 1, 46 * 60.0),
            ("on the edge", 1, 1, 1, 41 * 60.0),
            ("late", 0, 1, 1, 31 * 60.0),
            ("in the week", 0, 0, 1, 0.0),
            ("still open", None, None, None, None),
        ],
    )


def test_new_session_starts_when_inactivity_exceeds_30_minutes(spark):
    log = to_log(Rows([make_event(minute, DISPLAY, "a") for minute in (0, 30, 30, 60.5, 70)]))
    sessions = log.map(lambda block: with_sessions(block).events).to_dataframe()
    assert_rows_equal(
        sessions.select("session_event_index", "session_elapsed_sec"),
        [(0, 0.0), (1, 1800.0), (1, 1800.0), (0, 0.0), (1, 570.0)],
    )


@pytest.mark.parametrize(
    ("minutes", "val_start", "test_start"),
    [
        (range(0, 2000, 100), 1400, 1700),
        ([0, 1, 2, 3, 4, 5, 6, 6, 7, 8], 7, 8),
        ([n / 60 for n in range(20)], 14 / 60, 17 / 60),
        ([0, 0, 0], None, None),
    ],
)
def test_split_by_count_keeps_equal_timestamps_in_one_split(spark, minutes, val_start, test_start):
    rows = Rows(
        [make_event(minute, DISPLAY, "a", f"u{index}") for index, minute in enumerate(minutes)]
    )
    starts = (
        MAX_TIMESTAMP if minute is None else T0 + round(minute * MINUTE)
        for minute in (val_start, test_start)
    )
    split = find_split(to_log(rows), SplitSettings())
    assert split == Split(*starts)
