"""Array columns as matrices, and their principal components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recsys_spark.spark.dataframes import with_arrow_columns

type Matrix = NDArray[np.float64]

MAX_FITTED_ROWS = 5000


def as_matrix(column: pa.Array | pa.ChunkedArray) -> Matrix:
    lists = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    return np.asarray(lists.flatten(), np.float64).reshape(len(lists), -1)


def as_lists(matrix: NDArray[Any]) -> pa.ListArray:
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


class Projection(BaseModel):
    """A projection onto the leading principal components, scaled to a total variance of 1."""

    mean: list[float]
    axes: list[list[float]]

    @classmethod
    def fit(cls, matrix: Matrix, component_count: int) -> Projection:
        from sklearn.utils.extmath import randomized_svd

        mean = matrix.mean(axis=0)
        _, singular_values, components = randomized_svd(
            matrix - mean, component_count, random_state=0
        )
        # A low-rank `matrix` has fewer components. The remaining axes stay 0.
        components = components[singular_values > 1e-6]
        axes = np.zeros((matrix.shape[1], component_count))
        if len(components):
            axes[:, : len(components)] = (
                components.T * np.sqrt(len(matrix)) / np.linalg.norm(singular_values)
            )
        return cls(mean=mean.tolist(), axes=axes.tolist())

    def __call__(self, matrix: Matrix) -> Matrix:
        # Round, so that low-order differences between BLAS builds do not change any tree.
        return np.round((matrix - self.mean) @ np.array(self.axes), 6) + 0.0


def fit_projection(rows: DataFrame, key: str, component_count: int) -> Projection | None:
    """Fit on `vector` in a sample of the rows where `fits` is true. Return None if none is."""
    sample = rows.where("fits").orderBy(F.xxhash64(key)).limit(MAX_FITTED_ROWS).select("vector")
    return (
        Projection.fit(as_matrix(sample_table["vector"]), component_count)
        if (sample_table := sample.toArrow())
        else None
    )


def with_components(
    rows: DataFrame, key: str, names: Sequence[str], projection: Projection
) -> DataFrame:
    """Return the `key` column, and the principal components of `vector` as columns `names`."""

    def compute_components(batch: pa.RecordBatch) -> list[Any]:
        return list(projection(as_matrix(batch["vector"])).T.astype(np.float32, "C"))

    return with_arrow_columns(
        rows, [key], ["vector"], dict.fromkeys(names, "float"), compute_components
    )
