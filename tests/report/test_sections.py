import numpy as np
import pandas as pd
import pytest

from recsys_spark.definitions.features import Feature
from recsys_spark.definitions.targets import DEFAULT_TARGETS
from recsys_spark.report import decision, lists, quality
from recsys_spark.report.inputs import compute_drift


def assess_predictions(predict_ctr, row_count=40_000):
    rng = np.random.default_rng(0)
    true_ctr = rng.uniform(0.02, 0.3, row_count)
    rows = pd.DataFrame({"user_id": np.arange(row_count) // 4, "p_ctr": predict_ctr(true_ctr)})
    rows = rows.assign(
        label_click=1.0 * (rng.random(row_count) < true_ctr), label_order_24h=None, p_order=None
    )
    rate = rows.label_click.mean()
    metrics = {"predicted_over_observed": rows.p_ctr.mean() / rate, "positive_rate": rate}
    return quality.combine_findings(
        quality.assess_calibration({"test": {"ctr": metrics}}, rows, DEFAULT_TARGETS)
    )


def test_calibration_passes_only_when_mean_and_slope_are_correct():
    assert assess_predictions(lambda true_ctr: true_ctr) == "Yes"
    assert assess_predictions(lambda true_ctr: true_ctr * 1.3) == "No"
    assert assess_predictions(lambda true_ctr: 0.16 + (true_ctr - 0.16) / 5) == "No"
    assert assess_predictions(lambda true_ctr: true_ctr, row_count=100) == "Too little data"


def test_finding_is_negative_when_model_is_worse_than_baseline():
    def make_metrics(name, loss):
        return {name: loss, "roc_auc": 0.6, "baseline": {name: 1.0}}

    test = {
        "ctr": make_metrics("logloss", 0.9),
        "order": make_metrics("logloss", None),
        "dwell": make_metrics("rmse", 1.1),
    }
    findings = quality.assess_baselines({"test": test}, DEFAULT_TARGETS)
    assert [finding.is_good for finding in findings] == [True, False]
    assert "RMSE is 10.0% higher" in findings[1].text
    assert quality.combine_findings(findings) == "Partly"


def test_gini_counts_the_ads_that_are_never_listed():
    rows = lists.compute_exposure({"spread": np.array([5] * 4), "one": np.array([9])}, ad_count=4)[
        "rows"
    ]
    assert [row["gini"] for row in rows] == pytest.approx([0, 0.75])


def test_drift_ranks_shifted_feature_first():
    rng = np.random.default_rng(0)
    train, test = (pd.DataFrame(rng.normal(size=(5000, 3)), columns=[*"abc"]) for _ in range(2))
    test = test.assign(b=test.b + 0.7, c=test.c.mask(test.a > 2))
    actual = compute_drift(train, test, [Feature(name, "user") for name in "abc"])
    assert [row["name"] for row in actual] == ["b", "c", "a"]
    assert actual[0]["index"] == pytest.approx(0.49, abs=0.06)  # the squared shift


def test_decision_compares_the_model_with_the_best_rule_of_each_metric():
    def make_policy(hit_rate, auc):
        values = {"hit_rate": hit_rate, "group_auc": auc}
        gains = {"hit_rate": 0.3 - hit_rate, "group_auc": 0.7 - auc}
        intervals = {n: {"value": g, "low": g - 0.02, "high": g + 0.02} for n, g in gains.items()}
        return {name: {"value": value} for name, value in values.items()} | {
            "model_gain": intervals
        }

    policies = {"model": (0.3, 0.7), "popular": (0.2, 0.69), "popular_last_hour": (0.5, 0.6)}
    policies = {name: make_policy(*values) for name, values in policies.items()}
    hit_rate, auc = decision.assess_backtest(
        {"top_k": 10, "group": "request", "policies": policies}
    )
    assert (hit_rate.is_good, auc.is_good) == (False, None)
    assert "0.300, against 0.500 for the last hour's popularity" in hit_rate.text
    assert "0.690 for all-time popularity, which is not significant" in auc.text


def test_guardrails_fail_with_a_rejected_model_or_a_failed_experiment():
    def assess(rejected_metrics, verdict):
        experiment = {"name": "trial", "guardrails": {"treatment": {"ctr": verdict}}}
        findings = decision.assess_guardrails(
            {"gate": {"objections": []}}, rejected_metrics, [experiment]
        )
        return [finding.is_good for finding in findings]

    assert assess(None, "pass") == [True, True]
    assert assess(None, "fail") == [True, False]
    assert assess({"gate": {"objections": ["worse"]}}, "inconclusive") == [True, False, None]
