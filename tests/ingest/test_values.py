from datetime import UTC, datetime

import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.casts import NAIVE_TIME, OFFSET_TIME, as_text
from recsys_spark.ingest.parsing.times import classify_time, detect_date_order, parse_time
from recsys_spark.ingest.parsing.values import parse_flag, parse_id, parse_number, without_blanks

TIMESTAMP_US = int(datetime(2021, 3, 14, 12, 30, tzinfo=UTC).timestamp()) * 10**6
MIDNIGHT_US = TIMESTAMP_US - 45_000 * 10**6


def assert_spark_parses(spark, parse, expected, dtype="string", **options):
    rows = spark.createDataFrame([(value,) for value in expected], f"cell {dtype}")
    for is_ansi in (False, True):  # True is last, which restores Spark's default
        spark.conf.set("spark.sql.ansi.enabled", is_ansi)
        actual = rows.select("cell", parse(F.col("cell"), dtype, **options)).collect()
        assert dict(actual) == expected


def assert_arrow_parses(parse, expected, **options):
    actual = parse(without_blanks(pa.array(expected), True), **options)
    assert dict(zip(expected, actual.to_pylist(), strict=True)) == expected


def test_ids_are_unchanged_except_for_trailing_point_zero(spark):
    unchanged_ids = [
        "007",
        "1e5",
        "1.10",
        "null",
        "9223372036854775807",
        "123e4567-e89b-12d3-a456-4266",
    ]
    assert_arrow_parses(
        parse_id,
        {id_: id_ for id_ in unchanged_ids} | {"6176.0": "6176", " a ": "a", "1.2E+18": None},
    )
    assert_spark_parses(
        spark, as_text, {6176.0: "6176", 123456789012.0: "123456789012", 1.2e18: "1.2E18"}, "double"
    )
    assert_arrow_parses(parse_id, {"1.2E18": None, "caf\ufffd": None})


def test_parse_number_handles_decimal_and_thousands_separators():
    unambiguous = {
        "1.5": 1.5,
        "1,5": 1.5,
        "0,125": 0.125,
        "1.234,5": 1234.5,
        "1,234.5": 1234.5,
        "-2e3": -2000,
        "+.5": 0.5,
        "1 200": 1200,
        "1.200.300": None,
    }
    assert_arrow_parses(
        parse_number, unambiguous | {"1,500": None, "x": None, "inf": None}, decimal=None
    )
    assert_arrow_parses(parse_number, {"1,500": 1500, "1,5": None}, decimal=".")
    assert_arrow_parses(parse_number, {"1,500": 1.5, "1.500": 1500, "1.5": None}, decimal=",")


def test_parse_flag_accepts_only_boolean_values():
    assert_arrow_parses(
        parse_flag, {"1": 1, "0.0": 0, "TRUE": 1, " no": 0, "2": None, "maybe": None}
    )


def test_parse_time_accepts_supported_formats(spark):
    equivalent_texts = [
        "2021-03-14 12:30:00",
        "2021-03-14T12:30:00.000Z",
        "2021-03-14T16:00:00+03:30",
        "2021/3/14 12:30",
        "2021/03/14 16:00:00+03:30",
        "20210314123000",
        "14 Mar 2021 12:30",
        "14.03.2021 12:30:00",
        "14/03/2021 12:30 PM",
        *(str(TIMESTAMP_US * 1000 // unit) for unit in (1, 10**3, 10**6, 10**9)),
    ]
    unparsable_texts = ["12:30", "2021", "2021-02-30", "44269.52", "soon"]
    expected = (
        dict.fromkeys(equivalent_texts, TIMESTAMP_US)
        | dict.fromkeys(unparsable_texts)
        | {"20210314": MIDNIGHT_US}
    )
    assert_spark_parses(spark, parse_time, expected, time_format="day_first")
    assert_spark_parses(
        spark, parse_time, {"3-14-2021 12:30": TIMESTAMP_US}, time_format="month_first"
    )
    assert_spark_parses(
        spark, parse_time, {"14/03/21 12h30": TIMESTAMP_US}, time_format="dd/MM/yy HH'h'mm"
    )
    assert_spark_parses(
        spark,
        parse_time,
        {TIMESTAMP_US // 1000 + 7: TIMESTAMP_US + 7000},
        "bigint",
        time_format=None,
    )


@pytest.mark.parametrize("time_format", [None, "epoch_s", "epoch_ms", "excel_serial", "yyyyMMdd"])
def test_overflowing_and_malformed_times_are_null(spark, time_format):
    texts = ["", "x", "NaN", "Infinity", "1e300", "-1e19", "9" * 30, "2021-13-45", "99/99/9999"]
    assert_spark_parses(spark, parse_time, dict.fromkeys(texts), time_format=time_format)
    numbers = [1e300, -1e19, float("inf")]
    assert_spark_parses(
        spark, parse_time, dict.fromkeys(numbers), "double", time_format=time_format
    )


def test_extreme_values_become_text(spark):
    assert_spark_parses(spark, as_text, {1e300: "1.0E300", float("inf"): "Infinity"}, "double")
    assert_spark_parses(spark, as_text, {b"caf\xe9": "caf\ufffd", b"ok": "ok"}, "binary")


def test_date_order_is_detected_only_when_unambiguous(spark):
    def detect_order(*dates):
        return detect_date_order(spark.createDataFrame(zip(dates), "t string"), ["t"], "f", "key")

    assert detect_order("03/04/2021", "03/14/2021") == "month_first"
    assert detect_order("2021-03-04") is None
    with pytest.raises(UserError, match="'03/04/2021' could start with the day or the month"):
        detect_order("03/04/2021", "04/04/2021")


@pytest.mark.parametrize(
    ("timezone", "text", "expected"),
    [
        ("Europe/London", "2021-03-14 13:30:00 BST", TIMESTAMP_US),
        ("Asia/Shanghai", "2021/03/14 20:30:00 CST", TIMESTAMP_US),
        ("America/Chicago", "2021-03-14 07:30:00 CDT", TIMESTAMP_US),
        ("UTC", "2021-03-14 13:30:00 CET", TIMESTAMP_US),
        ("UTC", "2021-03-14 12:30:00 GMT", TIMESTAMP_US),
        ("UTC", "2021-03-14 13:30:00 BST", None),
    ],
)
def test_zone_abbreviation_is_resolved_with_timezone_setting(spark, timezone, text, expected):
    for time_format in (None, "yyyy-MM-dd HH:mm:ss z"):
        text = text.replace("/", "-") if time_format else text
        assert_spark_parses(
            spark, parse_time, {text: expected}, time_format=time_format, timezone=timezone
        )


def test_times_are_classified_by_their_zone(spark):
    naive = ["2021-03-14", "2021-03-14 12:30:00.5", "14/03/2021 12:30 PM", "20210314123000"]
    offsets = ["2021-03-14T12:30:00-05:00", "2021-03-14 12:30:00+0030", "2021-03-14 12:30:00 CET"]
    absolute = ["2021-03-14T12:30:00Z", "2021-03-14 12:30:00+00", "2021-03-14 12:30:00 UTC"]
    expected = dict.fromkeys(naive, NAIVE_TIME) | dict.fromkeys(offsets, OFFSET_TIME)
    expected |= dict.fromkeys([*absolute, "1615725000", "1615725000000"], 0)
    assert_spark_parses(spark, classify_time, expected, time_format=None)
