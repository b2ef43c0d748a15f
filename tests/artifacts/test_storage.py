import csv
import pickle

import numpy as np
import pytest

from recsys_spark.artifacts.model_files import load_model, save_model
from recsys_spark.errors import UserError
from recsys_spark.spark.java import require_java
from recsys_spark.storage.file_systems import configure_file_systems, get_file_system
from recsys_spark.storage.formats import write_json, write_spreadsheet_safe_csv
from recsys_spark.storage.paths import resolve_path
from tests.support.models import make_model, make_random_booster


def test_load_model_rejects_unknown_format_version(tmp_path):
    write_json(tmp_path / "model.json", {"format_version": 99})
    with pytest.raises(UserError, match="format version 99"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:2000], "is truncated"),
        (
            lambda text: text.replace("user_number user_kind", "user_kind user_number"),
            "feature list",
        ),
    ],
)
def test_load_model_rejects_truncated_or_mismatched_trees(tmp_path, corrupt_text, message):
    text = make_random_booster(np.random.default_rng(0), trees=3).model_to_string()
    save_model(make_model({"ctr": text}), tmp_path)
    assert load_model(tmp_path).trees == {"ctr": text}
    (tmp_path / "ctr.txt").write_text(corrupt_text(text))
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


def test_csv_escapes_spreadsheet_formulas(tmp_path):
    row = {"a": "=1+1", "b": "@home", "c": "-50% off", "id": "-12", "score": -0.5, "d": "تخفیف"}
    write_spreadsheet_safe_csv(tmp_path / "list.csv", list(row), [row.values()])
    with (tmp_path / "list.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file))[1] == ["'=1+1", "'@home", "'-50% off", "-12", "-0.5", "تخفیف"]


@pytest.mark.parametrize(
    ("spark_version", "java_version", "message"),
    [
        ("4.3.0", None, "No Java found.*install JDK 25"),
        ("4.3.0", "11.0.2", "Java 11.*install JDK 25"),
        ("4.3.0", "1.8.0_402", "Java 8.*install JDK 25"),
        ("4.1.4", "25.0.3", "Spark 4.1.4 does not run on Java 25.*install JDK 17 or 21"),
        ("4.0.1", "17.0.2", "needs Spark 4.1 or later"),
    ],
)
def test_unsupported_java_or_spark_raises_one_line_error(
    tmp_path, monkeypatch, spark_version, java_version, message
):
    if java_version:
        java = tmp_path / "bin/java"
        java.parent.mkdir()
        java.write_text(f"#!/bin/sh\necho 'openjdk version \"{java_version}\"' >&2\n")
        java.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    monkeypatch.setattr("pyspark.__version__", spark_version)
    with pytest.raises(UserError, match=message) as error:
        require_java()
    assert "\n" not in str(error.value)


def test_s3_keys_of_the_environment_are_serialized_for_executors(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "from-environment")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    configure_file_systems({"spark.hadoop.fs.s3a.endpoint": "http://127.0.0.1:1"})
    try:
        assert b"from-environment" in pickle.dumps(resolve_path("s3a://ads/samples"))
    finally:
        configure_file_systems({})


def test_s3_options_of_the_bucket_override_the_general_ones():
    options = {
        "endpoint": "http://127.0.0.1:1",
        "access.key": "general",
        "secret.key": "secret",
        "bucket.ads.access.key": "specific",
        "bucket.vault.encryption.algorithm": "SSE-KMS",
    }
    configure_file_systems({f"spark.hadoop.fs.s3a.{key}": value for key, value in options.items()})
    try:
        file_system, path = get_file_system("s3a://ads/a b/50%")
        assert path == "ads/a b/50%"
        assert file_system.__reduce__()[1][0]["access_key"] == "specific"
        with pytest.raises(UserError, match="default encryption of the bucket vault"):
            get_file_system("s3a://vault/out")
    finally:
        configure_file_systems({})
