"""Compares `policy-eval` with obp on its Open Bandit sample, with the same reward predictions.

pip install --no-deps --target DIRECTORY obp==0.4.1     (it also needs PyTorch)
python scripts/check_obp.py DIRECTORY
"""

import io
import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pyarrow as pa

from recsys_spark.cli.main import main as run_cli
from recsys_spark.decisions.off_policy.evaluation import with_folds
from recsys_spark.decisions.off_policy.reward_model import RewardModel
from recsys_spark.storage.formats import read_json

CONTEXT_COLUMNS = [f"user_feature_{index}" for index in range(4)]


def main(obp_directory: Path) -> None:
    sys.path.append(str(obp_directory))
    # Stub the package, because its real `__init__` imports plotting libraries.
    sys.modules["obp.ope"] = package = ModuleType("obp.ope")
    package.__path__ = [str(obp_directory / "obp/ope")]
    obp = import_module("obp.ope.estimators")
    obp_estimators = {
        "ips": obp.InverseProbabilityWeighting(),
        "snips": obp.SelfNormalizedInverseProbabilityWeighting(),
        "dm": obp.DirectMethod(),
        "dr": obp.DoublyRobust(),
    }
    for path in sorted(obp_directory.glob("obp/dataset/obd/*/*/[amw]*.csv")):
        log = pd.read_csv(path)
        ad_count, slot_count = log.item_id.max() + 1, log.position.max()
        probabilities = np.random.default_rng(0).dirichlet(np.ones(ad_count), slot_count).T
        ad, slot = np.indices(probabilities.shape).reshape(2, -1)
        policy = pd.DataFrame(
            {"ad_id": ad, "position": slot + 1, "probability": probabilities.ravel()}
        )
        with tempfile.TemporaryDirectory() as work_directory, redirect_stdout(io.StringIO()):
            policy.to_csv(f"{work_directory}/policy.csv", index=False)
            flags = [
                "--log",
                str(path),
                "--policy",
                f"{work_directory}/policy.csv",
                "--artifact-dir",
                work_directory,
            ]
            assert not run_cli(
                ["policy-eval", *flags, "--set", f"tables.policy_log.categorical={CONTEXT_COLUMNS}"]
            )
            estimates = read_json(Path(work_directory, "policy_eval.json"))["estimates"]

        # Fit the reward model in the same way as `policy-eval`.
        rows = log[CONTEXT_COLUMNS].assign(
            position=log.position * 1.0, ad_id=log.item_id.astype(str)
        )
        rows = with_folds(pa.table(rows.assign(reward=log.click, line=log.index))).to_pandas()
        model = RewardModel.fit(pa.table(rows), ["position", *CONTEXT_COLUMNS])
        rewards_by_ad = [
            model.predict_logged(pa.table(rows.assign(ad_id=str(index))))
            for index in range(ad_count)
        ]
        estimator_inputs = {
            "reward": log.click.to_numpy(),
            "action": log.item_id.to_numpy(),
            "pscore": log.propensity_score.to_numpy(),
            "position": log.position.to_numpy() - 1,
            "action_dist": np.tile(probabilities, (len(log), 1, 1)),
            "estimated_rewards_by_reg_model": np.column_stack(rewards_by_ad)[:, :, None].repeat(
                slot_count, 2
            ),
        }
        differences = {
            name: abs(
                estimator.estimate_policy_value(**estimator_inputs) - estimates[name]["value"]
            )
            for name, estimator in obp_estimators.items()
        }
        print(
            *path.parts[-3:-1],
            *(f"{name} {difference:.1e}" for name, difference in differences.items()),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
