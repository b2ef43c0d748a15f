"""Operations within groups of rows, where a group is a run of adjacent equal keys."""

import numpy as np
from numpy.typing import NDArray

from recsys_spark.arrays.types import Array


def find_run_starts(*keys: Array) -> Array:
    """Return a mask of the rows that start a run of equal `keys`."""
    is_run_start = np.zeros(len(keys[0]), bool)
    is_run_start[:1] = True
    for key in keys:
        is_run_start[1:] |= key[1:] != key[:-1]
    return is_run_start


def find_run_bounds(is_run_start: Array) -> tuple[Array, Array]:
    """Return, for each row, the indices of the first and the last row of its run."""
    offsets = np.append(np.flatnonzero(is_run_start), len(is_run_start))
    run_numbers = is_run_start.cumsum()
    return offsets[run_numbers - 1], offsets[run_numbers] - 1


def rank_within_groups(groups: Array) -> NDArray[np.int32]:
    """
    >>> rank_within_groups(np.array([4, 4, 4, 7, 9, 9])).tolist()
    [1, 2, 3, 1, 1, 2]
    """
    positions = np.arange(len(groups), dtype=np.int32)
    return positions - np.maximum.accumulate(positions * find_run_starts(groups)) + 1


def cumsum_within_groups(values: Array, groups: Array) -> Array:
    """
    >>> cumsum_within_groups(np.array([1, 2, 3, 4]), np.array([7, 7, 9, 9])).tolist()
    [1, 3, 3, 7]
    """
    totals = values.cumsum()
    first_indices, _ = find_run_bounds(find_run_starts(groups))
    return np.asarray(totals - (totals - values)[first_indices])
