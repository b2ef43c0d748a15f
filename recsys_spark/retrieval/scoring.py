"""Top-K item selection for one ensemble member."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from scipy.sparse import csr_array

from recsys_spark.arrays.types import Array
from recsys_spark.retrieval.baselines import compute_popularity
from recsys_spark.retrieval.blending import to_record_batch
from recsys_spark.retrieval.interactions import Interactions
from recsys_spark.retrieval.lists import LIST_SCHEMA, Lists

SCORES_PER_BLOCK = 2_000_000
# NeuMF's product branch scores every item. The whole network then rescores a shortlist of this many
# times the list depth.
SHORTLIST_FACTOR = 3


@dataclass(frozen=True)
class Request:
    """The users and items to score.

    Indices beyond `known.shape` have no interactions. The `candidates` matrix includes them.
    """

    user_ids: pa.Array
    item_ids: pa.Array
    known: Interactions
    candidates: csr_array | None
    allows_seen: bool
    depth: int


def select_best_items(
    model: Mapping[str, Array], request: Request, users: Array
) -> Iterator[Lists]:
    """Yield the lists of `users` in blocks. Users without history get the popular items."""
    known, item_count = request.known, len(request.item_ids)
    popularity, score_mlp = compute_popularity(known), None
    if "user_hidden" in model:
        from recsys_spark.retrieval.neumf import build_mlp_scorer

        score_mlp = build_mlp_scorer(model)
    shortlist_size = min(item_count, request.depth * (SHORTLIST_FACTOR if score_mlp else 1))
    has_history = np.pad(known.counts > 0, (0, len(request.user_ids) - known.shape[0]))

    for block in np.array_split(users, max(1, len(users) * item_count // SCORES_PER_BLOCK)):
        is_warm = has_history[block]
        # The default score ranks a candidate without interactions last.
        scores = np.full((len(block), item_count), -1e9, np.float32)
        scores[~is_warm, : known.shape[1]] = popularity
        scores[is_warm, : known.shape[1]] = model["users"][block[is_warm]] @ model["items"].T
        if request.candidates is not None:
            scores[~request.candidates[block].toarray()] = -np.inf
        if not request.allows_seen:
            rows, seen_items = known.matrix[block[is_warm]].nonzero()
            scores[np.flatnonzero(is_warm)[rows], seen_items] = -np.inf

        items = np.sort(np.argpartition(-scores, shortlist_size - 1)[:, :shortlist_size])
        shortlist_scores = np.take_along_axis(scores, items, axis=1)
        rows, columns = np.nonzero(shortlist_scores > -np.inf)
        items, shortlist_scores = items[rows, columns], shortlist_scores[rows, columns]
        if score_mlp:
            is_warm_pair = is_warm[rows] & (items < known.shape[1])
            shortlist_scores[is_warm_pair] += score_mlp(
                block[rows[is_warm_pair]], items[is_warm_pair]
            )
        yield Lists.select_best(block[rows], items, shortlist_scores, request.depth)


def compute_member_lists(
    spark: SparkSession, model: Mapping[str, Array], request: Request
) -> DataFrame:
    """Return every user's list. `model` and `request` are as in `select_best_items`."""

    def predict_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for lists in select_best_items(model, request, batch["id"].to_numpy()):
                yield to_record_batch(lists, request.user_ids, request.item_ids)

    return spark.range(len(request.user_ids)).mapInArrow(predict_batches, LIST_SCHEMA)
