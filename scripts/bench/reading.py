"""`profile` on a 1M-row workbook and a 10M-row CSV, against a pandas read and summary.

python scripts/bench/reading.py WORK_DIR
"""

import sys
from pathlib import Path

import pyarrow.parquet as pq
from measuring import COMMAND, JOBS, SUBMIT, ensure_reference_log, time_command

from recsys_spark.simulation.writers import write_table

FILES = {
    "xlsx": (10**6, "pd.read_excel(path, engine='calamine')"),
    "csv": (10**7, "pd.read_csv(path, parse_dates=['event_time'])"),
}


def main(work_directory: Path) -> None:
    data_directory = ensure_reference_log(work_directory)
    for suffix, (row_count, read_expression) in FILES.items():
        path = work_directory / suffix / f"user_app_behavior.{suffix}"
        if not path.exists():
            write_table(
                path, pq.read_table(data_directory / "user_app_behavior.parquet")[:row_count]
            )
        flags = ("--data-dir", path.parent, "--artifact-dir", work_directory / f"{suffix} out")
        summary_expression = f"{read_expression}.drop_duplicates().nunique()"
        commands = {
            "command": (*COMMAND, "profile", *flags),
            "submit": (SUBMIT, "local[*]", JOBS / "profile.py", *flags),
            "pandas": (
                sys.executable,
                "-c",
                f"import pandas as pd; path = {str(path)!r}; {summary_expression}",
            ),
        }
        for name, command in commands.items():
            seconds = time_command(command, work_directory / f"{suffix}-{name}.log")
            print(f"{suffix:6}{name:8}{seconds:7.1f} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
