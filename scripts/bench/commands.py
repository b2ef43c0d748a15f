"""Each command's wall time, as `recsys-spark` and through spark-submit.

python scripts/bench/commands.py DATA_DIR ARTIFACT_DIR [--only COMMAND...] [--ways WAY...]

DATA_DIR and ARTIFACT_DIR are those of a finished `run-all` on a simulated log.
"""

import argparse
import shutil
from pathlib import Path

from measuring import COMMAND, JOBS, SUBMIT, run_and_measure


def build_command_options(data_directory: Path, artifact_directory: Path) -> dict[str, tuple]:
    artifact_flags = ("--artifact-dir", artifact_directory)
    directory_flags = ("--data-dir", data_directory, *artifact_flags)
    return {
        "profile": directory_flags,
        "rank": (*artifact_flags, "--objective", "ctr"),
        "recommend": (*artifact_flags, "--user-id", "u1", "--explain"),
        "report": artifact_flags,
        "policy-eval": (*directory_flags, "--objective", "ctr"),
        "allocate": artifact_flags,
        "experiment": (
            *directory_flags,
            "--start",
            "2025-03-10",
            "--set",
            "experiment.arms={a: 1, b: 1}",
        ),
        "svm": directory_flags,
        "preference": (
            *directory_flags,
            "--out",
            artifact_directory / "preference.csv",
            "--set",
            "preference.neural=false",
        ),
        "retrieve": (*directory_flags, "--set", "retrieval.models=[als, popular]"),
        "blend": (
            *[artifact_directory / "rankings/objective=multi"] * 2,
            "--out",
            artifact_directory / "blended/lists",
        ),
        "captions": directory_flags,
        "segments": directory_flags,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs=2, type=Path)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--ways", nargs="+", default=["command", "submit"])
    arguments = parser.parse_args()
    for name, options in build_command_options(*arguments.directories).items():
        job = JOBS / f"{name.replace('-', '_')}.py"
        launchers = {
            "command": (*COMMAND, name),
            "submit": (SUBMIT, "local[*]", job),
        }
        for launcher in arguments.ways if name in (arguments.only or [name]) else ():
            # Otherwise it would reuse the models of the previous run.
            if name == "retrieve":
                shutil.rmtree(arguments.directories[1] / "retrieval/members", ignore_errors=True)
            metrics = run_and_measure(
                [*launchers[launcher], *options],
                arguments.directories[1].with_name(f"{name}-{launcher}.log"),
            )
            print(
                f"{name:12}{launcher:8}{metrics.seconds:7.1f} s{' FAILED' * bool(metrics.status)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
