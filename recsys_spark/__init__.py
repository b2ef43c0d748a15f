"""A PySpark pipeline that ranks ads for every user from raw app event logs."""

import sys

__version__ = "0.2.0"

# spark-submit and `dist/` accept any Python interpreter, and bypass pip's version check.
if sys.version_info < (3, 15):  # noqa: UP036
    raise ImportError(
        f"recsys-spark needs Python 3.15 or later, but {sys.executable} is "
        f"{sys.version.split()[0]}. For spark-submit, set PYSPARK_PYTHON."
    )
