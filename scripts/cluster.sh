#!/usr/bin/env bash
# A standalone Spark cluster on loopback: one master and two one-core workers.
#   scripts/cluster.sh start    prints the master's URL
#   scripts/cluster.sh stop
set -euo pipefail
source "$(dirname "$0")/spark-env.sh"

state=${CLUSTER_DIR:-$root/.cluster}
port=${CLUSTER_PORT:-7077}
url=spark://127.0.0.1:$port
export SPARK_LOCAL_IP=127.0.0.1

launch() {
  local name=$1 class=org.apache.spark.deploy.$2
  shift 2
  nohup "$SPARK_HOME/bin/spark-class" "$class" --host 127.0.0.1 --webui-port 0 "$@" \
    </dev/null >"$state/$name.log" 2>&1 &
  echo $! >>"$state/pids"
}

await() {
  for _ in $(seq 120); do
    grep -qs "$2" "$state/$1.log" && return
    sleep 0.5
  done
  stop
  echo "The $1 did not start. See $state/$1.log." >&2
  exit 1
}

start() {
  stop
  mkdir -p "$state"
  rm -f "$state"/{master,worker-1,worker-2}.log
  launch master master.Master --port "$port"
  await master "Starting Spark master at $url"
  for worker in worker-1 worker-2; do
    launch $worker worker.Worker --cores 1 --memory "${WORKER_MEMORY:-4g}" \
      --work-dir "$state/$worker" "$url"
  done
  for worker in worker-1 worker-2; do
    await $worker "Successfully registered with master"
  done
  echo "$url"
}

stop() {
  [ -f "$state/pids" ] || return 0
  while read -r pid; do
    # After a reboot the number can belong to another program.
    if [[ $(ps -ww -p "$pid" -o args=) == *org.apache.spark.deploy.* ]]; then
      kill "$pid"
      while [[ $(ps -p "$pid" -o stat=) == [^Z]* ]]; do sleep 0.2; done
    fi
  done <"$state/pids"
  rm "$state/pids"
}

case ${1:-} in
  start | stop) "$1" ;;
  *) echo "usage: $0 start|stop" >&2; exit 2 ;;
esac
