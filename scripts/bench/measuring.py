"""Timing and process helpers that all benchmarked implementations share."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

COMMAND = (sys.executable, "-m", "recsys_spark")
SCRIPTS = Path(__file__).resolve().parents[1]
SUBMIT, JOBS = SCRIPTS / "submit.sh", SCRIPTS.parent / "jobs"
TREES, LEAVES, MAX_DEPTH, TOP_K = 200, 31, 5, 20
LABELS = {"ctr": "label_click", "order": "label_order_24h", "dwell": "label_dwell_sec"}


class StepTimer:
    def __init__(self):
        self.seconds = {}

    @contextmanager
    def __call__(self, step, scale=1.0):
        """Time `step`. `scale` extrapolates from a sample of the users to all users."""
        start_time = time.perf_counter()
        yield
        self.seconds[step] = (time.perf_counter() - start_time) * scale


def print_report(timer, **metrics):
    print(json.dumps({"seconds": timer.seconds, **metrics}))


@dataclass
class ProcessMetrics:
    status: int
    seconds: float
    peak_gb: float  # The peak RSS of the whole process tree.
    driver_gb: float  # The peak RSS of the root process.


def run_and_measure(command, log_path, working_directory=None):
    start_time, peaks = time.perf_counter(), [0, 0]
    with log_path.open("w") as output:
        process = psutil.Popen(
            list(map(str, command)), cwd=working_directory, stdout=output, stderr=output
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                rss_bytes = [
                    member.memory_info().rss
                    for member in (process, *process.children(recursive=True))
                ]
                peaks = [max(peaks[0], sum(rss_bytes)), max(peaks[1], rss_bytes[0])]
            with suppress(psutil.TimeoutExpired):
                process.wait(0.5)
    return ProcessMetrics(
        process.returncode, time.perf_counter() - start_time, *(peak / 1e9 for peak in peaks)
    )


def time_command(command, log_path):
    if (metrics := run_and_measure(command, log_path)).status:
        sys.exit(log_path.read_text()[-2000:])
    return metrics.seconds


def simulate_log(directory, *flags):
    """Run `recsys-spark simulate`, unless `directory` already contains a log."""
    if not any(directory.glob("user_app_behavior.*")):
        command = [*COMMAND, "simulate", "--out", directory, *flags]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return directory


def ensure_reference_log(work_directory, display_count=10_000_000):
    """Return the directory of the reference load, scaled to `display_count` displays."""
    size_flags = ("--displays", display_count, "--users", display_count * 3 // 100, "--ads", 1000)
    return simulate_log(work_directory / "data", *size_flags)
