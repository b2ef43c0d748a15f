"""Describes features in words, for the report and for `recommend --explain`."""

from collections.abc import Iterable

from recsys_spark.definitions.features import (
    PAIR_ATTRIBUTE_PREFIX,
    PAIR_EVENT,
    Aggregation,
    Feature,
    Source,
)

DESCRIPTION_BY_NAME = {
    "hour": "Hour of the day",
    "hours_since_noon": "Hours since noon",
    "weekday": "Day of the week",
    "is_weekend": "Weekend",
    "position": "Position in the list",
    "session_event_index": "Events so far in the session",
    "session_elapsed_sec": "Seconds since the session began",
    "user_mean_log_dwell": "The user's mean log dwell",
    "user_mean_dwell_sec": "The user's mean dwell",
    "ad_mean_log_dwell": "The ad's mean log dwell",
    "ad_mean_dwell_sec": "The ad's mean dwell",
    "ad_age_sec": "The ad's age in seconds",
    "has_ad_profile": "The ad is in the ads table",
}
TEMPLATE_BY_SOURCE = {
    Source.CONTEXT: "The display's {}",
    Source.USER_ATTRIBUTE: "The user's {}",
    Source.SEGMENT: "The user's segment",
    Source.AD_PROFILE: "The ad's {}",
    Source.AD_ATTRIBUTE: "The ad's {}",
    Source.PRODUCT_ATTRIBUTE: "The product's {}",
    Source.CAPTION: "The ad's caption",
}
TEMPLATE_BY_AGGREGATE = {
    "count": "{event}s",
    "count_per_day": "{event}s per day",
    "decayed_count": "recent {event}s",
    "sum": "total {column} of {event}s",
    "mean": "mean {column} of {event}s",
    "min": "lowest {column} of {event}s",
    "max": "highest {column} of {event}s",
    "last": "{column} of the last {event}",
    "rate": "{event} rate",
    "share": "share of {event}s",
    "seconds_since_last": "seconds since the last {event}",
    "age": "seconds since the first {event}",
}


def describe_families(features: Iterable[Feature]) -> dict[str, str]:
    """Return a description for each `Feature.family`.

    >>> from recsys_spark.definitions.features import define_history
    >>> keys = ("user_id", "product_id")
    >>> describe_families([define_history("x", keys, "order", "count", window_hours=48)])
    {'x': 'Orders of this user and product, last 2 days'}
    """
    return {feature.family: _describe_feature(feature) for feature in features}


def _describe_feature(feature: Feature) -> str:
    if feature.name in DESCRIPTION_BY_NAME:
        return DESCRIPTION_BY_NAME[feature.name]
    if feature.aggregation and feature.aggregation.event == PAIR_EVENT:
        name = _to_words(feature.name.removeprefix(PAIR_ATTRIBUTE_PREFIX))
        return f"The {name} of this user and {_to_words(feature.pair_key)}"
    if feature.aggregation:
        return _describe_history(feature.aggregation)
    return TEMPLATE_BY_SOURCE.get(feature.source, "{}").format(_to_words(feature.configured_name))


def _describe_history(history: Aggregation) -> str:
    words = {"event": _to_words(history.event), "column": _to_words(history.column or "")}
    text = TEMPLATE_BY_AGGREGATE[history.aggregate].format(**words).capitalize()
    text += f" of this {' and '.join(map(_to_words, history.keys))}"
    text += f" where {history.where}" if history.where else ""
    text += f", last {_format_hours(history.window_hours)}" if history.window_hours else ""
    half_life = history.half_life_hours
    return text + (f", half-life {_format_hours(half_life)}" if half_life else "")


def _to_words(name: str) -> str:
    return name.removeprefix("context_").removesuffix("_id").replace("_attr", "").replace("_", " ")


def _format_hours(hours: float) -> str:
    count, unit = (hours * 60, "minute") if hours < 1 else (hours, "hour")
    count, unit = (hours / 24, "day") if hours >= 48 else (count, unit)
    return f"{count:.3g} {unit}{'' if count == 1 else 's'}"
