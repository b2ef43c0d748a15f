"""A LightGBM text model, represented as bit masks over its leaves.

Each feature value excludes some leaves. The bitwise AND of the masks of all features has one leaf
set per tree. Because AND is associative, user and ad masks can be computed separately.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recsys_spark.arrays.types import Floats

type Masks = NDArray[np.uint32]

WORD_BITS = 32
# Sums of multiples of QUANTUM are exact in float64, so a score is independent of summation order:
# ads with equal features tie exactly for any block size and partition count.
QUANTUM = 2.0**-36
ROWS_PER_CHUNK = 512  # small enough for the masks of a chunk to stay in the CPU cache
# Bits of LightGBM's decision_type.
CATEGORICAL, DEFAULT_LEFT, ZERO_IS_MISSING, NAN_IS_MISSING = 1, 2, 4, 8


@dataclass(frozen=True)
class Node:
    tree: int
    decision: int
    threshold: float
    categories: int  # bit c is set if category c goes left
    left_leaves: int
    right_leaves: int


@dataclass(frozen=True)
class MaskLookup:
    """The reachable leaves for each value range of one feature.

    The last row of `masks` is for missing values.
    """

    thresholds: Floats | None
    masks: Masks

    def __call__(self, values: Floats) -> Masks:
        missing_index = len(self.masks) - 1
        row_indices: NDArray[np.number]
        if self.thresholds is None:
            row_indices = np.where((values >= 0) & (values < missing_index), values, missing_index)
        else:
            row_indices = np.where(
                np.isnan(values), missing_index, np.searchsorted(self.thresholds, values)
            )
        return self.masks.take(row_indices.astype(np.intp), axis=0)


class Forest:
    def __init__(self, model_text: str) -> None:
        trees = _parse_trees(model_text)
        values = [np.array(tree["leaf_value"], dtype=np.float64) for tree in trees]
        self._words_per_tree = -(-max(map(len, values)) // WORD_BITS)
        leaves = np.zeros((len(trees), self._words_per_tree * WORD_BITS))
        nodes_by_feature = defaultdict(list)
        for index, tree in enumerate(trees):
            leaves[index, : len(values[index])] = values[index]
            for feature, node in _iterate_nodes(index, tree):
                nodes_by_feature[feature].append(node)
        self.leaf_values: Floats = np.round(leaves.ravel() / QUANTUM) * QUANTUM
        # The maximum rounding error of a float32 sum of one leaf per tree.
        max_magnitude = (np.abs(leaves).max(axis=1) + QUANTUM).sum()
        self.max_float32_error = float((len(trees) + 2) * 2.0**-23 * max_magnitude)
        self.all_leaves: Masks = self._pack_leaf_sets(
            (1 << len(tree)) - 1 for tree in values
        ).ravel()
        self.lookups = {
            feature: self._build_lookup(feature_nodes)
            for feature, feature_nodes in nodes_by_feature.items()
        }

        # As a float32, a word with bit b set has exponent 127 + b, and an empty word has 0.
        values_by_exponent = np.zeros((len(self.all_leaves), 127 + WORD_BITS))
        values_by_exponent[:, 127:] = self.leaf_values.reshape(-1, WORD_BITS)
        self._values_by_exponent = values_by_exponent.ravel()
        self._word_offsets = (
            np.arange(len(values_by_exponent), dtype=np.int32) * values_by_exponent.shape[1]
        )

    def get_reachable_leaves(self, matrix: Floats, features: Iterable[int]) -> Masks:
        """Return the leaves that each row can reach, considering only `features`.

        `features` has the feature index of each column of `matrix`.
        """
        masks = np.tile(self.all_leaves, (len(matrix), 1))
        for column, feature in enumerate(features):
            if feature in self.lookups:
                masks &= self.lookups[feature](matrix[:, column])
        return masks

    def find_independent_leaves(self, features: Iterable[int]) -> Masks:
        """Return the leaves that no value of `features` excludes."""
        leaves = self.all_leaves.copy()
        for feature in set(features) & set(self.lookups):
            leaves &= np.bitwise_and.reduce(self.lookups[feature].masks)
        return leaves

    def sum_leaves(self, masks: Masks) -> Floats:
        """Return the margin of each row of `masks`, which must have one leaf set per tree."""
        indices = masks.astype(np.float32).view(np.int32)
        indices >>= 23
        indices += self._word_offsets
        return self._values_by_exponent.take(indices, mode="wrap").sum(axis=1)

    def predict_margins(self, matrix: Floats) -> Floats:
        """Return the equivalent of LightGBM's `predict(matrix, raw_score=True)`."""
        margins = np.empty(len(matrix))
        for start in range(0, len(matrix), ROWS_PER_CHUNK):
            rows = slice(start, start + ROWS_PER_CHUNK)
            margins[rows] = self.sum_leaves(
                self.get_reachable_leaves(matrix[rows], range(matrix.shape[1]))
            )
        return margins

    def _build_lookup(self, nodes: list[Node]) -> MaskLookup:
        thresholds, goes_left = _compute_decisions(nodes)
        reachable_leaves = np.where(
            goes_left[:, :, None],
            ~self._pack_leaf_sets(node.right_leaves for node in nodes),
            ~self._pack_leaf_sets(node.left_leaves for node in nodes),
        )
        trees, starts = np.unique([node.tree for node in nodes], return_index=True)
        masks = np.tile(self.all_leaves.reshape(-1, self._words_per_tree), (len(goes_left), 1, 1))
        masks[:, trees] &= np.bitwise_and.reduceat(reachable_leaves, starts, axis=1)
        return MaskLookup(thresholds, masks.reshape(len(goes_left), -1))

    def _pack_leaf_sets(self, leaf_sets: Iterable[int]) -> Masks:
        return _pack_integers(leaf_sets, 4 * self._words_per_tree).view("<u4")


