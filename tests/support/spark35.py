"""Runs the Spark NLP and SynapseML adapters on Spark 3.5, whose builds are on Maven Central."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

from pyspark.sql import functions as F

from recsys_spark.spark.jars import fetch_jars
from tests.support.processes import kill_process_tree, wait_until

ROOT = Path(__file__).parents[2]
JARS = {
    "com.microsoft.azure:synapseml-lightgbm_2.12:1.1.3": (
        "c4b0acf2f499721f8c76221a46968505b3f59451daccab8c4589848dfd282779"
    ),
    "com.microsoft.azure:synapseml-core_2.12:1.1.3": (
        "d300d3a381190c0b8e1c4c7d7f8983c0086107f95466a8614068f3530832529e"
    ),
    "com.microsoft.ml.lightgbm:lightgbmlib:3.3.510": (
        "f2b1b13172699832594303ab4c04f3bc8fc2d24737e3e8c11d98d69a88c09272"
    ),
    "io.spray:spray-json_2.12:1.3.5": (
        "83ace1f85b0db3b6405e1cf4522884a2aebb2119318c5b3030dfdd17b62a8079"
    ),
    "commons-lang:commons-lang:2.6": (
        "50f11b09f877c294d56f24463f47d28f929cf5044f648661c0f0cfbae9a2f49c"
    ),
    "com.johnsnowlabs.nlp:spark-nlp_2.12:5.5.3": (
        "f601b0b434ef80d6596bf4a95bfb1b3ba2c1893f40734d6f5af302d1332f584a"
    ),
    "com.typesafe:config:1.4.2": "0076c249b4387d8369146528fd5dacb3efba098dc02ecf9ac81debdfc2e12fd5",
    "com.amazonaws:aws-java-sdk-core:1.12.500": (
        "969562917293a625455a6e86b3b244e2c95a2c6de3c4f77d3e21ecfeb700f817"
    ),
    "com.microsoft.onnxruntime:onnxruntime:1.19.2": (
        "ddab9113a453c0200ac16caf308b76bc8e84653ddc11969983b783dff34397b2"
    ),
}


@contextmanager
def start_adapter_server(directory):
    """Yield a function that wraps an adapter, so that it runs in the Spark 3.5 process."""
    python = ROOT / ".venv-spark35/bin/python"
    environment = os.environ | {
        "JAVA_HOME": os.environ["JAVA_17_HOME"],
        "PYSPARK_PYTHON": str(python),
        "PYTHONPATH": str(ROOT),
    }
    environment.pop("SPARK_HOME", None)
    jars, log_path = ",".join(map(str, fetch_jars(JARS))), directory / "server.log"
    with log_path.open("w") as log:
        server = subprocess.Popen(
            [python, ROOT / "tests/backends/adapter_server.py", jars],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            text=True,
        )

    def wrap_adapter(adapter):
        def call_adapter(rows, **arguments):
            exchange = Path(mkdtemp(dir=directory))
            numbered = rows.withColumn("_row", F.monotonically_increasing_id())
            numbered.write.parquet(str(exchange / "input"))
            request = {
                "function": f"{adapter.__module__}:{adapter.__name__}",
                "arguments": arguments,
                "directory": str(exchange),
            }
            print(json.dumps(request), file=server.stdin, flush=True)
            wait_until(lambda: (exchange / "done").exists() or server.poll() is not None)
            assert server.poll() is None, log_path.read_text()[-5000:]
            output = exchange / "output"
            if output.is_dir():
                return rows.sparkSession.read.parquet(str(output))
            return json.loads(output.read_text())

        return call_adapter

    try:
        yield wrap_adapter
    finally:
        kill_process_tree(server.pid)
