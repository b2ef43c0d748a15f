"""Optional JVM libraries come from the classpath, or else from a Maven repository."""

import sys
from zipfile import ZipFile

import pytest

from recsys_spark.errors import UserError
from recsys_spark.spark import jars
from recsys_spark.spark.classpath import add_library, has_class
from tests.support.commands import run_expecting_usage_error
from tests.support.jars import build_class_file


def publish_library(repository, name, dependency=None):
    directory = repository / f"example/{name}/1"
    directory.mkdir(parents=True)
    with ZipFile(directory / f"{name}-1.jar", "w") as jar:
        jar.writestr(f"example/{name}.class", build_class_file(f"example/{name}"))
    coordinates = "<groupId>example</groupId><artifactId>{}</artifactId><version>1</version>"
    dependencies = f"<dependency>{coordinates.format(dependency)}</dependency>" * bool(dependency)
    (directory / f"{name}-1.pom").write_text(
        f"<project><modelVersion>4.0.0</modelVersion>{coordinates.format(name)}"
        f"<dependencies>{dependencies}</dependencies></project>"
    )


def test_library_is_fetched_with_its_dependencies(spark, maven_repository):
    publish_library(maven_repository, "Core")
    publish_library(maven_repository, "Trainer", dependency="Core")
    assert not has_class(spark, "example.Trainer")
    library = jars.JvmLibrary("example:Trainer:1", "example.Trainer", maven_repository.as_uri())
    add_library(spark, library)
    assert has_class(spark, "example.Trainer")
    assert has_class(spark, "example.Core")


def test_library_on_the_classpath_is_not_fetched(spark, maven_repository):
    def add_with_class(name):
        add_library(spark, jars.JvmLibrary("example:Absent:1", name, maven_repository.as_uri()))

    add_with_class("org.apache.spark.SparkContext")
    with pytest.raises(UserError, match="example:Absent:1 is not on Spark's classpath"):
        add_with_class("example.Absent")


@pytest.mark.extras
@pytest.mark.parametrize(
    ("arguments", "library"),
    [
        (["captions", "--set=captions.embedder=spark_nlp"], jars.SPARK_NLP),
        (["train", "--set=train.backend=synapseml"], jars.SYNAPSEML),
    ],
)
def test_unavailable_jar_exits_with_its_coordinates(
    spark, maven_repository, monkeypatch, tmp_path, capsys, arguments, library
):
    monkeypatch.setenv("RECSYS_SPARK_MAVEN", maven_repository.as_uri())
    assert library.coordinates in run_expecting_usage_error(
        capsys, *arguments, "--artifact-dir", tmp_path
    )


def test_missing_python_package_names_its_extra(spark, monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "sparknlp", None)
    arguments = ("captions", "--set=captions.embedder=spark_nlp", "--artifact-dir", tmp_path)
    assert "[spark-nlp]" in run_expecting_usage_error(capsys, *arguments)
