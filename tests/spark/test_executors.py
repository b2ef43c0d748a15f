import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from recsys_spark.spark.errors import SPARK_ERRORS
from recsys_spark.spark.executors import cancel_jobs, tag_jobs
from recsys_spark.spark.kernels import Kernel
from tests.support.processes import wait_until


def test_tagged_job_is_cancelled_from_another_thread(spark, tmp_path):
    started_path = tmp_path / "started"

    def run_job():
        rows = spark.range(1, numPartitions=1)
        with tag_jobs(spark, "slow"):
            Kernel(rows, lambda _: [started_path.touch(), time.sleep(60)]).collect()

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_job)
        wait_until(started_path.exists)
        cancel_jobs(spark, "slow")
        wait([job])
    with pytest.raises(SPARK_ERRORS, match=r"(?i)cancel"):
        job.result()
