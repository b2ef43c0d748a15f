"""The Spark NLP embedder. It ships no Python function to executors: all work stays in the JVM."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F


def embed_with_spark_nlp(
    texts: DataFrame, *, onnx_directory: str, dimension: int, max_tokens: int
) -> DataFrame:
    """Add the unit-length `vector` of each `text`."""
    from sparknlp.annotator import XlmRoBertaSentenceEmbeddings
    from sparknlp.base import DocumentAssembler

    assembler = DocumentAssembler().setInputCol("text").setOutputCol("document")
    transformer = (
        XlmRoBertaSentenceEmbeddings.loadSavedModel(onnx_directory, texts.sparkSession)
        .setInputCols("document")
        .setOutputCol("embedded")
        .setDimension(dimension)
        .setCaseSensitive(True)
        .setMaxSentenceLength(max_tokens)
    )
    rows: DataFrame = transformer.transform(assembler.transform(texts))
    return rows.select(*texts.columns, F.expr("embedded[0].embeddings").alias("vector"))