def sum_split_gains(model_text: str, feature_count: int) -> Floats:
    gains = np.zeros(feature_count)
    for tree in _parse_trees(model_text):
        np.add.at(gains, np.array(tree["split_feature"], int), np.array(tree["split_gain"], float))
    return gains


def _compute_decisions(nodes: list[Node]) -> tuple[Floats | None, NDArray[np.bool_]]:
    """Return the sorted thresholds (None if categorical) and LightGBM's split decisions.

    The decision matrix says whether each value range (row) goes left at each node (column).
    """
    if nodes[0].decision & CATEGORICAL:
        # The extra last byte is all zeros, so missing and unseen categories go right.
        byte_count = max(node.categories for node in nodes).bit_length() // 8 + 2
        bits = np.unpackbits(
            _pack_integers((node.categories for node in nodes), byte_count),
            axis=1,
            bitorder="little",
        )
        return None, bits.T.astype(bool)
    if any(node.decision & ZERO_IS_MISSING for node in nodes):
        raise ValueError("models trained with zero_as_missing are not supported")
    thresholds, ranks = np.unique([node.threshold for node in nodes], return_inverse=True)
    missing_goes_left = [
        bool(node.decision & DEFAULT_LEFT)
        if node.decision & NAN_IS_MISSING
        else node.threshold >= 0
        for node in nodes
    ]
    return thresholds, np.vstack(
        [np.arange(len(thresholds) + 1)[:, None] <= ranks, missing_goes_left]
    )


def _pack_integers(numbers: Iterable[int], byte_count: int) -> NDArray[np.uint8]:
    packed = b"".join(number.to_bytes(byte_count, "little") for number in numbers)
    return np.frombuffer(packed, np.uint8).reshape(-1, byte_count)


def _parse_trees(model_text: str) -> list[dict[str, Any]]:
    # Parse the text directly, because importing lightgbm takes longer than all of `recommend`.
    blocks = model_text.split("end of trees")[0].split("\nTree=")[1:]
    lines = ([line.partition("=") for line in block.splitlines()] for block in blocks)
    return [{key: value.split() for key, _, value in block} for block in lines]


def _iterate_nodes(tree_index: int, tree: dict[str, Any]) -> Iterable[tuple[int, Node]]:
    subtree_leaves: dict[int, int] = {}
    # A child is the index of a later node, or the bitwise complement of a leaf index.
    for node in reversed(range(len(tree["leaf_value"]) - 1)):
        children = (int(tree["left_child"][node]), int(tree["right_child"][node]))
        left, right = (1 << ~child if child < 0 else subtree_leaves[child] for child in children)
        subtree_leaves[node] = left | right
        decision, threshold = int(tree["decision_type"][node]), float(tree["threshold"][node])
        categories = 0
        if decision & CATEGORICAL:
            start, stop = map(int, tree["cat_boundaries"][int(threshold) : int(threshold) + 2])
            words = tree["cat_threshold"][start:stop]
            categories = sum(
                int(word) << (WORD_BITS * word_index) for word_index, word in enumerate(words)
            )
        feature = int(tree["split_feature"][node])
        yield feature, Node(tree_index, decision, threshold, categories, left, right)
