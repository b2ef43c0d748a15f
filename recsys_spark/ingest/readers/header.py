"""Finds the header row of a text file or sheet, and names its columns."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from recsys_spark.columns import normalise_name
from recsys_spark.errors import UserError

MAX_HEADER_SEARCH_ROWS = 50
NUMBER = r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?|nan"
DATE = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"
TIME_OF_DAY_OR_EPOCH = r"\d:\d\d|\d{9}"


@dataclass(frozen=True)
class ReadOptions:
    expected_headers: Collection[str] = ()
    has_header: bool | None = None  # None detects the header from the first rows
    allow_multiline: bool = False


@dataclass(frozen=True)
class Header:
    match_count: int  # the count of `expected_headers` in the row
    row_index: int
    is_data: bool  # the file has no header, and this is its first row


def find_header(rows: Sequence[Sequence[str]], options: ReadOptions) -> Header:
    rows = rows[:MAX_HEADER_SEARCH_ROWS] or [[]]
    expected = {name for name in options.expected_headers if re.search(r"[^\d_]", name)}
    match_counts = [len({normalise_name(value) for value in row} & expected) for row in rows]
    widths = [sum(map(bool, row)) for row in rows]
    # A header may leave its index column unnamed.
    min_width = max(1, max(widths) - 1)
    first_full_index = next((index for index, width in enumerate(widths) if width >= min_width), 0)
    index = max(range(len(rows)), key=lambda index: (match_counts[index], widths[index]))
    index = index if match_counts[index] else first_full_index
    has_header = options.has_header
    if has_header is None:
        has_header = not _is_data(rows[index], match_counts[index], expected)
    return (
        Header(match_counts[index], index, False)
        if has_header
        else Header(0, first_full_index, True)
    )


def _is_data(row: Sequence[str], match_count: int, expected: Collection[str]) -> bool:
    values = [value.strip() for value in row if value.strip()]
    numbers_and_dates = [
        value for value in values if re.fullmatch(NUMBER, value) or re.match(DATE, value)
    ]
    if match_count:  # a single match can be an event type, such as "click"
        has_id = any(
            name.endswith("id") and name in expected for name in map(normalise_name, values)
        )
        return (
            match_count == 1
            and not has_id
            and any(re.search(TIME_OF_DAY_OR_EPOCH, value) for value in numbers_and_dates)
        )
    if values == [str(index) for index in range(len(values))]:  # pandas' default header
        return False
    return bool(numbers_and_dates) or any(re.fullmatch(r"column_\d+", name) for name in expected)


def generate_column_names(count: int) -> list[str]:
    return [f"column_{index + 1}" for index in range(count)]


def normalise_column_names(header: Sequence[str], source_name: str) -> list[str]:
    """Return the normalised names. An unnamed column becomes `_unnamed_<index>`."""
    names = [normalise_name(value) for value in header]
    names = [
        f"_unnamed_{index}" if name in ("", "unnamed_0", "index_level_0") else name
        for index, name in enumerate(names)
    ]
    if duplicate_names := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(f"{source_name} has two columns named '{duplicate_names[0]}'. Rename one.")
    return names
