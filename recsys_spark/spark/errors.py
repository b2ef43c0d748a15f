"""The exceptions with which a Spark call fails."""

from py4j.protocol import Py4JJavaError  # noqa: TID251
from pyspark.errors import PySparkException

# A classic session raises the Py4J type for a Java exception that PySpark has no class for.
SPARK_ERRORS = (PySparkException, Py4JJavaError)
