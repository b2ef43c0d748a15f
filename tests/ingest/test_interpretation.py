"""Times, numbers, ids and headers are parsed with the meaning that the user intends."""

import pandas as pd
import pytest

from recsys_spark.columns import DAY
from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.values import parse_number
from recsys_spark.steps.inputs.input_files import read_user_vectors
from tests.support.runs import make_run
from tests.support.tables import (
    LOG,
    make_displays,
    read_events,
    read_input,
    to_micros,
    write_tables,
)

pytestmark = pytest.mark.usefixtures("spark")

DISPLAYS = make_displays(100)
ORDERS = DISPLAYS[:60].rename(columns={"event_time": "order_time"}).assign(order_id=range(60))
ORDERS = ORDERS[["order_id", "user_id", "order_time"]]


@pytest.fixture(autouse=True)
def restore_session_timezone(spark):
    yield
    spark.conf.set("spark.sql.session.timeZone", "UTC")


@pytest.mark.parametrize("unit", ["us", "ns"])
def test_naive_and_utc_parquet_files_keep_their_own_zones(tmp_path, unit):
    (tmp_path / LOG).mkdir()
    rows = DISPLAYS.assign(event_time=DISPLAYS.event_time.dt.as_unit(unit))
    zoned_times = rows.event_time.dt.tz_localize("Asia/Tokyo").dt.tz_convert("UTC")
    rows[:50].to_parquet(tmp_path / LOG / "1.parquet")
    rows.assign(event_time=zoned_times)[50:].to_parquet(tmp_path / LOG / "2.parquet")
    actual = sorted(read_events(tmp_path, "timezone=Asia/Tokyo").ts)
    assert actual == [to_micros(time, "Asia/Tokyo") for time in rows.event_time]


def test_timezone_is_required_when_naive_and_offset_times_are_mixed(tmp_path):
    log = DISPLAYS.assign(event_time=DISPLAYS.event_time.astype(str) + "-05:00")
    write_tables(tmp_path, user_app_behavior=log, user_order=ORDERS)
    with pytest.raises(UserError, match=r"(?s)user_order.csv has times without a zone.*timezone="):
        read_input(tmp_path)
    log = read_input(tmp_path, "timezone=America/Bogota").log
    assert set(log.orders.to_table()["ts"]) <= set(log.events.to_table()["ts"])


def test_date_only_order_is_moved_to_end_of_day(tmp_path):
    orders = ORDERS.assign(order_time=ORDERS.order_time.dt.date)
    write_tables(tmp_path, user_app_behavior=DISPLAYS, user_order=orders)
    times = read_input(tmp_path, "timezone=Asia/Tokyo").log.orders.to_table()["ts"].to_pylist()
    assert min(times) == to_micros("2025-03-03", "Asia/Tokyo") + DAY - 1


def test_flight_and_money_columns_are_bound_by_header_aliases(tmp_path):
    ads = {
        "Ad ID": ["a0", "a1"],
        "Start Date": ["2025-03-01", ""],
        "End Date": ["2025-03-30", "2025-03-30 00:00"],
        "Daily Budget (USD)": ["12.500", "unlimited"],
        "Amount Spent": [3, 4],
    }
    write_tables(tmp_path, user_app_behavior=DISPLAYS, ads=ads)
    actual = read_input(tmp_path, "timezone=Europe/Berlin").log.ads.to_pydict()
    # That day has 23 hours in Berlin.
    assert actual["end_time"] == [to_micros("2025-03-31", "Europe/Berlin")] * 2
    assert actual["start_time"] == [to_micros("2025-03-01", "Europe/Berlin"), None]
    assert (actual["daily_budget"], actual["spent"]) == (["12.5e0", "unlimited"], ["3", "4"])


@pytest.mark.parametrize(("header", "day"), [("end_date", 21), ("end_time", 20)])
def test_parquet_midnight_is_date_only_when_header_contains_date(tmp_path, header, day):
    write_tables(tmp_path, user_app_behavior=DISPLAYS)
    ads = pd.DataFrame({"ad_id": ["a0"], header: pd.to_datetime(["2025-03-20"])})
    ads.to_parquet(tmp_path / "ads.parquet")
    assert read_input(tmp_path).log.ads["end_time"].to_pylist() == [to_micros(f"2025-03-{day}")]


def test_column_that_resembles_the_end_time_must_be_mapped(tmp_path):
    ads = {"ad_id": ["a0"], "Valid To": ["2025-03-20"], "end_card": ["x.png"], "cold_start": [1]}
    write_tables(tmp_path, user_app_behavior=DISPLAYS, ads=ads)
    with pytest.raises(UserError, match=r"tables\.ads\.columns\.end_time=valid_to"):
        read_input(tmp_path)
    assert len(read_input(tmp_path, "tables.ads.columns.end_time=null").log.ads) == 1


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_money_values_are_preserved_when_decimal_is_comma(tmp_path, suffix):
    write_tables(tmp_path, user_app_behavior=DISPLAYS)
    ads = pd.DataFrame({"ad_id": ["a0", "a1"], "bid": [1.234, 0.5], "budget": ["1.234", "12.000"]})
    getattr(ads, "to_excel" if suffix == "xlsx" else "to_parquet")(tmp_path / f"ads.{suffix}")
    actual = read_input(tmp_path, "tables.ads.decimal=,").log.ads
    for decimal in (None, ",", "."):
        bids, budgets = (
            parse_number(actual[name].combine_chunks(), decimal).to_pylist()
            for name in ("bid", "budget")
        )
        assert (bids, budgets) == ([1.234, 0.5], [1234, 12_000])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('user_id,x,y\nu,"12,000",0.5\n', [12_000, 0.5]),
        ("user_id;x;y\nu;12.000;0,5\n", [12_000, 0.5]),
        ("user_id;x;y\nu;12,000;1,5e-1\n", [12, 0.15]),
        ('user_id,x,y\nu,"12,000",5\n', None),
    ],
)
def test_user_vectors_accept_only_unambiguous_thousands_separators(tmp_path, text, expected):
    (tmp_path / "users.csv").write_text(text)
    run, path = make_run(tmp_path / "out"), str(tmp_path / "users.csv")
    if expected:
        assert read_user_vectors(run, path).head().vector == expected
    else:
        with pytest.raises(UserError, match="without thousands separators"):
            read_user_vectors(run, path)


