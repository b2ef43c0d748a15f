"""The user's own features, targets, objectives and rules."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveInt

from recsys_spark.columns import DAY, HOUR, MINUTE, normalise_name
from recsys_spark.config.section import Section

MICROSECONDS_BY_UNIT = {"m": MINUTE, "h": HOUR, "d": DAY}
MAX_EXPRESSION_LENGTH = 2000


def parse_duration(text: str) -> int:
    """Return the duration in microseconds.

    >>> parse_duration("90m") == parse_duration("1.5h")
    True
    """
    match = re.fullmatch(r"(\d{1,7}(?:\.\d{1,6})?) ?([mhd])", text.strip().lower())
    duration_us = round(float(match[1]) * MICROSECONDS_BY_UNIT[match[2]]) if match else 0
    if not MINUTE <= duration_us <= 3650 * DAY:
        raise ValueError("expected a duration from 1m to 3650d, such as 30m, 6h or 7d")
    return duration_us


def _check_duration(text: str) -> str:
    parse_duration(text)
    return text


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,59}", name):
        raise ValueError("a name has up to 60 lowercase letters, digits and _, a letter first")
    return name


type Duration = Annotated[str, AfterValidator(_check_duration)]
type Name = Annotated[str, AfterValidator(_check_name)]
type ColumnName = Annotated[str, AfterValidator(normalise_name)]
type EventName = Annotated[str, AfterValidator(str.strip), AfterValidator(str.lower)]
type Expression = Annotated[str, Field(min_length=1, max_length=MAX_EXPRESSION_LENGTH)]


class CustomFeature(Section):
    keys: list[ColumnName] = Field(min_length=1)
    """The columns whose values an earlier event must share with the display."""
    event: EventName
    """`display`, `click`, `order`, or another value of `event_type`."""
    aggregate: Literal[
        "count",
        "sum",
        "mean",
        "min",
        "max",
        "last",
        "rate",
        "decayed_count",
        "share",
        "seconds_since_last",
    ]
    """What is computed from those events."""
    column: ColumnName | None = None
    """The numeric column of `sum`, `mean`, `min`, `max` and `last`."""
    window: Duration | None = None
    """How far back events count. By default all history does."""
    half_life: Duration | None = None
    """The age at which an event counts half, for `decayed_count`, `rate` and `share`."""
    where: Expression | None = None
    """A SQL condition that an event must meet."""


class CustomTarget(Section):
    event: EventName
    """`click`, `order`, or another value of `event_type`."""
    window: Duration
    """How long after a display an event still counts for it."""
    match: Literal["ad", "product", "user"]
    """What the event must share with the display, besides the user."""
    column: ColumnName | None = None
    """A numeric column whose sum is predicted, in place of the event's probability."""


class Exclusions(Section):
    click: Duration | None = None
    """Leave out the ads that the user clicked within this time."""
    order: Duration | None = None
    """Leave out the ads whose product the user ordered within this time."""


class FrequencyCap(Section):
    displays: PositiveInt
    """Leave out the ads that the user has seen this many times within `window`."""
    window: Duration
    """The period in which displays are counted."""


class Diversity(Section):
    column: ColumnName
    """A column of the ads table, or `product_<column>` for one of the product table."""
    max_per_list: PositiveInt
    """The maximum number of ads in a list with one value of `column`."""


class RuleSettings(Section):
    eligibility: Expression | None = None
    """A SQL condition over `ad.<column>`, `product.<column>` and `user.<column>`. An ad is listed
    only for the users for whom it is true."""
    exclude: Exclusions = Exclusions()
    frequency_cap: FrequencyCap | None = None
    diversity: Diversity | None = None


class Declarations(Section):
    """The declarations of a `Config`, which are stored with the history and the model."""

    features: dict[str, CustomFeature] = {}
    targets: dict[str, CustomTarget] = {}
    objectives: dict[str, str] = {}
    rules: RuleSettings = RuleSettings()
