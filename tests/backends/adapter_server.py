"""Calls adapters in a Spark 3.5 session. Each line of standard input is one JSON request."""

import json
import pkgutil
import sys
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

options = {
    "spark.master": "local[2]",
    "spark.jars": sys.argv[1],
    "spark.driver.memory": "4g",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
}
spark = SparkSession.builder.config(map=options).getOrCreate()
for line in sys.stdin:
    request = json.loads(line)
    directory = Path(request["directory"])
    rows = spark.read.parquet(str(directory / "input")).orderBy("_row").drop("_row")
    result = pkgutil.resolve_name(request["function"])(rows, **request["arguments"])
    if isinstance(result, DataFrame):
        result.write.parquet(str(directory / "output"))
    else:
        (directory / "output").write_text(json.dumps(result))
    (directory / "done").touch()
