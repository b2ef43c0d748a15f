"""Starts, monitors and kills subprocesses."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pandas as pd
import psutil


def start_process(*command, **environment):
    environment = (
        os.environ | {"PYSPARK_PYTHON": sys.executable, "PYTHONUNBUFFERED": "1"} | environment
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), env=environment, **pipes)


def run_process(*command, **environment):
    process = start_process(*command, **environment)
    output, _ = process.communicate(timeout=900)
    assert process.returncode == 0, output
    return output


def read_until(process, step):
    """Return the output of `process`, up to and including the line that reports `step`."""
    output = ""
    for line in process.stdout:
        output += line
        if line.startswith(step):
            return output
    raise AssertionError(f"The job ended before '{step}':\n{output}")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def get_process_tree(pid):
    with suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def kill_process_tree(pid):
    for process in get_process_tree(pid):
        with suppress(psutil.Error):
            process.kill()


def find_free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def read_rankings(artifact_directory):
    rows = pd.read_parquet(artifact_directory / "rankings/objective=multi")
    return rows.sort_values(["user_id", "rank"], ignore_index=True)


def read_samples(artifact_directory):
    rows = pd.read_parquet(artifact_directory / "samples")
    return rows.sort_values(["request_id", "position"], ignore_index=True)


def build_job_command(data_directory, artifact_directory):
    flags = ("--data-dir", data_directory, "--artifact-dir", artifact_directory)
    return (sys.executable, "-m", "recsys_spark", *flags)
