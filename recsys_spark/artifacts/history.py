"""history/: the cleaned log, from which features can be computed for any time."""

from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import SparkSession

from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import USER_PARTITIONED_TABLES, EventLogMetadata, Log
from recsys_spark.ingest.ordering import sort_by_key_and_time
from recsys_spark.segments.basis import Basis
from recsys_spark.spark.block_files import read_blocks, write_blocks
from recsys_spark.spark.blocks import Tables, choose_block_count
from recsys_spark.spark.dataframes import run_concurrently
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.storage.formats import read_arrow_directory, read_json, write_arrow, write_json
from recsys_spark.storage.paths import StoragePath

SORT_KEY_BY_TABLE = {"ads": "ad_id", "centres": "segment"}


def save_log(log: Log, directory: StoragePath) -> None:
    tables = {name: rows for name in USER_PARTITIONED_TABLES if (rows := getattr(log, name))}
    run_concurrently(
        *(partial(write_blocks, rows, directory / name) for name, rows in tables.items())
    )
    for name in SORT_KEY_BY_TABLE:
        if (rows := getattr(log, name)) is not None:
            write_arrow(directory / name / "part-00000.parquet", rows)
    write_json(
        directory / "log.json",
        log.metadata.model_dump() | {"layout": _describe_layout(log.events.block_count)},
    )


def load_log(spark: SparkSession, directory: StoragePath) -> Log:
    """Load the log lazily: no event is read until an action needs it."""
    stored = read_json(directory / "log.json")
    metadata, layout = EventLogMetadata.model_validate(stored), stored.get("layout", {})
    block_count = layout.get("blocks") or choose_block_count(
        metadata.events, get_parallelism(spark)
    )

    def read_user_blocks(name: str) -> Tables:
        blocks = read_blocks(spark, directory / name)
        if layout == _describe_layout(blocks.block_count):
            return blocks
        return (
            blocks.partition_by(["user_id"], block_count)
            .map(sort_by_key_and_time)
            .persist_to_disk()
        )

    def read_driver_table(name: str) -> pa.Table:
        return read_arrow_directory(directory / name).sort_by(SORT_KEY_BY_TABLE[name])

    tables: dict[str, Any] = {
        name: (read_user_blocks if name in USER_PARTITIONED_TABLES else read_driver_table)(name)
        if (directory / name).exists()
        else None
        for name in (*USER_PARTITIONED_TABLES, *SORT_KEY_BY_TABLE)
    }
    return Log(**tables, metadata=metadata).colocate_tables()


def _describe_layout(block_count: int) -> dict[str, Any]:
    """Return the block count and a probe value of the user hash function.

    If both equal the stored ones, the part files can be used as blocks without a shuffle.
    """
    return {"blocks": block_count, "hash": str(hash_rows(pa.table({"id": ["user"]}), ["id"])[0])}


def save_basis(basis: Basis, directory: StoragePath) -> None:
    write_json(directory / "basis.json", basis.model_dump(), indent=None)


def load_basis(directory: StoragePath) -> Basis:
    """Load basis.json from `directory`, which is history/ or model/."""
    if not (directory / "basis.json").exists():
        raise UserError(f"{directory} lacks basis.json. Run `recsys-spark train` again.")
    return Basis.model_validate(read_json(directory / "basis.json"))
