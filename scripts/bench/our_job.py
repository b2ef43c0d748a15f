"""recsys-spark with its defaults, apart from the baselines' tree count."""

import io
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pyarrow.parquet as pq
from measuring import LEAVES, MAX_DEPTH, TOP_K, TREES, StepTimer, print_report

from recsys_spark.cli.main import main as run_cli
from recsys_spark.storage.formats import read_json

STEPS = {
    "start Spark": "start",
    "read and clean": "features",
    "split": "features",
    "labels and features": "features",
    "train and calibrate": "train",
    "evaluate": "evaluate",
    "features at the timestamp": "snapshot",
    "rank by multi": "rank",
}


class TeeBuffer(io.StringIO):
    def write(self, text):
        print(text, end="", file=sys.__stdout__, flush=True)
        return super().write(text)


def main(data_directory: Path, output_directory: Path) -> None:
    train_settings = {
        "trees": TREES,
        "leaves": LEAVES,
        "max_depth": MAX_DEPTH,
        "early_stopping_rounds": 0,
    }
    train_override = f"train={train_settings}"
    flags = [
        "--data-dir",
        data_directory,
        "--artifact-dir",
        output_directory,
        "--top-k",
        TOP_K,
        "--set",
        train_override,
    ]
    timer, output = StepTimer(), TeeBuffer()
    with timer("other"), redirect_stdout(output):
        status = run_cli(list(map(str, flags)))
    assert status == 0
    for name, seconds in re.findall(r"^(\w.*?) +([\d.]+) s$", output.getvalue(), re.MULTILINE):
        if step := STEPS.get(name):
            timer.seconds[step] = timer.seconds.get(step, 0) + float(seconds)
            timer.seconds["other"] -= float(seconds)
    user_count = len(
        pq.read_table(output_directory / "snapshot/users", columns=["user_id"]).drop_null()
    )
    test_metrics = read_json(output_directory / "metrics.json")["test"]
    print_report(
        timer,
        pairs=user_count * pq.read_metadata(output_directory / "snapshot/ads.parquet").num_rows,
        **{f"{target}_auc": test_metrics[target]["roc_auc"] for target in ("ctr", "order")},
    )
