"""snapshot/: the features at the last ranking timestamp, which `recommend` reads without Spark."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from recsys_spark.storage.formats import read_arrow, write_arrow
from recsys_spark.storage.paths import StoragePath, get_location
lazy from recsys_spark.spark.block_files import write_blocks
lazy from recsys_spark.spark.blocks import Tables


def save_snapshot(directory: StoragePath, ads: pa.Table, users: Tables) -> None:
    write_blocks(users, directory / "users", for_lookups=True)
    write_arrow(directory / "ads.parquet", ads)


def read_ads(directory: StoragePath) -> pa.Table:
    return read_arrow(directory / "ads.parquet")


def read_user(directory: StoragePath, user_id: str | None) -> pa.Table:
    """Return the row of `user_id`, or no rows if it is unknown.

    A `user_id` of None returns the default row for unknown users.
    """
    (file_system, path), key = get_location(directory / "users"), pc.field("user_id")
    is_user = key.is_null() if user_id is None else key == user_id
    return pq.read_table(path, filesystem=file_system, filters=is_user)
