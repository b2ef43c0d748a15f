"""Small logs as plain Python rows, and the same rows as a Log."""

import random
from dataclasses import dataclass, field
from functools import partial

import pandas as pd
import pyarrow as pa
from pyspark.sql import SparkSession

from recsys_spark.columns import ACTIVITY, CLICK, DISPLAY, HOUR, MINUTE
from recsys_spark.config import Config
from recsys_spark.definitions.features import get_pairs_column, group_pair_features
from recsys_spark.features.samples import build_samples
from recsys_spark.features.values import list_features
from recsys_spark.ingest.cleaning import TIMES
from recsys_spark.ingest.log import assemble_log
from recsys_spark.ingest.ordering import sort_by_key_and_time
from recsys_spark.labels.split import find_split
from recsys_spark.spark.blocks import create_single_block

T0 = 1_741_384_800_000_000  # Friday 2025-03-07 22:00 UTC
XSS_CAPTION = "<script>console.error('ran')</script><img src=ran.png>"
PERSIAN_CAPTION = "ارسال رایگان (امروز)!"
TYPES = {
    **dict.fromkeys(("event_time", "order_time", "start_time", "end_time"), "long"),
    **dict.fromkeys(("valid_from", "received_time"), "long"),
    **dict.fromkeys(("position", "quantity", "dwell", "price", "user_attr_age"), "double"),
    "event_column_amount": "double",
    **dict.fromkeys(("click", "order"), "int"),
    "kind": "byte",
}
ARROW_TYPES = {
    "long": "int64",
    "double": "double",
    "int": "int32",
    "byte": "int8",
    "string": "string",
}


@dataclass
class Rows:
    events: list
    orders: list = field(default_factory=list)
    ads: list = field(default_factory=list)
    products: list = field(default_factory=list)
    users: list = field(default_factory=list)
    config: Config = field(default_factory=Config)


def make_event(minute, kind, ad=None, user="u", **extra_columns):
    time = T0 + round(minute * MINUTE)
    return {"user_id": user, "event_time": time, "kind": kind, "ad_id": ad, **extra_columns}


def make_order(minute, order_id, user="u", **extra_columns):
    return {
        "order_id": order_id,
        "user_id": user,
        "order_time": T0 + round(minute * MINUTE),
        **extra_columns,
    }


def to_arrow_table(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    arrow_types = {name: ARROW_TYPES[TYPES.get(name, "string")] for name in names}
    table = pa.Table.from_pylist(rows, pa.schema(arrow_types))
    return table.rename_columns(["ts" if name in TIMES else name for name in names])


def to_blocks(table, count=2, key="user_id"):
    if isinstance(table, pd.DataFrame):
        table = pa.Table.from_pandas(table, preserve_index=False)
        types = [
            pa.string() if arrow_type == pa.large_string() else arrow_type
            for arrow_type in table.schema.types
        ]
        table = table.cast(pa.schema(zip(table.column_names, types, strict=True)))
    return create_single_block(SparkSession.active(), table).partition_by([key], count)


def to_log(rows, block_count=2):
    tables = {
        "user_app_behavior": (rows.events, "user_id"),
        "user_order": (rows.orders, "user_id"),
        "ads": (rows.ads, "ad_id"),
        "product": (rows.products, "product_id"),
        "users": (rows.users, "user_id"),
    }
    blocks_by_table = {
        name: to_blocks(to_arrow_table(table), block_count, key)
        .map(partial(sort_by_key_and_time, key=key))
        .persist_to_disk()
        for name, (table, key) in tables.items()
        if table
    }
    return assemble_log(blocks_by_table, rows.config, "log")


def to_samples(log, config, extra_features=()):
    return build_samples(log, find_split(log, config.split), list_features(log, extra_features))


def to_rows(blocks):
    """Return the rows as dicts, with `event_time` also as `ts` in microseconds."""
    table = blocks.to_table()
    return table.append_column("ts", table["event_time"].cast("int64")).to_pylist()


def join_snapshot_rows(user, ad, features):
    """Return all features of one user and one ad, which are rows of a snapshot."""
    row = user | ad
    for key in group_pair_features(features):
        for pair in user[get_pairs_column(key)] or []:
            if ad[key] and pair[key].lower() == ad[key].lower():
                row |= {name: value for name, value in pair.items() if name != key}
    return row


def make_random_rows(seed, flags=False, session_ids=False, own_product=False):
    """Use few users and ads and coarse timestamps, so ties, repeats and window edges are common."""
    rng = random.Random(seed)
    users, ads = ["u1", "u2", "u3", "007"], ["a", "b", "c", "unlisted"]
    burst_starts = [rng.randrange(0, 50 * 60, 10) for _ in range(9)]

    def sample_minute():
        return (
            rng.choice(burst_starts) + rng.randrange(0, 90, 10) + rng.choice([0] * 6 + [1 / MINUTE])
        )

    events = []
    for index in range(260):
        kind = DISPLAY if flags else rng.choice([DISPLAY] * 3 + [CLICK] * 2 + [ACTIVITY])
        row = make_event(
            sample_minute(), kind, None if kind == ACTIVITY else rng.choice(ads), rng.choice(users)
        )
        if kind == DISPLAY:
            row |= {"position": float(index + 1), "context_screen": rng.choice(["x", "y", None])}
        if session_ids:
            row["session_id"] = rng.choice(["s1", "s1", "s2", None])
        if flags:
            dwell = rng.choice([None, 0.0, rng.uniform(0, 100)])
            row |= {"click": rng.randint(0, 1), "order": int(rng.random() < 0.2), "dwell": dwell}
        events.append(row)
    orders = []
    for index in range(0 if flags else 20):
        user, order_minute = rng.choice([*users, "buyer"]), sample_minute()
        for _ in range(rng.randint(1, 3)):
            line = {"product_id": rng.choice("pqr"), "quantity": rng.choice([1.0, 2.0, None])}
            orders.append(
                make_order(order_minute + rng.choice([0, 0, 0, 10]), f"o{index}", user, **line)
            )
    return Rows(
        events,
        orders,
        ads=[
            {"ad_id": "a", "creative_type": "video", "product_id": "p", "start_time": T0 - HOUR},
            {"ad_id": "b", "main_color": "red", "product_id": "q"},
            {"ad_id": "c", "design_style": "bold"},
        ],
        products=[{"product_id": "p", "category": "food", "price": 2.5}],
        users=[{"user_id": "u1", "user_attr_age": 30.0}, {"user_id": "idle", "user_attr_age": 9.0}],
        config=Config.model_validate(
            {
                # Daylight saving time starts during this log.
                "timezone": "America/New_York",
                "labels": {
                    "order_window_hours": 2,
                    "long_order_window_days": 0.5,
                    "own_product_orders": own_product,
                },
            }
        ),
    )
