"""The optional JVM libraries: the S3 connector, Spark NLP and SynapseML."""

import os
from dataclasses import dataclass
from pathlib import Path

import pooch

from recsys_spark.errors import UserError

MAVEN_CENTRAL = "https://repo1.maven.org/maven2"


@dataclass(frozen=True)
class JvmLibrary:
    """A library that Spark resolves with its dependencies, unless `class_name` is loadable."""

    coordinates: str
    class_name: str
    repository: str = MAVEN_CENTRAL


SPARK_NLP = JvmLibrary(
    "com.johnsnowlabs.nlp:spark-nlp_2.13:7.0.0", "com.johnsnowlabs.nlp.DocumentAssembler"
)
SYNAPSEML = JvmLibrary(
    "com.microsoft.azure:synapseml-lightgbm_2.13:1.1.3-spark4.1",
    "com.microsoft.azure.synapse.ml.lightgbm.LightGBMClassifier",
    "https://mmlspark.blob.core.windows.net/maven",
)

_AWS_SDK_2_29 = {
    "software.amazon.awssdk:bundle:2.29.52": (
        "62638f33045690c6bc5e496b54b0b2e89a9ad38cbedacdf6e017fea6bc85f55c"
    ),
    "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.2.1": (
        "11029552e37408e41e689b20150f4b372e0b4f232de321ccafd0fcf443cdfb5a"
    ),
}
_AWS_SDK_2_35 = {
    "software.amazon.awssdk:bundle:2.35.4": (
        "db4b55f24ad1b4e70f17eb1717a4de76a8dadc5a27d764be7c44ff67b2c1c677"
    ),
    "software.amazon.s3.analyticsaccelerator:analyticsaccelerator-s3:1.3.1": (
        "4959a9747cbb479c73c3ffbcd479bee5b014f8b2880994585a8693fb9d24675e"
    ),
}
# The connector must have the version of the Hadoop that Spark ships. Values are SHA-256 checksums.
S3_JARS_BY_HADOOP_VERSION = {
    version: {f"org.apache.hadoop:hadoop-aws:{version}": sha256} | sdk
    for version, sha256, sdk in (
        (
            "3.4.2",
            "d2d24e6b715b5656b9d238bf13b6682a07e2004dd36aad74a73aeb854319f4d9",
            _AWS_SDK_2_29,
        ),
        (
            "3.4.3",
            "810a7fb66d613501ec28648ff4f6b6a250d324fa9ff357c9ab89a212360e0e6a",
            _AWS_SDK_2_35,
        ),
        (
            "3.5.0",
            "66bd9eefb938b1a1657487324b63c13df2d8b17164a1dd24e0ef37b905bc5baa",
            _AWS_SDK_2_35,
        ),
    )
}


def get_cache_directory() -> Path:
    return Path(os.environ.get("RECSYS_SPARK_CACHE") or pooch.os_cache("recsys-spark"))


def get_repository(default: str = MAVEN_CENTRAL) -> str:
    return os.environ.get("RECSYS_SPARK_MAVEN", default).rstrip("/")


def fetch_s3_jars(hadoop_version: str) -> list[Path]:
    if hadoop_version not in S3_JARS_BY_HADOOP_VERSION:
        raise UserError(
            f"Spark has no S3 connector, and none is pinned for Hadoop {hadoop_version}. Add it "
            f"with --set spark.jars.packages=org.apache.hadoop:hadoop-aws:{hadoop_version}."
        )
    return fetch_jars(S3_JARS_BY_HADOOP_VERSION[hadoop_version])


def fetch_jars(checksums: dict[str, str]) -> list[Path]:
    """Download each jar into the cache once, and verify its checksum."""
    pooch.get_logger().setLevel("WARNING")
    return [_fetch_jar(coordinates, sha256) for coordinates, sha256 in checksums.items()]


def _fetch_jar(coordinates: str, sha256: str) -> Path:
    group, artifact, version = coordinates.split(":")
    name = f"{artifact}-{version}.jar"
    directory = os.environ.get("RECSYS_SPARK_JARS") or get_cache_directory() / "jars"
    url = f"{get_repository()}/{group.replace('.', '/')}/{artifact}/{version}/{name}"
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", fname=name, path=directory))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot fetch {coordinates} ({type(error).__name__}). Set RECSYS_SPARK_MAVEN to a "
            f"Maven mirror, or put {name} in {directory}."
        ) from error
