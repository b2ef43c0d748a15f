"""The job with its data and artifacts on SeaweedFS, a real S3 server."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from pyarrow import fs

from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.errors import UserError
from recsys_spark.spark.jars import get_cache_directory
from recsys_spark.storage.file_systems import configure_file_systems
from tests.support.processes import (
    find_free_ports,
    kill_process_tree,
    read_rankings,
    read_until,
    run_process,
    start_process,
    wait_until,
)

pytestmark = [
    pytest.mark.nightly,
    pytest.mark.skipif(not (shutil.which("weed") or "CI" in os.environ), reason="needs SeaweedFS"),
]

KEY, SECRET = "test-key-1f3", "test/secret+9c7"


@pytest.fixture
def s3_server(tmp_path):
    identity = {"credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity | {"name": "test"}]}))
    names = [
        f"{service}.port{suffix}"
        for service in ("s3", "master", "volume", "filer")
        for suffix in ("", ".grpc")
    ]
    ports = dict(zip(names, find_free_ports(len(names)), strict=True))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += [
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=200",
        "-volume.max=40",
    ]
    with (tmp_path / "weed.log").open("w") as log:
        command += [f"-{name}={port}" for name, port in ports.items()]
        weed = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    store = fs.S3FileSystem(
        access_key=KEY,
        secret_key=SECRET,
        region="us-east-1",
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )

    def try_create_bucket():
        with suppress(OSError):
            store.create_dir("ads")
            return True

    try:
        wait_until(try_create_bucket)
        yield endpoint, store
    finally:
        kill_process_tree(weed.pid)


def test_job_resumes_on_s3_after_kill_and_leaks_no_credentials(
    s3_server, data_directory, baseline_run, tmp_path
):
    endpoint, store = s3_server
    for file in data_directory.glob("*.parquet"):
        fs.copy_files(str(file), f"ads/logs/{file.name}", destination_filesystem=store)
    options = {
        "endpoint": endpoint,
        "path.style.access": "true",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
    }
    command = [sys.executable, "-m", "recsys_spark", "--data-dir", "s3a://ads/logs"]
    command += ["--artifact-dir", f"s3a://{KEY}:{SECRET}@ads/out"]
    command += [f"--set=spark.hadoop.fs.s3a.{key}={value}" for key, value in options.items()]
    cache_environment = {
        "RECSYS_SPARK_CACHE": str(tmp_path / "cache"),
        "RECSYS_SPARK_JARS": str(get_cache_directory() / "jars"),
    }

    first_process = start_process(*command, **cache_environment)
    output = read_until(first_process, "labels and features")
    psutil.Process(first_process.pid).suspend()  # it must not finish before the lock is tested
    credentials = {"access.key": KEY, "secret.key": SECRET}
    configure_file_systems(
        {f"fs.s3a.{key}": value for key, value in (options | credentials).items()}
    )
    second_run_lock = Artifacts("s3a://ads/out").acquire_run_lock()
    with pytest.raises(UserError, match="Another run is writing"), second_run_lock:
        pass
    configure_file_systems({})
    kill_process_tree(first_process.pid)
    first_process.wait()
    output += run_process(*command, **cache_environment)

    fs.copy_files("ads/out", str(artifact_directory := tmp_path / "out"), source_filesystem=store)
    pd.testing.assert_frame_equal(
        read_rankings(artifact_directory), read_rankings(baseline_run.artifact_directory)
    )
    files = [
        path
        for directory in (artifact_directory, tmp_path / "cache")
        for path in directory.rglob("*")
    ]
    assert {"spark.log", "mlflow.db", "metrics.json"} <= {path.name for path in files}
    for content in (output.encode(), *map(Path.read_bytes, filter(Path.is_file, files))):
        assert KEY.encode() not in content
        assert SECRET.encode() not in content
