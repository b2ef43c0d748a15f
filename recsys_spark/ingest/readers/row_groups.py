"""Reads Parquet directly in Python tasks, several times faster than through Spark rows."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from recsys_spark.ingest.parsing.casts import PRIMITIVE_TYPES
from recsys_spark.ingest.readers.header import normalise_column_names
from recsys_spark.ingest.readers.sources import Source, add_file_name_to_errors
from recsys_spark.spark.blocks import choose_block_count
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.spark.kernels import (
    MAX_CHUNK_ROWS,
    Batches,
    Kernel,
    combine_into_chunks,
    get_arrow_schema,
)
from recsys_spark.storage.paths import open_for_reading


def read_row_groups(source: Source, raw: DataFrame) -> Kernel[pa.Table] | None:
    """Return the rows of `raw` as Arrow tables, read directly from the files of `source`.

    Return None unless the files are unpartitioned and of one schema, and `raw` has only primitive
    columns of those files.
    """
    if source.partition_keys or not any(footer.num_rows for footer in source.footers.values()):
        return None
    footers, schema = list(source.footers.values()), get_arrow_schema(raw)
    headers = footers[0].schema.to_arrow_schema().names
    header_by_name = dict(zip(normalise_column_names(headers, source.label), headers, strict=True))
    if any(footer.schema != footers[0].schema for footer in footers) or not all(
        name in header_by_name and dtype in PRIMITIVE_TYPES for name, dtype in raw.dtypes
    ):
        return None
    columns = [header_by_name[name] for name in raw.columns]

    row_groups = [
        *((path, index) for index in range(footer.num_row_groups))
        for path, footer in zip((file.path for file in source.files), footers, strict=True)
    ]

    def read_tables(batches: Batches) -> Iterator[pa.Table]:
        for path, index in (row_groups[key] for batch in batches for key in batch["id"].to_numpy()):
            with add_file_name_to_errors(path.name), open_for_reading(path) as file:
                reader = pq.ParquetFile(file, coerce_int96_timestamp_unit="us")
                for batch in reader.iter_batches(
                    MAX_CHUNK_ROWS, [index], columns, use_threads=False
                ):
                    table = pa.table(batch.select(columns).columns, schema.names)
                    yield table.cast(schema, safe=False)

    spark, row_count = raw.sparkSession, sum(footer.num_rows for footer in footers)
    task_count = choose_block_count(row_count, get_parallelism(spark))
    return Kernel(
        spark.range(len(row_groups), numPartitions=task_count),
        lambda batches: combine_into_chunks(read_tables(batches), schema),
    )
