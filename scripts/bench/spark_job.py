"""Baseline (b): plain Spark windows, SynapseML's `fit`, and `transform` over a cross join."""

from pathlib import Path

from measuring import LABELS, LEAVES, MAX_DEPTH, TOP_K, TREES, StepTimer, print_report
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.functions import vector_to_array
from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as F
from sql_features import SAMPLES, build_view_statements

from recsys_spark.spark import jars
from recsys_spark.spark.classpath import add_library

CATEGORIES = ["creative_type", "main_color", "design_style", "category"]
RANKED_USERS = 300


def fit_model(rows, target, categorical):
    from synapse.ml.lightgbm import LightGBMClassifier, LightGBMRegressor

    label = F.log1p(LABELS[target]) if target == "dwell" else F.col(LABELS[target])
    return (LightGBMRegressor if target == "dwell" else LightGBMClassifier)(
        numIterations=TREES,
        numLeaves=LEAVES,
        maxDepth=MAX_DEPTH,
        categoricalSlotIndexes=categorical,
        dataTransferMode="bulk",
        numThreads=rows.sparkSession.sparkContext.defaultParallelism,
    ).fit(rows.select("features", label.alias("label")).dropna())


def with_predictions(rows, models):
    for target, model in models.items():
        value = F.expm1("prediction") if target == "dwell" else vector_to_array("probability")[1]
        rows = model.transform(rows).select(*rows.columns, value.alias(target))
    return rows


def main(data_directory: Path, output_directory: Path) -> None:
    timer = StepTimer()
    with timer("start"):
        options = {
            "spark.master": "local[*]",
            "spark.driver.memory": "12g",
            "spark.driver.host": "127.0.0.1",
            "spark.ui.enabled": "false",
            "spark.sql.session.timeZone": "UTC",
        }
        spark = SparkSession.builder.config(map=options).getOrCreate()
        add_library(spark, jars.SYNAPSEML)
    with timer("features"):
        for statement in build_view_statements(
            data_directory, "parquet.`{}`", "unix_millis(CAST({} AS timestamp))"
        ):
            spark.sql(statement)
        spark.sql(SAMPLES).write.parquet(str(output_directory / "samples"))
    with timer("train"):
        rows = spark.read.parquet(str(output_directory / "samples"))
        indexed_columns = [f"ad_{name}" for name in CATEGORIES]
        indexer = StringIndexer(
            inputCols=CATEGORIES, outputCols=indexed_columns, handleInvalid="keep"
        )
        rows = indexer.fit(spark.table("ads")).transform(rows).drop(*CATEGORIES)
        feature_names = [
            name
            for name in rows.columns
            if not (name == "ts" or name.endswith("_id") or "label" in name)
        ]
        assembler = VectorAssembler(
            inputCols=feature_names, outputCol="features", handleInvalid="keep"
        )
        val_start, test_start = rows.approxQuantile("ts", [0.7, 0.85], 0.001)
        training_rows = assembler.transform(rows.where(F.col("ts") < val_start))
        models = {
            target: fit_model(
                training_rows, target, list(map(feature_names.index, indexed_columns))
            )
            for target in LABELS
        }
    with timer("evaluate"):
        held_out_rows = with_predictions(
            assembler.transform(rows.where(F.col("ts") >= val_start)), models
        )
        held_out_rows.select("ts", *LABELS.values(), *LABELS).write.parquet(
            str(output_directory / "predictions")
        )
        test = spark.read.parquet(str(output_directory / "predictions")).where(
            F.col("ts") >= test_start
        )
        metrics = {
            f"{target}_auc": BinaryClassificationEvaluator(
                rawPredictionCol=target, labelCol=LABELS[target], numBins=0
            ).evaluate(test.dropna(subset=LABELS[target]))
            for target in ("ctr", "order")
        }
    # Use the latest row of each user and ad, which understates this baseline's time.
    with timer("snapshot"):
        ad_features = [name for name in feature_names if name.startswith("ad_") or name == "price"]
        pair_features = [name for name in feature_names if name.startswith("pair_")]
        user_features = [name for name in feature_names if name not in ad_features + pair_features]
        users, ads = (
            rows.groupBy(key)
            .agg(*(F.max_by(name, "ts").alias(name) for name in side_features))
            .localCheckpoint()
            for key, side_features in (("user_id", user_features), ("ad_id", ad_features))
        )
    sample = users.limit(RANKED_USERS).repartition(spark.sparkContext.defaultParallelism).cache()
    with timer("rank", scale=users.count() / sample.count()):
        grid = sample.crossJoin(F.broadcast(ads)).withColumns(
            dict.fromkeys(pair_features, F.lit(0))
        )
        scored = with_predictions(assembler.transform(grid), models)
        by_score = Window.partitionBy("user_id").orderBy(F.desc("score"))
        lists = scored.selectExpr("user_id", "ad_id", "ctr + `order` + dwell / 1000 score")
        lists = lists.withColumn("rank", F.row_number().over(by_score))
        lists.where(F.col("rank") <= TOP_K).write.parquet(str(output_directory / "top"))
    print_report(timer, pairs=users.count() * ads.count(), **metrics)
