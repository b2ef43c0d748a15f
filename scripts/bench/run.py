"""Compares the whole job with three baselines on one simulated log. `make bench` runs it."""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import pandas as pd
import psutil
from measuring import run_and_measure, simulate_log

IMPLEMENTATIONS = ("our", "pandas", "spark", "duckdb")
STEPS = ["start", "features", "train", "evaluate", "snapshot", "rank", "other"]


def measure_job(
    implementation: str, data_directory: Path, output_directory: Path
) -> dict[str, float]:
    """Run the job in a subprocess, and write its output to a log beside `output_directory`."""
    output_directory.mkdir()
    code = (
        f"import sys, pathlib, {implementation}_job as job; "
        "job.main(*map(pathlib.Path, sys.argv[1:]))"
    )
    log_path = output_directory.with_suffix(".log")
    process_metrics = run_and_measure(
        [sys.executable, "-c", code, data_directory, output_directory],
        log_path,
        Path(__file__).parent,
    )
    if process_metrics.status:
        print(f"{implementation} failed:\n{log_path.read_text()[-2000:]}")
        return {}
    metrics = json.loads(re.findall(r'{"seconds".*', log_path.read_text())[-1])
    seconds, pair_count = metrics.pop("seconds"), metrics.pop("pairs", None)
    if pair_count:
        metrics |= {"whole job": sum(seconds.values()), "pairs/s": pair_count / seconds["rank"]}
    return (
        seconds
        | metrics
        | {"peak GB": process_metrics.peak_gb, "driver GB": process_metrics.driver_gb}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("displays", 10_000_000), ("users", 300_000), ("ads", 1000)):
        parser.add_argument(f"--{name}", default=str(default))
    parser.add_argument("--sides", nargs="+", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    parser.add_argument(
        "--keep", type=Path, help="a new directory in which to keep data and results"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = (arguments.keep or Path(temporary_directory)).resolve()
        size_flags = [
            "--displays",
            arguments.displays,
            "--users",
            arguments.users,
            "--ads",
            arguments.ads,
        ]
        simulate_log(work_directory / "data", *size_flags)
        table = pd.DataFrame(
            {
                implementation: measure_job(
                    implementation, work_directory / "data", work_directory / implementation
                )
                for implementation in arguments.sides
            }
        )

    timed_steps = [step for step in (*STEPS, "whole job") if step in table.index]
    table = table.loc[[*timed_steps, *table.index.difference(timed_steps)]]
    for implementation in table.columns.drop("our") if "our" in table else ():
        table[f"{implementation} / our"] = (table[implementation] / table["our"])[timed_steps]
    print(f"{' '.join(size_flags)}, on {psutil.cpu_count()} cores. Steps are in seconds.")
    print(table.to_string(na_rep="", float_format=lambda x: f"{x:.4f}" if x < 1 else f"{x:,.1f}"))


if __name__ == "__main__":
    main()
