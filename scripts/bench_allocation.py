"""`allocate` against HiGHS on small problems, and its time on 300,000 users x 100 candidates.

python scripts/bench_allocation.py WORK_DIR
"""

import io
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd

from recsys_spark.cli.main import main as run_cli
from recsys_spark.storage.formats import read_json

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.campaigns import make_random_problem, solve_optimum

# With budgets of fewer slots per ad, the LP bound is loose, so HiGHS solves the integer program.
MIN_SLOTS_FOR_RELAXATION = 20
# Users, ads, candidates, K, tightness of the budgets, settings.
SMALL_PROBLEMS = [
    (200, 10, 10, 3, 1, {}),
    (500, 50, 20, 5, 0.5, {}),
    (1000, 40, 20, 5, 3, {}),
    (1000, 40, 20, 5, 1, {"maximise": "revenue"}),
    (1000, 40, 20, 4, 0.8, {"category_cap": 2}),
    (2000, 100, 30, 10, 0.8, {}),
    (300, 20, 10, 2, 3, {}),
]


def write_problem(
    work_directory: Path, problem: tuple[pd.DataFrame, pd.DataFrame], top_k: int
) -> list[str]:
    for name, table in zip(("candidates", "ads"), problem, strict=True):
        table.to_parquet(work_directory / f"{name}.parquet")
    file_flags = (
        "--candidates",
        work_directory / "candidates.parquet",
        "--ads",
        work_directory / "ads.parquet",
    )
    return list(
        map(str, ("allocate", *file_flags, "--artifact-dir", work_directory, "--top-k", top_k))
    )


def read_result(work_directory: Path) -> tuple[dict, float]:
    """Return the summary, and the largest fraction of any budget that the lists spend."""
    spend = (
        pd.read_parquet(work_directory / "allocation/lists").groupby("ad_id").expected_spend.sum()
    )
    budgets = pd.read_parquet(work_directory / "ads.parquet").set_index("ad_id").budget
    return read_json(work_directory / "allocation/summary.json"), (spend / budgets).max()


def main(work_directory: Path) -> None:
    work_directory.mkdir(exist_ok=True)
    arguments = write_problem(
        work_directory, make_random_problem(0, 300_000, 1000, 100, 20, 0.8), 20
    )
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "recsys_spark", *arguments], check=True)
    print(
        f"{time.perf_counter() - start_time:.1f} s; "
        f"max budget fraction {read_result(work_directory)[1]:.9f}",
        flush=True,
    )
    for seed, (*size, top_k, tightness, settings) in enumerate(SMALL_PROBLEMS, 100):
        problem = make_random_problem(seed, *size, top_k, tightness)
        with redirect_stdout(io.StringIO()):
            assert not run_cli(
                [*write_problem(work_directory, problem, top_k), "--set", f"allocate={settings}"]
            )
        summary, max_budget_fraction = read_result(work_directory)
        is_integer = size[0] * top_k / tightness / size[1] < MIN_SLOTS_FOR_RELAXATION
        optimality_ratio = summary["total"] / solve_optimum(
            *problem, top_k, is_integer=is_integer, **settings
        )
        print(
            f"{size} {settings}: {optimality_ratio:.2%} of the optimum; "
            f"max budget fraction {max_budget_fraction:.9f}"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
