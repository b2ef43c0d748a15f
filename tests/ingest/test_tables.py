"""Ingestion from files on disk to a cleaned log."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from recsys_spark.columns import ACTIVITY, CLICK, DISPLAY, MINUTE
from recsys_spark.errors import UserError
from recsys_spark.stages.profile import profile_input
from recsys_spark.steps.inputs.log import ingest_log
from tests.support.runs import make_run

pytestmark = pytest.mark.usefixtures("spark")

TEHRAN_10_AM_US = 1_741_588_200_000_000
LOG = pd.DataFrame(
    {
        "user_id": ["007", "007", "1234567890123456789"],
        "event_time": pd.to_datetime(["2025-03-10 10:00", "2025-03-10 10:01", "2025-03-10 10:02"]),
        "event_type": ["impression", "click", "search"],
        "ad_id": [6176.0, 6176.0, None],
    }
)
EXPECTED = [
    ("007", TEHRAN_10_AM_US, DISPLAY, "6176"),
    ("007", TEHRAN_10_AM_US + MINUTE, CLICK, "6176"),
    ("1234567890123456789", TEHRAN_10_AM_US + 2 * MINUTE, ACTIVITY, None),
]
HEADER = "user_id,event_time,event_type,ad_id\n"
DISPLAY_LINE = "u,2025-03-10 10:00,display,a\n"


def write_workbook(path):
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame({"About": ["An export"]}).to_excel(writer, sheet_name="Cover", index=False)
        LOG[:2].to_excel(writer, sheet_name="One", startrow=2)
        LOG[2:].assign(session_id="s").to_excel(writer, sheet_name="Two", index=False)
    path.with_name(f"~${path.name}").write_text("a lock file")


def write_irregular_csv(path):
    irregular_rows = LOG.assign(event_type=LOG.event_type.str.upper() + " ")
    irregular_rows = irregular_rows.rename(columns=lambda name: name.title().replace("_", " "))
    text = "Export, March\n\n" + irregular_rows.to_csv(sep=";") + ";;;;\n\n"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))


def write_csv_directory(path):
    path.mkdir()
    LOG[:1].to_csv(path / "1.csv", index=False, encoding="utf-8-sig")
    LOG[1:].iloc[:, ::-1].to_csv(path / "2.csv.gz", index=False)


def write_numbered_files(path):
    LOG[:1].to_csv(path, index=False)
    LOG[1:].to_csv(path.with_name("User App Behavior - part 2.csv"), index=False)


def write_parquet_parts_with_mixed_types(path):
    path.mkdir()
    LOG[:1].astype({"ad_id": int}).to_parquet(path / "1.parquet", coerce_timestamps="us")
    LOG[1:].to_parquet(path / "2.parquet")


def write_zoned_parquet_directory(path):
    zoned = LOG.assign(event_time=LOG.event_time.dt.tz_localize("Asia/Tehran"))
    zoned.to_parquet(path, partition_cols=["user_id"])


WRITERS = {
    "user_app_behavior.xlsx": write_workbook,
    "User App Behavior.CSV": write_irregular_csv,
    "user_app_behavior": write_csv_directory,
    "user_app_behavior.tsv": lambda path: LOG.to_csv(path, sep="\t", index=False),
    "user_app_behavior.jsonl.gz": lambda path: LOG.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "user_app_behavior.parquet": LOG.to_parquet,
    "user_app_behavior.csv": write_numbered_files,
    "user_app_behavior.parts": write_parquet_parts_with_mixed_types,
    "user_app_behavior.d": write_zoned_parquet_directory,
}


def to_tuples(table, *names):
    return [tuple(row.values()) for row in table.select(names).to_pylist()]


def get_sorted_events(ingested):
    return sorted(to_tuples(ingested.log.events.to_table(), "user_id", "ts", "kind", "ad_id"))


@pytest.fixture(autouse=True)
def restore_session_timezone(spark):
    yield
    spark.conf.set("spark.sql.session.timeZone", "UTC")


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_produces_same_log(tmp_path, name):
    directory = tmp_path / "my data [1]"
    directory.mkdir()
    WRITERS[name](directory / name)
    run = make_run(tmp_path / "out", "timezone=Asia/Tehran")
    assert get_sorted_events(ingest_log(run, str(directory))) == EXPECTED


def test_direct_parquet_read_equals_spark_read(spark, tmp_path):
    rows = pd.concat([LOG, LOG[:1], LOG[:1], LOG[:0].reindex([0])], ignore_index=True)
    rows = rows.assign(
        ad_id=pd.array([7, 7, None, 7, 7, None]), Position=[1, np.nan, 2, 1, 1, None]
    )
    rows = rows.assign(note=[*"abcad", " "], event_type=rows.event_type.astype("category"))
    rows.to_parquet(
        tmp_path / "user_app_behavior.parquet", row_group_size=2, coerce_timestamps="ms"
    )
    spark.read.parquet(str(tmp_path / "user_app_behavior.parquet")).createOrReplaceTempView("same")
    direct, through_spark = (
        ingest_log(make_run(tmp_path / "out", *settings), str(tmp_path)).tables["user_app_behavior"]
        for settings in ([], ["tables.user_app_behavior.table=same"])
    )
    assert direct.parsed.chunks and not through_spark.parsed.chunks
    for table in (direct, through_spark):
        assert (table.cleaned.read, table.cleaned.duplicates, table.cleaned.rejected) == (5, 1, {})
    assert direct.cleaned.rows.to_table() == through_spark.cleaned.rows.to_table()


def test_unused_columns_may_have_any_name_and_type(tmp_path):
    unusual_columns = {"شهر": "تهران", "2024": b"\xff\xfe", "agent": [{"user-agent": "x"}] * 4}
    unusual_columns |= {"tags": [["a"]] * 4, "reasons": [["b"]] * 4}
    rows = pd.concat([LOG, LOG[:1].assign(user_id=None)]).assign(**unusual_columns)
    rows.to_parquet(tmp_path / "user_app_behavior.parquet")
    actual = profile_input(make_run(tmp_path / "out", "max_rejected_share=0.3"), str(tmp_path))
    columns = actual["tables"]["user_app_behavior"]["columns"]
    assert [columns[name]["distinct"] for name in unusual_columns] == [1] * len(unusual_columns)
    assert list(pd.read_parquet(tmp_path / "out/rejected/user_app_behavior")["شهر"]) == ["تهران"]


def test_catalog_table_is_read_with_column_mapping(spark, tmp_path):
    renamed = LOG.astype({"event_time": str}).set_axis(["uid", "at", "what", "item"], axis=1)
    spark.createDataFrame(renamed.replace("click", "Tap")).createOrReplaceTempView("app_events")
    run = make_run(
        tmp_path,
        "timezone=Asia/Tehran",
        "events.click=[tap]",
        "tables.user_app_behavior.table=app_events",
        "tables.user_app_behavior.columns={user_id: uid, event_time: at, event_type: what}",
        "tables.user_app_behavior.columns.ad_id=item",
    )
    assert get_sorted_events(ingest_log(run, str(tmp_path))) == EXPECTED


def test_profile_counts_dropped_and_unmatched_rows(tmp_path):
    rows = [
        "u,2025-03-10 10:00,display,a,ios",
        "u,2025-03-10 10:00,display,a,ios",
        "u,2025-03-10 10:00,display,a,android",
        "u,2025-03-10 10:05,click,a",
        "u,2025-03-10 10:31,click,a,",
        "v,2025-03-11 10:00,display,stranger,ios",
        "v,yesterday,display,a,ios",
        "v,1970-01-01 00:00,display,a,ios",
        "v,2025-03-10 10:00,click,,ios",
        "v,2025-03-10 10:00,display,a,ios,surplus",
    ]
    text = "\n".join(["user_id,event_time,event_type,ad_id,os", *rows])
    (tmp_path / "user_app_behavior.csv.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "ads.csv").write_text('ad_id,caption\na,"two\nlines, ""quoted"""\n')
    (tmp_path / "user_order.csv").write_text(
        "order_id,user_id,order_time\n" + "o,u,2025-03-10\n" * 2
    )
    profile_input(make_run(tmp_path / "out", "max_rejected_share=0.4"), str(tmp_path))

    actual = json.loads((tmp_path / "out/profile.json").read_text())
    log_profile = actual["tables"]["user_app_behavior"]
    assert (log_profile["rows"], log_profile["duplicates"], log_profile["kept"]) == (10, 1, 5)
    assert log_profile["columns"]["os"] == {
        "type": "unused",
        "stored_as": "string",
        "nulls": 2,
        "distinct": 2,
    }
    assert log_profile["columns"]["event_time"]["type"] == "time"
    assert (actual["displays"], actual["clicks"], actual["orphan_clicks"]) == (3, 2, 1)
    assert actual["unknown_ads"] == {"ads": 1, "displays": 1}
    assert actual["span"]["days"] == 1
    assert actual["hottest"]["users_by_events"][0] == {"user_id": "u", "count": 4, "share": 0.8}
    assert actual["tables"]["ads"]["kept"] == 1
    assert actual["tables"]["user_order"]["kept"] == 2, "lines without product_id are all kept"
    rejected = pd.read_parquet(tmp_path / "out/rejected/user_app_behavior")
    assert rejected.rejected_because.nunique() == 4
    assert "yesterday" in set(rejected.event_time)


