"""Random custom features, and a reference that computes them one event at a time."""

import math
import random
from dataclasses import replace

from recsys_spark.columns import ACTIVITY, CLICK, DISPLAY, HOUR, MINUTE, SECOND
from recsys_spark.config import Config
from recsys_spark.definitions.features import VALUE_AGGREGATES
from tests.support.logs import make_random_rows
from tests.support.reference import find_credited_display, round_rate

ORDER_KEYS = [
    ["user_id"],
    ["product_category"],
    ["user_id", "product_id"],
    ["user_id", "product_category"],
]
LOG_KEYS = [
    *ORDER_KEYS,
    ["ad_id"],
    ["user_id", "ad_id"],
    ["screen"],
    ["user_id", "screen"],
    ["user_attr_city"],
]
AGGREGATES = ["count", "rate", "decayed_count", "share", "seconds_since_last", *VALUE_AGGREGATES]
PREDICATE_BY_CONDITION = {
    None: lambda event: True,
    "amount > 0": lambda event: (event.get("event_column_amount") or 0) > 0,
    "product_category = 'FOOD'": lambda event: event["product_category"] == "food",
}


def make_declared_rows(seed):
    """Return a random log with cart events and amounts, and three features per aggregate."""
    rows, rng, custom = make_random_rows(seed), random.Random(seed), {}
    for aggregate in AGGREGATES * 3:
        event = rng.choice(["click", "order", "cart", *["display"] * (aggregate != "rate")])
        choices = ORDER_KEYS if event == "order" else LOG_KEYS
        is_decayed = aggregate == "decayed_count" or (
            aggregate in ("rate", "share") and rng.random() < 0.5
        )
        custom[f"custom_{len(custom)}"] = {
            "keys": rng.choice(
                [keys for keys in choices if aggregate != "last" or "user_id" in keys]
            ),
            "event": event,
            "aggregate": aggregate,
            "column": "amount" if aggregate in VALUE_AGGREGATES else None,
            "window": rng.choice([None, "30m", "5h"]),
            "half_life": rng.choice(["45m", "1d"]) if is_decayed else None,
            "where": rng.choice([None, *PREDICATE_BY_CONDITION]),
        }

    def with_amount(row, time):
        """Simultaneous events have one amount, because `last` may take any of them."""
        amount = random.Random(time).choice([None, -1.5, 0.0, 2.0, 1e9])
        return row | {"event_column_amount": amount}

    events = [with_amount(row, row["event_time"]) for row in rows.events]
    for row in (row for row in events if row["kind"] == ACTIVITY):
        row |= {
            "event_type": rng.choice(["cart", "cart", "open"]),
            "ad_id": rng.choice(["a", "b", None]),
        }
    for row in (row for row in events if row["kind"] == CLICK):
        row["event_column_amount"] = row["event_column_amount"] or 0.0
    return replace(
        rows,
        events=events,
        orders=[with_amount(line, line["order_time"]) for line in rows.orders],
        products=[{"product_id": "p", "category": "food"}, {"product_id": "r", "category": "Food"}],
        users=[{"user_id": user, "user_attr_city": "Rome"} for user in ("u1", "u2", "idle")],
        config=Config.model_validate(rows.config.model_dump() | {"features": {"custom": custom}}),
    )


def with_arrivals_and_versions(rows, seed):
    """Delay half of the events, and let ads, products and users change at times of events."""
    rng, times = random.Random(seed), sorted({row["event_time"] for row in rows.events})

    def with_arrival(row, time):
        delay_minutes = rng.choice([0, 0, 0, 10, 40, 300])
        # Distinct arrivals keep `last` unambiguous.
        return row | {"received_time": time + delay_minutes * MINUTE + delay_minutes * (time % 997)}

    def make_versions(table, name, values):
        return [
            row | {"valid_from": time, name: rng.choice(values)}
            for row in table
            for time in [rng.choice([0, times[2]]), *rng.sample(times[3:], 3)]
        ]

    return replace(
        rows,
        events=[with_arrival(row, row["event_time"]) for row in rows.events],
        orders=[with_arrival(line, line["order_time"]) for line in rows.orders],
        ads=make_versions(rows.ads, "product_id", ["p", "q", "r", None]),
        products=make_versions(rows.products, "category", ["food", "Food", "toys"]),
        users=make_versions(rows.users, "user_attr_city", ["Rome", "Oslo"]),
    )


