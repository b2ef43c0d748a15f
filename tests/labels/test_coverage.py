"""Labels are null in periods in which the input lacks their outcome."""

import pandas as pd
import pytest

from recsys_spark.config import Config
from tests.support.logs import to_samples
from tests.support.tables import make_displays, read_input, to_events, write_tables

pytestmark = pytest.mark.usefixtures("spark")

DISPLAYS = make_displays(4000, days=14)
DISPLAY_EVENTS, CLICK_EVENTS = to_events(DISPLAYS)
ORDERS = DISPLAYS[::5].rename(columns={"event_time": "order_time"}).assign(order_id=range(800))


def build_samples(directory, **tables):
    write_tables(directory, **tables)
    rows = to_samples(read_input(directory).log, Config()).to_table().to_pandas()
    return rows.assign(event_time=rows.event_time.dt.tz_localize(None)).sort_values("event_time")


@pytest.mark.parametrize(
    ("start", "end"), [("03-14", "03-18"), ("03-03", "03-05"), ("03-08", "03-09")]
)
def test_click_label_is_null_when_period_has_no_clicks(tmp_path, start, end):
    start, end = pd.Timestamp(f"2025-{start}"), pd.Timestamp(f"2025-{end}")
    clicks = CLICK_EVENTS[~CLICK_EVENTS.event_time.between(start, end)]
    rows = build_samples(tmp_path, user_app_behavior=pd.concat([DISPLAY_EVENTS, clicks]))
    margin = pd.Timedelta("3h")
    assert rows.label_click[rows.event_time.between(start, end)].isna().all()
    assert (
        rows.label_click[~rows.event_time.between(start - margin, end + margin)][:-20].notna().all()
    )
    assert rows.label_click.mean() == pytest.approx(0.2, abs=0.02)
    assert rows.groupby("split").label_click.count().min() > 400
    assert rows.ad_prior_ctr[-100:].mean() == pytest.approx(0.2, abs=0.02)


def test_order_label_is_null_before_first_order(tmp_path):
    orders = ORDERS[ORDERS.order_time >= "2025-03-07"]
    rows = build_samples(tmp_path, user_app_behavior=DISPLAYS, user_order=orders)
    assert rows.query("event_time < '2025-03-07'").label_order_24h.isna().all()
    assert (
        rows.query("'2025-03-07 01:00' < event_time < '2025-03-15'").label_order_24h.notna().all()
    )


def test_weekends_without_orders_are_not_outcome_gaps(tmp_path):
    orders = make_displays(6000, days=19, seed=1).rename(columns={"event_time": "order_time"})
    orders = orders[orders.order_time.dt.day_of_week < 5].assign(order_id=1)
    write_tables(tmp_path, user_app_behavior=make_displays(6000, days=19), user_order=orders)
    assert read_input(tmp_path).log.metadata.outcome_gaps == {}


def test_date_only_clicks_are_attributed_to_distinct_displays(tmp_path):
    displays = DISPLAYS.assign(event_time=DISPLAYS.event_time.dt.date)
    rows = build_samples(tmp_path, user_app_behavior=pd.concat(to_events(displays)))
    closed_window_displays = displays[displays.event_time < displays.event_time.max()]
    assert (len(rows), rows.label_click.sum()) == (4000, closed_window_displays.click.sum())
