"""Detects placeholder ids: a `user_id` for all unknown visitors, or an `order_id` for no order."""

import math

import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import count_by, select_most_frequent, without_anonymous
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import Log

# A placeholder has more than this multiple of the reference user's event count.
MIN_RATIO = 20
# The reference user has this rank by event count, since a log can have several placeholders.
REFERENCE_RANK = 10
# These ids have a lower minimum ratio, which applies regardless of `max_user_share`.
MIN_RATIO_BY_COMMON_PLACEHOLDER = {"0": 5, "-1": 2, "unknown": 2, "anonymous": 2, "guest": 2}
MIN_USERS_OF_PLACEHOLDER_ORDER = 10


def require_no_placeholder_user(log: Log, max_user_share: float, source_name: str) -> None:
    def count_events(events: pa.Table) -> pa.Table:
        counts = without_anonymous(count_by(events, "user_id"))
        return select_most_frequent(counts, "user_id", REFERENCE_RANK)

    users = select_most_frequent(log.events.map(count_events).to_table(), "user_id", REFERENCE_RANK)
    if not len(users):
        raise UserError(
            f"{source_name} has no user id on any row, so there are no users to rank ads for."
        )
    if len(users) < REFERENCE_RANK or max_user_share == 1:
        return
    *top_users, reference = users.to_pylist()
    for user in top_users:
        event_fraction, user_id = user["count"] / log.metadata.events, user["user_id"]
        min_ratio = MIN_RATIO_BY_COMMON_PLACEHOLDER.get(
            user_id.lower(), MIN_RATIO if event_fraction > max_user_share else math.inf
        )
        if user["count"] > min_ratio * reference["count"]:
            raise UserError(
                f"{source_name}: the user id '{user_id}' has {event_fraction:.0%} of the events, "
                "so it is probably a placeholder for unknown visitors.\nList it in "
                "tables.user_app_behavior.null_values, or set max_user_share=1 if it is one user."
            )


def require_no_placeholder_order(log: Log) -> None:
    """Raise UserError if the `order_id` "0" or "-1" is shared by implausibly many users.

    A join of sessions with orders can assign such an id to every row without an order.
    """
    if not log.orders:
        return

    def count_users(order_lines: pa.Table) -> list[int]:
        return [
            len(order_lines["user_id"].filter(pc.equal(order_lines["order_id"], order_id)).unique())
            for order_id in ("0", "-1", "1")
        ]

    # If each user's orders are numbered from 0, many users also have the `order_id` "1".
    *user_counts, reference_count = map(
        sum, zip(*log.orders.map(count_users).collect(), strict=True)
    )
    for order_id, user_count in zip(("0", "-1"), user_counts, strict=True):
        if user_count > MIN_USERS_OF_PLACEHOLDER_ORDER * max(reference_count, 1):
            raise UserError(
                f"user_order: {user_count:,} users have the order id '{order_id}', so it probably "
                "stands for no order.\nRemove those rows, or list it in "
                "tables.user_order.null_values and raise max_rejected_share."
            )
