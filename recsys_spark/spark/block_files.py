"""Stores blocks as a Parquet directory, with one file per block.

Tasks open the files with Arrow, which is several times faster than passing wide rows to the JVM.
"""

import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from recsys_spark.arrays.tables import encode_text_columns
from recsys_spark.spark.blocks import Blocks, Tables
from recsys_spark.storage.formats import list_part_files
from recsys_spark.storage.paths import (
    StoragePath,
    list_child_names,
    move_path,
    open_for_reading,
    open_for_writing,
    remove_path,
)

LOOKUP_ROW_GROUP_ROWS = 2000


@dataclass(frozen=True)
class _BlockReader:
    files: list[StoragePath]
    names: list[str] | None = None

    def __call__(self, index: int, _: Any) -> pa.Table:
        with open_for_reading(self.files[index]) as file:
            text_columns = [field.name for field in pq.read_schema(file) if field.type == "string"]
            reader = pq.ParquetFile(file, read_dictionary=text_columns)
            return encode_text_columns(reader.read(self.names, use_threads=False))


class ParquetBlocks(Blocks[pa.Table]):
    compute: _BlockReader

    def select(self, names: Iterable[str]) -> Tables:
        """Read only the columns `names` from the files."""
        unique_names = list(dict.fromkeys(names))
        reader = _BlockReader(self.compute.files, unique_names)
        return Blocks(self.spark, self.block_count, reader, lambda: self.empty.select(unique_names))


def write_blocks(blocks: Tables, directory: StoragePath, for_lookups: bool = False) -> None:
    """Write one Parquet file per block.

    `for_lookups` writes small row groups, so that a key lookup in sorted blocks can skip nearly all
    of each file.
    """
    # `write_id` makes file names unique, so that a reader cannot mix the parts of two runs.
    write_id = uuid.uuid4().hex

    def write_block(block: tuple[int, pa.Table]) -> None:
        # Each attempt has its own file, so that retries and speculative tasks are safe.
        (index, rows), attempt_path = block, directory / f".{uuid.uuid4().hex}.attempt"
        with open_for_writing(attempt_path) as file:
            pq.write_table(
                rows,
                file,
                row_group_size=LOOKUP_ROW_GROUP_ROWS if for_lookups else None,
                # Floats are mostly distinct, so dictionary encoding costs time and saves no space.
                use_dictionary=[field.name for field in rows.schema if field.type != pa.float64()],
                write_statistics=["user_id", "event_time", "split"],
                store_schema=False,
            )
        move_path(attempt_path, directory / f"part-{index:05}-{write_id}.parquet")

    directory.mkdir(parents=True, exist_ok=True)
    blocks.with_index().map(write_block).collect()
    for name in list_child_names(directory):
        if name.endswith(".attempt"):
            remove_path(directory / name)
    (directory / "_SUCCESS").write_bytes(b"")


def read_blocks(spark: SparkSession, directory: StoragePath) -> Tables:
    files = list_part_files(directory)

    def read_empty() -> pa.Table:
        with open_for_reading(files[0]) as file:
            return encode_text_columns(pq.read_schema(file).empty_table())

    return ParquetBlocks(spark, len(files), _BlockReader(files), read_empty)
