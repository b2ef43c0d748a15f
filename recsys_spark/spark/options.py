"""The Spark options that the job requires or prefers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from pyspark.sql import SparkSession

from recsys_spark.spark.executors import get_parallelism
from recsys_spark.spark.java import DELAYED_C2_OPTIONS, require_spark

# The job depends on these options, so they override the cluster's defaults.
REQUIRED_OPTIONS = {
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    # The JVM's case mappings are those with which stored models hashed their captions.
    "spark.sql.icu.caseMappings.enabled": "false",
    "spark.sql.execution.arrow.useLargeVarTypes": "false",
    "spark.sql.parquet.datetimeRebaseModeInRead": "CORRECTED",
    "spark.sql.parquet.datetimeRebaseModeInWrite": "CORRECTED",
    "spark.sql.parquet.int96RebaseModeInRead": "CORRECTED",
    "spark.sql.csv.parser.columnPruning.enabled": "false",
    "spark.sql.sources.partitionColumnTypeInference.enabled": "false",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    # LightGBM's workers synchronize, and hang if executors are added or removed.
    "spark.dynamicAllocation.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
}
DEFAULT_OPTIONS = {
    "spark.app.name": "recsys-spark",
    # The optimiser would evaluate a spreadsheet's rows on the driver, once per query.
    "spark.sql.execution.arrow.localRelationThreshold": "0",
    # Spark cannot estimate the size of a kernel's output, so only measured sizes allow a broadcast.
    "spark.sql.autoBroadcastJoinThreshold": "-1",
    "spark.sql.adaptive.autoBroadcastJoinThreshold": "32m",
    # Python workers retain freed memory, because mapping new pages for each array is slow.
    "spark.executorEnv.MALLOC_MMAP_THRESHOLD_": str(2**25),
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(2**27),
    "spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system",
    "spark.executor.defaultJavaOptions": DELAYED_C2_OPTIONS,
    # Otherwise every column operation inspects the Python stack and reports it to the JVM.
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    # The JVM grows an Arrow batch by doubling, and a Python task waits until it is complete.
    "spark.sql.execution.arrow.maxBytesPerBatch": str(2**22),
    "spark.buffer.size": str(2**20),
    # Fetching a block from another executor is faster than waiting for a slot on that executor.
    "spark.locality.wait": "0",
    # The JVM does not JIT-compile a longer method, and timestamp parsing can generate one.
    "spark.sql.codegen.hugeMethodLimit": "8000",
    "spark.sql.constraintPropagation.enabled": "false",
    # Partition counts are already multiples of the slot count. Coalescing leaves cores idle.
    "spark.sql.adaptive.coalescePartitions.enabled": "false",
    "spark.sql.files.maxPartitionBytes": "32m",
    # With Hadoop's default retry limits, a wrong endpoint takes many minutes to fail.
    "spark.hadoop.fs.s3a.attempts.maximum": "4",
    "spark.hadoop.fs.s3a.retry.limit": "4",
}
LOCAL_DEFAULT_OPTIONS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.connect.grpc.binding.address": "127.0.0.1",
    # This halves the latency of a Python task. A socket path is limited to about 100 characters.
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.python.unix.domain.socket.dir": "/tmp",
}
SIZE_DEPENDENT_KEYS = (
    "spark.sql.shuffle.partitions",
    # Packing files by size alone can create one more task than there are cores, which runs alone.
    "spark.sql.files.minPartitionNum",
    "spark.sql.adaptive.enabled",
    "spark.sql.codegen.wholeStage",
)
ROWS_PER_PARTITION, MIN_LARGE_INPUT_ROWS = 400_000, 60_000


@contextmanager
def override_session_conf(spark: SparkSession) -> Iterator[None]:
    """Apply this package's SQL options to a caller's session, and restore its values on exit."""
    require_spark()
    overrides = select_modifiable_options(spark)
    previous_values = {
        key: spark.conf.get(key, None)
        for key in (*overrides, *SIZE_DEPENDENT_KEYS, "spark.sql.session.timeZone")
    }
    try:
        for key, value in overrides.items():
            spark.conf.set(key, value)
        yield
    finally:
        for key, previous in previous_values.items():
            spark.conf.unset(key) if previous is None else spark.conf.set(key, previous)


@cache
def select_modifiable_options(spark: SparkSession) -> dict[str, str]:
    """Return the options that can be set on a running session."""
    options = DEFAULT_OPTIONS | REQUIRED_OPTIONS
    return {key: value for key, value in options.items() if spark.conf.isModifiable(key)}


def size_shuffles(spark: SparkSession, row_count: int) -> None:
    """Set each of `SIZE_DEPENDENT_KEYS` from `row_count`, unless the user has configured it.

    A `row_count` of 0 means unknown.
    """
    slot_count, user_keys = get_parallelism(spark), _find_user_configured_keys(spark)
    wave_count = -(-max(row_count, 1) // (ROWS_PER_PARTITION * slot_count))
    is_large = not 0 < row_count < MIN_LARGE_INPUT_ROWS
    # On small inputs, adaptive replanning and code generation take longer than they save.
    for key, value in zip(
        SIZE_DEPENDENT_KEYS,
        (wave_count * slot_count, wave_count * slot_count, is_large, is_large),
        strict=True,
    ):
        if key not in user_keys:
            spark.conf.set(key, str(value))


@cache
def _find_user_configured_keys(spark: SparkSession) -> set[str]:
    """The first call precedes the changes of `size_shuffles`, so its result is cached."""
    return {key for key in SIZE_DEPENDENT_KEYS if spark.conf.get(key, None) is not None}
