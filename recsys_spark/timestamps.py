"""Conversion of scalar timestamps between ISO 8601 text and microseconds since the epoch."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from dateutil.parser import isoparse

from recsys_spark.columns import SECOND
from recsys_spark.errors import UserError

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


def parse_timestamp(text: str, timezone: str, flag: str = "--timestamp") -> int:
    """
    >>> parse_timestamp("1971-01-01 01:00:01", "Europe/Paris") // SECOND - 365 * 86_400
    1
    """
    try:
        parsed = isoparse(text.strip())
        if not 1971 <= parsed.year < 2090:
            raise UserError(f"{flag} '{text}' is not in 1971-2089.")
    except ValueError, OverflowError:
        raise UserError(
            f"{flag} '{text}' is not an ISO time such as '2025-03-10 18:00:00'."
        ) from None
    return (parsed.replace(tzinfo=parsed.tzinfo or ZoneInfo(timezone)) - EPOCH) // MICROSECOND


def format_time(ts: int, timezone: str) -> str:
    return (EPOCH + ts * MICROSECOND).astimezone(ZoneInfo(timezone)).isoformat()


def get_next_second(ts: int) -> int:
    """Return the first whole second strictly after `ts`, in microseconds since the epoch."""
    return (ts // SECOND + 1) * SECOND
