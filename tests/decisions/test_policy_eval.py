import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit

from recsys_spark.config import PolicySettings
from recsys_spark.decisions.off_policy.estimators import Estimator, summarise_estimates
from recsys_spark.decisions.off_policy.evaluation import with_folds
from recsys_spark.decisions.off_policy.reward_model import RewardModel
from tests.support.commands import read_json, run_cli_successfully, run_expecting_usage_error

ADS = np.array(list("abcde"))
AD_LOGITS = np.array([[-2.0, -1, -1.5, 0, -0.5], [0, -1.5, -1, -2, -0.5]])  # by device
LOGGING_POLICY = np.array([[0.4, 0.2, 0.2, 0.1, 0.1], [0.1, 0.2, 0.2, 0.3, 0.2]])
TARGET_POLICY = np.array([[0.05, 0.05, 0.1, 0.6, 0.2], [0.5, 0.1, 0.1, 0.1, 0.2]])
USER_BIASES = np.array([-1.2, 1.2])  # latent, and constant across a user's rows
TRUE_VALUE = np.mean(
    [(expit(AD_LOGITS + bias) * TARGET_POLICY).sum(axis=1) for bias in USER_BIASES]
)


def simulate_log(rng, user_count=300):
    devices, biases = rng.integers(2, size=user_count), rng.choice(USER_BIASES, user_count)
    user = np.repeat(np.arange(user_count), rng.integers(1, 20, user_count))
    ad = (rng.random(len(user))[:, None] > LOGGING_POLICY.cumsum(axis=1)[devices[user]]).sum(axis=1)
    log = {
        "user_id": user.astype(str),
        "ad_id": ADS[ad],
        "reward": 1.0
        * (rng.random(len(user)) < expit(AD_LOGITS[devices[user], ad] + biases[user])),
        "propensity": LOGGING_POLICY[devices[user], ad],
        "context_device": devices[user].astype(str),
        "line": np.arange(len(user)),
    }
    policy = {
        "user_id": np.repeat(np.arange(user_count), len(ADS)).astype(str),
        "ad_id": np.tile(ADS, user_count),
        "probability": TARGET_POLICY[devices].ravel(),
    }
    return with_folds(pa.table(log)), pa.table(policy)


def estimate_policy_value(log, policy):
    model = RewardModel.fit(log, ["context_device"])
    sums = Estimator(["user_id"], model, pa.table({"ad_id": ADS})).compute_sums(log, policy)
    return summarise_estimates(sums, PolicySettings()), model


def test_estimates_match_reference_formulas():
    log, policy = simulate_log(np.random.default_rng(0), user_count=60)
    actual, model = estimate_policy_value(log, policy)
    rows = log.to_pandas()
    probabilities = TARGET_POLICY[rows.context_device.astype(int)]
    predicted = np.column_stack(
        [model.predict_logged(pa.table(rows.assign(ad_id=ad))) for ad in ADS]
    )
    logged_indices = np.arange(len(rows)), np.searchsorted(ADS, rows.ad_id)
    weights, direct = (
        probabilities[logged_indices] / rows.propensity,
        (probabilities * predicted).sum(axis=1),
    )
    expected = {
        "ips": (weights * rows.reward).mean(),
        "snips": (weights * rows.reward).sum() / weights.sum(),
        "dm": direct.mean(),
        "dr": (direct + weights * (rows.reward - predicted[logged_indices])).mean(),
    }
    assert {
        name: estimate["value"] for name, estimate in actual["estimates"].items()
    } == pytest.approx(expected, abs=1e-12)
    assert actual["effective_sample_size"] == pytest.approx(weights.sum() ** 2 / (weights**2).sum())


def test_prediction_is_independent_of_rewards_in_same_fold():
    log, _ = simulate_log(np.random.default_rng(1))
    rows = log.to_pandas()
    perturbed = pa.table(rows.assign(reward=rows.reward.where(rows.fold != 0, 1000)))
    perturbed = perturbed.cast(
        perturbed.schema.set(perturbed.column_names.index("ad_id"), pa.field("ad_id", "string"))
    )
    assert RewardModel.fit(perturbed, []).predict_logged(perturbed)[rows.fold == 0].max() < 1
    assert (rows.groupby("user_id").fold.nunique() == 1).all()