def test_flag_log_accepts_event_types_null_values_and_empty_tables(tmp_path):
    text = (
        "user_id,event_time,event_type,ad_id,clicked,ordered,session_id\n"
        "u,2025-03-10 10:00,impression,a,1,1,s\n"
        "u,2025-03-10 10:01,impression,a,0,,\\N\n"
    )
    (tmp_path / "user_app_behavior.csv").write_text(text)
    (tmp_path / "ads.csv").write_text("ad_id,caption\n")
    (tmp_path / "user_order.jsonl").write_text("")
    log = ingest_log(make_run(tmp_path / "out"), str(tmp_path)).log
    assert to_tuples(log.events.to_table(), "click", "order", "session_id") == [
        (1, 1, "s"),
        (0, 0, None),
    ]
    assert (log.ads, log.orders) == (None, None)


def test_numeric_cells_decimal_commas_and_non_numeric_budgets_are_accepted(tmp_path):
    (tmp_path / "user_app_behavior.csv").write_text(HEADER + DISPLAY_LINE)
    (tmp_path / "ads.csv").write_text("ad_id,product_id,budget\na,p,unlimited\nb,q,$5\n")
    products = pd.DataFrame({"product_id": ["p", "q"], "price": [1.234, "1,500"]})
    products.to_excel(tmp_path / "product.xlsx")
    log = ingest_log(make_run(tmp_path / "out", "tables.product.decimal=,"), str(tmp_path)).log
    assert dict(to_tuples(log.ads, "ad_id", "product_price")) == {"a": 1.234, "b": 1.5}


