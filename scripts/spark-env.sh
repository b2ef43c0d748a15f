# Sourced by the other scripts: finds the project's Python and the Spark that came with it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYSPARK_PYTHON=${PYSPARK_PYTHON:-$root/.venv/bin/python}
SPARK_HOME=${SPARK_HOME:-$("$PYSPARK_PYTHON" -c 'import pyspark; print(pyspark.__path__[0])')}
export SPARK_HOME
