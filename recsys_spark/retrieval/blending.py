"""Distributed blending of ranked lists, one block of users at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.arrays.tables import argsort_by_keys, factorize_sorted, is_repeat
from recsys_spark.retrieval.lists import Lists, fuse_lists
from recsys_spark.spark.blocks import Tables, choose_block_count, shuffle_tables
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.spark.kernels import Kernel

ENTRY_SCHEMA = pa.schema(
    {"user_id": pa.string(), "rank": pa.int32(), "item_id": pa.string(), "list": pa.int32()}
)


def blend_lists(
    lists: Sequence[Kernel[pa.Table]], weights: Sequence[float], top_k: int, rows: int
) -> Tables:
    """Blend tables with `user_id`, `rank` and `item_id` by weighted reciprocal rank.

    `rows` is the approximate total row count. An item that occurs more than once in a list keeps
    its best rank.
    """

    def add_list_index(part: pa.Table, list_index: int) -> pa.Table:
        part = part.append_column("list", pa.array(np.full(len(part), list_index)))
        return part.select(ENTRY_SCHEMA.names).cast(ENTRY_SCHEMA)

    entries = [
        kernel.map(partial(add_list_index, list_index=list_index))
        for list_index, kernel in enumerate(lists)
    ]
    block_count = choose_block_count(rows, get_parallelism(lists[0].rows.sparkSession))
    by_user = shuffle_tables(
        entries, ENTRY_SCHEMA, partial(hash_rows, keys=["user_id"]), block_count
    )
    return by_user.map(partial(_blend_block, weights=weights, top_k=top_k))


def _blend_block(entries: pa.Table, weights: Sequence[float], top_k: int) -> pa.Table:
    (user_ids, users), (item_ids, items) = (
        factorize_sorted(entries["user_id"]),
        factorize_sorted(entries["item_id"]),
    )
    list_indices, ranks = entries["list"].to_numpy(), entries["rank"].to_numpy()
    order = argsort_by_keys(users, ranks, items)
    order = order[~is_repeat(entries.take(order), ["list", "user_id", "item_id"])]
    rows_by_list = (order[list_indices[order] == list_index] for list_index in range(len(weights)))
    parts = [Lists(users[rows], ranks[rows], items[rows], ranks[rows]) for rows in rows_by_list]
    return pa.table(to_record_batch(fuse_lists(parts, weights, top_k), user_ids, item_ids))


def group_items_by_user(lists: DataFrame) -> DataFrame:
    """Return `user_id` and `items`, the array of the user's item ids in rank order."""
    items = F.sort_array(F.collect_list(F.struct("rank", "item_id")))["item_id"]
    return lists.groupBy("user_id").agg(items.alias("items"))


def to_record_batch(lists: Lists, user_ids: pa.Array, item_ids: pa.Array) -> pa.RecordBatch:
    return pa.record_batch(
        {
            "user_id": user_ids.take(lists.users),
            "rank": lists.ranks,
            "item_id": item_ids.take(lists.items),
            "score": lists.scores.astype(float),
        }
    )
