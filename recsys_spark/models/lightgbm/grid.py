"""The margins of one forest for users x ads, computed as a matrix product.

The pair features of a (user, ad) pair without history are constants, so the pair reaches a leaf if
and only if both the user and the ad can reach it. The margins are then (user reaches leaf x leaf
value) @ (ad reaches leaf). The product is computed in float32 to find each user's top-K candidates,
whose margins are then summed exactly.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from recsys_spark.arrays.types import Floats
from recsys_spark.models.lightgbm.forest import ROWS_PER_CHUNK, WORD_BITS, Forest, Masks

ADS_PER_PRODUCT = 2048


class Grid:
    def __init__(self, forest: Forest, reachable: Masks, user_features: Sequence[int]) -> None:
        """`reachable` has the leaves to sum, for each ad."""
        self.forest = forest
        # One row per leaf, one bit per ad.
        ad_bits_by_leaf = np.concatenate(
            [
                np.packbits(byte & np.uint8(1) << np.arange(8, dtype=np.uint8)[:, None], axis=1)
                for byte in np.ascontiguousarray(reachable.view(np.uint8).T)
            ]
        )
        user_independent = forest.find_independent_leaves(user_features)

        # Leaves whose path tests no user feature sum to one bias per ad.
        self._bias = self._sum_leaves(reachable & user_independent) + forest.max_float32_error
        leaves = np.flatnonzero(
            ad_bits_by_leaf.any(axis=1) & ~_unpack_masks(user_independent[None])[0]
        )
        self._byte_indices, self._bit_shifts = leaves // 8, (leaves % 8).astype(np.uint8)[:, None]

        # Leaves that are reachable by the same set of ads are merged into one product term.
        terms: dict[bytes, int] = {}
        term_indices = [
            terms.setdefault(ad_bits_by_leaf[leaf].tobytes(), len(terms)) for leaf in leaves
        ]
        self._ad_bits_by_term = np.frombuffer(b"".join(terms), np.uint8).reshape(
            len(terms), ad_bits_by_leaf.shape[1]
        )
        self._term_values = csr_array(
            (forest.leaf_values[leaves].astype(np.float32), (term_indices, np.arange(len(leaves)))),
            shape=(len(terms), len(leaves)),
        )

    def compute_upper_bounds(self, user_masks: Masks) -> Floats:
        """Return tight upper bounds on the users x ads sums of the reachable leaves."""
        mask_bytes = np.ascontiguousarray(user_masks.view(np.uint8).T)
        user_terms = (
            self._term_values @ ((mask_bytes[self._byte_indices] >> self._bit_shifts) & 1)
        ).T
        upper_bounds = np.empty((len(user_masks), len(self._bias)))
        for start in range(0, len(self._bias), ADS_PER_PRODUCT):
            chunk = slice(start, start + ADS_PER_PRODUCT)
            packed = self._ad_bits_by_term[:, start // 8 : chunk.stop // 8]
            ads = np.unpackbits(packed, axis=1, count=len(self._bias[chunk])).astype(np.float32)
            np.add(user_terms @ ads, self._bias[chunk], out=upper_bounds[:, chunk])
        return upper_bounds

    def _sum_leaves(self, masks: Masks) -> Floats:
        blocks = np.array_split(masks, -(-len(masks) // ROWS_PER_CHUNK))
        return np.concatenate([self.forest.sum_leaves(block) for block in blocks])


def _unpack_masks(masks: Masks) -> NDArray[np.bool_]:
    mask_bytes = np.ascontiguousarray(masks).view(np.uint8)
    return np.unpackbits(
        mask_bytes, axis=1, count=masks.shape[1] * WORD_BITS, bitorder="little"
    ).view(bool)
