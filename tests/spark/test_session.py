from pathlib import Path
from zipfile import ZipFile

import pyspark
import pytest

from recsys_spark.errors import UserError
from recsys_spark.spark.session import require_executor_count
from tests.support.jars import build_class_file
from tests.support.processes import run_process


@pytest.mark.parametrize("master", ["yarn", "k8s://https://cluster.invalid"])
def test_yarn_and_kubernetes_need_an_executor_count(master):
    require_executor_count({"spark.master": master, "spark.executor.instances": "8"})
    with pytest.raises(UserError, match="--num-executors"):
        require_executor_count({"spark.master": master})


@pytest.mark.nightly
def test_configured_jars_and_task_slots_under_spark_submit(tmp_path):
    with ZipFile(jar_path := tmp_path / "my library.jar", "w") as jar:
        jar.writestr("example/Library.class", build_class_file("example/Library"))
    (script := tmp_path / "job.py").write_text(f"""
from recsys_spark.config import TrainSettings
from recsys_spark.training.lightgbm.boosting import choose_task_layout
from recsys_spark.spark.classpath import has_class
from recsys_spark.spark.session import start_spark

spark = start_spark(None, {{"spark.jars": "{jar_path}", "spark.default.parallelism": "60"}}, None)
layouts = [choose_task_layout(spark, 10**7, TrainSettings(tasks=tasks)) for tasks in (None, 8)]
print("result:", has_class(spark, "example.Library"), layouts)
""")
    spark_submit = Path(pyspark.__path__[0], "bin/spark-submit")
    output = run_process(
        spark_submit, "--master", "local[2]", script, SPARK_HOME=pyspark.__path__[0]
    )
    assert "result: True [(1, 2), (2, 1)]" in output
