"""Pairs scored per second by the ranker and by LightGBM's `predict`, on the same models and cores.

    python scripts/bench_ranking.py ARTIFACT_DIR     (after `run-all` or `rank`)

`predict` is timed on a sample of users, with its matrix built beforehand and no top K taken.
"""

import os
import sys
import time
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow.parquet as pq

from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.artifacts.model_files import load_model
from recsys_spark.config import Config
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.stages.rank import rank_ads
from recsys_spark.steps.run import Run

SAMPLED_PAIRS = 1_000_000


def measure_predict_rate(model: LightGbmModel, snapshot: Path) -> float:
    encoder, ads = model.spec.encoder, pq.read_table(snapshot / "ads.parquet")
    users = pq.read_table(snapshot / "users")
    users = users.take(
        np.random.default_rng(0).integers(len(users), size=SAMPLED_PAIRS // len(ads))
    )
    grid = np.empty((len(users), len(ads), len(encoder.features)))
    for side, table, axis in (("user", users, 1), ("ad", ads, 0), ("pair", ads, 0)):
        columns = encoder.get_indices(side)
        grid[:, :, columns] = np.expand_dims(encoder.encode(table, columns), axis)
    matrix = grid.reshape(-1, grid.shape[2])
    boosters = [lightgbm.Booster(model_str=text) for text in model.trees.values()]
    start_time = time.perf_counter()
    for booster in boosters:
        booster.predict(matrix, num_threads=os.cpu_count())
    return len(matrix) / (time.perf_counter() - start_time)


def main(artifact_directory: str) -> None:
    run = Run(Config(), Artifacts(artifact_directory))
    model, snapshot = load_model(run.artifacts / "model"), run.artifacts / "snapshot"
    # Warm up: start Spark and build the snapshot, which both measurements read.
    rank_ads(run, None, "multi", 20)
    user_count = pq.read_table(snapshot / "users", columns=["user_id"]).drop_null().num_rows
    pair_count = user_count * pq.read_metadata(snapshot / "ads.parquet").num_rows
    start_time = time.perf_counter()
    rank_ads(run, None, "multi", 20)
    ranker_rate = pair_count / (time.perf_counter() - start_time)
    lightgbm_rate = measure_predict_rate(model, snapshot)
    tree_count = sum(head.trees for head in model.spec.heads.values())
    print(f"{pair_count:,} pairs, {tree_count} trees, {os.cpu_count()} cores")
    print(f"rank (read, score, top 20, write): {ranker_rate:12,.0f} pairs/s")
    print(f"LightGBM predict:                  {lightgbm_rate:12,.0f} pairs/s")
    print(f"ratio: {ranker_rate / lightgbm_rate:.1f}x")


if __name__ == "__main__":
    main(sys.argv[1])
