"""The ensemble members that do not require PyTorch: popularity and ALS."""

import numpy as np
import pyarrow as pa
from pyspark.ml.recommendation import ALS
from pyspark.sql import DataFrame, SparkSession

from recsys_spark.arrays.types import Array
from recsys_spark.config import RetrievalSettings
from recsys_spark.retrieval.interactions import Interactions
from recsys_spark.spark.executors import get_parallelism
from recsys_spark.spark.vectors import as_matrix


def compute_popularity(data: Interactions) -> Array:
    """Return each item's reciprocal rank by user count. Ties go to the lower item index."""
    scores = np.empty(data.shape[1], np.float32)
    order = np.argsort(-np.bincount(data.items, minlength=len(scores)), kind="stable")
    scores[order] = 1 / np.arange(1, len(scores) + 1)
    return scores


def fit_popular(data: Interactions) -> dict[str, Array]:
    return {
        "users": np.ones((data.shape[0], 1), np.float32),
        "items": compute_popularity(data)[:, None],
    }


def fit_als(
    spark: SparkSession, data: Interactions, settings: RetrievalSettings
) -> dict[str, Array]:
    weights = data.compute_weights(settings.half_weight_age)
    ratings = {"user": data.users, "item": data.items, "rating": weights / weights.mean()}
    block_count = get_parallelism(spark)
    model = ALS(
        implicitPrefs=True,
        rank=min(settings.factors, max(1, min(data.shape) // 4)),
        maxIter=settings.als.rounds,
        regParam=settings.als.regularisation,
        alpha=settings.als.confidence,
        numUserBlocks=block_count,
        numItemBlocks=block_count,
        seed=0,
    ).fit(spark.createDataFrame(pa.table(ratings)))

    def to_dense_matrix(factors: DataFrame, row_count: int) -> Array:
        table, matrix = factors.toArrow(), np.zeros((row_count, model.rank), np.float32)
        matrix[table["id"].to_numpy()] = as_matrix(table["features"])
        return matrix

    return {
        "users": to_dense_matrix(model.userFactors, data.shape[0]),
        "items": to_dense_matrix(model.itemFactors, data.shape[1]),
    }
