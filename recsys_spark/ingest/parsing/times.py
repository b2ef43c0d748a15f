"""Parses times to microseconds since the epoch. Naive times use the Spark session time zone."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recsys_spark.columns import FLOAT_INTEGER_PATTERN, SECOND
from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.casts import (
    NAIVE_TIME,
    OFFSET_TIME,
    as_text,
    is_numeric,
    trim_padding,
)
from recsys_spark.spark.dataframes import to_naive_timestamp

EPOCH_UNITS = {"epoch_s": 1_000_000, "epoch_ms": 1000, "epoch_us": 1}
UNIX_EPOCH_EXCEL_SERIAL, MAX_EXCEL_DAYS = 25_569, 3_000_000
DATE_ORDERS = {"day_first": "d/M/yyyy", "month_first": "M/d/yyyy"}
YEAR_FIRST = r"^(\d{4})[/.](\d{1,2})[/.](\d{1,2})"
YEAR_LAST = r"^\s*(\d{1,2})[/.-](\d{1,2})[/.-](\d{4})"
MONTH_NAME_PATTERNS = ("d MMM yyyy", "d MMMM yyyy", "d-MMM-yyyy", "MMM d, yyyy", "MMMM d, yyyy")
TIME_OF_DAY_PATTERNS = ("[[,] H:mm[:ss[.SSSSSS]]]", "[,] h:mm[:ss] a")
SAMPLE_ROW_COUNT = 1000
ZONE_SUFFIX = r":\d\d(?:[.,]\d+)?+\s*+(?:[AaPp][Mm])?+\s*+"
ZONED_TIME = ZONE_SUFFIX + r"[-+A-Z]"
UTC_TIME = ZONE_SUFFIX + r"(?=[-+A-Z])(?:Z|UTC?|GMT)?(?:[-+]00?:?(?:00)?)?$"
ABBREVIATION = r"(?<![A-Za-z/_])(?!GMT|OCT|SEPT|SAT)[A-Z]{2,4}[TK](?![A-Za-z/])"
# Abbreviations that have one meaning worldwide. BST, CST, IST and PST each have several.
UNAMBIGUOUS_OFFSETS = {
    **{"EST": "-05:00", "EDT": "-04:00", "MDT": "-06:00", "PDT": "-07:00", "WET": "+00:00"},
    **{"WEST": "+01:00", "CET": "+01:00", "CEST": "+02:00", "EET": "+02:00", "EEST": "+03:00"},
    **{"MSK": "+03:00", "HKT": "+08:00", "SGT": "+08:00", "JST": "+09:00", "KST": "+09:00"},
    **{"AEST": "+10:00", "AEDT": "+11:00", "NZST": "+12:00", "NZDT": "+13:00"},
}


def detect_date_order(
    rows: DataFrame, columns: list[str], source_name: str, setting: str
) -> str | None:
    """Return "day_first" or "month_first" for year-last dates, or None if the sample has none."""
    if not columns:
        return None
    texts = rows.select(F.explode(F.array(*map(F.col, columns))).alias("text"))
    is_year_last = F.col("text").rlike(YEAR_LAST)
    example = texts.where("text != ''").limit(SAMPLE_ROW_COUNT).where(is_year_last).head()
    if example is None:
        return None
    max_first_part, max_second_part = (
        texts.where(is_year_last)
        .select(
            *(F.max(F.regexp_extract("text", YEAR_LAST, part).try_cast("int")) for part in (1, 2))
        )
        .collect()[0]
    )
    if (max_first_part > 12) == (max_second_part > 12):
        raise UserError(
            f"{source_name}: dates such as '{example.text}' could start with the day or the month. "
            f"Specify the order with --set {setting}=day_first or month_first."
        )
    return "day_first" if max_first_part > 12 else "month_first"


def parse_time(
    column: Column, dtype: str, time_format: str | None, timezone: str = "UTC"
) -> Column:
    if dtype.startswith(("timestamp", "date")):
        return F.unix_micros(column.try_cast("timestamp"))
    if time_format in EPOCH_UNITS:
        return _scale_to_micros(_to_decimal(column), EPOCH_UNITS[time_format])
    if time_format == "excel_serial":
        days = column.try_cast("double")
        days = F.when(F.abs(days) < MAX_EXCEL_DAYS, days)
        seconds = F.round((days - UNIX_EPOCH_EXCEL_SERIAL) * 86_400).cast("long")
        return F.unix_micros(to_naive_timestamp(seconds * SECOND).cast("timestamp"))
    if time_format and time_format not in DATE_ORDERS:
        text = F.regexp_replace(trim_padding(as_text(column, dtype)), FLOAT_INTEGER_PATTERN, "$1")
        if "z" in _get_pattern_letters(time_format):
            text = _replace_abbreviation(text, timezone)
        return _parse_with_patterns(text, [time_format])
    if is_numeric(dtype):
        return _parse_numeric_time(column)

    text = trim_padding(column)
    # Spark's cast is the fast path. It needs the `is_iso` guard, because it also parses '12:30' as
    # a time on the current date.
    is_iso = (F.locate("-", text) == 5) & (F.length(text) >= 8)
    dashed = F.regexp_replace(text, YEAR_FIRST, "$1-$2-$3")
    # Spark resolves zone abbreviations as the JVM does, where BST is Bangladesh Standard Time.
    has_abbreviation = F.right(text, F.lit(1)).isin("T", "K") & text.rlike(r"^\d{4}\D")
    with_offset = _replace_abbreviation(dashed, timezone)
    parsed = F.when(has_abbreviation, F.unix_micros(with_offset.try_cast("timestamp")))
    parsed = parsed.when(is_iso, F.unix_micros(text.try_cast("timestamp")))
    parsed = parsed.when(text.try_cast("double").isNotNull(), _parse_numeric_time(text))
    parsed = parsed.when(text.rlike(YEAR_FIRST), F.unix_micros(dashed.try_cast("timestamp")))
    date_patterns = [*MONTH_NAME_PATTERNS, *([DATE_ORDERS[time_format]] if time_format else [])]
    slashed = F.regexp_replace(text, r"^(\d+)[.-](\d+)[.-](\d+)", "$1/$2/$3")
    return parsed.otherwise(
        _parse_with_patterns(
            slashed,
            [
                date_pattern + time_pattern
                for date_pattern in date_patterns
                for time_pattern in TIME_OF_DAY_PATTERNS
            ],
        )
    )


def parse_end_time(
    column: Column, dtype: str, time_format: str | None, timezone: str, is_date_column: bool
) -> Column:
    """Parse like `parse_time`, but map a date without a time of day to the following midnight.

    If `is_date_column`, midnight also counts as a date, since typed formats store dates that way.
    """
    time = parse_time(column, dtype, time_format, timezone)
    date = F.timestamp_micros(time).cast("date")
    if is_date_column:
        is_date = F.unix_micros(date.cast("timestamp")) == time
    elif dtype.startswith("timestamp") or time_format in EPOCH_UNITS:
        return time
    elif time_format == "excel_serial" and dtype != "date":
        is_date = column.try_cast("double") % 1 == 0
    elif time_format and time_format not in DATE_ORDERS and dtype != "date":
        is_date = F.lit(not set("HhKk") & _get_pattern_letters(time_format))
    else:
        is_date = ~as_text(column, dtype).rlike(r":|\d{9}|\d[T ]\d\d?\s*$")
    next_day = F.date_add(date, 1).cast("timestamp")
    return F.when(is_date, F.unix_micros(next_day)).otherwise(time)


def classify_time(column: Column, dtype: str, time_format: str | None) -> Column:
    """Return NAIVE_TIME, OFFSET_TIME, or 0 for an epoch value or a time in UTC."""
    if dtype == "timestamp" or time_format in EPOCH_UNITS:
        return F.lit(0)
    if dtype in ("timestamp_ntz", "date") or time_format == "excel_serial":
        return F.lit(NAIVE_TIME)
    text = trim_padding(as_text(column, dtype))
    # Twelve or fourteen digits that start with 19 or 20 are a date and a time of day.
    is_epoch = text.rlike(r"^(?!(19|20)\d{10}(\d\d)?(\.0)?$)(\d{9}|\d\.\d+[eE])")
    is_epoch &= F.lit(not time_format or time_format in DATE_ORDERS)
    return (
        F.when(~text.contains(":"), F.when(is_epoch, 0).otherwise(NAIVE_TIME))
        .when(~text.rlike(ZONED_TIME), NAIVE_TIME)
        .when(text.rlike(UTC_TIME), 0)
        .otherwise(OFFSET_TIME)
    )


def _replace_abbreviation(text: Column, timezone: str) -> Column:
    """Replace a zone abbreviation with its offset in `timezone` or in UNAMBIGUOUS_OFFSETS.

    Text with any other abbreviation becomes null.
    """
    zone = ZoneInfo(timezone)
    times = (
        datetime(year, month, 15, tzinfo=zone) for year in range(2010, 2040) for month in (1, 7)
    )
    offsets = UNAMBIGUOUS_OFFSETS | {str(time.tzname()): f"{time:%:z}" for time in times}
    pairs = ", ".join(f"'{name}', '{offset}'" for name, offset in offsets.items())
    abbreviation = F.regexp_extract(text, ABBREVIATION, 0)
    offset = F.try_element_at(F.expr(f"map({pairs})"), abbreviation)
    return F.when(abbreviation == "", text).otherwise(F.replace(text, abbreviation, offset))


def _get_pattern_letters(time_format: str) -> set[str]:
    return set(re.sub(r"'[^']*'", "", time_format))


def _parse_numeric_time(column: Column) -> Column:
    """Parse a numeric time. Its magnitude identifies the format for the years 1973 to 2100."""
    magnitude, exact_value = column.try_cast("double"), _to_decimal(column)
    digits = exact_value.try_cast("long").cast("string")
    return (
        F.when(magnitude.between(19e6, 21e6), _parse_with_patterns(digits, ["yyyyMMdd"]))
        .when(magnitude.between(1e8, 5e9), _scale_to_micros(exact_value, 1_000_000))
        .when(magnitude.between(19e10, 21e10), _parse_with_patterns(digits, ["yyyyMMddHHmm"]))
        .when(magnitude.between(3e11, 5e12), _scale_to_micros(exact_value, 1000))
        .when(magnitude.between(19e12, 21e12), _parse_with_patterns(digits, ["yyyyMMddHHmmss"]))
        .when(magnitude.between(1e14, 5e15), exact_value.try_cast("long"))
        .when(magnitude.between(1e17, 5e18), (exact_value / 1000).try_cast("long"))
    )


def _to_decimal(column: Column) -> Column:
    return column.try_cast("decimal(26,6)")


def _scale_to_micros(number: Column, factor: int) -> Column:
    return (number * factor).try_cast("long")


def _parse_with_patterns(text: Column, patterns: list[str]) -> Column:
    return F.unix_micros(
        F.coalesce(*(F.try_to_timestamp(text, F.lit(pattern)) for pattern in patterns))
    )
