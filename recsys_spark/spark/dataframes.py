"""DataFrame helpers that several packages need."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from recsys_spark.arrays.tables import decode_text_columns
from recsys_spark.errors import UserError


def create_dataframe(spark: SparkSession, rows: pa.Table) -> DataFrame:
    """Convert `rows`, a table on the driver, to a DataFrame."""
    return spark.createDataFrame(decode_text_columns(rows))


def to_naive_timestamp(micros: Column) -> Column:
    """Convert microseconds since the epoch to TIMESTAMP_NTZ, ignoring the session time zone."""
    epoch = F.expr("TIMESTAMP_NTZ '1970-01-01 00:00:00'")
    return epoch + F.expr("INTERVAL '0.000001' SECOND") * micros


def union_by_name(*parts: DataFrame) -> DataFrame:
    """Return the union of `parts`, with nulls for the columns that a part lacks."""
    return reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), parts)


def with_spark_columns(rows: DataFrame, columns: dict[str, Column]) -> DataFrame:
    """Like `DataFrame.withColumns`, which over Spark Connect rejects an empty mapping."""
    return rows.withColumns(columns) if columns else rows


def with_arrow_columns(
    rows: DataFrame,
    keep: Sequence[str],
    read: Sequence[str],
    add: Mapping[str, str],
    compute: Callable[[pa.RecordBatch], Sequence[Any]],
) -> DataFrame:
    """Return the `keep` columns, and new columns that `compute` derives from each Arrow batch.

    `read` names the input columns of `compute`. `add` maps each new column to its Spark type.
    """

    def extend_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield pa.record_batch([*(batch[name] for name in keep), *compute(batch)], [*keep, *add])

    new_columns = (F.lit(None).cast(data_type).alias(name) for name, data_type in add.items())
    schema = rows.select(*keep, *new_columns).schema
    return rows.select(*dict.fromkeys((*keep, *read))).mapInArrow(extend_batches, schema)


def collect_up_to(rows: DataFrame, limit: int, description: str, hint: str = "") -> pa.Table:
    """Collect `rows` in order, or raise `UserError` if there are more than `limit`.

    This counts the rows first, because `DataFrame.limit` does not guarantee their order.
    """
    if (count := rows.count()) > limit:
        raise UserError(
            f"There are {count:,} {description}, over the limit of {limit:,}. {hint}".strip()
        )
    return rows.toArrow()


def run_concurrently(*actions: Callable[[], Any]) -> list[Any]:
    """Run independent Spark `actions` in threads, so that planning overlaps with execution."""
    with ThreadPoolExecutor(len(actions)) as pool:
        return list(pool.map(lambda action: action(), actions))
