"""A reference implementation of the labels and features, one display at a time."""

import math
from datetime import datetime
from zoneinfo import ZoneInfo

from recsys_spark.columns import CLICK, DISPLAY, HOUR, SECOND


def compute_reference_samples(rows):
    displays = [row for row in rows.events if row["kind"] == DISPLAY]
    return [
        {"user_id": display["user_id"], "ad_id": display["ad_id"], "ts": display["event_time"]}
        | compute_labels_and_split(rows, displays, display)
        | compute_features(rows, displays, display)
        for display in displays
    ]


def compute_labels_and_split(rows, displays, display):
    settings, now = rows.config.labels, display["event_time"]
    end = max(row["event_time"] for row in rows.events)
    window_ends = {"ctr": now + settings.click_window, "order": now + settings.order_window}
    if "click" in display:
        labels = [display["click"], display["order"], display["order"], display["dwell"]]
        window_ends["dwell"] = window_ends["ctr"]
    else:
        clicked = any(
            row["kind"] == CLICK
            and now <= row["event_time"] <= window_ends["ctr"]
            and find_credited_display(displays, row) is display
            for row in rows.events
        )
        session_end = max(get_session_times(rows, display))
        window_ends["dwell"] = session_end + settings.session_gap
        labels = [
            int(clicked) if window_ends["ctr"] <= end else None,
            compute_order_label(rows, display, window_ends["order"], end),
            compute_order_label(rows, display, now + settings.long_order_window, end),
            (session_end - now) / SECOND if window_ends["dwell"] <= end else None,
        ]

    def get_split_index(time):
        scaled_earlier_count = 100 * sum(row["event_time"] < time for row in displays)
        return (scaled_earlier_count >= 70 * len(displays)) + (
            scaled_earlier_count >= 85 * len(displays)
        )

    split_index = get_split_index(now)
    names = ["label_click", "label_order_24h", "label_order_7d", "label_dwell_sec"]
    learnable = {
        f"learn_{target}": split_index < 2
        and label is not None
        and get_split_index(
            max(row["event_time"] for row in displays if row["event_time"] <= window_ends[target])
        )
        == split_index
        for target, label in {"ctr": labels[0], "order": labels[1], "dwell": labels[3]}.items()
    }
    return dict(
        zip(names, labels, strict=True), split=["train", "val", "test"][split_index], **learnable
    )


def find_credited_display(displays, click):
    earlier_displays = [
        row
        for row in displays
        if have_equal_keys(row, click, "user_id", "ad_id")
        and row["event_time"] <= click["event_time"]
    ]
    return max(
        earlier_displays, key=lambda row: (row["event_time"], -row["position"]), default=None
    )


def compute_order_label(rows, display, window_end, end):
    lines = [line for line in rows.orders if have_equal_keys(line, display, "user_id")]
    if rows.config.labels.own_product_orders:
        product = look_up(rows.ads, "ad_id", display).get("product_id")
        if product is None:
            return None
        lines = [line for line in lines if line["product_id"] == product]
    has_order = any(display["event_time"] <= line["order_time"] <= window_end for line in lines)
    return int(has_order) if window_end <= end else None


def get_session_times(rows, display, by_gap=False):
    """Return the timestamps of the events in the session of `display`."""
    times = [
        row["event_time"]
        for row in rows.events
        if have_equal_keys(row, display, "user_id", "session_id")
    ]
    if display.get("session_id") and not by_gap:
        return times
    first = last = display["event_time"]
    gap = rows.config.labels.session_gap
    while adjacent_times := [
        time for time in times if first - gap <= time < first or last < time <= last + gap
    ]:
        first, last = min(first, *adjacent_times), max(last, *adjacent_times)
    return [time for time in times if first <= time <= last]


def list_known_outcomes(rows, displays):
    """Return the clicks, dwells and order lines, each with the time at which it became known."""
    settings = rows.config.labels
    if "click" in displays[0]:
        closed = [
            row | {"event_time": row["event_time"] + settings.click_window} for row in displays
        ]
        orders = [
            row | {"order_id": index, "order_time": row["event_time"] + settings.order_window}
            for index, row in enumerate(displays)
            if row["order"]
        ]
        return (
            [row for row in closed if row["click"]],
            [row for row in closed if row["dwell"] is not None],
            orders,
        )
    clicks = [
        row | {"context_screen": (find_credited_display(displays, row) or {}).get("context_screen")}
        for row in rows.events
        if row["kind"] == CLICK
    ]
    dwells = []
    for row in displays:
        last = max(get_session_times(rows, row, by_gap=True))
        dwell = (last - row["event_time"]) / SECOND
        dwells.append(row | {"event_time": last + settings.session_gap, "dwell": dwell})
    return clicks, dwells, rows.orders


