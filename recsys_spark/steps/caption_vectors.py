"""Embeds captions with the embedder specified by the settings or by a stored basis."""

from pyspark.sql import DataFrame

from recsys_spark.captions.embedding import embed_captions, embed_ngrams
from recsys_spark.captions.normalising import MAX_CHARACTERS
from recsys_spark.captions.spark_nlp import embed_with_spark_nlp
from recsys_spark.captions.transformer import embed_with_transformer
from recsys_spark.captions.transformer_files import export_onnx, resolve_model, ship_model
from recsys_spark.errors import require_extra
from recsys_spark.segments.basis import AdBasis
from recsys_spark.spark import jars
from recsys_spark.spark.classpath import add_library
from recsys_spark.steps.run import Context
from recsys_spark.storage.formats import write_parquet
from recsys_spark.storage.paths import StoragePath


def embed_ads(
    run: Context, ads: DataFrame, basis: AdBasis | None = None
) -> tuple[DataFrame, AdBasis]:
    """Return the caption vectors, and `basis` with its IDF weights or model revision filled in."""
    basis = basis.model_copy() if basis else AdBasis.from_settings(run.config.captions)
    settings = basis.settings

    def embed_texts(texts: DataFrame) -> DataFrame:
        if settings.embedder == "tfidf":
            rows, basis.ngram_weights = embed_ngrams(texts, basis.ngram_weights)
            return rows
        if settings.embedder == "spark_nlp":
            require_extra("spark-nlp", "sparknlp", "transformers", "onnx")
            add_library(run.spark, jars.SPARK_NLP)
        else:
            require_extra("transformer", "sentence_transformers")
        directory, revision = resolve_model(settings)
        basis.settings = settings.model_copy(update={"revision": revision})
        if settings.embedder == "transformer":
            get_directory = ship_model(run.spark, directory)
            return embed_with_transformer(texts, get_directory, basis.backend == "spark_nlp")
        directory, dimension = export_onnx(directory, settings.model)
        return embed_with_spark_nlp(
            texts, onnx_directory=str(directory), dimension=dimension, max_tokens=MAX_CHARACTERS
        )

    return embed_captions(ads, embed_texts), basis


def write_captions(vectors: DataFrame, staged: StoragePath) -> None:
    write_parquet(vectors.select("ad_id", "vector"), staged / "captions")
