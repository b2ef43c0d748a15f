"""Embeds each distinct caption once. The default embedder is TF-IDF over character n-grams."""

from collections.abc import Callable

from pyspark.ml.feature import IDF, ElementwiseProduct, HashingTF, Normalizer
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recsys_spark.captions.normalising import normalise_caption

NGRAM_BUCKETS = 2048
MAX_NGRAM_LENGTH = 4

type Weights = list[float] | None


def embed_captions(ads: DataFrame, embed_texts: Callable[[DataFrame], DataFrame]) -> DataFrame:
    """Return `ad_id`, `vector`, `is_empty` and `fits`. An empty caption has a vector of zeros.

    `embed_texts` adds a `vector` to each distinct `text`, and learns only from rows with `fits`.
    """
    ads = ads.select(
        "ad_id", "fits", normalise_caption(F.col("caption")).alias("text")
    ).localCheckpoint()
    is_empty = F.col("text") == ""
    # An empty caption is embedded as a placeholder, whose vector gives the number of zeros.
    ads = ads.withColumns(
        {"is_empty": is_empty, "text": F.when(is_empty, "_").otherwise(F.col("text"))}
    )
    texts = ads.groupBy("text").agg(F.max(F.expr("fits AND NOT is_empty")).alias("fits"))
    zeros = F.array_repeat(F.lit(0.0).cast("float"), F.size("vector"))
    vector = F.when(F.col("is_empty"), zeros).otherwise(F.col("vector"))
    rows = ads.join(embed_texts(texts).select("text", "vector"), "text", "left")
    rows = rows.select("ad_id", vector.alias("vector"), "is_empty", "fits")
    return rows.localCheckpoint()


def embed_ngrams(texts: DataFrame, weights: Weights) -> tuple[DataFrame, Weights]:
    """Compute TF-IDF over hashed character 2- to 4-grams, which is language-independent."""
    rows = texts.select("text", "fits", extract_ngrams(F.col("text")).alias("terms"))
    hashing = HashingTF(inputCol="terms", outputCol="tf", numFeatures=NGRAM_BUCKETS, binary=True)
    rows = hashing.transform(rows).drop("terms").localCheckpoint()

    if not weights and not (training_rows := rows.where("fits")).isEmpty():
        # Add 1, so that an n-gram that occurs in every caption keeps a nonzero weight.
        weights = (IDF(inputCol="tf").fit(training_rows).idf.toArray() + 1).tolist()
    weighting = ElementwiseProduct(
        scalingVec=Vectors.dense(weights or [1.0] * NGRAM_BUCKETS), inputCol="tf", outputCol="tfidf"
    )
    rows = Normalizer(inputCol="tfidf", outputCol="unit").transform(weighting.transform(rows))
    rows = rows.withColumn("vector", vector_to_array(F.col("unit"), "float32"))
    return rows, weights


def extract_ngrams(text: Column) -> Column:
    """Return the character n-grams of `text`, each with its characters joined by a space.

    Stored IDF weights are indexed by the hashes of these exact terms.
    """
    # Spaces become underscores, so that n-grams mark the starts and ends of words.
    delimited = F.concat(F.lit("_"), F.translate(F.lower(text), " ", "_"), F.lit("_"))

    def extract_for_length(characters: Column, length: int) -> Column:
        starts = F.filter(
            F.sequence(F.lit(1), F.size(characters)),
            lambda start: start + length - 1 <= F.size(characters),
        )
        return F.transform(
            starts, lambda start: F.array_join(F.slice(characters, start, length), " ")
        )

    # The outer `transform` binds the split to a variable, so that it is evaluated once per text.
    return F.transform(
        F.array(F.split(delimited, "")),
        lambda characters: F.concat(
            *(extract_for_length(characters, n) for n in range(2, MAX_NGRAM_LENGTH + 1))
        ),
    )[0]
