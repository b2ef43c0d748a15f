"""The `loader_module` that MLflow models logged by version 0.1.0 refer to."""

from recsys_spark.artifacts.model_files import _load_pyfunc

__all__ = ["_load_pyfunc"]
