"""The whole job on one and on two workers of a standalone cluster, each pinned to its own core.

python scripts/bench/workers.py WORK_DIR [DISPLAYS]     (Linux)
"""

import os
import subprocess
import sys
from pathlib import Path

import psutil
from measuring import JOBS, SCRIPTS, SUBMIT, TREES, ensure_reference_log, time_command


def main(work_directory: Path, display_count: int) -> None:
    data_directory = ensure_reference_log(work_directory, display_count)
    os.environ["CLUSTER_DIR"] = str(state_directory := work_directory / "cluster")
    url, seconds = subprocess.check_output([SCRIPTS / "cluster.sh", "start"], text=True).strip(), {}
    try:
        for core, pid in enumerate((state_directory / "pids").read_text().split()[1:]):
            for thread in psutil.Process(int(pid)).threads():
                os.sched_setaffinity(thread.id, {core})
        for worker_count in (2, 1):
            command = [
                SUBMIT,
                url,
                JOBS / "run_all.py",
                "--conf",
                SCRIPTS.parent / "conf/cluster.yaml",
            ]
            command += [
                "--data-dir",
                data_directory,
                "--artifact-dir",
                work_directory / f"on {worker_count}",
            ]
            command += ["--set", f"spark.cores.max={worker_count}"]
            command += ["--set", f"train={{trees: {TREES}, early_stopping_rounds: 0}}"]
            seconds[worker_count] = time_command(command, work_directory / f"on {worker_count}.log")
            print(f"{worker_count} workers: {seconds[worker_count]:.1f} s", flush=True)
    finally:
        subprocess.run([SCRIPTS / "cluster.sh", "stop"], check=True)
    print(f"{seconds[1] / seconds[2]:.2f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if sys.argv[2:] else 10_000_000)
