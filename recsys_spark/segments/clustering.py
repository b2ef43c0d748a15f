"""Spark ML KMeans on a weighted sample, and the assignment of every user."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.ml.clustering import KMeans
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from recsys_spark.arrays.unique import find_unique_rows
from recsys_spark.config import SegmentSettings
from recsys_spark.errors import UserError
from recsys_spark.spark.dataframes import with_arrow_columns
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.spark.vectors import Matrix, as_lists, as_matrix

DEFAULT_CLUSTER_COUNT = 500
USERS_PER_DEFAULT_SEGMENT = 20
MAX_COLLECTED_VALUES = 8_000_000
FIT_POINTS_PER_SEGMENT, SEEDING_POINTS_PER_SEGMENT, MIN_FIT_POINTS = 40, 30, 20_000
REFINEMENT_ITERATIONS = 6
ASSIGNMENT_BATCH_SIZE = 256


@dataclass(frozen=True)
class Centres:
    points: Matrix
    note: str | None = None

    def find_nearest(self, vectors: Matrix) -> Any:
        # Subtract the mean of the centres, so that a large offset does not reduce precision.
        origin = self.points.mean(axis=0)
        points = self.points - origin
        weights = np.vstack([points.T, -(points**2).sum(axis=1) / 2])
        rows = np.c_[vectors - origin, np.ones(len(vectors))]
        blocks = np.array_split(rows, len(rows) // ASSIGNMENT_BATCH_SIZE + 1)
        return np.concatenate([(block @ weights).argmax(axis=1) for block in blocks]).astype(
            np.int32
        )


def fit_centres(users: DataFrame, settings: SegmentSettings) -> Centres:
    """Fit centres to `users`, which has `user_id` and `vector`.

    The sample that is collected to the driver is limited to about `MAX_COLLECTED_VALUES` values.
    """
    from sklearn import cluster

    requested_cluster_count, rng = (
        settings.k or DEFAULT_CLUSTER_COUNT,
        np.random.default_rng(settings.seed),
    )
    sample, user_count = _sample_users(users)
    points, weights = _build_coreset(
        sample, max(MIN_FIT_POINTS, FIT_POINTS_PER_SEGMENT * requested_cluster_count), rng
    )
    # Merge identical vectors into one weighted point, which also keeps the seeds distinct.
    points, inverse = find_unique_rows(points)
    order = rng.permutation(len(points))
    points, weights = points[order], np.bincount(inverse, weights)[order]

    k = min(requested_cluster_count, len(points))
    if settings.k is None:
        k = max(1, min(k, user_count // USERS_PER_DEFAULT_SEGMENT))
    note = (
        f"Made {k} segments, not {requested_cluster_count}: there are too few distinct users."
        if k < requested_cluster_count
        else None
    )
    mean = np.average(points, axis=0, weights=weights)
    if k == 1:
        return Centres(mean[None], note)
    points, seeding_rows = points - mean, slice(SEEDING_POINTS_PER_SEGMENT * k)
    _, seeds = cluster.kmeans_plusplus(
        points[seeding_rows], k, sample_weight=weights[seeding_rows], random_state=settings.seed
    )
    centres = run_kmeans(users.sparkSession, points, weights, seeds, settings.rounds) + mean
    # Centres fitted on about 40 users each are noisy, so refine them on the whole sample.
    refinement = cluster.KMeans(k, init=centres, n_init=1, max_iter=REFINEMENT_ITERATIONS)
    centres = refinement.fit(sample).cluster_centers_
    return Centres(centres.astype(np.float32).astype(np.float64), note)


def run_kmeans(
    spark: SparkSession, points: Matrix, weights: Matrix, seeds: Any, rounds: int
) -> Matrix:
    """Run Lloyd iterations in Spark ML, initialised at the row indices `seeds`.

    Spark's initialisation is either random, which increases inertia by 5% on clustered users, or
    slower than all the iterations together. It accepts no initial centres, so the points are
    reordered to put the seeds at the rows that its random initialisation will sample.
    """
    rows = spark.range(len(points), numPartitions=get_parallelism(spark))
    estimator = KMeans(
        k=len(seeds),
        initMode="random",
        seed=0,
        tol=0,
        solver="block",
        maxBlockSizeInMB=0.005,  # a block's distances to all centres then fit in the CPU cache
    )
    # Without iterations, the centres of a fit on the row indices are the sampled indices.
    indices = rows.select(array_to_vector(F.array(F.col("id").cast("double"))).alias("features"))
    sampled_rows = np.ravel(estimator.setMaxIter(0).fit(indices).clusterCenters()).astype(int)
    order, all_rows = np.empty(len(points), int), np.arange(len(points))
    order[sampled_rows] = seeds
    order[np.delete(all_rows, sampled_rows)] = np.delete(all_rows, seeds)
    vectors, point_weights = points[order], weights[order]

    def look_up_points(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            indices = batch["id"].to_numpy()
            yield pa.record_batch(
                {"vector": as_lists(vectors[indices]), "weight": point_weights[indices]}
            )

    data = rows.mapInArrow(look_up_points, "vector array<double>, weight double")
    data = data.select(array_to_vector(F.col("vector")).alias("features"), "weight")
    model = estimator.setMaxIter(rounds).setWeightCol("weight").fit(data.localCheckpoint())
    return np.array(model.clusterCenters())


def with_segment(users: DataFrame, centres: Centres) -> DataFrame:
    """Add the `segment` whose centre is nearest to `vector`, without refitting."""
    return with_arrow_columns(
        users,
        keep=users.columns,
        read=["vector"],
        add={"segment": "int"},
        compute=lambda batch: [centres.find_nearest(as_matrix(batch["vector"]))],
    )


def summarise_segments(users: DataFrame, dimension: int) -> DataFrame:
    """Return each segment's `size` and the mean `vector` of its users."""
    mean = F.expr(f"array({', '.join(f'avg(vector[{index}])' for index in range(dimension))})")
    return users.groupBy("segment").agg(F.count("*").alias("size"), mean.alias("vector"))


def _sample_users(users: DataFrame) -> tuple[Matrix, int]:
    """Return the sampled vectors and the total user count.

    Sampling is by the hash of `user_id`, so it does not depend on the partitioning.
    """
    user_count, dimension = users.agg(F.count("*"), F.max(F.size("vector"))).collect()[0]
    if not user_count:
        raise UserError("There are no users to cluster.")
    sample_fraction = min(1.0, MAX_COLLECTED_VALUES / dimension / user_count)
    uniform_hash = F.shiftrightunsigned(F.xxhash64("user_id"), 11) / 2.0**53
    sample = (
        users.select(uniform_hash.alias("draw"), "vector")
        .where(F.col("draw") < sample_fraction)
        .toArrow()
    )
    return as_matrix(sample["vector"])[np.argsort(sample["draw"].to_numpy())], user_count


def _build_coreset(points: Matrix, size: int, rng: np.random.Generator) -> tuple[Matrix, Matrix]:
    """Importance-sample about `size` points. Outliers get higher probability and lower weight."""
    if len(points) <= size:
        return points, np.ones(len(points))
    squared_distances = ((points - points.mean(axis=0)) ** 2).sum(axis=1)
    probabilities = np.minimum(
        1, size / len(points) * (1 + squared_distances / (squared_distances.mean() or 1)) / 2
    )
    is_sampled = rng.random(len(points)) < probabilities
    return points[is_sampled], 1 / probabilities[is_sampled]
