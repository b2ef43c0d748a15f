"""The ads that a user's recent clicks, orders and displays exclude from their list."""

import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import decode_text_columns, without_anonymous
from recsys_spark.arrays.versions import select_versions
from recsys_spark.config import parse_duration
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import LogBlock
from recsys_spark.labels.events import select_events, with_key_columns

PAIR_KEYS = ["user_id", "ad_id"]


def find_excluded_pairs(log: LogBlock, timestamp_us: int) -> pa.Table | None:
    """Return `user_id` and `ad_id`, or None if no rule of `log` depends on a user's history.

    Unlike in features, a flag counts from the time of its row: it is in the log, so it is known.
    For the same reason, `received_time` matters only for a timestamp before the end of the log.
    """
    rules, parts = log.metadata.declarations.rules, []

    def select_recent(rows: pa.Table, window: str, key: str = "ad_id") -> pa.Table:
        start = timestamp_us - parse_duration(window)
        rows = rows.filter((pc.field("ts") >= start) & (pc.field("ts") < timestamp_us))
        if "received_time" in rows.column_names and timestamp_us <= log.metadata.end:
            rows = rows.filter(pc.field("received_time") < timestamp_us)
        rows = with_key_columns(log, without_anonymous(rows), [key]).select(["user_id", key])
        return decode_text_columns(rows).drop_null()

    if window := rules.exclude.click:
        parts.append(select_recent(select_events(log, "click"), window))
    if window := rules.exclude.order:
        if log.orders is None and not log.has_column("order"):
            raise UserError("rules.exclude.order needs the user_order table, or an order flag.")
        orders = select_events(log, "order")
        if "ad_id" in orders.column_names:
            parts.append(select_recent(orders, window))
        elif "product_id" not in orders.column_names or not log.ads["product_id"].drop_null():
            raise UserError("rules.exclude.order needs a product_id in user_order and in ads.")
        products = select_recent(orders, window, "product_id").group_by(["user_id", "product_id"])
        ads = decode_text_columns(
            select_versions(log.ads, "ad_id", timestamp_us).select(["ad_id", "product_id"])
        )
        parts.append(products.aggregate([]).join(ads, "product_id", join_type="inner"))
    if cap := rules.frequency_cap:
        displays = select_recent(log.displays, cap.window).group_by(PAIR_KEYS)
        parts.append(
            displays.aggregate([([], "count_all")]).filter(pc.field("count_all") >= cap.displays)
        )
    return pa.concat_tables(part.select(PAIR_KEYS) for part in parts) if parts else None
