"""Deterministic hashes of row keys, so that sampling and routing do not depend on partitioning."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pandas.util import hash_array

from recsys_spark.arrays.tables import factorize_column, is_text
from recsys_spark.arrays.types import Array

GOLDEN_RATIO_64 = np.uint64(0x9E3779B97F4A7C15)


def hash_column(column: Any) -> Array:
    if not is_text(column):
        values = np.asarray(pc.drop_null(column))
        hashes = np.full(len(column), GOLDEN_RATIO_64)
        hashes[np.asarray(column.is_valid()) if column.null_count else ...] = hash_array(values)
        return hashes
    values, codes = factorize_column(column)
    hashes = hash_array(values.to_numpy(zero_copy_only=False), categorize=False)
    return np.append(hashes, GOLDEN_RATIO_64)[codes]


def hash_rows(rows: pa.Table, keys: Sequence[str], seed: int = 0) -> Array:
    hashes = np.full(len(rows), seed + 1, np.uint64)
    for key in keys:
        hashes = hash_array(hashes * GOLDEN_RATIO_64 + hash_column(rows[key]))
    return hashes


def hash_to_uniform(rows: pa.Table, keys: Sequence[str], seed: int = 0) -> Array:
    """Return one float per row, uniform in [0, 1) and determined by `keys` and `seed`."""
    return (hash_rows(rows, keys, seed) >> np.uint64(11)) / 2.0**53
