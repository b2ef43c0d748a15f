"""The declaration of a feature."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Literal

from recsys_spark.columns import HOUR
from recsys_spark.errors import UserError

type Side = Literal["user", "ad", "pair"]
type AggregateName = Literal[
    "count",
    "count_per_day",
    "decayed_count",
    "sum",
    "mean",
    "min",
    "max",
    "last",
    "rate",
    "share",
    "seconds_since_last",
    "age",
]

VALUE_AGGREGATES = ("sum", "mean", "min", "max", "last")
ID_KEYS = ("user_id", "ad_id", "product_id")
AD_CATEGORIES = ("creative_type", "main_color", "design_style", "product_category")
# The rows of the pair_features table are events of this name, which no normalised word equals.
PAIR_EVENT, PAIR_ATTRIBUTE_PREFIX = "Pair features", "pair_attr_"
# A key with the same value in every row, for totals over all events.
CONSTANT_KEY = "constant_key"
# The quantity of a whole order, where an empty one is 1. No normalised header has this name.
ORDER_ITEMS = "item count"


class Source(StrEnum):
    """Where the value of a feature comes from."""

    CALENDAR = auto()
    POSITION = auto()
    CONTEXT = auto()
    SESSION = auto()
    HISTORY = auto()
    USER_ATTRIBUTE = auto()
    SEGMENT = auto()
    AD_PROFILE = auto()
    AD_ATTRIBUTE = auto()
    PRODUCT_ATTRIBUTE = auto()
    CAPTION = auto()
    EXTERNAL = auto()  # the caller supplies the column


# Ingestion names a configured column with the prefix of its source.
PREFIX_BY_SOURCE = {
    Source.CONTEXT: "context_",
    Source.USER_ATTRIBUTE: "user_attr_",
    Source.SEGMENT: "segment_",
    Source.AD_ATTRIBUTE: "ad_attr_",
    Source.PRODUCT_ATTRIBUTE: "product_attr_",
    Source.CAPTION: "caption_",
}
TABLE_BY_SOURCE = {
    Source.CONTEXT: "user_app_behavior",
    Source.AD_ATTRIBUTE: "ads",
    Source.PRODUCT_ATTRIBUTE: "product",
    Source.USER_ATTRIBUTE: "users",
}


def is_ad_column(name: str) -> bool:
    """Return whether `name` is the name of an ad's or product's id or attribute."""
    prefixes = (PREFIX_BY_SOURCE[Source.AD_ATTRIBUTE], PREFIX_BY_SOURCE[Source.PRODUCT_ATTRIBUTE])
    return name.startswith(prefixes) or name in (*ID_KEYS[1:], *AD_CATEGORIES, "product_price")


def is_display_input(name: str) -> bool:
    """Return whether the column `name` is a feature or an id, and so known before a display."""
    prefixes = (PREFIX_BY_SOURCE[Source.CONTEXT], PREFIX_BY_SOURCE[Source.USER_ATTRIBUTE])
    return is_ad_column(name) or name.startswith(prefixes) or name in ("user_id", "position")


@dataclass(frozen=True)
class Aggregation:
    """An aggregate of the earlier events that have the same `keys` as the row and meet `where`.

    At time t, the window is [t - `window_hours`, t). Without `user_id` among the keys, the start is
    rounded down to the hour. With `is_hourly`, t itself is rounded down.
    """

    keys: tuple[str, ...]
    event: str  # "display", "click", "dwell", "order", or another value of `event_type`
    aggregate: AggregateName
    column: str | None = None
    window_hours: float | None = None
    is_hourly: bool = False
    half_life_hours: float | None = None
    where: str | None = None

    def __post_init__(self) -> None:
        if error := self._find_validation_error():
            raise UserError(f"{error}.")

    def _find_validation_error(self) -> str | None:
        aggregate, user_keys = self.aggregate, set(self.keys) - set(self.ad_keys)
        if self.ad_keys and user_keys and (user_keys != {"user_id"} or len(self.ad_keys) > 1):
            return "keys of both sides must be user_id and one column of the ad or product"
        if (self.column is not None) != (aggregate in VALUE_AGGREGATES):
            return f"{aggregate} {'takes no' if self.column else 'needs a'} column"
        if aggregate == "decayed_count" and not self.half_life_hours:
            return "decayed_count needs a half_life"
        if self.half_life_hours and aggregate not in ("decayed_count", "rate", "share"):
            return f"{aggregate} takes no half_life"
        if aggregate == "rate" and self.event == "display" and not self.where:
            return "a rate is per display, so its event cannot be display"
        if aggregate == "last" and "user_id" not in self.keys:
            return "last needs user_id among its keys"
        if self.window_hours is not None and aggregate in ("age", "count_per_day"):
            return f"{aggregate} takes no window"
        if self.window_hours is not None and self.window_hours <= 0:
            return "window_hours must be positive"
        return None

    @property
    def ad_keys(self) -> tuple[str, ...]:
        return tuple(filter(is_ad_column, self.keys))

    @property
    def side(self) -> Side:
        return "user" if not self.ad_keys else "ad" if self.ad_keys == self.keys else "pair"

    @property
    def window_us(self) -> int | None:
        return round(self.window_hours * HOUR) if self.window_hours else None

    @property
    def is_cumulative(self) -> bool:
        """Whether every earlier event counts in full."""
        return not self.window_hours and not self.half_life_hours


@dataclass(frozen=True)
class Feature:
    """A model input. `side` tells grid scoring whether it depends on the user, ad or pair."""

    name: str
    side: Side
    categorical: bool = False
    source: Source = Source.EXTERNAL
    aggregation: Aggregation | None = None

    @property
    def is_vector_component(self) -> bool:
        return self.source in (Source.SEGMENT, Source.CAPTION)

    @property
    def pair_key(self) -> str:
        """The column of the ad on which a pair feature depends."""
        return self.aggregation.ad_keys[0] if self.aggregation else "ad_id"

    @property
    def family(self) -> str:
        """A common name for the components of a vector, which are only meaningful together."""
        return f"{self.source} vector" if self.is_vector_component else self.name

    @property
    def configured_name(self) -> str:
        """The name of the column in the settings."""
        return self.name.removeprefix(PREFIX_BY_SOURCE.get(self.source, ""))


def define_history(name: str, keys: tuple[str, ...], *fields: Any, **named_fields: Any) -> Feature:
    """Declare a history feature. The arguments after `name` are the fields of `Aggregation`."""
    aggregation = Aggregation(keys, *fields, **named_fields)
    return Feature(name, aggregation.side, source=Source.HISTORY, aggregation=aggregation)


def group_pair_features(features: Iterable[Feature]) -> dict[str, list[Feature]]:
    """Return the distinct pair features by their `pair_key`."""
    groups: dict[str, list[Feature]] = {}
    for feature in dict.fromkeys(features):
        if feature.side == "pair":
            groups.setdefault(feature.pair_key, []).append(feature)
    return groups


def get_pairs_column(key: str) -> str:
    """Return the column of the user snapshot that has the pair features with this `pair_key`."""
    return "pairs" if key == "ad_id" else f"pairs_{key}"
