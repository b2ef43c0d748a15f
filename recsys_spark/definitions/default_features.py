"""The features of every model, in the order of its inputs."""

from collections.abc import Mapping, Sequence

from recsys_spark.definitions.features import (
    AD_CATEGORIES,
    ORDER_ITEMS,
    PREFIX_BY_SOURCE,
    Feature,
    Side,
    Source,
    define_history,
)

USER, AD, PAIR = ("user_id",), ("ad_id",), ("user_id", "ad_id")
USER_PRODUCT, USER_CATEGORY = ("user_id", "product_id"), ("user_id", "product_category")
CALENDAR_FEATURES = ("hour", "hours_since_noon", "weekday", "is_weekend")
ORDER_KEYS = ("ad_id", "product_id", "product_category")
SESSION_FEATURES = ("session_event_index", "session_elapsed_sec")


def define_default_features(
    columns: Mapping[str, bool], recent_hours: Sequence[int], order_keys: Sequence[str] = ORDER_KEYS
) -> list[Feature]:
    """`columns` maps each column of the log's tables to whether it is categorical.

    `order_keys` are the columns by which the log's orders can be matched to an ad.
    """
    context = _select_columns(columns, "user", Source.CONTEXT)
    return [
        *(Feature(name, "user", source=Source.CALENDAR) for name in CALENDAR_FEATURES),
        *([Feature("position", "user", source=Source.POSITION)] if "position" in columns else []),
        *context,
        *(Feature(name, "user", source=Source.SESSION) for name in SESSION_FEATURES),
        *_define_click_history("user", USER),
        define_history("user_mean_dwell_sec", USER, "dwell", "mean", "seconds"),
        define_history("user_mean_log_dwell", USER, "dwell", "mean", "log_seconds"),
        define_history("user_displays_per_day", USER, "display", "count_per_day"),
        define_history("user_orders_per_day", USER, "order", "count_per_day"),
        define_history("prior_orders", USER, "order", "count"),
        define_history("avg_items_per_order", USER, "order", "mean", ORDER_ITEMS),
        define_history("sec_since_last_order", USER, "order", "seconds_since_last"),
        *_select_columns(columns, "user", Source.USER_ATTRIBUTE),
        *_select_columns(columns, "user", Source.SEGMENT),
        *(
            *_define_click_history(f"user_{column.name}", (*USER, column.name))
            for column in context
            if column.categorical
        ),
        *_define_click_history("ad", AD),
        define_history("ad_mean_dwell_sec", AD, "dwell", "mean", "seconds", is_hourly=True),
        define_history("ad_mean_log_dwell", AD, "dwell", "mean", "log_seconds", is_hourly=True),
        define_history("ad_age_sec", AD, "display", "age"),
        Feature("has_ad_profile", "ad", source=Source.AD_PROFILE),
        *(Feature(name, "ad", True, Source.AD_PROFILE) for name in AD_CATEGORIES),
        Feature("product_price", "ad", source=Source.AD_PROFILE),
        *_select_columns(
            columns, "ad", Source.AD_ATTRIBUTE, Source.PRODUCT_ATTRIBUTE, Source.CAPTION
        ),
        *(*_define_click_history(f"ad_{hours}h", AD, hours) for hours in recent_hours),
        *_define_click_history("pair", PAIR),
        define_history("sec_since_last_display", USER, "display", "seconds_since_last"),
        define_history("sec_since_last_click", USER, "click", "seconds_since_last"),
        define_history("user_recent_displays", USER, "display", "decayed_count", half_life_hours=1),
        define_history("sec_since_pair_display", PAIR, "display", "seconds_since_last"),
        define_history("ad_recent_clicks", AD, "click", "decayed_count", half_life_hours=2),
        # Hourly, because an exact total over all ads would need a further shuffle.
        define_history("ad_click_share", AD, "click", "share", is_hourly=True, half_life_hours=2),
        define_history("user_category_ctr", USER_CATEGORY, "click", "rate"),
        *(*_define_order_history(key) for key in order_keys),
    ]


def _define_order_history(key: str) -> list[Feature]:
    if key == "ad_id":
        return [
            define_history("user_order_rate", USER, "order", "rate"),
            define_history("ad_order_rate", AD, "order", "rate", is_hourly=True),
        ]
    if key == "product_category":
        return [define_history("user_category_orders", USER_CATEGORY, "order", "count")]
    return [
        define_history("user_product_orders", USER_PRODUCT, "order", "count"),
        define_history("sec_since_product_order", USER_PRODUCT, "order", "seconds_since_last"),
    ]


def define_context_totals(features: Sequence[Feature]) -> list[Feature]:
    """The SVM's further features: all users' displays and clicks per categorical context value."""
    return [
        *_define_click_history(f"all_{feature.name}", (feature.name,))[:2]
        for feature in features
        if feature.source == Source.CONTEXT and feature.categorical
    ]


def _define_click_history(
    prefix: str, keys: tuple[str, ...], hours: int | None = None
) -> list[Feature]:
    return [
        define_history(f"{prefix}_prior_displays", keys, "display", "count", window_hours=hours),
        define_history(f"{prefix}_prior_clicks", keys, "click", "count", window_hours=hours),
        define_history(f"{prefix}_prior_ctr", keys, "click", "rate", window_hours=hours),
    ]


def _select_columns(columns: Mapping[str, bool], side: Side, *sources: Source) -> list[Feature]:
    return [
        Feature(name, side, is_categorical, source)
        for name, is_categorical in columns.items()
        for source in sources
        if name.startswith(PREFIX_BY_SOURCE[source])
    ]
