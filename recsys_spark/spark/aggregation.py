"""Aggregation across blocks: each block is pre-aggregated in Arrow, and Spark SQL merges them."""

from collections.abc import Mapping, Sequence
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recsys_spark.arrays.tables import aggregate_by, choose_sum_or_min, count_by
from recsys_spark.spark.blocks import BLOCKS_PER_SUMMARY, Tables

SPARK_AGGREGATE_BY_NAME = {"sum": F.sum, "min": F.min, "max": F.max}


def aggregate_by_key(
    blocks: Tables, keys: Sequence[str], functions: Mapping[str, str]
) -> DataFrame:
    """Group by `keys`. `functions` maps each aggregated column to "sum", "min" or "max"."""
    summaries = blocks.map(partial(aggregate_by, keys=keys, functions=functions)).to_dataframe()
    # The partition count does not depend on the session's settings.
    summaries = summaries.repartition(-(-blocks.block_count // BLOCKS_PER_SUMMARY), *keys)
    aggregates = [
        SPARK_AGGREGATE_BY_NAME[function](f"`{name}`").alias(name)
        for name, function in functions.items()
    ]
    return summaries.groupBy(*keys).agg(*aggregates) if aggregates else summaries.distinct()


def sum_by_key(blocks: Tables, keys: Sequence[str], min_columns: Sequence[str] = ()) -> DataFrame:
    """Group by `keys` and sum the other columns, or for `min_columns` take the minimum."""
    return aggregate_by_key(blocks, keys, choose_sum_or_min(blocks.empty, keys, min_columns))


def count_by_key(blocks: Tables, key: str) -> DataFrame:
    """Return each distinct value of `key` with its `count`."""
    return sum_by_key(blocks.map(partial(count_by, key=key)), [key])


def find_most_frequent(counts: DataFrame, key: str, limit: int) -> pa.Table:
    """Return the `limit` rows of `counts` with the highest `count`. Ties go to the lower `key`."""
    return counts.orderBy(F.desc("count"), F.asc_nulls_last(key)).limit(limit).toArrow()
