"""Sends this package and other directories to the executors."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path
from zipfile import ZipFile

from pyspark.sql import SparkSession

import recsys_spark
from recsys_spark.spark.executors import is_classic


def shares_driver_files(spark: SparkSession) -> bool:
    return is_classic(spark) and str(spark.conf.get("spark.master")).startswith("local")


@cache
def ship_package(spark: SparkSession) -> None:
    package = Path(recsys_spark.__file__).parent
    # The package is not a directory if it is in an archive, which Spark ships.
    if package.is_dir() and not shares_driver_files(spark):
        files = {file: file.relative_to(package.parent) for file in package.rglob("*.py")}
        spark.addArtifact(str(_write_archive(package.name, files)), pyfile=True)


@cache
def ship_directory(spark: SparkSession, directory: Path, name: str) -> None:
    """Make `directory` available to tasks as `SparkFiles.get(name)`."""
    files = {file: file.relative_to(directory) for file in directory.rglob("*")}
    spark.addArtifact(f"{_write_archive(name, files)}#{name}", archive=True)


def create_process_directory() -> Path:
    """Return a new directory that is removed when the process exits."""
    directory = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def _write_archive(name: str, files: dict[Path, Path]) -> Path:
    """The archive holds the targets of symbolic links. Executors can fetch it until exit."""
    path = create_process_directory() / f"{name}.zip"
    with ZipFile(path, "w", strict_timestamps=False) as archive:
        for file, archive_name in files.items():
            archive.write(file, archive_name)
    return path
