"""Checks the versions of Java and Spark, and chooses the driver's JVM options."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pyspark

from recsys_spark.errors import UserError

MIN_SPARK_VERSION, MIN_JAVA_VERSION = (4, 1), 17
MAX_JAVA_VERSION_FOR_SPARK_4_1 = 21
# 20 times the JVM's default thresholds. With the defaults, the C2 compiler spends many seconds on
# query planning code that has finished by then. Loops over rows still reach C2 quickly.
DELAYED_C2_OPTIONS = (
    "-XX:Tier4InvocationThreshold=100000 -XX:Tier4MinInvocationThreshold=12000 "
    "-XX:Tier4CompileThreshold=300000 -XX:Tier4BackEdgeThreshold=800000"
)


def require_spark() -> tuple[int, ...]:
    """Check and return the major and minor version. spark-submit uses the cluster's PySpark."""
    version = tuple(map(int, pyspark.__version__.split(".")[:2]))
    if version < MIN_SPARK_VERSION:
        raise UserError(f"recsys-spark needs Spark 4.1 or later, not {pyspark.__version__}.")
    return version


def require_java() -> None:
    """Check the Java that Spark will launch: that of JAVA_HOME, or else the one on PATH."""
    java_home = os.environ.get("JAVA_HOME")
    java = str(Path(java_home, "bin", "java")) if java_home else "java"
    try:
        version_output = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    except OSError:
        version_output = ""
    is_spark_4_1 = require_spark() == (4, 1)
    hint = f"install JDK {'17 or 21' if is_spark_4_1 else 25} and point JAVA_HOME at it."
    if not (match := re.search(r'version "(?:1\.)?(\d+)', version_output)):
        raise UserError(
            f"No Java found {f'in JAVA_HOME={java_home}' if java_home else 'on PATH'}: {hint}"
        )
    version = int(match[1])
    if version < MIN_JAVA_VERSION or (is_spark_4_1 and version > MAX_JAVA_VERSION_FOR_SPARK_4_1):
        raise UserError(f"Spark {pyspark.__version__} does not run on Java {version}: {hint}")


def build_java_options(use_c1_compiler_only: bool) -> str:
    options = ["-XX:+UseParallelGC", "-XX:NewSize=512m", DELAYED_C2_OPTIONS]
    if sys.platform == "linux":
        options.append("-XX:+UseTransparentHugePages")
    require_java()
    if use_c1_compiler_only:  # In a short run, C2 would occupy a core and finish too late.
        options += ["-XX:TieredStopAtLevel=1", "-XX:ReservedCodeCacheSize=256m"]
    else:  # The Vector API lets Spark ML's BLAS use SIMD instructions.
        options.append("--add-modules=jdk.incubator.vector")
    return " ".join(options)
