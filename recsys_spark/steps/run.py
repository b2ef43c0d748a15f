"""The state that the stages of one command share: settings, Spark session and artifacts."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

lazy from pyspark.sql import SparkSession

from recsys_spark.artifacts.directory import Artifacts, compute_fingerprint
from recsys_spark.config import Config
from recsys_spark.progress import log_step
from recsys_spark.storage.file_systems import configure_file_systems
lazy from recsys_spark.spark.jars import get_cache_directory
lazy from recsys_spark.spark.session import start_spark


@dataclass
class Context:
    """The settings and Spark session, for steps that write no file. The Python API uses it too."""

    config: Config

    @cached_property
    def spark(self) -> SparkSession:
        """The Spark session. It starts on first access, because some commands do not need it."""
        return self._create_spark_session()

    def start_spark(self) -> SparkSession:
        """Start the session now, before a remote file system is used or a timed step begins."""
        return self.spark

    def _create_spark_session(self) -> SparkSession:
        return SparkSession.active()


@dataclass
class Run(Context):
    artifacts: Artifacts
    master: str | None = None
    verbose: bool = False
    uses_s3: bool = False
    use_c1_compiler_only: bool = False

    def get_local_directory(self, name: str) -> Path:
        """Return a writable local directory: in the artifact directory, or else in the cache."""
        directory = self.artifacts / name
        if not isinstance(directory, Path) or not self.artifacts.is_writable:
            directory = (
                get_cache_directory()
                / "remote"
                / compute_fingerprint(str(self.artifacts.root))[:12]
                / name
            )
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def _create_spark_session(self) -> SparkSession:
        with log_step("start Spark"):
            log_file = (
                None if self.verbose else self.get_local_directory(".recsys-spark") / "spark.log"
            )
            spark = start_spark(
                self.master, self.config.spark, log_file, self.use_c1_compiler_only, self.uses_s3
            )
            configure_file_systems(spark.conf.getAll | self.config.spark)
            return spark
