"""As-of lookups: the facts that precede each row. All history features use this index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import argsort_by_keys, compute_group_codes, to_nullable_array
from recsys_spark.arrays.types import Array


class AsOfIndex:
    """For each of `rows`, the `facts` with equal `keys`, sorted by `ts` and then input order.

    >>> facts = pa.table({"ad": ["a", "b", "a"], "ts": [9, 1, 5], "clicks": [1, 10, 100]})
    >>> window = AsOfIndex(facts, pa.table({"ad": ["a", "a", "c"]}), ["ad"]).find_before(9)
    >>> window.sum("clicks"), window.next.to_pylist()
    (array([100, 100,   0]), [0, 0, None])
    """

    def __init__(self, facts: pa.Table, rows: pa.Table, keys: Sequence[str]) -> None:
        groups, times = compute_group_codes(keys, facts, rows), facts["ts"].to_numpy()
        fact_groups, self._row_groups = groups[: len(facts)], groups[len(facts) :]
        offsets = np.append(
            0, np.bincount(fact_groups, minlength=groups.max(initial=0) + 1).cumsum()
        )
        self.facts = facts
        self.starts = offsets[self._row_groups]
        self.ends = offsets[self._row_groups + 1]

        # Pack the group code and the timestamp into one int64 sort key. If that would overflow, use
        # the rank of the timestamp among the distinct timestamps.
        self._min_time = int(times.min()) if len(times) else 0
        self._span = int(times.max(initial=self._min_time)) - self._min_time + 2
        self._distinct_times = np.unique(times) if self._span * len(offsets) >= 2**63 else None
        if self._distinct_times is not None:
            self._span = len(self._distinct_times) + 1
        self._sort_keys = self._pack_sort_keys(fact_groups, times)
        self.order = np.arange(len(facts))
        if (self._sort_keys[1:] < self._sort_keys[:-1]).any():
            self.order = argsort_by_keys(fact_groups, times)
            self._sort_keys = self._sort_keys[self.order]

    def find_before(self, times: Array | int) -> AsOfWindow:
        """Return the window of facts with `ts` strictly less than `times`, in microseconds."""
        stops = np.searchsorted(self._sort_keys, self._pack_sort_keys(self._row_groups, times))
        return AsOfWindow(self, self.starts, stops)

    def _pack_sort_keys(self, groups: Array, times: Array | int) -> Array:
        if self._distinct_times is None:
            return np.asarray(
                groups * self._span + np.clip(times - self._min_time, 0, self._span - 1)
            )
        return np.asarray(groups * self._span + np.searchsorted(self._distinct_times, times))


@dataclass(frozen=True)
class AsOfWindow:
    index: AsOfIndex
    starts: Array
    stops: Array

    def sum(self, name: str) -> Array:
        """Return the sum of the integer column `name` over the window of each row."""
        return self.sum_integers(self.index.facts[name].to_numpy())

    def sum_integers(self, values: Array) -> Array:
        prefix_sums = np.append(0, values[self.index.order].cumsum(dtype=np.int64))
        return np.asarray(prefix_sums[self.stops] - prefix_sums[self.starts])

    def reduce(self, values: Array, merge: np.ufunc, empty_value: float) -> Array:
        """Return the `merge` of the facts' `values` in each window, or else `empty_value`.

        Unlike a difference of prefix sums, a float sum has no rounding error from other windows.
        """
        is_kept = values != empty_value
        window, runs = self.filter(is_kept), values[self.get_order(is_kept)]
        result = np.full(len(self.starts), empty_value, values.dtype)
        for width, rows, run_indices in window.split_into_runs():
            result[rows] = merge(result[rows], runs[run_indices])
            runs = merge(runs[:-width], runs[width:])
        return result

    def sum_decayed(self, values: Array, half_life: float, times: Array) -> Array:
        """Return the sum of `values`, each halved per `half_life` from its `ts` until `times`."""
        order = self.get_order(is_kept := values != 0)
        # The sum of a run is decayed until the time of its last fact.
        runs, run_times = values[order] * 1.0, self.index.facts["ts"].to_numpy()[order]
        result = np.zeros(len(self.starts))
        for width, rows, run_indices in self.filter(is_kept).split_into_runs():
            ages = (times[rows] - run_times[run_indices]) / half_life
            result[rows] += runs[run_indices] * np.exp2(-ages)
            # The gap is negative only for runs across two keys, which no window has.
            gaps = np.maximum(run_times[width:] - run_times[:-width], 0) / half_life
            runs, run_times = runs[:-width] * np.exp2(-gaps) + runs[width:], run_times[width:]
        return result

    def split_into_runs(self) -> Iterator[tuple[int, Array, Array]]:
        """Split each window into runs of 1, 2, 4, ... facts, by the bits of its length.

        Yield each width, the rows that have such a run, and the sorted index of its first fact.
        """
        lengths = self.stops - self.starts
        for bit in range(int(lengths.max(initial=0)).bit_length()):
            rows = np.flatnonzero(lengths & (width := 1 << bit) != 0)
            yield width, rows, self.starts[rows] + (lengths[rows] & (width - 1))

    def get_order(self, is_selected: Array) -> Array:
        """Return the indices of the selected facts, in the order of the index."""
        return np.asarray(self.index.order[is_selected[self.index.order]])

    def filter(self, is_selected: Array) -> AsOfWindow:
        """Return the windows with their bounds as indices into `get_order(is_selected)`."""
        prefix_counts = np.append(0, is_selected[self.index.order].cumsum())
        return AsOfWindow(self.index, prefix_counts[self.starts], prefix_counts[self.stops])

    def since(self, times: Array | int) -> AsOfWindow:
        """Return the part of each window with `ts` at or after `times`."""
        return AsOfWindow(self.index, self.index.find_before(times).stops, self.stops)

    def find_value(self, values: Array, use_last: bool, empty_value: float) -> Array:
        """Return each window's first or last of `values` that is not `empty_value`, if any."""
        window = self.filter(is_kept := values != empty_value)
        indices = window.stops - 1 if use_last else window.starts
        kept_values = np.append(values[self.get_order(is_kept)], empty_value)
        return kept_values[np.where(window.stops > window.starts, indices, -1)]

    @property
    def last(self) -> pa.Array:
        """The index in `facts` of the latest fact in each window, or null if it is empty."""
        return self._get_fact_indices(self.stops - 1, self.stops > self.starts)

    @property
    def next(self) -> pa.Array:
        """The index in `facts` of the first fact after each window, or null if none exists."""
        return self._get_fact_indices(self.stops, self.stops < self.index.ends)

    def _get_fact_indices(self, sorted_indices: Array, exists: Array) -> pa.Array:
        return to_nullable_array(exists, np.append(self.index.order, 0)[sorted_indices])
