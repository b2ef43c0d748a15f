"""Applies the `rules` settings to a batch of users and the live ads."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import as_batch, compute_group_codes
from recsys_spark.arrays.top_k import CategoryCap
from recsys_spark.arrays.types import Array, Indices
from recsys_spark.config import RuleSettings
from recsys_spark.definitions.conditions import erase_null_type, evaluate_condition
from recsys_spark.definitions.declared_columns import (
    DeclaredColumn,
    find_diversity_column,
    list_eligibility_columns,
)
from recsys_spark.definitions.features import get_pairs_column
from recsys_spark.models.pairs import PairKey

PAIRS_PER_QUERY = 1_000_000


class ListRules:
    def __init__(self, settings: RuleSettings, ads: pa.Table) -> None:
        self._condition, self._ad_count = settings.eligibility, len(ads)
        columns = list_eligibility_columns(settings)
        self._user_columns = [column for column in columns if column.entity == "user"]
        ad_columns = [column for column in columns if column.entity != "user"]
        self._distinct_ads, self._ad_rows = _select_distinct_values(ads, ad_columns)
        self._ad_key = PairKey("ad_id", ads)
        self.is_stopped = np.zeros(len(ads), bool)
        if "is_stopped" in ads.column_names:
            self.is_stopped = np.asarray(ads["is_stopped"])
        self._product_key = PairKey("product_id", ads) if self.is_stopped.any() else None
        self.diversity = None
        if settings.diversity and (column := find_diversity_column(settings)):
            values = ads[column.find_name(ads.column_names)]
            self.diversity = CategoryCap.from_values(values, settings.diversity.max_per_list)

    def find_stopped_pairs(self, users: pa.RecordBatch) -> Array | None:
        """Return a users x ads mask, or None if no ad is stopped.

        A user's order of the product shows interest without any display, so that pair is exempt.
        """
        if not (key := self._product_key):
            return None
        is_stopped = np.tile(self.is_stopped, (len(users), 1))
        if get_pairs_column(key.name) in users.column_names:
            entries = key.read_entries(users)
            if "user_product_orders" in entries.features.column_names:
                entry_indices, ad_indices = key.expand_to_ads(entries)
                has_ordered = np.asarray(entries.features["user_product_orders"])[entry_indices] > 0
                is_stopped[entries.user_indices[entry_indices], ad_indices] &= ~has_ordered
        return is_stopped

    def find_eligible(self, users: pa.RecordBatch) -> Array | None:
        """Return a users x ads mask, or None if no rule makes any ad ineligible."""
        has_exclusions = "excluded_ads" in users.column_names
        if not self._condition and not has_exclusions:
            return None
        is_eligible = np.ones((len(users), self._ad_count), bool)
        if self._user_columns:
            is_eligible &= self._evaluate_eligibility(pa.table(users))
        elif self._condition:
            is_eligible &= self._is_eligible_for_all
        if has_exclusions:
            entries = self._ad_key.read_entries(users, "excluded_ads")
            entry_indices, ad_indices = self._ad_key.expand_to_ads(entries)
            is_eligible[entries.user_indices[entry_indices], ad_indices] = False
        return is_eligible

    @cached_property
    def _is_eligible_for_all(self) -> Array:
        return self._evaluate_eligibility(pa.table({"user_id": [""]}))

    def _evaluate_eligibility(self, users: pa.Table) -> Array:
        """Evaluate the condition once for each combination of distinct user and ad values."""
        distinct_users, user_rows = _select_distinct_values(users, self._user_columns)
        shape = (len(distinct_users), len(self._distinct_ads))
        results = np.empty(shape[0] * shape[1], bool)
        for start in range(0, len(results), PAIRS_PER_QUERY):
            pair_indices = np.arange(start, min(start + PAIRS_PER_QUERY, len(results)))
            sides = zip(
                (distinct_users, self._distinct_ads), np.divmod(pair_indices, shape[1]), strict=True
            )
            columns = {
                name: rows[name].take(indices)
                for rows, indices in sides
                for name in rows.column_names
            }
            results[pair_indices] = evaluate_condition(str(self._condition), pa.table(columns))
        return results.reshape(shape)[user_rows][:, self._ad_rows]


def _select_distinct_values(
    rows: pa.Table, columns: Sequence[DeclaredColumn]
) -> tuple[pa.Table, Indices]:
    """Return the distinct values, as a struct column per table, and each row's index in them."""
    names = {column: column.find_name(rows.column_names) for column in columns}
    codes = compute_group_codes(list(names.values()), rows)
    _, first_indices, indices = np.unique(codes, return_index=True, return_inverse=True)
    distinct = {"index": pa.array(first_indices)}
    for entity in dict.fromkeys(column.entity for column in columns):
        fields = {
            column.source_name: erase_null_type(rows[name].take(first_indices))
            for column, name in names.items()
            if column.entity == entity
        }
        distinct[entity] = as_batch(pa.table(fields)).to_struct_array()
    return pa.table(distinct), indices
