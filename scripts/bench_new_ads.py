"""Test click AUC with and without segments and caption vectors, on simulated logs.

    python scripts/bench_new_ads.py [SEED ...]

New ads are those first shown after the training period. The interval resamples users.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from recsys_spark.cli.main import main

SIZE_FLAGS = ("--users", "30000", "--ads", "2000", "--displays", "2000000")
KEYS = ["user_id", "ad_id", "request_id", "position", "label_click"]


def run_cli(*arguments: object) -> None:
    if main(list(map(str, arguments))):
        sys.exit(1)


def train_and_read_predictions(
    data_directory: Path, artifact_directory: Path, with_vectors: bool
) -> pd.DataFrame:
    settings = (f"features.segments_and_captions={with_vectors}", "mlflow.enabled=false")
    run_cli(
        "train",
        "--data-dir",
        data_directory,
        "--artifact-dir",
        artifact_directory,
        *(f"--set={setting}" for setting in settings),
    )
    return pd.read_parquet(
        artifact_directory / "test_predictions", columns=[*KEYS, "p_ctr"]
    ).dropna()


def format_auc_comparison(rows: pd.DataFrame) -> str:
    def compute_aucs(weights: np.ndarray | None = None) -> list[float]:
        columns = ("p_ctr_without", "p_ctr_with")
        return [
            roc_auc_score(rows.label_click, rows[column], sample_weight=weights)
            for column in columns
        ]

    user_codes, users = pd.factorize(rows.user_id)
    rng = np.random.default_rng(0)
    gains = [np.diff(compute_aucs(rng.poisson(1, len(users))[user_codes])) for _ in range(100)]
    (auc_without, auc_with), (low, high) = compute_aucs(), np.percentile(gains, [2.5, 97.5])
    return (
        f"{auc_without:.4f} -> {auc_with:.4f} "
        f"(gain {low:+.4f} to {high:+.4f}; {len(rows):,} displays)"
    )


if __name__ == "__main__":
    lines = []
    for seed in sys.argv[1:] or ["0"]:
        with tempfile.TemporaryDirectory() as temporary_directory:
            data_directory = Path(temporary_directory, "data")
            artifact_directory = Path(temporary_directory, "out")
            run_cli("simulate", "--out", data_directory, "--seed", seed, *SIZE_FLAGS)
            rows_without, rows_with = (
                train_and_read_predictions(data_directory, artifact_directory, with_vectors)
                for with_vectors in (False, True)
            )
            merged = rows_without.merge(rows_with, on=KEYS, suffixes=("_without", "_with"))
            samples = pd.read_parquet(artifact_directory / "samples", columns=["ad_id", "split"])
            is_new = ~merged.ad_id.isin(samples.query("split == 'train'").ad_id)
            lines += [f"seed {seed}, new ads: {format_auc_comparison(merged[is_new])}"]
            lines += [f"seed {seed}, all ads: {format_auc_comparison(merged)}"]
    print("\n".join(lines))
