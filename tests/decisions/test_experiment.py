import hashlib

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import stats

from recsys_spark.columns import ACTIVITY, CLICK, DISPLAY, MINUTE
from recsys_spark.config import ExperimentSettings
from recsys_spark.decisions.experiments.analysis import (
    analyse_experiment,
    compute_arm_moments,
    merge_arms,
)
from recsys_spark.decisions.experiments.user_totals import compute_user_totals
from tests.support.commands import read_json, run_cli_successfully, run_expecting_usage_error
from tests.support.logs import T0, Rows, make_event, make_order, to_log
from tests.support.tables import make_displays, read_input, to_events, to_micros, write_tables

EQUAL_SHARES = {"control": 1, "treatment": 1}


def generate_users(rng, user_count=2000, lift=0.0):
    """Generate skewed counts. Each user has the same activity and click rate in both periods."""
    activity, rate = rng.lognormal(2, 0.8, user_count), rng.beta(2, 12, user_count)
    is_treated = rng.random(user_count) < 0.5
    pre_displays, displays = rng.poisson(activity, (2, user_count))
    return pd.DataFrame(
        {
            "arm": np.where(is_treated, "treatment", "control"),
            "displays": displays,
            "clicks": rng.binomial(displays, rate * (1 + lift * is_treated)),
            "pre_displays": pre_displays,
            "pre_clicks": rng.binomial(pre_displays, rate),
        }
    )


def analyse_users(users, **settings):
    halves = (pa.table(users[offset::2]) for offset in (0, 1))
    arms = merge_arms(compute_arm_moments(half, list(users)[1:]) for half in halves)
    return analyse_experiment(arms, EQUAL_SHARES, ExperimentSettings(**settings))


def test_false_positive_rate_is_five_percent_in_aa_tests():
    rng = np.random.default_rng(0)
    trials = [analyse_users(generate_users(rng))["metrics"]["treatment"] for _ in range(1000)]
    for name in ("displays", "clicks", "ctr"):
        actual = [trial[name] for trial in trials]
        rejection_rates = [
            np.mean([comparison["p_value"] < 0.05 for comparison in actual]),
            np.mean([comparison["unadjusted"]["p_value"] < 0.05 for comparison in actual]),
            np.mean(
                [
                    not comparison["lift"]["low"] < 0 < comparison["lift"]["high"]
                    for comparison in actual
                ]
            ),
        ]
        print(name, rejection_rates)
        assert all(0.03 <= rate <= 0.07 for rate in rejection_rates), (name, rejection_rates)


def test_cuped_reduces_variance_by_r_squared_and_unadjusted_result_matches_welch():
    users = generate_users(np.random.default_rng(1), 50_000)
    actual = analyse_users(users)["metrics"]["treatment"]
    for name in ("displays", "clicks"):
        r_squared = users[name].corr(users[f"pre_{name}"]) ** 2
        print(name, actual[name]["variance_reduction"], r_squared)
        assert actual[name]["variance_reduction"] == pytest.approx(r_squared, abs=0.002)
    arms = (users.clicks[users.arm == arm] for arm in ("treatment", "control"))
    welch, unadjusted = stats.ttest_ind(*arms, equal_var=False), actual["clicks"]["unadjusted"]
    assert unadjusted["p_value"] == pytest.approx(welch.pvalue)
    assert (unadjusted["difference"]["low"], unadjusted["difference"]["high"]) == pytest.approx(
        welch.confidence_interval()
    )


def test_cuped_interval_of_a_large_lift_has_its_nominal_coverage():
    rng, is_covered = np.random.default_rng(4), []
    for _ in range(600):
        pre_revenue, is_treated = rng.lognormal(0, 0.8, 1000), rng.random(1000) < 0.5
        revenue = (pre_revenue + rng.normal(0, 0.1, 1000)) * (1 + 0.5 * is_treated)
        arms = np.where(is_treated, "treatment", "control")
        users = pd.DataFrame({"arm": arms, "revenue": revenue, "pre_revenue": pre_revenue})
        lift = analyse_users(users)["metrics"]["treatment"]["revenue"]["lift"]
        is_covered.append(lift["low"] < 0.5 < lift["high"])
    assert 0.93 <= np.mean(is_covered) <= 0.975


def test_guardrail_verdicts_depend_on_margin_and_sample_ratio():
    users = generate_users(np.random.default_rng(2), 50_000, lift=-0.1)
    settings = {"guardrails": {"ctr": 0.02, "displays": 0.02, "clicks": 0.1}}
    actual = analyse_users(users, **settings)
    assert actual["metrics"]["treatment"]["ctr"]["lift"]["value"] == pytest.approx(-0.1, abs=0.02)
    expected = {"ctr": "fail", "displays": "pass", "clicks": "inconclusive"}
    assert actual["guardrails"]["treatment"] == expected
    assert (
        analyse_users(users, **settings, lower_is_better=["ctr"])["guardrails"]["treatment"]["ctr"]
        == "pass"
    )
    mismatched = analyse_users(users.drop(users.index[users.arm == "control"][:1500]), **settings)
    assert not mismatched["sample_ratio"]["is_sound"]
    assert set(mismatched["guardrails"]["treatment"].values()) == {"invalid"}


