"""Reads headerless inputs on the driver. The index of a row is its id."""

import io
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from recsys_spark.columns import MAX_CAPTION_LENGTH
from recsys_spark.errors import UserError
from recsys_spark.ingest.readers.sources import resolve_files

MAX_BYTES = 500_000_000


def read_array(spark: SparkSession, path: str) -> DataFrame:
    """Read a 1-D or 2-D .npy array as `user_id` and one column per array column."""
    array = _read_single_file(
        path, lambda content: np.load(io.BytesIO(content), allow_pickle=False)
    )
    if (
        not isinstance(array, np.ndarray)
        or array.ndim not in (1, 2)
        or array.dtype.kind not in "iuf"
    ):
        raise UserError(f"{path} must hold a list or a matrix of numbers.")
    if not array.size:
        raise UserError(f"{path} is empty.")
    transposed = array.reshape(len(array), -1).T.astype(np.float64, "C")
    columns = {
        f"c{index}": pa.array(values, from_pandas=True) for index, values in enumerate(transposed)
    }
    return spark.createDataFrame(pa.table({"user_id": np.arange(len(array))} | columns))


def read_lines(spark: SparkSession, path: str) -> DataFrame:
    """Read each line as a `caption` whose `ad_id` is its index. Empty lines are counted too."""
    text = _read_single_file(
        path, lambda content: io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    )
    lines = [line.strip() for line in text.removesuffix("\n").split("\n")]
    for line_number, line in enumerate(lines, 1):
        if len(line) > MAX_CAPTION_LENGTH:
            raise UserError(
                f"{path}, line {line_number}: over the limit of {MAX_CAPTION_LENGTH:,} characters."
            )
    ids = np.arange(len(lines)).astype(str)
    return spark.createDataFrame(pa.table({"ad_id": ids, "caption": lines}))


def _read_single_file[T](path: str, parse: Callable[[bytes], T]) -> T:
    file, *other_files = resolve_files(path)
    if other_files or file.is_directory or file.size > MAX_BYTES:
        raise UserError(f"{path} must be one file of up to {MAX_BYTES // 10**6} MB. Use Parquet.")
    try:
        return parse(file.read(MAX_BYTES))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError, EOFError:
        raise UserError(
            f"{path} is not a NumPy array of numbers. Save it with numpy.save."
        ) from None
