import numpy as np
import pandas as pd
import pytest
from chispa import assert_column_equality
from pyspark.sql import functions as F
from sklearn.feature_extraction.text import TfidfVectorizer

from recsys_spark.captions.embedding import embed_captions, extract_ngrams
from recsys_spark.captions.normalising import normalise_caption
from recsys_spark.captions.spark_nlp import embed_with_spark_nlp
from recsys_spark.captions.transformer_files import (
    DEFAULT_MODEL_REVISION,
    export_onnx,
    resolve_model,
)
from recsys_spark.config import CaptionSettings
from recsys_spark.errors import UserError
from recsys_spark.stages.captions import publish_captions
from recsys_spark.steps.caption_vectors import embed_ads
from tests.support.runs import make_run

TEXTS = [
    "خرید طلا با ارسال رایگان",
    "خرید آنلاین طلا",
    "بیمه خودرو به صورت قسطی و بدون نیاز به ضامن",
    "Free delivery on fresh coffee",
    "fresh coffee beans",
]


def embed_lines(tmp_path, lines, *settings):
    (tmp_path / "captions.txt").write_text("\r\n".join(lines) + "\r\n", encoding="utf-8-sig")
    publish_captions(make_run(tmp_path / "out", *settings), str(tmp_path / "captions.txt"), "")
    vectors = pd.read_parquet(tmp_path / "out/captions").set_index("ad_id").vector
    assert len(vectors) == len(lines)
    return np.stack([vectors[str(index)] for index in range(len(lines))])


def test_normalise_caption_unifies_equivalent_spellings(spark):
    cases = [
        ("كيف", "کیف"),
        ("می\u200cخواهم  می \u200cروم", "می خواهم می روم"),
        ("کِتابِ کـــودک", "کتاب کودک"),
        ("۱۲۳ ١٢٣ 123", "123 123 123"),
        ("\ufedb\ufe98\ufe8e\ufe8f آب", "کتاب آب"),
        ("\u200f Café\n50٪ ", "Café 50%"),
        ("x" * 600, "x" * 512),
        (None, ""),
    ]
    rows = spark.createDataFrame(cases, "caption string, expected string")
    assert_column_equality(
        rows.withColumn("actual", normalise_caption(F.col("caption"))), "actual", "expected"
    )


def test_ngram_vectors_match_scikit_learn_tfidf(spark, tmp_path):
    vectors = embed_lines(tmp_path, [*TEXTS, "", "خريد آنلاين طلا", "🎁"])
    vectorizer = TfidfVectorizer(analyzer="char", ngram_range=(2, 4), binary=True)
    expected = vectorizer.fit_transform(f" {text} " for text in [*TEXTS, "🎁"]).toarray()[:5]
    # Hashing makes a few n-grams collide.
    np.testing.assert_allclose(vectors[:5] @ vectors[:5].T, expected @ expected.T, atol=0.08)
    assert not vectors[5].any()
    assert (vectors[6] == vectors[1]).all()
    assert np.linalg.norm(vectors[7]) == pytest.approx(1)


def test_each_distinct_caption_is_embedded_once(spark):
    embedded_texts = []

    def embed_by_length(texts):
        embedded_texts.extend(row.text for row in texts.collect())
        return texts.withColumn("vector", F.array(F.length("text").cast("float")))

    rows = [("a", "كيف", True), ("b", "کیف ", False), ("c", None, True)]
    actual = embed_captions(
        spark.createDataFrame(rows, ["ad_id", "caption", "fits"]), embed_by_length
    )
    assert dict(actual.select("ad_id", "vector").collect()) == {"a": [3], "b": [3], "c": [0]}
    assert sorted(embedded_texts) == ["_", "کیف"], (
        "the empty caption is embedded as the placeholder"
    )