@pytest.mark.parametrize(("crashes", "verdict"), [((1, 0), "inconclusive"), ((0, 200), "fail")])
def test_guardrail_is_evaluated_when_relative_lift_is_undefined(crashes, verdict):
    has_crashed = np.concatenate([np.arange(1000) < count for count in crashes])
    users = pd.DataFrame({"arm": np.repeat(list(EQUAL_SHARES), 1000), "crashed": has_crashed * 1.0})
    actual = analyse_users(users, guardrails={"crashed": 0.05}, lower_is_better=["crashed"])
    assert actual["metrics"]["treatment"]["crashed"]["lift"] is None
    assert actual["guardrails"]["treatment"] == {"crashed": verdict}


def test_assignment_is_the_documented_hash(spark, tmp_path):
    ids = ["007", "کاربر", *map(str, range(300))]
    pd.DataFrame({"user_id": ids * 2}).to_csv(tmp_path / "users.csv", index=False)
    flags = ("--users", tmp_path / "users.csv", "--artifact-dir", tmp_path, "--name", "spring")
    run_cli_successfully(
        "experiment", "--assign", *flags, "--set", "experiment.arms={old: 3, new: 1}"
    )
    run_cli_successfully("experiment", "--assign", *flags)  # reuses the stored arms
    actual = pd.read_parquet(tmp_path / "experiments/spring/assignment")

    def compute_expected_arm(user):
        unit_hash = int(hashlib.sha256(f"spring:{user}".encode()).hexdigest()[:13], 16) / 16**13
        return "old" if unit_hash < 0.75 else "new"

    assert sorted(map(tuple, actual.to_numpy())) == sorted(
        (user, compute_expected_arm(user)) for user in ids
    )


def test_experiment_table_accepts_column_aliases_and_rejects_invalid_values(
    spark, tmp_path, capsys
):
    users = generate_users(np.random.default_rng(3), 400)
    table = users.rename(columns={"arm": "Variant", "pre_clicks": "clicks_pre"})
    table = table.assign(Variant=users.arm.str.title(), version="5.2.1", converted=users.clicks > 0)
    flags = ("experiment", "--table", tmp_path / "t.csv", "--artifact-dir", tmp_path)
    table.to_csv(tmp_path / "t.csv", index_label="User ID", sep=";")
    run_cli_successfully(*flags)
    actual = read_json(tmp_path / "experiments/experiment/analysis.json")["metrics"]["treatment"]
    assert list(actual) == ["displays", "clicks", "converted", "ctr"]
    assert actual["ctr"]["lift"] == pytest.approx(
        analyse_users(users)["metrics"]["treatment"]["ctr"]["lift"]
    )
    assert "no metric 'click'" in run_expecting_usage_error(
        capsys, *flags, "--set", "experiment.guardrails.click=0"
    )
    table.assign(clicks=table.clicks.mask(table.index == 5)).to_csv(
        tmp_path / "t.csv", index_label="user_id"
    )
    assert "clicks is empty" in run_expecting_usage_error(capsys, *flags)
    table.assign(clicks=table.clicks.astype(str).mask(table.index == 5, "#DIV/0!")).to_csv(
        tmp_path / "t.csv", index_label="user_id"
    )
    assert "clicks is not a clear number" in run_expecting_usage_error(capsys, *flags)
    table.rename(columns={"Variant": "side"}).to_csv(tmp_path / "t.csv", index_label="user_id")
    assert "who was in which arm" in run_expecting_usage_error(capsys, *flags)


def test_user_totals_match_expected_values(spark):
    rows = Rows(
        [
            *(make_event(minute, DISPLAY, "a") for minute in (-1, 50, 100, 110, 200)),
            make_event(101, CLICK, "a"),
            make_event(102, CLICK, "never shown"),
            make_event(60, ACTIVITY, user="left"),
        ],
        [
            make_order(120, "o", amount="2,5"),
            make_order(120, "o", amount="1"),
            make_order(5, "p", amount=None),
        ],
    )
    start, end = (T0 + minute * MINUTE for minute in (100, 200))
    totals = to_log(rows).map(lambda log: compute_user_totals(log, start, end, None)).to_table()
    actual = totals.to_pandas().set_index("user_id")
    names = ["displays", "clicks", "orders", "revenue", "dwell_sec"]
    assert actual.loc["u", names].tolist() == [2, 1, 1, 3.5, 600]
    assert actual.loc["u", [f"pre_{name}" for name in names]].tolist() == [1, 0, 1, 0, 0]
    assert actual.is_active.to_dict() == {"u": True, "left": False}


def test_period_without_clicks_is_rejected(spark, tmp_path, capsys):
    displays, clicks = to_events(make_displays(4000, days=14))
    write_tables(tmp_path, user_app_behavior=pd.concat([displays, clicks[:600]]))
    flags = ("experiment", "--data-dir", tmp_path, "--artifact-dir", tmp_path / "out")
    flags += ("--start", "2025-03-08", "--set", "experiment.arms={control: 1, new: 1}")
    assert "leave it out with --start and --end" in run_expecting_usage_error(capsys, *flags)
    run_cli_successfully(*flags, "--end", "2025-03-12")


def test_orders_with_only_a_date_count_on_the_last_day(spark, tmp_path):
    displays = make_displays(100, days=2)
    orders = {"order_id": [1, 2], "user_id": "u0", "order_time": ["2025-03-03", "2025-03-04"]}
    write_tables(tmp_path, user_app_behavior=displays, user_order=orders)
    log = read_input(tmp_path).log
    start, end = to_micros("2025-03-04"), log.metadata.end + 1
    totals = log.map(lambda block: compute_user_totals(block, start, end, None)).to_table()
    assert sum(totals["orders"].to_pylist()) == 1