def compute_features(rows, displays, display):
    now = display["event_time"]
    this_hour = now - now % HOUR
    clicks, dwells, orders = list_known_outcomes(rows, displays)

    def filter_facts(facts, *keys, since=0, until=now):
        return [
            row
            for row in facts
            if have_equal_keys(row, display, *keys) and since <= row["event_time"] < until
        ]

    overall_ctr = (len(filter_facts(clicks, until=this_hour)) + 1) / (
        len(filter_facts(displays, until=this_hour)) + 20
    )
    prior = round_rate(overall_ctr)
    values = {}
    for name, keys, since in [
        ("user", ["user_id"], 0),
        ("ad", ["ad_id"], 0),
        ("pair", ["user_id", "ad_id"], 0),
        ("user_context_screen", ["user_id", "context_screen"], 0),
        ("ad_1h", ["ad_id"], this_hour - HOUR),
        ("ad_24h", ["ad_id"], this_hour - 24 * HOUR),
    ]:
        display_count, click_count = (
            len(filter_facts(facts, *keys, since=since)) for facts in (displays, clicks)
        )
        values[f"{name}_prior_displays"] = display_count
        values[f"{name}_prior_clicks"] = click_count
        values[f"{name}_prior_ctr"] = (click_count + 10 * prior) / (display_count + 10)
    for name, until in (("user", now), ("ad", this_hour)):
        prior_dwells = [row["dwell"] for row in filter_facts(dwells, f"{name}_id", until=until)]
        values[f"{name}_mean_dwell_sec"] = (
            sum(prior_dwells) / len(prior_dwells) if prior_dwells else None
        )
        values[f"{name}_mean_log_dwell"] = (
            sum(map(math.log1p, prior_dwells)) / len(prior_dwells) if prior_dwells else None
        )

    lines = [
        line
        for line in orders
        if have_equal_keys(line, display, "user_id") and line["order_time"] < now
    ]
    order_times = {
        line["order_id"]: min(
            other_line["order_time"]
            for other_line in lines
            if have_equal_keys(other_line, line, "order_id")
        )
        for line in lines
    }
    item_count = sum(line.get("quantity") or 1 for line in lines)
    local_time = datetime.fromtimestamp(now // SECOND, ZoneInfo(rows.config.timezone))
    ad = look_up(rows.ads, "ad_id", display)
    product = look_up(rows.products, "product_id", ad)
    ad_start_time = ad.get("start_time") or min(
        row["event_time"] for row in [display, *filter_facts(displays, "ad_id")]
    )
    days = 1 + (now - min(row["event_time"] for row in rows.events)) / (24 * HOUR)

    def compute_age(times):
        return (now - max(times)) / SECOND if times else None

    def is_same_category(row):
        listed = row if "product_id" in row else look_up(rows.ads, "ad_id", row)
        return bool(product) and listed.get("product_id") == product["product_id"]  # the only food

    def compute_order_rate(*keys, until=now):
        facts = [row | {"event_time": row["order_time"]} for row in orders]
        overall = len(filter_facts(facts, until=this_hour)) + 1
        overall = round_rate(overall / (len(filter_facts(displays, until=this_hour)) + 20))
        count, total = (len(filter_facts(table, *keys, until=until)) for table in (facts, displays))
        return (count + 10 * overall) / (total + 10)

    own_displays, own_clicks = (filter_facts(facts, "user_id") for facts in (displays, clicks))
    product_lines = [line for line in lines if line.get("product_id", "") == ad.get("product_id")]
    product_times = {
        line["order_id"]: line["order_time"]
        for line in sorted(product_lines, key=lambda line: -line["order_time"])
    }
    category_counts = [sum(map(is_same_category, facts)) for facts in (own_clicks, own_displays)]
    if "order" in display:
        values["user_order_rate"] = compute_order_rate("user_id")
        values["ad_order_rate"] = compute_order_rate("ad_id", until=this_hour)
    else:
        values["user_product_orders"] = len(product_times)
        values["sec_since_product_order"] = compute_age(product_times.values())
        values["user_category_orders"] = len(
            {line["order_id"] for line in lines if is_same_category(line)}
        )

    def count_decayed_clicks(*keys, until):
        facts = filter_facts(clicks, *keys, until=until)
        return sum(0.5 ** ((until - row["event_time"]) / (2 * HOUR)) for row in facts)

    pair_displays = filter_facts(displays, "user_id", "ad_id")
    return values | {
        "sec_since_pair_display": compute_age([row["event_time"] for row in pair_displays]),
        "ad_recent_clicks": count_decayed_clicks("ad_id", until=now),
        "ad_click_share": count_decayed_clicks("ad_id", until=this_hour)
        / max(count_decayed_clicks(until=this_hour), 1e-3),
        "sec_since_last_display": compute_age([row["event_time"] for row in own_displays]),
        "sec_since_last_click": compute_age([row["event_time"] for row in own_clicks]),
        "user_recent_displays": sum(
            0.5 ** ((now - row["event_time"]) / HOUR) for row in own_displays
        ),
        "user_category_ctr": (category_counts[0] + 10 * prior) / (category_counts[1] + 10),
        "hour": local_time.hour,
        "hours_since_noon": (local_time.hour - 12) % 24,
        "weekday": local_time.weekday(),
        "is_weekend": int(local_time.weekday() >= 5),
        "position": display["position"],
        "context_screen": display["context_screen"],
        "session_event_index": sum(time < now for time in get_session_times(rows, display)),
        "session_elapsed_sec": (now - min(get_session_times(rows, display))) / SECOND,
        "user_displays_per_day": values["user_prior_displays"] / days,
        "user_orders_per_day": len(order_times) / days,
        "prior_orders": len(order_times),
        "avg_items_per_order": item_count / len(order_times) if order_times else None,
        "sec_since_last_order": (now - max(order_times.values())) / SECOND if order_times else None,
        "user_attr_age": look_up(rows.users, "user_id", display).get("user_attr_age"),
        "ad_age_sec": (now - ad_start_time) / SECOND,
        "has_ad_profile": int(bool(ad)),
        **{name: ad.get(name) for name in ("creative_type", "main_color", "design_style")},
        "product_category": product.get("category"),
        "product_price": product.get("price"),
    }


def round_rate(rate):
    """Round to two significant digits."""
    scale = 10 ** (1 - math.floor(math.log10(rate)))
    return math.floor(rate * scale + 0.5 + 1e-9) / scale


def have_equal_keys(left, right, *keys):
    return all(left.get(key) == right.get(key) for key in keys)


def look_up(table, key, row):
    return next((candidate for candidate in table if have_equal_keys(candidate, row, key)), {})
