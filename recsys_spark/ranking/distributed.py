"""Distributed ranking: each task has all ads, streams its users, and outputs only their top K."""

from collections.abc import Iterator
from typing import Protocol

import pyarrow as pa
from pyspark.sql import DataFrame

from recsys_spark.arrays.tables import as_batch, decode_text_columns
from recsys_spark.spark.kernels import Batches, to_spark_schema


class AnyRanker(Protocol):
    @property
    def schema(self) -> pa.Schema: ...

    def rank(
        self, users: pa.RecordBatch, objective: str, top_k: int
    ) -> Iterator[pa.RecordBatch]: ...


def rank_block(users: pa.Table, ranker: AnyRanker, objective: str, top_k: int) -> pa.Table:
    lists = ranker.rank(as_batch(decode_text_columns(users)), objective, top_k)
    return pa.Table.from_batches(lists, ranker.schema)


def rank_users(users: DataFrame, ranker: AnyRanker, objective: str, top_k: int) -> DataFrame:
    """Rank `users` one Arrow batch at a time, so that memory use does not grow with `top_k`."""

    def rank_batches(batches: Batches) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield from ranker.rank(batch, objective, top_k)

    return users.mapInArrow(rank_batches, to_spark_schema(ranker.schema))
