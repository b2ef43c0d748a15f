"""Column names, constants and time units that several packages share."""

import re

# Timestamps are stored in `ts` as microseconds since the epoch, independent of the time zone.
SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MAX_TIMESTAMP = 2**62
# The valid timestamp range, 1971 to 2089. A placeholder date outside of it would shift the split
# boundaries or the end of the log.
MIN_VALID_TS, MAX_VALID_TS = 365 * DAY, 43_830 * DAY - 1

# Values of `kind`. A display sorts before a click with the same `ts`, so that the click can be
# attributed to it.
DISPLAY, CLICK, ACTIVITY = range(3)
# `dated_segment` is day * SEGMENT_IDS + segment, so that the maximum is the most recent value.
SEGMENT_IDS = 10_000

# The column with the reason why a reader could not parse a row. It is null for well-formed rows.
MALFORMED = "_malformed"
# Keys of the metadata that readers attach to a source column.
IS_PARTITION_COLUMN, IS_SEMICOLON_SEPARATED = "is_partition_column", "is_semicolon_separated"

MAX_CAPTION_LENGTH = 10_000  # characters
# The prefix of the `user_id` generated for an event without one. Such a user gets no ranking.
ANONYMOUS_PREFIX = "(anonymous) "
# The monetary columns of an ad. Only `allocate` reads them.
MONEY_COLUMNS = ("bid", "budget", "daily_budget", "spent")
FORMATS = ("xlsx", "csv", "tsv", "jsonl", "parquet")
ALL_SPLITS = ("train", "val", "test")
# Matches an integer id that a spreadsheet exported as a float, such as 6176.0 for 6176.
FLOAT_INTEGER_PATTERN = r"^(-?\d+)\.0+$"


def normalise_name(header: str) -> str:
    """
    >>> normalise_name(" Event Time ")
    'event_time'
    """
    return re.sub(r"\W+", "_", header.casefold()).strip("_")
