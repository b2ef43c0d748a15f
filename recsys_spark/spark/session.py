"""Starts Spark the same way from the command line and under spark-submit, or connects to it."""

import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from recsys_spark.credentials import SECRET_KEY_PATTERN
from recsys_spark.errors import UserError
from recsys_spark.spark.classpath import add_jar, find_missing_s3_jars, list_configured_jars
from recsys_spark.spark.connect import connect_to_server, require_connect_client
from recsys_spark.spark.java import build_java_options, require_spark
from recsys_spark.spark.options import (
    DEFAULT_OPTIONS,
    LOCAL_DEFAULT_OPTIONS,
    REQUIRED_OPTIONS,
)
from recsys_spark.spark.shipping import ship_package

LAUNCH_ERROR_PATTERN = r"^(?!WARNING:|Using Spark's|\d\d/\d\d/\d\d \S+ WARN)\S.*"


def start_spark(
    master: str | None,
    options: Mapping[str, str | bool],
    log_file: Path | None,
    use_c1_compiler_only: bool = False,
    uses_s3: bool = False,
) -> SparkSession:
    """Return the active session or start one. A new JVM writes its output to `log_file`, if set."""
    if active_session := SparkSession.getActiveSession():
        return active_session
    require_spark()
    # Data crosses between Spark and Python as Arrow, never as pandas.
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas", FutureWarning)
    user_options = {key: str(value) for key, value in options.items()}
    url = user_options.pop("spark.remote", os.environ.get("SPARK_REMOTE"))
    if url and master:
        raise UserError("--master cannot be combined with --remote or SPARK_REMOTE.")
    if url:
        return connect_to_server(url, user_options)
    if master:
        user_options["spark.master"] = master
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    is_submitted = "PYSPARK_GATEWAY_PORT" in os.environ
    if not is_submitted:
        _launch_jvm(user_options, log_file, use_c1_compiler_only)
    SparkContext.getSystemProperty("spark.master")  # attaches to the JVM, whose options then load

    conf = SparkConf().setAll(list((user_options | REQUIRED_OPTIONS).items()))
    require_executor_count(dict(conf.getAll()))
    is_local = str(conf.get("spark.master", "local")).startswith("local")
    for key, value in (DEFAULT_OPTIONS | (LOCAL_DEFAULT_OPTIONS if is_local else {})).items():
        conf.setIfMissing(key, value)
    conf.setIfMissing("spark.log.level", "ERROR" if log_file else "WARN")
    # Only Spark's launcher reads the jar options, and under spark-submit it has already run.
    jars = list_configured_jars(user_options) if is_submitted else []
    if jars or uses_s3:
        jars = _load_jars(jars, uses_s3)
        conf.set("spark.jars", ",".join(filter(None, [SparkConf().get("spark.jars"), *jars])))
    if conf.get("spark.api.mode") == "connect":
        require_connect_client()
        # The server starts with all options, and the client then tries to set the static ones too.
        warnings.filterwarnings("ignore", "Failed to set spark", UserWarning)
    spark = SparkSession.builder.config(conf=conf).getOrCreate()
    ship_package(spark)
    return spark


def _launch_jvm(options: Mapping[str, str], log_file: Path | None, use_c1_only: bool) -> None:
    defaults = {
        "spark.driver.memory": "4g",
        "spark.driver.defaultJavaOptions": build_java_options(use_c1_only),
    }
    # Launch options appear on the JVM's command line, where other users could read a secret.
    arguments = [
        *("--conf", f"{key}={value}")
        for key, value in (defaults | dict(options)).items()
        if not re.search(SECRET_KEY_PATTERN, key, re.I) and key != "spark.api.mode"
    ]
    user_arguments = os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell")
    os.environ["PYSPARK_SUBMIT_ARGS"] = f"{shlex.join(arguments)} {user_arguments}"
    try:
        with _redirect_child_output(log_file) if log_file else nullcontext():
            SparkContext.getSystemProperty("spark.master")  # launches the JVM without a context
    except PySparkRuntimeError as error:
        error_lines = (
            re.findall(LAUNCH_ERROR_PATTERN, log_file.read_text(), re.M)[:3] if log_file else []
        )
        message = "Spark did not start. Check --master and the spark settings."
        raise UserError("\n".join([message, *error_lines])) from error
    finally:
        os.environ["PYSPARK_SUBMIT_ARGS"] = user_arguments


def _load_jars(jars: list[str], uses_s3: bool) -> list[str]:
    """Load `jars` and any missing S3 connector into this thread, and return all their URIs.

    Hadoop looks for file systems in the class loader that the thread had when the Spark context was
    created. ADD JAR extends that loader but needs a context, so a temporary local one runs it.
    """
    options = LOCAL_DEFAULT_OPTIONS | {
        "spark.eventLog.enabled": "false",
        "spark.task.cpus": "1",
        **dict.fromkeys(("spark.archives", "spark.extraListeners", "spark.plugins"), ""),
        "spark.log.level": "ERROR",
    }
    conf = SparkConf().setMaster("local[1]").setAll(list(options.items()))
    with SparkContext(conf=conf) as context:
        spark = SparkSession(context)
        for uri in jars:
            add_jar(spark, uri)
        for uri in (s3_jars := find_missing_s3_jars(spark) if uses_s3 else []):
            add_jar(spark, uri)
        spark.stop()
    return [*jars, *s3_jars]


def require_executor_count(options: Mapping[str, str]) -> None:
    """Without dynamic allocation, YARN and Kubernetes start two executors unless told otherwise."""
    master = options.get("spark.master", "")
    if master.startswith(("yarn", "k8s:")) and "spark.executor.instances" not in options:
        raise UserError(
            "recsys-spark turns dynamic allocation off, so the cluster would give it only two "
            "executors. Set spark.executor.instances, or pass --num-executors to spark-submit."
        )


@contextmanager
def _redirect_child_output(log_file: Path) -> Iterator[None]:
    """Redirect file descriptors 1 and 2, to capture LightGBM's native output as well as log4j's."""
    sys.stdout.flush()
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with log_file.open("w") as log:
        for descriptor in saved_descriptors:
            os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, original in saved_descriptors.items():
            os.dup2(original, descriptor)
            os.close(original)
