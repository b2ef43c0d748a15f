"""A DataFrame whose partitions are hash buckets (blocks), and the kernel that reads each block.

Per-user work runs on whole blocks, as NumPy operations. Work across users is Spark SQL on
`Blocks.to_dataframe`.
"""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession

from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.arrays.tables import (
    argsort_by_keys,
    decode_text_columns,
    encode_text_columns,
    with_columns,
)
from recsys_spark.arrays.types import Array
from recsys_spark.spark.dataframes import union_by_name
from recsys_spark.spark.kernels import MAX_CHUNK_ROWS, Batches, Kernel, Packed, unpack_values

type Route = Callable[[pa.Table], Array]

MAX_BLOCK_ROWS, MIN_BLOCK_ROWS = MAX_CHUNK_ROWS, 50_000
BLOCKS_PER_SUMMARY = 32  # a per-key summary is about this many times smaller than its rows


def choose_block_count(row_count: int, slot_count: int) -> int:
    """Return a multiple of `slot_count`, unless task startup would take longer than the work."""
    return max(
        1,
        min(
            -(-row_count // (MAX_BLOCK_ROWS * slot_count)) * slot_count,
            -(-row_count // MIN_BLOCK_ROWS),
        ),
    )


@dataclass(frozen=True)
class Input:
    """Packed rows. `merge` combines the values that one block receives from them."""

    rows: DataFrame
    merge: Callable[[list[Any]], Any]
    is_partitioned: bool  # whether each partition of `rows` is one block


@dataclass(frozen=True)
class Blocks[T]:
    """`compute` receives a block's index and its merged `inputs` by id.

    Every transformation must accept an empty block, because the driver infers the schema by
    applying it to one.
    """

    spark: SparkSession
    block_count: int
    compute: Callable[[int, Mapping[str, Any]], T]
    make_empty: Callable[[], T]
    inputs: Mapping[str, Input] = field(default_factory=dict)

    @cached_property
    def empty(self) -> T:
        return self.make_empty()

    @property
    def kernel(self) -> Kernel[T]:
        compute, merges = self.compute, {key: item.merge for key, item in self.inputs.items()}

        def read_block(batches: Batches) -> Iterator[T]:
            index, values = unpack_values(batches)
            if index is not None:
                yield compute(index, {key: merges[key](values.pop(key, [])) for key in merges})

        return Kernel(_partition_inputs(self.spark, self.block_count, self.inputs), read_block)

    def map[U](self, transform: Callable[[T], U]) -> Blocks[U]:
        compute = self.compute
        return Blocks(
            self.spark,
            self.block_count,
            lambda index, values: transform(compute(index, values)),
            lambda: transform(self.empty),
            self.inputs,
        )

    def zip[U](self, other: Blocks[U]) -> Blocks[tuple[T, U]]:
        """Pair the blocks with equal indices. Inputs in different DataFrames are shuffled."""
        assert self.block_count == other.block_count
        left, right = self.compute, other.compute
        return Blocks(
            self.spark,
            self.block_count,
            lambda index, values: (left(index, values), right(index, values)),
            lambda: (self.empty, other.empty),
            {**self.inputs, **other.inputs},
        )

    def with_index(self) -> Blocks[tuple[int, T]]:
        return Blocks(self.spark, self.block_count, lambda index, _: index, int).zip(self)

    def persist_to_disk(self) -> Blocks[T]:
        """Persist on the executors' disks, so that the heap need not grow with the data."""
        return self._materialize_blocks(lambda rows: rows.persist(StorageLevel.DISK_ONLY))

    def checkpoint(self) -> Blocks[T]:
        """Compute the blocks now and drop their query plan, which would grow in a loop."""
        return self._materialize_blocks(
            lambda rows: rows.localCheckpoint(storageLevel=StorageLevel.DISK_ONLY)
        )

    def _materialize_blocks(self, store: Callable[[DataFrame], DataFrame]) -> Blocks[T]:
        # A unique id also keeps Spark from reusing the cache of a source that has since changed.
        input_id = uuid.uuid4().hex
        rows = self.with_index().kernel.map(lambda block: (block[0], input_id, block[1]))
        stored = Input(store(rows.to_packed_rows()), itemgetter(0), is_partitioned=True)
        return _read_input(self.spark, self.block_count, input_id, stored, lambda: self.empty)

    def unpersist(self) -> None:
        for item in self.inputs.values():
            item.rows.unpersist()

    def collect(self) -> list[T]:
        """Collect all blocks to the driver. Each must be small."""
        return self.kernel.collect()

    def sum(self: Blocks[Array]) -> Array:
        """Sum the arrays. The driver receives at most `BLOCKS_PER_SUMMARY` of them."""
        if self.block_count <= BLOCKS_PER_SUMMARY:
            return np.asarray(np.sum(self.collect(), axis=0))
        input_id, count = uuid.uuid4().hex, -(-self.block_count // BLOCKS_PER_SUMMARY)
        rows = self.with_index().kernel.map(lambda block: (block[0] % count, input_id, block[1]))
        partial_sums = Input(rows.to_packed_rows(), partial(np.sum, axis=0), is_partitioned=False)
        return _read_input(self.spark, count, input_id, partial_sums, lambda: self.empty).sum()

    def select(self: Tables, names: Iterable[str]) -> Tables:
        unique_names = list(dict.fromkeys(names))
        return self.map(lambda rows: rows.select(unique_names))

    def count_rows(self: Tables) -> int:
        return int(np.sum(self.map(len).collect()))

    def to_table(self: Tables) -> pa.Table:
        """Collect all rows to the driver. The caller must limit the row count."""
        return pa.concat_tables(self.map(decode_text_columns).collect()).combine_chunks()

    def to_dataframe(self: Tables) -> DataFrame:
        """Return a DataFrame with typed columns, and one partition per block."""
        return self.kernel.to_dataframe(self.empty.schema)

    def partition_by(self: Tables, keys: Sequence[str], count: int | None = None) -> Tables:
        """Hash-partition by `keys`. Results with equal `keys` and `count` can be zipped."""
        count = count or self.block_count
        if count == self.block_count == 1:
            return self.map(encode_text_columns)
        return shuffle_tables(
            [self.kernel], self.empty.schema, partial(hash_rows, keys=keys), count
        )


type Tables = Blocks[pa.Table]


def create_single_block(spark: SparkSession, rows: pa.Table) -> Tables:
    """Return `rows`, a table on the driver, as one block."""
    return Blocks(spark, 1, lambda *_: rows, rows.schema.empty_table)


def colocate_blocks[K, T](blocks: Mapping[K, Blocks[T]]) -> dict[K, Blocks[T]]:
    """Persist the inputs of `blocks` in one DataFrame, so that zipping them needs no shuffle."""
    first, inputs = next(iter(blocks.values())), {**item.inputs for item in blocks.values()}
    if len({id(item.rows) for item in inputs.values()}) < 2:
        return dict(blocks)
    rows = _partition_inputs(first.spark, first.block_count, inputs).persist(StorageLevel.DISK_ONLY)
    return {
        name: replace(
            item, inputs={key: Input(rows, inputs[key].merge, True) for key in item.inputs}
        )
        for name, item in blocks.items()
    }


def shuffle_tables(
    sources: Sequence[Kernel[pa.Table]], schema: pa.Schema, route: Route, count: int
) -> Tables:
    """Move each row of `sources` to the block with index `route(rows) % count`."""
    input_id = uuid.uuid4().hex
    serialized_empty = _serialize_table(decode_text_columns(schema.empty_table()))

    def split_tables(tables: Iterable[pa.Table]) -> Iterator[Packed]:
        for rows in tables:
            sizes = np.array([len(rows)])
            if count > 1:
                indices = (route(rows).astype(np.uint64) % np.uint64(count)).astype(np.int64)
                rows, sizes = rows.take(argsort_by_keys(indices)), np.bincount(indices)
            rows, starts = decode_text_columns(rows), sizes.cumsum() - sizes
            for index in np.flatnonzero(sizes).tolist():
                yield index, input_id, _serialize_table(rows.slice(starts[index], sizes[index]))

    def merge_slices(slices: list[pa.Buffer]) -> pa.Table:
        parts = (pa.ipc.open_stream(part).read_all() for part in slices or [serialized_empty])
        return encode_text_columns(pa.concat_tables(parts).combine_chunks())

    rows = union_by_name(
        *(
            source.map_partitions(split_tables).to_packed_rows(index)
            for index, source in enumerate(sources)
        )
    )
    slices = Input(rows, merge_slices, is_partitioned=False)
    return _read_input(rows.sparkSession, count, input_id, slices, lambda: merge_slices([]))


def with_block_index(blocks: Tables) -> Tables:
    """Add the column `block`, by which `return_to_blocks` routes results that derive from a row."""
    return blocks.with_index().map(
        lambda block: with_columns(block[1], {"block": np.full(len(block[1]), block[0], np.int32)})
    )


def return_to_blocks(results: Kernel[pa.Table], schema: pa.Schema, count: int) -> Tables:
    """Move each row of `results` to the block in its `block` column."""
    blocks = shuffle_tables([results], schema, lambda rows: rows["block"].to_numpy(), count)
    return blocks.map(lambda rows: rows.drop_columns("block"))


def _read_input[T](
    spark: SparkSession, count: int, input_id: str, source: Input, make_empty: Callable[[], T]
) -> Blocks[T]:
    return Blocks(spark, count, lambda _, values: values[input_id], make_empty, {input_id: source})


def _partition_inputs(spark: SparkSession, count: int, inputs: Mapping[str, Input]) -> DataFrame:
    """Return the packed rows of `inputs`, with one non-empty partition per block."""
    unique_inputs = {id(item.rows): item for item in inputs.values()}.values()
    input_filter = f"input IS NULL OR input IN ({', '.join(map(repr, inputs))})"
    sources = [
        item.rows.where(input_filter) if item.is_partitioned else item.rows
        for item in unique_inputs
    ]
    if [item.is_partitioned for item in unique_inputs] == [True]:
        return sources[0]
    # A row without content starts the kernel of a block that has no other row.
    markers = spark.range(count, numPartitions=1 if sources else count).selectExpr(
        "int(id) block", "binary(NULL) content"
    )
    return union_by_name(*sources, markers).repartitionById(count, "block") if sources else markers


def _serialize_table(rows: pa.Table) -> pa.Buffer:
    """Serialize to Arrow IPC, which unlike pickle copies only the rows of a slice."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as stream:
        stream.write_table(rows)
    return sink.getvalue()
