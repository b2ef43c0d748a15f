from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.config import load_config
from recsys_spark.steps.run import Run


def make_run(directory, *overrides):
    return Run(load_config(None, overrides), Artifacts(directory))
