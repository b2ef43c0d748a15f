"""Adds JVM libraries to a running session, so that spark-submit needs no --jars."""

import re
from collections.abc import Mapping
from pathlib import Path

from pyspark.sql import SparkSession

from recsys_spark.errors import UserError
from recsys_spark.spark.errors import SPARK_ERRORS
from recsys_spark.spark.jars import JvmLibrary, fetch_s3_jars, get_repository
from recsys_spark.spark.shipping import create_process_directory
from recsys_spark.storage.paths import resolve_path


def add_library(spark: SparkSession, library: JvmLibrary) -> None:
    """Use the library on the classpath, or else let Spark download it with its dependencies.

    On a classic session, only the calling thread can load a downloaded library.
    """
    if has_class(spark, library.class_name):
        return
    try:
        add_jar(spark, f"ivy://{library.coordinates}?repos={get_repository(library.repository)}")
    except SPARK_ERRORS as error:
        raise UserError(
            f"{library.coordinates} is not on Spark's classpath, and cannot be downloaded from "
            f"{library.repository} or the mirror in RECSYS_SPARK_MAVEN.\nPass the jar and its "
            "dependencies with --set spark.jars=FILES, or with --jars to spark-submit."
        ) from error


def find_missing_s3_jars(spark: SparkSession) -> list[str]:
    """Return the S3 connector's jars, which are downloaded once, unless Spark has a connector."""
    if has_class(spark, "org.apache.hadoop.fs.s3a.S3AFileSystem"):
        return []
    query = "SELECT reflect('org.apache.hadoop.util.VersionInfo', 'getVersion') FROM VALUES (0)"
    return [str(jar.resolve()) for jar in fetch_s3_jars(spark.sql(query).collect()[0][0])]


def list_configured_jars(options: Mapping[str, str]) -> list[str]:
    """Return the URIs in `spark.jars` and `spark.jars.packages`."""
    jars, packages = (
        re.findall(r"[^,\s][^,]*", options.get(key, ""))
        for key in ("spark.jars", "spark.jars.packages")
    )
    repositories = options.get("spark.jars.repositories")
    query = f"?repos={repositories}" if repositories else ""
    return [*jars, *(f"ivy://{package}{query}" for package in packages)]


def add_jar(spark: SparkSession, uri: str) -> None:
    if isinstance(path := resolve_path(uri), Path):
        # ADD JAR encodes a space in a local path twice, and then finds no class in the jar.
        link = create_process_directory() / re.sub(r"[^\w.-]", "_", path.name, flags=re.ASCII)
        link.symlink_to(path)
        uri = link.as_uri()
    spark.sql(f'ADD JAR "{uri}"')


def has_class(spark: SparkSession, name: str) -> bool:
    """Return whether the driver can load the class. Spark evaluates a query over VALUES there."""
    load_class = "try_reflect('org.apache.commons.lang3.ClassUtils', 'getClass', :name, false)"
    rows = spark.sql(f"SELECT {load_class} FROM VALUES (0)", args={"name": name}).collect()
    return rows[0][0] is not None
