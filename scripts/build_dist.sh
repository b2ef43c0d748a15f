#!/usr/bin/env bash
# Builds dist/, from which jobs run on nodes that have Spark and Python but no checkout or internet.
#   scripts/build_dist.sh [DIR]      EXTRAS=neural adds an extra
set -euo pipefail
source "$(dirname "$0")/spark-env.sh"

dist=${1:-$root/dist}
marker=.built-by-recsys-spark
if [ -n "$(ls -A "$dist" 2>/dev/null)" ] && [ ! -e "$dist/$marker" ]; then
  echo "$dist holds other files. Move them, or name another directory." >&2
  exit 2
fi
mkdir -p "$dist"
dist=$(cd "$dist" && pwd)
touch "$dist/$marker"
rm -rf "$dist/environment" "$dist/jars" "$root/build/lib"

"$PYSPARK_PYTHON" -m pip install --quiet --no-warn-conflicts --constraint "$root/constraints.txt" \
  --target "$dist/environment" "$root${EXTRAS:+[$EXTRAS]}"
rm -r "$dist"/environment/{pyspark,py4j}* # the cluster's Spark brings its own
tar -C "$dist/environment" -cf - . | gzip -1 >"$dist/environment.tar.gz"

# The S3 connector must match the cluster's Hadoop, which by default is taken to be that of our Spark.
hadoop_jar=$(basename "$SPARK_HOME"/jars/hadoop-client-api-*.jar .jar)
"$PYSPARK_PYTHON" - "$dist/jars" "${HADOOP_VERSION:-${hadoop_jar##*-}}" <<'PYTHON'
import os, shutil, sys
from recsys_spark.spark.jars import fetch_s3_jars

os.makedirs(sys.argv[1], exist_ok=True)
for jar in fetch_s3_jars(sys.argv[2]):
    shutil.copy(jar, sys.argv[1])
PYTHON
cp -R "$root/jobs" "$dist"
cp "$root/scripts/submit-dist.sh" "$dist/submit.sh"
echo "Built $dist for $("$PYSPARK_PYTHON" -V) on $(uname -sm)."
