"""8-dimensional user vectors: 2 activity features, and 6 for the content of the clicked ads."""

from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from recsys_spark.arrays.as_of_index import AsOfIndex, AsOfWindow
from recsys_spark.arrays.tables import (
    get_existing_columns,
    sum_by,
    to_millionths,
    with_columns,
    without_anonymous,
)
from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY, MONEY_COLUMNS, SEGMENT_IDS
from recsys_spark.definitions.declared_columns import is_declared_column
from recsys_spark.features.facts import COUNTS, get_ad_events
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.segments.clustering import Centres
from recsys_spark.spark.blocks import (
    BLOCKS_PER_SUMMARY,
    MAX_BLOCK_ROWS,
    Tables,
    choose_block_count,
)
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.spark.vectors import Matrix, as_lists

CONTENT_COLUMNS = [f"taste_{axis}" for axis in range(6)]
ATTRIBUTE_BUCKETS = 64
# The ranker already has the counts as features, so segments should depend mostly on content.
ACTIVITY_WEIGHT = 0.25


def hash_attributes(ads: DataFrame) -> DataFrame:
    """Return `ad_id`, and the hash bucket of each string attribute as `bucket_<name>`."""
    buckets = (
        f"IF(`{name}` IS NULL, NULL, pmod(hash('{name}', lower(`{name}`)), {ATTRIBUTE_BUCKETS})) "
        f"`bucket_{name}`"
        for name, dtype in ads.dtypes
        if dtype == "string"
        and name not in ("ad_id", "caption", "product_id", *MONEY_COLUMNS)
        and not is_declared_column(name)
    )
    return ads.selectExpr("ad_id", *buckets)


def build_ad_content(ads: pa.Table, rows: Array) -> Matrix:
    """Return content vectors for the indices `rows`: caption components and bucket indicators."""
    ads, indicators = ads.take(rows), np.zeros((len(rows), ATTRIBUTE_BUCKETS + 1))
    caption_components = [
        ads[name].fill_null(0).to_numpy()
        for name in ads.column_names
        if name.startswith("caption_")
    ]
    for name in ads.column_names:
        if name.startswith("bucket_"):
            indicators[np.arange(len(ads)), ads[name].fill_null(ATTRIBUTE_BUCKETS).to_numpy()] = 0.5
    return np.column_stack([np.zeros(len(ads)), *caption_components, indicators[:, :-1]])


def compute_user_vectors(log: Log, until_us: int, include_inactive: bool = False) -> DataFrame:
    """Return `user_id` and `vector` for the users with an ad event before `until_us`.

    With `include_inactive`, the other users are included with zero vectors.
    """

    def compute_block_vectors(block: LogBlock) -> pa.Table:
        users = pa.table({"user_id": block.user_ids})
        vectors = _compute_vectors(block, users, np.full(len(users), until_us))
        rows = with_columns(users, {"vector": as_lists(vectors)})
        return rows if include_inactive else rows.filter(vectors[:, : len(COUNTS)].any(axis=1))

    estimated_user_count = log.events.block_count * MAX_BLOCK_ROWS // BLOCKS_PER_SUMMARY
    block_count = choose_block_count(estimated_user_count, get_parallelism(log.events.spark))
    return log.map(compute_block_vectors).partition_by(["user_id"], block_count).to_dataframe()


def compute_segment_facts(log: Log, centres: Centres, known_from: int) -> Tables:
    """Return each user's segment at the end of each day on which the user has an ad event.

    `centres` were fitted on events before `known_from`, so no fact is visible before that time.
    """
    return log.map(partial(_compute_block_segment_facts, centres=centres, known_from=known_from))


def _compute_block_segment_facts(log: LogBlock, centres: Centres, known_from: int) -> pa.Table:
    events, start = _get_user_ad_events(log), log.metadata.first_display
    days = (events["ts"].to_numpy() - start) // DAY + 1
    rows = sum_by(pa.table({"user_id": events["user_id"], "day": days}), ["user_id", "day"])
    days = rows["day"].to_numpy()
    segments = centres.find_nearest(_compute_vectors(log, rows, days * DAY + start))
    facts = {
        "ts": np.maximum(days * DAY + start, known_from) - 1,
        "dated_segment": days * SEGMENT_IDS + segments,
    }
    return with_columns(rows.select(["user_id"]), facts)


def _get_user_ad_events(log: LogBlock) -> pa.Table:
    events = without_anonymous(get_ad_events(log))
    return events.filter(events["ts"].to_numpy() >= log.metadata.first_display)


def _compute_vectors(log: LogBlock, users: pa.Table, times: Array) -> Matrix:
    def find_window(facts: pa.Table) -> AsOfWindow:
        return AsOfIndex(facts, users, ["user_id"]).find_before(times)

    events = _get_user_ad_events(log)
    clicks, content_columns = (
        events.filter(events["is_click"]),
        get_existing_columns(log.ads, *CONTENT_COLUMNS),
    )
    ads = log.look_up_ads(clicks, content_columns, "event_ts")
    embeddings = {name: np.zeros(len(clicks), np.int64) for name in CONTENT_COLUMNS}
    embeddings |= {
        name: to_millionths(ads[name].fill_null(0).to_numpy().astype(float))
        for name in content_columns
    }
    event_window, click_window = find_window(events), find_window(with_columns(clicks, embeddings))
    days = np.maximum((times - log.metadata.first_display) / DAY, 1)
    activity = [np.log1p(event_window.sum(name) / days) * ACTIVITY_WEIGHT for name in COUNTS]
    # The mean embedding of the clicked ads, shrunk toward the average ad by one pseudo-count.
    smoothed_click_count = click_window.sum("click_count") + 1
    return np.column_stack(
        [
            *activity,
            *(click_window.sum(name) / 1e6 / smoothed_click_count for name in CONTENT_COLUMNS),
        ]
    )
