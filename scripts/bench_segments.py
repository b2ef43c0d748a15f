"""300,000 x 8 users into 500 segments with recsys-spark, Spark ML's defaults and scikit-learn.

    python scripts/bench_segments.py

All start from users in memory and end with each user's segment. Spark is warmed up on small data.
"""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from pyspark.ml.clustering import KMeans as SparkKMeans
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs

from recsys_spark.config import SegmentSettings
from recsys_spark.segments.clustering import fit_centres, with_segment
from recsys_spark.spark.options import size_shuffles
from recsys_spark.spark.session import start_spark

USER_COUNT, DIMENSION, K = 300_000, 8, 500


def collect_segments(assigned: DataFrame) -> np.ndarray:
    return (
        assigned.select("user_id", "segment").toPandas().sort_values("user_id").segment.to_numpy()
    )


def cluster_with_recsys_spark(users: DataFrame, k: int = K) -> np.ndarray:
    return collect_segments(with_segment(users, fit_centres(users, SegmentSettings(k=k))))


def cluster_with_spark_defaults(users: DataFrame, k: int = K) -> np.ndarray:
    rows = users.withColumn("features", array_to_vector("vector"))
    return collect_segments(SparkKMeans(k=k, predictionCol="segment").fit(rows).transform(rows))


def cluster_with_scikit_learn(matrix: np.ndarray) -> np.ndarray:
    return KMeans(K, n_init=1, max_iter=20, random_state=0).fit_predict(matrix)


def measure_clustering(cluster: Callable, users: object, matrix: np.ndarray) -> tuple[float, float]:
    start_time = time.perf_counter()
    segment = cluster(users)
    seconds = time.perf_counter() - start_time
    means = pd.DataFrame(matrix).groupby(segment).transform("mean").to_numpy()
    return seconds, ((matrix - means) ** 2).sum()


if __name__ == "__main__":
    spark = start_spark("local[*]", {"spark.log.level": "ERROR"}, None)
    rng = np.random.default_rng(1)
    size_shuffles(spark, USER_COUNT)
    matrices = {
        "normal": rng.normal(size=(USER_COUNT, DIMENSION)),
        "blobs": make_blobs(USER_COUNT, DIMENSION, centers=80, random_state=1)[0],
        "heavy tails": rng.standard_t(3, (USER_COUNT, DIMENSION)),
    }
    for distribution, matrix in matrices.items():
        table = pd.DataFrame({"user_id": range(USER_COUNT), "vector": list(matrix)})
        users = spark.createDataFrame(table).repartition(spark.sparkContext.defaultParallelism)
        users = users.localCheckpoint()
        methods = {
            "recsys_spark": cluster_with_recsys_spark,
            "spark_defaults": cluster_with_spark_defaults,
        }
        for method in methods.values():
            method(users.limit(5000), 20)
        results = {
            name: measure_clustering(method, users, matrix) for name, method in methods.items()
        }
        results["scikit_learn"] = measure_clustering(cluster_with_scikit_learn, matrix, matrix)
        for name, (seconds, inertia) in results.items():
            print(
                f"{distribution:12}{name:16}{seconds:6.1f} s "
                f"{seconds / results['recsys_spark'][0]:5.1f}x recsys_spark   "
                f"inertia {inertia / results['scikit_learn'][1] - 1:+.2%}"
            )
