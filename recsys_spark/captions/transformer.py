"""The sentence-transformers embedder, which runs in Spark tasks."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import DataFrame

from recsys_spark.captions.normalising import MAX_CHARACTERS
from recsys_spark.spark.executors import count_task_slots
from recsys_spark.spark.vectors import as_lists

# Loading the model takes about as long as embedding this many captions on one core.
MIN_TEXTS_PER_TASK = 1000
BATCH_SIZE = 32
SUPPLEMENTARY_CHARACTER = re.compile("[\U00010000-\U0010ffff]")
UNKNOWN_CHARACTER = "\U00020000"  # not in XLM-RoBERTa's vocabulary


def embed_with_transformer(
    texts: DataFrame, get_model_directory: Callable[[], str], use_spark_nlp_tokens: bool
) -> DataFrame:
    """Return each `text` with its unit-length `vector`. Tasks call `get_model_directory`."""

    def embed_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        model = None
        for batch in batches:
            if model is None:
                model = _load_model(get_model_directory())
            sentences = batch["text"].to_pylist()
            if use_spark_nlp_tokens:
                vectors = _encode_like_spark_nlp(model, sentences)
            else:
                vectors = model.encode(sentences, batch_size=BATCH_SIZE, normalize_embeddings=True)
            yield pa.record_batch(
                {"text": batch["text"], "vector": as_lists(vectors.astype(np.float32))}
            )

    texts = texts.select("text").localCheckpoint()
    slot_count = count_task_slots(texts.sparkSession)
    task_count = max(1, min(slot_count, math.ceil(texts.count() / MIN_TEXTS_PER_TASK)))
    rows = texts.repartition(task_count, "text").sortWithinPartitions("text")
    return rows.mapInArrow(embed_batches, "text string, vector array<float>").localCheckpoint()


def _load_model(directory: str) -> Any:
    """Use the GPU that Spark assigned to the task, or else the library's choice of device."""
    from sentence_transformers import SentenceTransformer

    context = TaskContext.get()
    gpus = context.resources().get("gpu") if context else None
    return SentenceTransformer(
        directory,
        device=f"cuda:{gpus.addresses[0]}" if gpus else None,
        local_files_only=True,
        model_kwargs={"use_safetensors": True},
    )


def _encode_like_spark_nlp(model: Any, sentences: list[str]) -> Any:
    """Encode with Spark NLP's tokens.

    It drops standalone word-boundary tokens, treats characters above U+FFFF (such as emoji) as
    unknown, and masks unknown tokens.
    """
    import torch

    sentences = [SUPPLEMENTARY_CHARACTER.sub(UNKNOWN_CHARACTER, text) for text in sentences]
    boundary_id = model.tokenizer.convert_tokens_to_ids("▁")
    vectors = []
    for start in range(0, len(sentences), BATCH_SIZE):
        token_ids = model.tokenizer(
            sentences[start : start + BATCH_SIZE], truncation=True, max_length=MAX_CHARACTERS
        )["input_ids"]
        kept_ids = [[token for token in row if token != boundary_id] for row in token_ids]
        inputs = model.tokenizer.pad({"input_ids": kept_ids}, return_tensors="pt").to(model.device)
        inputs["attention_mask"] *= inputs["input_ids"] != model.tokenizer.unk_token_id
        with torch.inference_mode():
            embeddings = model(dict(inputs))["sentence_embedding"]
        vectors.append(torch.nn.functional.normalize(embeddings).cpu().numpy())
    return np.vstack(vectors)
