"""The whole job on a uniform log, with one ad in half of the displays, and with one bot user.

python scripts/bench/skew.py WORK_DIR [DISPLAYS]
"""

import shutil
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from measuring import COMMAND, ensure_reference_log, time_command

from recsys_spark.arrays.hashing import hash_to_uniform

BOT_EVENTS = 1_000_000
# Few trees, so that the steps which skew can slow make up most of the time.
SETTINGS = ("--set", "train={trees: 20, refit: false}", "--set", "mlflow.enabled=false")


def add_skew(log: pa.Table, column: str, value: str, fraction: float) -> pa.Table:
    """Set `column` to `value` in a `fraction` of the sessions, so clicks keep their displays."""
    is_replaced = pc.and_(
        pa.array(hash_to_uniform(log, ["session_id"]) < fraction), log[column].is_valid()
    )
    column_index = log.column_names.index(column)
    return log.set_column(column_index, column, pc.if_else(is_replaced, value, log[column]))


def main(work_directory: Path, display_count: int) -> None:
    reference_directory = ensure_reference_log(work_directory, display_count)
    log, seconds = pq.read_table(reference_directory / "user_app_behavior.parquet"), {}
    cases = {"hot ad": ("ad_id", "a1", 0.5), "bot": ("user_id", "u1", BOT_EVENTS / len(log))}
    for name in ("even", *cases):
        data_directory = (
            reference_directory
            if name == "even"
            else shutil.copytree(reference_directory, work_directory / name)
        )
        if name in cases:
            pq.write_table(
                add_skew(log, *cases[name]), data_directory / "user_app_behavior.parquet", 500_000
            )
        command = (
            *COMMAND,
            "--data-dir",
            data_directory,
            "--artifact-dir",
            work_directory / f"{name} out",
            *SETTINGS,
        )
        seconds[name] = time_command(command, work_directory / f"{name}.log")
        print(f"{name:8}{seconds[name]:7.1f} s  {seconds[name] / seconds['even']:.2f}x", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 10_000_000)
