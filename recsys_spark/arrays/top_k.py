"""Top-K selection with an optional cap per category. Greedy selection is optimal under it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.groups import rank_within_groups
from recsys_spark.arrays.tables import argsort_by_keys, factorize_column, to_lowercase
from recsys_spark.arrays.types import Array


@dataclass(frozen=True)
class CategoryCap:
    codes: Array  # per item; an item without a category has a code of its own
    max_count: int

    @classmethod
    def from_values(cls, values: pa.Array, max_count: int) -> CategoryCap:
        categories, codes = factorize_column(to_lowercase(values))
        is_null = codes == len(categories)
        codes = np.where(is_null, len(categories) + is_null.cumsum(), codes)
        # NumPy radix-sorts small dtypes.
        return cls(codes.astype(np.min_scalar_type(codes.max())), max_count)


def select_lowest(losses: Array, k: int, cap: CategoryCap | None, items: Array) -> Array:
    """Return a mask of each row's `k` lowest finite `losses`. `items` index the codes of `cap`.

    >>> cap, losses = CategoryCap(np.array([0, 0, 1]), 1), np.array([[1.0, 2, 3], [np.inf, 2, 3]])
    >>> select_lowest(losses, 2, cap, np.arange(3)).tolist()
    [[True, False, True], [False, True, True]]
    """
    if cap:
        order, losses = np.argsort(losses, axis=1), losses.copy()
        codes = np.take_along_axis(np.broadcast_to(cap.codes[items], losses.shape), order, 1)
        code_order = np.argsort(codes, axis=1, kind="stable")
        codes = np.take_along_axis(codes, code_order, 1)
        rows, columns = np.nonzero(codes[:, cap.max_count :] == codes[:, : -cap.max_count])
        losses[rows, order[rows, code_order[rows, columns + cap.max_count]]] = np.inf
    if k >= losses.shape[1]:
        return np.asarray(losses < np.inf)
    columns, is_selected = np.argpartition(losses, k)[:, :k], np.zeros(losses.shape, bool)
    np.put_along_axis(is_selected, columns, np.take_along_axis(losses, columns, 1) < np.inf, 1)
    return is_selected


def rank_pairs(
    rows: Array,
    items: Array,
    scores: Array,
    k: int,
    cap: CategoryCap | None,
    is_last: Array | None = None,
) -> tuple[Array, Array]:
    """Return the indices and ranks of each row's top `k` pairs. A tie goes to the lower item.

    The pairs in the mask `is_last` rank after all others.
    """
    order = np.lexsort((items, -scores, *([] if is_last is None else [is_last]), rows))
    if cap and len(order):
        groups = rows[order].astype(np.int64) << 32 | cap.codes[items[order]].astype(np.int64)
        group_order = argsort_by_keys(groups)
        order = np.delete(
            order, group_order[rank_within_groups(groups[group_order]) > cap.max_count]
        )
    ranks = rank_within_groups(rows[order])
    return order[ranks <= k], ranks[ranks <= k]
