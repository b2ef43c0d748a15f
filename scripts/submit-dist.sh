#!/usr/bin/env bash
# spark-submit with the packages and jars beside this script. `make dist` copies it to dist/submit.sh.
#   dist/submit.sh --master URL --driver-memory 4g dist/jobs/run_all.py [flags of the job]
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
export PYTHONPATH=$here/environment RECSYS_SPARK_JARS=$here/jars
exec "${SPARK_HOME:+$SPARK_HOME/bin/}spark-submit" \
  --archives "$here/environment.tar.gz#environment" \
  --conf spark.executorEnv.PYTHONPATH=environment "$@"