class ReferenceHistory:
    def __init__(self, rows):
        self.rows, displays = rows, [row for row in rows.events if row["kind"] == DISPLAY]
        clicks = [
            row
            | {"context_screen": (find_credited_display(displays, row) or {}).get("context_screen")}
            for row in rows.events
            if row["kind"] == CLICK
        ]
        events = {
            "display": displays,
            "click": clicks,
            "cart": [row for row in rows.events if row.get("event_type") == "cart"],
            "order": [line | {"event_time": line["order_time"]} for line in rows.orders],
        }
        self.events = {
            name: sorted(map(self.to_known_event, table), key=lambda row: row["event_time"])
            for name, table in events.items()
        }

    def to_known_event(self, row):
        known_time = row.get("received_time", row["event_time"])
        return self.with_attributes(row, row["event_time"]) | {"event_time": known_time}

    def with_attributes(self, row, time):
        def look_up(table, key, row):
            versions = [
                version
                for version in table
                if version[key] == row.get(key) and version.get("valid_from", 0) < time
            ]
            return max(versions, key=lambda version: version.get("valid_from", 0), default={})

        product_id = row.get("product_id") or look_up(self.rows.ads, "ad_id", row).get("product_id")
        category = look_up(self.rows.products, "product_id", {"product_id": product_id}).get(
            "category"
        )
        return row | {
            "product_id": product_id,
            "product_category": category and category.lower(),
            "user_attr_city": look_up(self.rows.users, "user_id", row).get("user_attr_city"),
        }

    def select_events(self, query, history):
        """Return the events in the window. Only a user's own context matches when it is null."""
        keys, now = history.keys, query["ts"]
        if any(
            query[key] is None and not (key == "context_screen" and "user_id" in keys)
            for key in keys
        ):
            return []
        events = [
            event
            for event in self.events[history.event]
            if event["event_time"] < now
            and all(event.get(key) == query[key] for key in keys)
            and PREDICATE_BY_CONDITION[history.where](event)
        ]
        if history.event == "order" and not history.column:  # an order counts at its first line
            events = list({line["order_id"]: line for line in reversed(events)}.values())
        if not history.window_us:
            return events
        start = now - history.window_us
        if "user_id" not in keys:
            start = now - now % HOUR - math.ceil(history.window_hours) * HOUR
        return [event for event in events if event["event_time"] >= start]

    def count_events(self, query, history):
        half_life = (history.half_life_hours or math.inf) * HOUR
        events = self.select_events(query, history)
        return sum(0.5 ** ((query["ts"] - event["event_time"]) / half_life) for event in events)

    def compute_value(self, query, history):
        query = self.with_attributes(query, query["ts"])
        if history.is_hourly:
            query["ts"] -= query["ts"] % HOUR
        events, count = self.select_events(query, history), self.count_events(query, history)
        values = [event.get("event_column_amount") for event in events]
        values = [value for value in values if value is not None]
        match history.aggregate:
            case "count" | "decayed_count":
                return count
            case "sum":
                return sum(values)
            case "mean" | "min" | "max" | "last" if values:
                results = {
                    "mean": sum(values) / len(values),
                    "min": min(values),
                    "max": max(values),
                }
                return results.get(history.aggregate, values[-1])
            case "seconds_since_last" if events:
                return (query["ts"] - max(event["event_time"] for event in events)) / SECOND
            case "share":
                keys = ("user_id",) if len(history.keys) > 1 else ()
                total = self.count_events(query, replace(history, keys=keys))
                return count / max(total, 1e-3)
            case "rate":
                return self.compute_rate(query, history, count)
        return None

    def compute_rate(self, query, history, count):
        where = None if history.where == "amount > 0" else history.where
        displays = replace(
            history, event="display", aggregate="count", half_life_hours=None, where=where
        )
        if history.half_life_hours:
            displays = replace(
                displays, aggregate="decayed_count", half_life_hours=history.half_life_hours
            )
        overall = {"keys": (), "aggregate": "count", "window_hours": None, "half_life_hours": None}
        hour = {"ts": query["ts"] - query["ts"] % HOUR}
        totals = [self.count_events(hour, replace(item, **overall)) for item in (history, displays)]
        prior = round_rate((totals[0] + 1) / (totals[1] + 20))
        return (count + 10 * prior) / (self.count_events(query, displays) + 10)