def test_vectors_do_not_depend_on_ads_excluded_from_fitting(spark, tmp_path):
    def embed_first_ad(later_caption):
        rows = [("a", "fresh coffee", True), ("b", "gold rings", True), ("c", later_caption, False)]
        ads = spark.createDataFrame(rows, ["ad_id", "caption", "fits"])
        return embed_ads(make_run(tmp_path), ads)[0].where("ad_id = 'a'").head().vector

    assert embed_first_ad("fresh tea") == embed_first_ad("pizza")


def test_vectors_are_zero_when_all_captions_are_empty(spark, tmp_path):
    (tmp_path / "ads.csv").write_text("ad_id,caption\n007,\n")
    publish_captions(make_run(tmp_path / "out"), None, str(tmp_path))
    [row] = pd.read_parquet(tmp_path / "out/captions").itertuples()
    assert row.ad_id == "007"
    assert not row.vector.any()


def test_ngrams_are_characters_joined_by_spaces(spark):
    cases = [
        ("X", ["_ x", "x _", "_ x _"]),
        ("🎁", ["_ 🎁", "🎁 _", "_ 🎁 _"]),
        ("a b", ["_ a", "a _", "_ b", "b _", "_ a _", "a _ b", "_ b _", "_ a _ b", "a _ b _"]),
    ]
    rows = spark.createDataFrame(cases, "text string, expected array<string>")
    assert_column_equality(
        rows.withColumn("actual", extract_ngrams(F.col("text"))), "actual", "expected"
    )


def test_onnx_export_rejects_a_model_that_spark_nlp_cannot_tokenize(tmp_path, monkeypatch):
    monkeypatch.setenv("RECSYS_SPARK_CACHE", str(tmp_path / "cache"))
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="must be an encoder with XLM-RoBERTa's"):
        export_onnx(tmp_path / "model", "model")


def test_model_without_safetensors_is_rejected(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(UserError, match="must have its weights as safetensors"):
        resolve_model(CaptionSettings(model=str(tmp_path)))


@pytest.fixture(scope="module")
def reference_model():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(CaptionSettings().model, device="cpu")


@pytest.mark.extras
def test_transformer_vectors_equal_sentence_transformers(spark, tmp_path, reference_model):
    vectors = embed_lines(tmp_path, [*TEXTS, ""], "captions.embedder=transformer")
    expected = reference_model.encode(TEXTS, normalize_embeddings=True)
    np.testing.assert_allclose(vectors[:5], expected, atol=1e-5)
    assert not vectors[5].any()


@pytest.mark.extras
def test_basis_records_the_backend_and_the_model_revision(spark, tmp_path):
    ads = spark.createDataFrame([("a", "coffee", True)], ["ad_id", "caption", "fits"])
    _, basis = embed_ads(make_run(tmp_path, "captions.embedder=transformer"), ads)
    assert basis.backend == "sentence_transformers"
    assert basis.settings.revision == DEFAULT_MODEL_REVISION


@pytest.mark.extras
def test_spark_nlp_vectors_equal_the_model_without_lone_boundary_tokens(
    spark, tmp_path, monkeypatch, on_spark35, reference_model
):
    import torch

    module_name = "recsys_spark.steps.caption_vectors"
    monkeypatch.setattr(f"{module_name}.add_library", lambda spark, library: None)
    monkeypatch.setattr(f"{module_name}.embed_with_spark_nlp", on_spark35(embed_with_spark_nlp))
    vectors = embed_lines(tmp_path, [*TEXTS, ""], "captions.embedder=spark_nlp")

    tokenizer = reference_model.tokenizer
    boundary_id = tokenizer.convert_tokens_to_ids("▁")
    assert any(boundary_id in tokenizer.encode(text) for text in TEXTS)
    for text, vector in zip(TEXTS, vectors, strict=False):
        ids = torch.tensor([[token for token in tokenizer.encode(text) if token != boundary_id]])
        expected = reference_model[0].auto_model(ids)[0][0].mean(axis=0).detach().numpy()
        assert vector @ expected / np.linalg.norm(expected) == pytest.approx(1, abs=1e-4)
    assert not vectors[5].any()