@pytest.mark.parametrize(
    ("marker", "settings"), [("NULL", []), ("0000beef", [f"tables.{LOG}.null_values=[0000beef]"])]
)
def test_displays_without_a_user_are_anonymous(tmp_path, marker, settings):
    log = DISPLAYS.assign(user_id=DISPLAYS.user_id.where(DISPLAYS.index % 3 == 0, marker))
    write_tables(tmp_path, user_app_behavior=log)
    actual = read_input(tmp_path, *settings).log
    events = actual.events.to_table().to_pandas()
    assert events.user_id.str.startswith("(anonymous)").sum() == 66
    assert events.user_id.nunique() == 66 + log.user_id.nunique() - 1
    identified_user_ids = {
        *ids.to_pylist() for ids in actual.map(lambda block: block.user_ids).collect()
    }
    assert identified_user_ids == set(log.user_id) - {marker}


def test_ingest_fails_when_user_id_is_placeholder(tmp_path):
    log = make_displays(900, user_count=200)
    log.loc[log.index % 5 > 0, "user_id"] = "0000beef"
    write_tables(tmp_path, user_app_behavior=log)
    with pytest.raises(UserError, match=r"(?s)'0000beef' has 80% of the events.*null_values"):
        read_input(tmp_path)
    assert len(read_events(tmp_path, "max_user_share=1")) == 900


def test_ingest_fails_on_common_placeholder_user_and_order_ids(tmp_path):
    log = DISPLAYS.assign(user_id=DISPLAYS.user_id.mask(DISPLAYS.index % 5 == 0, "Unknown"))
    write_tables(tmp_path, user_app_behavior=log, user_order=ORDERS.assign(order_id=0))
    with pytest.raises(UserError, match="'Unknown' has 20% of the events"):
        read_input(tmp_path)
    with pytest.raises(UserError, match="users have the order id '0'"):
        read_input(tmp_path, f"tables.{LOG}.null_values=[Unknown]")


def test_numeric_null_value_applies_to_the_user_id_only(tmp_path):
    log = DISPLAYS.assign(user_id=DISPLAYS.index % 2, ad_id=0, tab=0)
    write_tables(tmp_path, user_app_behavior=log)
    events = read_events(tmp_path, f"tables.{LOG}={{null_values: [0], numeric: [tab]}}")
    assert events.user_id.str.startswith("(anonymous)").sum() == 50
    assert (set(events.ad_id), set(events.context_tab)) == ({"0"}, {0})


def test_row_is_rejected_when_order_id_is_null_marker(tmp_path):
    orders = ORDERS.assign(order_id=["o"] * 10 + ["NA"] * 50)
    write_tables(tmp_path, user_app_behavior=DISPLAYS, user_order=orders)
    with pytest.raises(UserError, match=r"(?s)50 of 60 rows.*order_id is empty or a null marker"):
        read_input(tmp_path)


def test_id_maps_to_struct_field_but_not_to_struct_or_array(tmp_path):
    log = DISPLAYS.assign(Properties=[{"ad": {"Id": ad_id}} for ad_id in DISPLAYS.ad_id])
    log.assign(tags=[["a"]] * 100).drop(columns="ad_id").to_parquet(tmp_path / f"{LOG}.parquet")
    with pytest.raises(UserError, match=r"is a struct.*properties\.ad"):
        read_input(tmp_path, f"tables.{LOG}.columns.ad_id=Properties")
    with pytest.raises(UserError, match="has the type array"):
        read_input(tmp_path, f"tables.{LOG}.columns.ad_id=tags")
    actual = read_events(tmp_path, f"tables.{LOG}.columns.ad_id=Properties.ad.Id")
    assert set(actual.ad_id) == set(DISPLAYS.ad_id)


def test_rows_are_duplicates_when_only_letter_case_differs(tmp_path):
    ads = {"ad_id": ["a0", "a0", "a1"], "advertiser": ["redfern", "RedFern", "other"]}
    write_tables(tmp_path, user_app_behavior=DISPLAYS, ads=ads)
    assert len(read_input(tmp_path, "tables.ads.categorical=[advertiser]").log.ads) == 2
    write_tables(tmp_path, ads=ads | {"ad_id": ["a0", "a1", "a1"]})
    with pytest.raises(UserError, match=r"'a1' in rows that differ in ad_attr_advertiser: .*other"):
        read_input(tmp_path, "tables.ads.categorical=[advertiser]")
