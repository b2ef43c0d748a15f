"""LightGBM on Spark over a segment's size and vector, and a banner's item bias and caption."""

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from recsys_spark.config import TrainSettings
from recsys_spark.definitions.features import Feature
from recsys_spark.models.lightgbm.forest import Forest
from recsys_spark.retrieval.preference.pairs import Baseline, Catalogue, Pairs, Vector
from recsys_spark.spark.blocks import create_single_block
from recsys_spark.spark.vectors import Matrix
from recsys_spark.training.lightgbm.boosting import TrainingJob, fit_trees

TREE_COUNT = 100
TRAIN_OVERRIDES = {
    "feature_share": 1.0,
    "leaves": 8,
    "max_depth": 5,
    "learning_rate": 0.15,
    "min_leaf_rows": 200,
}


def build_segment_inputs(catalogue: Catalogue, baseline: Baseline) -> Matrix:
    size = np.log(np.maximum(catalogue.sizes, 1))
    return np.c_[size, baseline.level + size, baseline.mean_lift, catalogue.segment_vectors]


def predict_tree_lifts(
    train: Pairs,
    queries: Pairs,
    baseline: Baseline,
    inputs: tuple[Matrix, Matrix, Matrix],
    settings: TrainSettings,
) -> Vector:
    """Fit trees on `train`, and return the predicted lifts of `queries`.

    `inputs` has the segment features, the banner features for training, and the banner features for
    prediction. The trees learn the effect of the observed item bias in each segment, and predict
    from the item bias that is estimated from the caption.
    """
    segments, train_banners, query_banners = inputs
    matrix = np.c_[segments[train.segment], train_banners[train.banner]]
    features = [Feature(f"x{index}", "pair") for index in range(matrix.shape[1])]
    columns = {
        feature.name: values
        for feature, values in zip(features, matrix.T.astype(np.float32, "C"), strict=True)
    }
    columns |= {"label": baseline.to_lift(train), "weight": baseline.get_weights(train)}
    columns |= {"draw": np.arange(len(matrix)), "is_validation": np.zeros(len(matrix), bool)}
    rows = create_single_block(SparkSession.active(), pa.table(columns))
    job = TrainingJob(rows, len(matrix), features, "regression_l1", TREE_COUNT, False, False)
    model_text = fit_trees(job, settings.model_copy(update=TRAIN_OVERRIDES))
    return Forest(model_text).predict_margins(
        np.c_[segments[queries.segment], query_banners[queries.banner]]
    )
