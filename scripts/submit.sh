#!/usr/bin/env bash
# spark-submit with the project's Python.
#   scripts/submit.sh MASTER jobs/run_all.py [flags of the job]
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 MASTER jobs/NAME.py [flags]" >&2; exit 2; }
source "$(dirname "$0")/spark-env.sh"

master=$1
shift
case $master in local* | spark://127.0.0.1:*) export SPARK_LOCAL_IP=127.0.0.1 ;; esac
# The job sets these for its executors, but the driver's JVM is running by then.
options=$(PYTHONPATH=$root "$PYSPARK_PYTHON" -c \
  'from recsys_spark.spark.java import DELAYED_C2_OPTIONS; print(DELAYED_C2_OPTIONS)')
exec "$SPARK_HOME/bin/spark-submit" --master "$master" --driver-memory "${DRIVER_MEMORY:-4g}" \
  --conf spark.driver.defaultJavaOptions="$options" "$@"
