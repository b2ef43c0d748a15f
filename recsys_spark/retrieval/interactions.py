"""User-item interactions, as arrays that are small enough to broadcast to every task."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

type Ints = NDArray[np.int32]

# A tenth of a validation user's items are held out: at least 1, and at most this many.
MAX_HELD_OUT_ITEMS = 3


@dataclass(frozen=True)
class Interactions:
    """Distinct pairs of user and item indices, sorted by user and then by descending time."""

    users: Ints
    items: Ints
    shape: tuple[int, int]
    times: NDArray[np.int64]  # 0 where unknown

    @cached_property
    def counts(self) -> NDArray[np.intp]:
        return np.bincount(self.users, minlength=self.shape[0])

    @cached_property
    def matrix(self) -> csr_array:
        row_offsets = np.concatenate([[0], np.cumsum(self.counts)])
        return csr_array((np.ones(len(self.items), bool), self.items, row_offsets), self.shape)

    @property
    def recency_ranks(self) -> NDArray[np.intp]:
        """The 0-based index of each interaction within its user's, where 0 is the newest."""
        return np.arange(len(self.users)) - (np.cumsum(self.counts) - self.counts)[self.users]

    def compute_weights(self, half_weight_age: float | None) -> NDArray[np.float64]:
        """Return recency weights: 1 for a user's newest item, and less for older items.

        The decay accounts for preference drift. Items with equal timestamps have equal weights.
        """
        if half_weight_age is None:
            return np.ones(len(self.users))
        is_tied = (np.diff(self.times, prepend=-1) == 0) & (self.recency_ranks > 0)
        tie_group_starts = np.maximum.accumulate(np.arange(len(is_tied)) * ~is_tied)
        return 1 / (1 + self.recency_ranks[tie_group_starts] / half_weight_age)

    def filter_rows(self, is_kept: NDArray[np.bool_]) -> Interactions:
        return replace(
            self, users=self.users[is_kept], items=self.items[is_kept], times=self.times[is_kept]
        )

    def hold_out(self, is_validation_user: NDArray[np.bool_]) -> tuple[Interactions, Interactions]:
        """Split into training rows and the newest items of the validation users.

        Every user keeps at least one training item.
        """
        held_out_counts = np.clip(self.counts // 10, 1, MAX_HELD_OUT_ITEMS) * (
            is_validation_user & (self.counts > 1)
        )
        is_held_out = self.recency_ranks < held_out_counts[self.users]
        return self.filter_rows(~is_held_out), self.filter_rows(is_held_out)
