"""Runs Arrow kernels on the partitions of a DataFrame, through `mapInArrow`.

Spark SQL converts every value that crosses the JVM. A table that only another kernel or the driver
reads is therefore serialized into a binary column, as rows of `PACKED_SCHEMA`.
"""

import gc
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from recsys_spark.arrays.tables import decode_text_columns

type Batches = Iterable[pa.RecordBatch]
type Packed = tuple[int, str, Any]  # the index of the target block, the input id, and a value

MAX_CHUNK_ROWS = 600_000
ROWS_PER_BATCH = 10_000
BYTES_PER_PACKED_ROW = 2**20  # small rows keep the JVM's heap independent of the block size
PACKED_SCHEMA = pa.schema(
    {
        "block": pa.int32(),
        "input": pa.string(),
        "value_id": pa.string(),
        "offset": pa.int64(),
        "content": pa.binary(),
    }
)
SPARK_TYPE_BY_ARROW_TYPE = {
    pa.null(): T.NullType(),
    pa.bool_(): T.BooleanType(),
    pa.int8(): T.ByteType(),
    pa.int16(): T.ShortType(),
    pa.int32(): T.IntegerType(),
    pa.int64(): T.LongType(),
    pa.float32(): T.FloatType(),
    pa.float64(): T.DoubleType(),
    pa.string(): T.StringType(),
    pa.binary(): T.BinaryType(),
    pa.timestamp("us", "UTC"): T.TimestampType(),
}


@dataclass(frozen=True)
class Kernel[T]:
    """A function from each partition of `rows` to any number of values, usually Arrow tables.

    Functions are composed before they are handed to Spark, so that one Python worker runs all.
    """

    rows: DataFrame
    run: Callable[[Batches], Iterable[T]]

    def map[U](self, transform: Callable[[T], U]) -> Kernel[U]:
        return self.map_partitions(lambda values: map(transform, values))

    def map_partitions[U](self, transform: Callable[[Iterable[T]], Iterable[U]]) -> Kernel[U]:
        run = self.run
        return Kernel(self.rows, lambda batches: transform(run(batches)))

    def to_dataframe(self: Kernel[pa.Table], schema: pa.Schema) -> DataFrame:
        def to_batches(tables: Iterable[pa.Table]) -> Batches:
            for table in tables:
                yield from decode_text_columns(table).to_batches(ROWS_PER_BATCH)

        return _map_in_arrow(self.map_partitions(to_batches), schema)

    def to_packed_rows(
        self: Kernel[Packed], source_index: int = 0, barrier: bool = False
    ) -> DataFrame:
        """Kernels that feed the same input must differ in `source_index`."""
        pack = partial(_pack_values, source_index=source_index)
        return _map_in_arrow(self.map_partitions(pack), PACKED_SCHEMA, barrier)

    def collect(self, barrier: bool = False) -> list[T]:
        """Collect the values in partition order. `barrier` starts all tasks at the same time."""
        rows = self.map(lambda value: (0, "", value)).to_packed_rows(barrier=barrier)
        return list(unpack_values(rows.toArrow().to_batches())[1][""])


def _map_in_arrow(
    kernel: Kernel[pa.RecordBatch], schema: pa.Schema, barrier: bool = False
) -> DataFrame:
    run = kernel.run

    def run_kernel(batches: Batches) -> Iterator[pa.RecordBatch]:
        _freeze_imported_objects()
        yield from run(batches)
        deque(batches, maxlen=0)  # Spark reuses only a worker that has read all of its input

    return kernel.rows.mapInArrow(run_kernel, to_spark_schema(schema), barrier)


@cache
def _freeze_imported_objects() -> None:
    """Shorten the garbage collection that a Python worker runs after every task."""
    gc.freeze()


def _pack_values(values: Iterable[Packed], source_index: int) -> Batches:
    context = TaskContext.get()
    assert context
    for index, (block, input_id, value) in enumerate(values):
        # Spark can run the partitions of several sources in one task, under one partition id.
        value_id = f"{source_index:06}-{context.partitionId():09}-{index:09}"
        content = _serialize_value(value)
        del value
        for offset in range(0, len(content), BYTES_PER_PACKED_ROW):
            row = (
                block,
                input_id,
                value_id,
                offset,
                content[offset : offset + BYTES_PER_PACKED_ROW],
            )
            yield pa.record_batch([[field] for field in row], PACKED_SCHEMA)


def _serialize_value(value: Any) -> bytes:
    """Compress here, because the JVM copies each byte several times on its way to a task."""
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, "lz4") as stream:
        pickle.dump(value, stream)
    return bytes(sink.getvalue())


def _deserialize_value(content: bytes) -> Any:
    return pickle.load(pa.CompressedInputStream(pa.BufferReader(content), "lz4"))


def unpack_values(batches: Batches) -> tuple[int | None, dict[str, list[Any]]]:
    """Return the block index of packed rows, and each input's values in their source order."""
    block, parts = None, defaultdict(list)
    for batch in batches:
        for row in batch.to_pylist():
            assert block in (None, row["block"]), "a partition has rows of two blocks"
            block = row["block"]
            if row["content"] is not None:
                parts[row["input"], row["value_id"]].append((row["offset"], row["content"]))
    values = defaultdict(list)
    for key in sorted(parts):
        assert len(dict(parts[key])) == len(parts[key]), f"two values have the id {key}"
        content = b"".join(part for _, part in sorted(parts.pop(key)))
        values[key[0]].append(_deserialize_value(content))
    return block, values


def read_chunks(rows: DataFrame) -> Kernel[pa.Table]:
    """Return `rows` as Arrow tables of up to about `MAX_CHUNK_ROWS` rows."""
    schema = get_arrow_schema(rows)
    return Kernel(
        rows,
        lambda batches: combine_into_chunks(
            (pa.table(batch).cast(schema) for batch in batches), schema
        ),
    )


def combine_into_chunks(tables: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
    pending_tables, row_count = [], 0
    for table in tables:
        pending_tables.append(table)
        if (row_count := row_count + len(table)) >= MAX_CHUNK_ROWS:
            yield pa.concat_tables(pending_tables).combine_chunks()
            pending_tables, row_count = [], 0
    yield pa.concat_tables(pending_tables or [schema.empty_table()]).combine_chunks()


def get_arrow_schema(rows: DataFrame) -> pa.Schema:
    return pa.schema(field.with_nullable(True) for field in rows.limit(0).toArrow().schema)


def to_spark_schema(fields: Iterable[pa.Field]) -> T.StructType:
    return T.StructType([T.StructField(field.name, _to_spark_type(field.type)) for field in fields])


def _to_spark_type(data_type: pa.DataType) -> T.DataType:
    if pa.types.is_struct(data_type):
        return to_spark_schema(data_type)
    if pa.types.is_list(data_type):
        return T.ArrayType(_to_spark_type(data_type.value_type))
    if pa.types.is_dictionary(data_type):
        return _to_spark_type(data_type.value_type)
    return SPARK_TYPE_BY_ARROW_TYPE[data_type]
