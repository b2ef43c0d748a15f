#!/usr/bin/env bash
# Writes the fixture of a release: its input, its artifact directory, and the outputs to expect.
# RELEASE_PYTHON is the Python of an environment in which that release is installed with its
# `transformer` extra. MLflow stores WORK_DIRECTORY as an absolute path.
#   make_fixture.sh RELEASE_PYTHON WORK_DIRECTORY ARCHIVE.tar.xz
set -euo pipefail
python=$1 archive=$(realpath "$3")
mkdir "$2" && cd "$2" && mkdir expected

recsys() { "$python" -c 'import sys; from recsys_spark.cli.main import main; sys.exit(main())' "$@"; }

recsys simulate --out simulated --users 80 --ads 24 --displays 6000 --days 10 --seed 3
"$python" - <<'PYTHON'
from pathlib import Path

import pandas as pd

tables = {path.name: pd.read_parquet(path) for path in Path("simulated").glob("*.parquet")}
captions = [
    "خريد آنلاين طلا ۵۰٪",
    "بیمه خودرو به صورت قسطی و بدون نیاز به ضامن",
    "🎁 Gifts 👩‍👩‍👧 for 𝒜ll",
    "İSTANBUL ΟΔΟΣ Straße",
    "限时优惠𠀀",
    "x",
    "tab\tand_under\x01score?",
    "",
]
ads = tables["ads.parquet"]
ads.loc[ads.index[::3], "caption"] = captions
end = tables["user_app_behavior.parquet"].event_time.max() - pd.Timedelta(days=2)
for directory in ("data", "fresh_data"):
    Path(directory).mkdir()
    for name, rows in tables.items():
        for column in {"event_time", "order_time"} & set(rows) if directory == "data" else ():
            rows = rows[rows[column] < end]
        rows.to_parquet(Path(directory, name), index=False)
PYTHON
rm -r simulated

recsys --top-k 5 --set train.trees=20 --set train.early_stopping_rounds=0 --set gate.enabled=false
recsys svm --set 'svm={kernels: [linear], class_weights: [3], regularisations: [0.01]}'
recsys retrieve --top-k 5 --set 'retrieval={models: [als, popular], factors: 4}'
recsys experiment --name spring --assign --set 'experiment.arms={control: 9, new: 1}'
recsys experiment --name spring --start 2025-03-07
recsys policy-eval --objective ctr
recsys allocate --top-k 3
recsys report
recsys train --artifact-dir transformer_artifacts --set captions.embedder=transformer \
  --set 'train={trees: 20, early_stopping_rounds: 0, refit: false}' \
  --set gate.enabled=false --set mlflow.enabled=false

save_lists() {
  local name=$1 artifacts=$2
  shift 2
  cp -R "$artifacts" copy
  recsys rank --artifact-dir copy --top-k 5 "$@"
  cp -R copy/rankings/objective=multi "expected/$name"
  rm -r copy
}
save_lists stored_snapshot artifacts
save_lists later_timestamp artifacts --timestamp '2025-03-11 18:00'
save_lists fresh_logs artifacts --data-dir fresh_data
save_lists exploration artifacts --set rank.exploration.share=0.3
save_lists svm artifacts --set rank.click_model=svm
save_lists transformer transformer_artifacts --data-dir fresh_data
"$python" - <<'PYTHON'
import mlflow
import pandas as pd

mlflow.set_tracking_uri("sqlite:///artifacts/mlflow/mlflow.db")
run_id = mlflow.search_runs(experiment_names=["recsys-spark"]).run_id[0]
model = mlflow.pyfunc.load_model(f"runs:/{run_id}/model")
model.predict(pd.read_parquet("artifacts/samples")).to_parquet("expected/mlflow.parquet")
PYTHON
tar --exclude=spark.log --exclude=__pycache__ --owner=0 --group=0 -cJf "$archive" .
