"""Delivery so far according to the log: clicks per ad, and displays per user and ad."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.as_of_index import AsOfIndex
from recsys_spark.arrays.tables import look_up, to_float_array, with_columns
from recsys_spark.arrays.types import Array
from recsys_spark.features.facts import get_ad_events
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.spark.aggregation import sum_by_key
from recsys_spark.spark.blocks import Tables


def count_clicks_in_flight(log: Log, campaigns: pa.Table, now: int) -> Array:
    """Count the clicks of each campaign from its `start_time` until `now` (exclusive).

    The count is NaN for an ad that is in neither the ad profiles nor the events of `log`.
    """
    flights = campaigns.select(["ad_id", "start_time"])

    def flag_clicks(block: LogBlock) -> pa.Table:
        events = with_columns(block.events.select(["ad_id", "ts"]), {"is_click": block.is_click})
        events = events.filter(pc.is_in(events["ad_id"], flights["ad_id"].combine_chunks()))
        start_times = look_up(flights, events, ["ad_id"])["start_time"].fill_null(0).to_numpy()
        is_click = np.asarray(events["is_click"])
        times = events["ts"].to_numpy()
        return pa.table(
            {
                "ad_id": events["ad_id"],
                "clicks": 1 * (is_click & (start_times <= times) & (times < now)),
            }
        )

    click_counts = to_float_array(
        look_up(sum_by_key(log.map(flag_clicks), ["ad_id"]).toArrow(), campaigns, ["ad_id"])[
            "clicks"
        ]
    )
    is_listed = pc.is_in(campaigns["ad_id"], log.ad_profiles["ad_id"].combine_chunks())
    return np.where(is_listed, np.nan_to_num(click_counts), click_counts)


def with_recent_displays(candidates: Tables, log: Log, since: int, now: int) -> Tables:
    """Add `recent_displays`, the display count of each user and ad in [`since`, `now`).

    `candidates` must be partitioned like the blocks of `log`.
    """

    def count_displays(block: tuple[LogBlock, pa.Table]) -> pa.Table:
        events = get_ad_events(block[0]).filter(pc.field("ts") >= since)
        window = AsOfIndex(events, block[1], ["user_id", "ad_id"]).find_before(now)
        return with_columns(block[1], {"recent_displays": window.sum("is_display")})

    return log.blocks.zip(candidates).map(count_displays)
