"""The SynapseML backend. It ships no Python function to executors: all work stays in the JVM."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as F


def fit_with_synapseml(
    rows: DataFrame,
    *,
    feature_names: Sequence[str],
    categorical_indices: Sequence[int],
    parameters: Mapping[str, Any],
    tree_count: int,
    early_stopping_rounds: int,
    task_count: int,
) -> str | None:
    """Return LightGBM model text. `rows` has the features, `label`, `weight`, `is_validation`.

    Return None if training ended prematurely, which SynapseML hides when an iteration throws.
    """
    from synapse.ml.lightgbm import LightGBMClassifier, LightGBMRegressor

    estimator = (LightGBMClassifier if parameters["objective"] == "binary" else LightGBMRegressor)(
        numIterations=tree_count,
        earlyStoppingRound=early_stopping_rounds,
        numTasks=task_count,
        metric=parameters["metric"],
        weightCol="weight",
        slotNames=list(feature_names),
        categoricalSlotIndexes=list(categorical_indices),
        # Streaming transfer can crash executors that have several cores.
        dataTransferMode="bulk",
        matrixType="dense",
        passThroughArgs=" ".join(f"{key}={value}" for key, value in parameters.items()),
    )
    if early_stopping_rounds:
        estimator.setValidationIndicatorCol("is_validation")
    features = array_to_vector(F.array(*feature_names)).alias("features")
    rows = rows.select(features, "label", "weight", "is_validation").persist()
    try:
        model = estimator.fit(rows)
        has_stopped_early = model.getBoosterBestIteration() >= 0
        is_complete = has_stopped_early or model.getBoosterNumTotalIterations() == tree_count
        return str(model.getNativeModel()) if is_complete else None
    finally:
        rows.unpersist()
        # SynapseML leaves a thread that ends only when it is garbage-collected. Until then,
        # spark-submit cannot exit. Spark evaluates a query over VALUES on the driver.
        rows.sparkSession.sql("SELECT reflect('java.lang.System', 'gc') FROM VALUES (0)").collect()
