"""`preference` on held-out banners, against each segment's median. Folds are j % 5.

    python scripts/bench_preference.py DIR [--set KEY=VALUE ...]

DIR contains p_train.csv, banners.txt and segments.npy.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

from recsys_spark.cli.main import main

if __name__ == "__main__":
    data_directory, results = Path(sys.argv[1]), {}
    pairs = pd.read_csv(data_directory / "p_train.csv")
    for fold, held_out in pairs.groupby(pairs.j % 5):
        training_pairs = pairs.drop(held_out.index)
        with tempfile.TemporaryDirectory() as temporary_directory:
            files = {
                name: Path(temporary_directory, f"{name}.csv") for name in ("train", "test", "out")
            }
            training_pairs.to_csv(files["train"], index=False)
            held_out[["i", "j"]].to_csv(files["test"], index=False)
            files |= {
                "captions": data_directory / "banners.txt",
                "segments": data_directory / "segments.npy",
            }
            flags = [f"--{name}={path}" for name, path in files.items()]
            if main(["preference", *flags, f"--artifact-dir={temporary_directory}", *sys.argv[2:]]):
                sys.exit(1)
            predictions = pd.read_csv(files["out"]).p.to_numpy()
        median = held_out.i.map(training_pairs.groupby("i").p.median())
        results[fold] = {
            name: 100 * (held_out.p - predicted).abs().mean()
            for name, predicted in {"preference": predictions, "median": median}.items()
        }
    table = pd.DataFrame(results)
    print("\nMAE x 100 by fold", table.assign(mean=table.mean(axis=1)).round(4), sep="\n")