def test_outcome_flags_are_recognised(tmp_path):
    text = "user_id,event_time,ad_id,is_click,dwell\nu,2025-03-10 10:00,a,true,1500\n"
    (tmp_path / "user_app_behavior.csv").write_text(text)
    log = ingest_log(make_run(tmp_path / "out", "events.dwell_unit=ms"), str(tmp_path)).log
    assert to_tuples(log.events.to_table(), "kind", "click", "dwell") == [(DISPLAY, 1, 1.5)]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no user_app_behavior file"),
        ({"csv": ""}, "is empty"),
        ({"csv": HEADER}, "has no usable rows"),
        ({"csv": HEADER + DISPLAY_LINE, "tsv": HEADER}, "for one table"),
        ({"csv": "uid,event_time,event_type,ad_id\n"}, "columns.user_id=COLUMN"),
        ({"csv": HEADER + DISPLAY_LINE.replace("display", "show")}, "Its event words are: show"),
        (
            {"csv": HEADER + DISPLAY_LINE + "u,soon,click,a\n"},
            '1 of 2 rows.*\n.*"event_time":"soon"',
        ),
        ({"csv": (HEADER + DISPLAY_LINE).encode("utf-16")}, "is not UTF-8"),
        ({"xlsx": "not a workbook"}, "not a readable workbook"),
        ({"parquet": "not parquet"}, "Cannot read .*user_app_behavior.parquet"),
        (
            {"csv": HEADER + DISPLAY_LINE, "ads.csv": "ad_id,bid\na,1\na,2\n"},
            "ad_id 'a' in rows that differ",
        ),
    ],
)
def test_invalid_input_error_includes_cause(tmp_path, files, message):
    for name, content in files.items():
        path = tmp_path / (name if "." in name else f"user_app_behavior.{name}")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        ingest_log(make_run(tmp_path / "out"), str(tmp_path))


@pytest.mark.parametrize("corrupt_range", [slice(-4, None), slice(4, 60)], ids=["footer", "page"])
def test_read_error_names_corrupt_parquet_file(tmp_path, corrupt_range):
    (directory := tmp_path / "user_app_behavior").mkdir()
    for name in ("good", "bad"):
        LOG.astype({"ad_id": "string"}).to_parquet(directory / name, coerce_timestamps="us")
    content = np.fromfile(directory / "bad", np.uint8)
    content[corrupt_range] = 255
    content.tofile(directory / "bad")
    with pytest.raises(UserError, match=r"Cannot read .*user_app_behavior: .*bad: \w"):
        ingest_log(make_run(tmp_path / "out"), str(tmp_path))


def test_spreadsheet_export_with_totals_row_and_irregular_values_is_parsed(tmp_path):
    log = HEADER + "u,45726.75,Display.,a\nu,45726.76,ｃｌｉｃｋ,a\n"
    (tmp_path / "user_app_behavior.csv").write_text(log)
    (tmp_path / "ads.csv").write_text("ad_id,product_id\na,p\nTotal,oil\n")
    sheet = 'product_id,price,category\r\np,1 200,"two\nlines"\r\noil,5,fuel\nTotal,1205,\r\n'
    (tmp_path / "product.csv").write_bytes(sheet.encode())
    run = make_run(tmp_path / "out", "tables.user_app_behavior.time_format=excel_serial")
    ingested = ingest_log(run, str(tmp_path))
    assert get_sorted_events(ingested)[0] == ("u", 1_741_629_600_000_000, DISPLAY, "a")
    assert ingested.log.metadata.clicks == 1
    actual = to_tuples(
        ingested.tables["product"].cleaned.rows.to_table(), "product_id", "price", "category"
    )
    assert sorted(actual) == [("oil", 5, "fuel"), ("p", 1200, "two\nlines")]
    assert len(ingested.log.ads) == 2
