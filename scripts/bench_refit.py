"""Whether the refit predicts the following day better than the evaluated model.

    python scripts/bench_refit.py WORK_DIR DAY[,DAY...] [flags of train]

For each DAY, trains as of its start and scores its displays with the whole log's features.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from sklearn.metrics import log_loss, roc_auc_score

from recsys_spark.artifacts.model_files import load_evaluated_model, load_model
from recsys_spark.cli.main import main as run_cli
from recsys_spark.columns import DAY
from recsys_spark.definitions.targets import DEFAULT_TARGETS
from recsys_spark.storage.formats import read_json
from recsys_spark.timestamps import parse_timestamp


def main(work_directory: str, days: str, *flags: str) -> None:
    full_log_directory = Path(work_directory, "whole")
    as_of_directory = Path(work_directory, "night")
    results = []
    flags = (*flags, "--set", "mlflow.enabled=false", "--set", "gate.enabled=false")
    assert run_cli(["samples", "--artifact-dir", str(full_log_directory), *flags]) == 0
    log_metadata = read_json(full_log_directory / "history/log.json")
    samples = pq.read_table(full_log_directory / "samples")
    times = samples["event_time"].to_numpy().astype("datetime64[us]").astype(int)
    for day in days.split(","):
        assert (
            run_cli(["train", "--artifact-dir", str(as_of_directory), "--as-of", day, *flags]) == 0
        )
        start = parse_timestamp(day, log_metadata["timezone"])
        rows = samples.filter((times > start) & (times <= start + DAY))
        for name, load_variant in (("evaluated", load_evaluated_model), ("refit", load_model)):
            model, result = load_variant(as_of_directory / "model"), {"day": day, "model": name}
            assert model.spec.feature_settings["vectors"] == log_metadata["vectors"]
            predictions = model.predict(model.spec.encoder.encode(rows))
            for target in DEFAULT_TARGETS:
                label = rows[target.label].to_pandas()
                label, predicted = label.dropna(), predictions[target.name][label.notna()]
                if target.binary:
                    result[f"{target.name} AUC"] = roc_auc_score(label, predicted)
                    result[f"{target.name} log loss"] = log_loss(label, predicted)
                else:
                    result["dwell RMSE"] = np.sqrt(np.mean((label - predicted) ** 2))
            results.append(result)
    print(pd.DataFrame(results).round(4).to_string(index=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
