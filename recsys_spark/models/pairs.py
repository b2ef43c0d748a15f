"""Matches the pair features in a user snapshot to the ads."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import factorize_column, to_lowercase
from recsys_spark.arrays.types import Indices
from recsys_spark.definitions.features import ID_KEYS, get_pairs_column


@dataclass(frozen=True)
class PairEntries:
    """The users' histories with those values of a key that an ad has."""

    user_indices: Indices
    codes: Indices
    features: pa.RecordBatch


class PairKey:
    """A column of the ads on which pair features depend, such as `ad_id` or `product_category`."""

    def __init__(self, name: str, ads: pa.Table) -> None:
        self.name = name
        # An ad without a value has the last code, which no history has.
        self._values, self.ad_codes = factorize_column(
            ads[name] if name in ID_KEYS else to_lowercase(ads[name])
        )
        self.code_count = len(self._values) + 1
        self._sorted_ads = np.argsort(self.ad_codes, kind="stable")
        self._offsets = np.append(0, np.bincount(self.ad_codes).cumsum())

    def find_codes(self, values: pa.Array) -> Indices:
        """Return the code of each of `values`, or -1 if no ad has it."""
        return np.asarray(pc.index_in(values, self._values).fill_null(-1))

    def read_entries(self, users: pa.RecordBatch, column: str | None = None) -> PairEntries:
        lists = users[column or get_pairs_column(self.name)]
        entries = pa.RecordBatch.from_struct_array(lists.flatten())
        codes = self.find_codes(entries[self.name])
        user_indices = lists.value_parent_indices().to_numpy()
        return PairEntries(user_indices[codes >= 0], codes[codes >= 0], entries.filter(codes >= 0))

    def expand_to_ads(self, entries: PairEntries) -> tuple[Indices, Indices]:
        """Return an entry index and an ad index for each ad that has the value of an entry."""
        starts, counts = self._offsets[entries.codes], np.diff(self._offsets)[entries.codes]
        entry_indices = np.arange(len(counts)).repeat(counts)
        offsets = (starts - counts.cumsum() + counts)[entry_indices]
        return entry_indices, self._sorted_ads[offsets + np.arange(len(entry_indices))]