def test_intervals_have_nominal_coverage():
    rng = np.random.default_rng(2)
    trials = [estimate_policy_value(*simulate_log(rng))[0]["estimates"] for _ in range(200)]
    coverage = {
        name: np.mean([trial[name]["low"] <= TRUE_VALUE <= trial[name]["high"] for trial in trials])
        for name in trials[0]
    }
    print(coverage)
    assert all(0.9 <= rate <= 0.99 for rate in coverage.values()), coverage


def test_interval_has_variance_floor_when_rewards_are_sparse():
    ads = np.arange(16_000) % 80
    columns = {"ad_id": ads.astype(str), "reward": 1.0 * (np.arange(16_000) % 200 == 1)}
    log = with_folds(
        pa.table(columns | {"propensity": ads * 0 + 1 / 80, "line": np.arange(16_000)})
    )
    policy = pa.table({"ad_id": ["0"], "probability": [1.0]})
    sums = Estimator([], RewardModel.fit(log, []), policy.select(["ad_id"])).compute_sums(
        log, policy
    )
    actual = summarise_estimates(sums, PolicySettings())
    assert actual["estimates"]["snips"]["value"] == 0
    assert actual["estimates"]["snips"]["high"] > actual["logged"]["value"] == 0.005
    assert "Few rewards" in actual["notes"][0]


def prepare_policy_eval_command(directory, log, policy, *extra_arguments):
    pd.DataFrame(log).to_csv(directory / "log.csv", index=False, sep=";")
    pd.DataFrame(policy).to_csv(directory / "policy.csv", index=False)
    files = ("--log", directory / "log.csv", "--policy", directory / "policy.csv")
    return ("policy-eval", *files, "--artifact-dir", directory, *extra_arguments)


def test_cli_estimates_match_in_memory_estimates(spark, tmp_path):
    log, policy = simulate_log(np.random.default_rng(3))
    rows = log.to_pandas().rename(columns={"context_device": "Device", "reward": "won"})
    mapping = "tables.policy_log={columns: {reward: won}, categorical: [device]}"
    uncovered_rows = rows[:3].assign(user_id="stranger")
    run_cli_successfully(
        *prepare_policy_eval_command(
            tmp_path, pd.concat([rows, uncovered_rows]), policy.to_pandas(), "--set", mapping
        )
    )
    actual, (expected, _) = (
        read_json(tmp_path / "policy_eval.json"),
        estimate_policy_value(log, policy),
    )
    for name, interval in expected["estimates"].items():
        assert actual["estimates"][name] == pytest.approx(interval, abs=1e-9)
    assert (actual["users"], actual["rows_without_policy"]) == (300, 3)


LOG = {"ad_id": [*"abab"] * 5, "position": [1, 1, 2, 1] * 5, "reward": [1, 0, 0, 0] * 5}
LOG["propensity"] = 0.5


def test_duplicate_rows_are_counted_and_unlogged_actions_are_unsupported(spark, tmp_path):
    run_cli_successfully(
        *prepare_policy_eval_command(
            tmp_path, LOG, {"ad_id": [*"abc"], "probability": [0.6, 0.2, 0.2]}
        )
    )
    actual = read_json(tmp_path / "policy_eval.json")
    assert actual["rows"] == 20
    assert actual["estimates"]["ips"]["value"] == pytest.approx(1.2 / 4)
    assert actual["unsupported_share"] == pytest.approx(0.2 + 0.2 / 4)


@pytest.mark.parametrize(
    ("log", "policy", "message"),
    [
        ({"ad_id": ["a"], "reward": [1]}, {}, "has no propensity column"),
        (LOG | {"propensity": 0}, {}, "has the propensity 0"),
        (LOG, {"ad_id": ["z"]}, "too little overlap: 100%"),
        (LOG, {"probability": [0.5]}, "add up to 0.5, not 1"),
        (LOG, {"position": [0]}, "Use the same position numbering"),
        (LOG, {"user_id": ["u"]}, "depends on user_id"),
    ],
)
def test_invalid_log_or_policy_is_rejected(spark, tmp_path, capsys, log, policy, message):
    arguments = prepare_policy_eval_command(
        tmp_path, log, {"ad_id": ["a"], "probability": [1]} | policy
    )
    assert message in run_expecting_usage_error(capsys, *arguments)
    assert not (tmp_path / "policy_eval.json").exists()
