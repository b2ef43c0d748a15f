"""The margins of LightGBM models for a batch of users and the live ads.

Pair features break the matrix product of `Grid`. For a key with few values, such as a category,
they are user features within each group of ads with one value, so the leaves that test them get a
product per group. For any other key, few pairs have a history, and those are scored one by one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.types import Array, Floats, Indices
from recsys_spark.arrays.unique import find_unique_rows
from recsys_spark.definitions.features import ID_KEYS, group_pair_features
from recsys_spark.models.lightgbm.forest import ROWS_PER_CHUNK, Forest, Masks
from recsys_spark.models.lightgbm.grid import Grid
from recsys_spark.models.pairs import PairKey
from recsys_spark.models.protocol import Margins
from recsys_spark.models.spec import Encoder

MAX_AD_GROUPS = 64


@dataclass(frozen=True)
class _PairInputs:
    key: PairKey
    columns: list[int]
    no_history: Floats  # one row
    is_grouped: bool


@dataclass(frozen=True)
class _Histories:
    """The distinct values of one key's features for a batch of users. Row 0 is no history."""

    matrix: Floats
    row_indices: Array  # users x codes of the key


class TreeScorer:
    def __init__(self, encoder: Encoder, forests: Mapping[str, Forest], ads: pa.Table) -> None:
        self._encoder, self._inputs, groups = encoder, [], np.zeros(len(ads), np.intp)
        for name, features in group_pair_features(encoder.features).items():
            key, columns = PairKey(name, ads), list(map(encoder.features.index, features))
            new_groups = np.unique(groups * key.code_count + key.ad_codes, return_inverse=True)[1]
            if is_grouped := name not in ID_KEYS and new_groups.max() < MAX_AD_GROUPS:
                groups = new_groups
            no_history = encoder.encode(ads[:1], columns)
            self._inputs.append(_PairInputs(key, columns, no_history, bool(is_grouped)))
        matrix = encoder.encode(ads, encoder.get_indices("ad"))
        self._scorers = {
            name: _ForestScorer(forest, encoder, matrix, self._inputs, groups)
            for name, forest in forests.items()
        }

    def score_users(self, users: pa.RecordBatch) -> dict[str, Margins]:
        histories = []
        pair_codes: list[Indices] = [np.empty(0, np.intp)]
        for inputs in self._inputs:
            entries = inputs.key.read_entries(users)
            # Pair features are mostly small counts, so many rows are duplicates.
            rows, indices = find_unique_rows(self._encoder.encode(entries.features, inputs.columns))
            # `np.zeros` allocates lazily: only the pages that are written use memory.
            row_indices = np.zeros((len(users), inputs.key.code_count), np.int32)
            row_indices[entries.user_indices, entries.codes] = indices + 1
            histories.append(_Histories(np.vstack([inputs.no_history, rows]), row_indices))
            if not inputs.is_grouped:
                entry_indices, ad_indices = inputs.key.expand_to_ads(entries)
                pair_codes.append(entries.user_indices[entry_indices] << 32 | ad_indices)
        pairs_with_history = np.divmod(np.unique(np.concatenate(pair_codes)), 2**32)
        matrix = self._encoder.encode(users, self._encoder.get_indices("user"))
        return {
            name: scorer.build_margins(matrix, histories, pairs_with_history)
            for name, scorer in self._scorers.items()
        }


class _ForestScorer:
    def __init__(
        self,
        forest: Forest,
        encoder: Encoder,
        ad_matrix: Floats,
        inputs: Sequence[_PairInputs],
        groups: Indices,
    ) -> None:
        self._forest, self._inputs, self._user_columns = forest, inputs, encoder.get_indices("user")
        self._ad_masks = forest.get_reachable_leaves(ad_matrix, encoder.get_indices("ad"))
        reachable, grouped_columns = self._ad_masks.copy(), []
        for item in inputs:
            if item.is_grouped:
                grouped_columns += item.columns
            else:
                reachable &= forest.get_reachable_leaves(item.no_history, item.columns)
        create_grid = partial(Grid, forest, user_features=self._user_columns + grouped_columns)
        common_leaves = forest.find_independent_leaves(grouped_columns)
        self._common_grid = create_grid(reachable & common_leaves)
        has_grouped_leaves = (common_leaves != forest.all_leaves).any()
        self._group_grids = [
            (ad_indices, create_grid(reachable[ad_indices] & ~common_leaves))
            for group in range(groups.max() + 1 if has_grouped_leaves else 0)
            for ad_indices in [np.flatnonzero(groups == group)]
        ]

    def build_margins(
        self,
        user_matrix: Floats,
        histories: Sequence[_Histories],
        pairs_with_history: tuple[Indices, Indices],
    ) -> Margins:
        forest = self._forest
        user_masks = forest.get_reachable_leaves(user_matrix, self._user_columns)
        lookups = [
            (item, history.row_indices, forest.get_reachable_leaves(history.matrix, item.columns))
            for item, history in zip(self._inputs, histories, strict=True)
        ]

        def get_group_masks(ad_index: int) -> Masks:
            masks = user_masks.copy()
            for item, row_indices, pair_masks in lookups:
                if item.is_grouped:
                    masks &= pair_masks.take(row_indices[:, item.key.ad_codes[ad_index]], axis=0)
            return masks

        def compute_exact(user_indices: Indices, ad_indices: Indices) -> Floats:
            margins = np.empty(len(user_indices))
            for start in range(0, len(user_indices), ROWS_PER_CHUNK):
                chunk = slice(start, start + ROWS_PER_CHUNK)
                users, ads = user_indices[chunk], ad_indices[chunk]
                masks = user_masks.take(users, axis=0)
                masks &= self._ad_masks.take(ads, axis=0)
                for item, row_indices, pair_masks in lookups:
                    masks &= pair_masks.take(row_indices[users, item.key.ad_codes[ads]], axis=0)
                margins[chunk] = forest.sum_leaves(masks)
            return margins

        def compute_upper_bounds() -> Floats:
            upper_bounds = self._common_grid.compute_upper_bounds(user_masks)
            for ad_indices, grid in self._group_grids:
                upper_bounds[:, ad_indices] += grid.compute_upper_bounds(
                    get_group_masks(int(ad_indices[0]))
                )
            upper_bounds[pairs_with_history] = compute_exact(*pairs_with_history)
            return upper_bounds

        # Each of two products adds its maximum error, and may itself be too high by as much.
        return Margins(compute_upper_bounds, compute_exact, 4 * forest.max_float32_error)
