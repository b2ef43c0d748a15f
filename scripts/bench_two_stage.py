"""Two-stage against exact ranking of over 100,000 live ads, for every user.

python scripts/bench_two_stage.py WORK_DIR
"""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.config import Config
from recsys_spark.steps.ranking.context import load_ranking_context
from recsys_spark.steps.run import Run

RANDOM_ADS_PER_USER = 50


def time_cli(*arguments: object) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "recsys_spark", *map(str, arguments)], check=True)
    return time.perf_counter() - start_time


def compute_random_score(artifact_directory: Path) -> float:
    ads, users = (
        pq.read_table(artifact_directory / f"snapshot/{name}") for name in ("ads.parquet", "users")
    )
    ranker = load_ranking_context(
        Run(Config(), Artifacts(artifact_directory)), None, "multi"
    ).create_ranker(ads)
    rng, scores = np.random.default_rng(0), []
    for batch in users.to_batches(500):
        user_indices = np.arange(len(batch)).repeat(RANDOM_ADS_PER_USER)
        ad_indices = rng.integers(len(ads), size=len(user_indices))
        scores.append(
            ranker.rank_candidates(batch, user_indices, ad_indices, "multi", RANDOM_ADS_PER_USER)[
                "score"
            ]
        )
    print(f"{len(ads):,} live ads, {len(users) - 1:,} users")
    return float(np.concatenate(scores).mean())


def main(work_directory: Path) -> None:
    data_directory, artifact_directory = work_directory / "data", work_directory / "artifacts"
    if not (artifact_directory / "retrieval/lists").exists():
        time_cli(
            "simulate",
            "--out",
            data_directory,
            "--users",
            20_000,
            "--ads",
            110_000,
            "--displays",
            10**6,
        )
        time_cli("train", "--data-dir", data_directory, "--artifact-dir", artifact_directory)
        time_cli("retrieve", "--data-dir", data_directory, "--artifact-dir", artifact_directory)
    lists, seconds = {}, {}
    rank_arguments = ("rank", "--artifact-dir", artifact_directory, "--set")
    # Build the snapshot, which both timed runs read.
    time_cli(*rank_arguments, "rank.two_stage=true")
    for two_stage in (False, True):
        seconds[two_stage] = time_cli(*rank_arguments, f"rank.two_stage={two_stage}")
        lists[two_stage] = pd.read_parquet(artifact_directory / "rankings/objective=multi")
    random_score = compute_random_score(artifact_directory)
    gain = (lists[True].score.mean() - random_score) / (lists[False].score.mean() - random_score)
    overlap = len(lists[True].merge(lists[False], on=["user_id", "ad_id"])) / len(lists[False])
    print(f"exact {seconds[False]:.0f} s, two stages {seconds[True]:.0f} s", end=" ")
    print(f"({seconds[False] / seconds[True]:.1f}x)")
    print(f"kept: {gain:.1%} of the score gain over random ads, {overlap:.1%} of the exact top 20")
    print(
        json.loads((artifact_directory / "rankings/objective=multi/_ranking.json").read_text())[
            "two_stage"
        ]
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
