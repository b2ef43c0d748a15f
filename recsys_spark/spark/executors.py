"""The size of the cluster, and the cancellation of jobs."""

import os
import re
import socket
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from recsys_spark.spark.kernels import Kernel

MAX_PARALLELISM = 100_000


class ExecutorLostError(Exception):
    pass


def get_parallelism(spark: SparkSession) -> int:
    """Return Spark's default partition count: `spark.default.parallelism`, or the core count."""
    if is_classic(spark):
        return spark.sparkContext.defaultParallelism
    if (core_count := _get_local_core_count(spark)) and not _get_integer_option(
        spark, "spark.default.parallelism"
    ):
        return core_count
    # Spark Connect does not expose the value, so a job measures it.
    last_row = spark.range(MAX_PARALLELISM).select("id", F.spark_partition_id()).tail(1)[0]
    return int(last_row[1]) + 1


@cache
def measure_executors(spark: SparkSession) -> tuple[int, int]:
    """Return the executor count, and the number of tasks that can run at once."""
    executor_count, cores_per_executor = 1, _get_local_core_count(spark)
    if not cores_per_executor:
        # Spark spreads the first wave of tasks over all executors, each with its own Python daemon.
        parallelism = get_parallelism(spark)
        probe = Kernel(
            spark.range(parallelism, numPartitions=parallelism),
            lambda batches: [(socket.gethostname(), os.getppid(), os.process_cpu_count() or 1)],
        )
        executors = set(probe.collect())
        executor_count = len(executors)
        cores_per_executor = _get_integer_option(spark, "spark.executor.cores") or min(
            parallelism // executor_count, *(cpu_count for *_, cpu_count in executors)
        )
    slots_per_executor = cores_per_executor // (_get_integer_option(spark, "spark.task.cpus") or 1)
    return executor_count, executor_count * max(1, slots_per_executor)


def count_task_slots(spark: SparkSession) -> int:
    return measure_executors(spark)[1]


@contextmanager
def tag_jobs(spark: SparkSession, tag: str) -> Iterator[None]:
    """Tag the jobs of the calling thread, so that `cancel_jobs` leaves all other jobs running."""
    # A classic session's own tags can be interrupted only from the thread that added them.
    if is_classic(spark):
        add_tag, remove_tag = spark.sparkContext.addJobTag, spark.sparkContext.removeJobTag
    else:
        add_tag, remove_tag = spark.addTag, spark.removeTag
    add_tag(tag)
    try:
        yield
    finally:
        remove_tag(tag)


def cancel_jobs(spark: SparkSession, tag: str) -> None:
    if is_classic(spark):
        spark.sparkContext.cancelJobsWithTag(tag)
    else:
        spark.interruptTag(tag)


@contextmanager
def cancel_on_executor_loss(spark: SparkSession) -> Iterator[None]:
    """Fail the jobs of the calling thread when an executor dies.

    All of LightGBM's workers must run at once, so Spark's retry would wait for a new executor.
    """
    tag, is_finished = uuid.uuid4().hex, threading.Event()
    initial_addresses, lost_addresses = _get_executor_addresses(spark), set[str]()

    def watch_executors() -> None:
        while not is_finished.wait(1):
            lost_addresses.update(initial_addresses - _get_executor_addresses(spark))
            if lost_addresses:
                cancel_jobs(spark, tag)

    threading.Thread(target=watch_executors, daemon=True).start()
    try:
        with tag_jobs(spark, tag):
            yield
    except Exception as error:
        if not lost_addresses:
            raise
        raise ExecutorLostError(
            f"Executor {min(lost_addresses)} died during training. A rerun resumes from that stage."
        ) from error
    finally:
        is_finished.set()


def _get_executor_addresses(spark: SparkSession) -> set[str]:
    """Return an empty set over Spark Connect and on Spark 4.1, which do not list executors."""
    with suppress(AttributeError):
        executors = spark.sparkContext.statusTracker().getExecutorInfos()
        return {f"{executor.host}:{executor.port}" for executor in executors}
    return set()


def _get_local_core_count(spark: SparkSession) -> int | None:
    """Return None unless the master is local, with a core count that this process can tell."""
    match = re.fullmatch(r"local(?:\[(\d+|\*).*)?", spark.conf.get("spark.master", None) or "")
    if match and match[1] != "*":
        return int(match[1] or 1)
    return spark.sparkContext.defaultParallelism if match and is_classic(spark) else None


def is_classic(spark: SparkSession) -> bool:
    """Return whether `spark` has its own JVM, as opposed to a Spark Connect server."""
    return hasattr(spark, "sparkContext")


def _get_integer_option(spark: SparkSession, key: str) -> int:
    return int(float(spark.conf.get(key, None) or 0))
