"""A Spark Connect server, and a client that runs commands on it. Each has its own process."""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

import pyspark

from tests.support.processes import (
    find_free_ports,
    kill_process_tree,
    run_process,
    start_process,
    wait_until,
)

CLIENT_SCRIPT = """
import json, sys
from recsys_spark.cli.main import main

for arguments in json.loads(sys.argv[1]):
    assert main(arguments) == 0, arguments
"""


@contextmanager
def start_connect_server(directory):
    """Yield the URL of a server that has Spark's default settings."""
    (port,), log_path = find_free_ports(1), directory / "server.log"
    server = start_process(
        *("bash", "-c", f'cd "{directory}" && exec "$@" >server.log 2>&1', "--"),
        Path(pyspark.__path__[0], "bin/spark-submit"),
        *("--master", "local[2]", "--driver-memory", "2g"),
        *("--driver-java-options", "-XX:TieredStopAtLevel=1 -XX:+UseParallelGC"),
        *("--class", "org.apache.spark.sql.connect.service.SparkConnectServer"),
        *("--conf", f"spark.connect.grpc.binding.port={port}"),
        *("--conf", "spark.connect.grpc.binding.address=127.0.0.1"),
        *("--conf", "spark.ui.enabled=false"),
        SPARK_HOME=pyspark.__path__[0],
        SPARK_LOCAL_IP="127.0.0.1",
    )
    try:
        wait_until(lambda: log_path.exists() and "server started" in log_path.read_text())
        yield f"sc://127.0.0.1:{port}"
    finally:
        kill_process_tree(server.pid)


def run_client(script, *arguments):
    """Run `script` in a process that cannot start a JVM of its own."""
    return run_process(sys.executable, "-c", script, *arguments, JAVA_HOME="/nonexistent")


def run_remote_commands(url, *commands):
    arguments = [[*map(str, command), "--remote", url, "--verbose"] for command in commands]
    return run_client(CLIENT_SCRIPT, json.dumps(arguments))
