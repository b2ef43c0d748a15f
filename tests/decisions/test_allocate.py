import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recsys_spark.columns import CLICK, DISPLAY, MINUTE
from recsys_spark.config import AllocationSettings
from recsys_spark.decisions.allocation import prices
from recsys_spark.decisions.allocation.delivery import count_clicks_in_flight, with_recent_displays
from recsys_spark.decisions.allocation.lists import allocate_lists
from tests.support.campaigns import make_random_problem, solve_optimum
from tests.support.commands import read_json, run_cli_successfully, run_expecting_usage_error
from tests.support.logs import T0, Rows, make_event, to_blocks, to_log

pytestmark = pytest.mark.usefixtures("spark")


def allocate_and_validate(candidates, campaigns, top_k, blocks=1, **settings):
    rows = to_blocks(candidates.astype({"user_id": str, "ad_id": str}), blocks)
    ads = pa.table(campaigns.assign(allowance=campaigns.budget).sort_values("ad_id"))
    allocation = allocate_lists(rows, ads, top_k, AllocationSettings(**settings))
    lists = allocation.lists.to_table().to_pandas().merge(campaigns, on="ad_id")
    lists["revenue"] = lists.bid * lists.p_ctr
    by_ad = lists.groupby("ad_id")
    assert (by_ad.revenue.sum() <= by_ad.budget.first()).all()
    assert lists.groupby("user_id").size().max() <= top_k
    assert not lists.duplicated(["user_id", "ad_id"]).any()
    reported_spend = allocation.ads.to_pandas().set_index("ad_id").expected_spend
    assert (reported_spend - by_ad.revenue.sum()).abs().max() < 1e-4
    return lists, allocation.summary


@pytest.mark.parametrize(
    ("tightness", "settings"),
    [(0.5, {}), (2, {}), (0.6, {"maximise": "revenue"}), (0.7, {"category_cap": 1})],
)
def test_total_is_within_one_percent_of_optimum(tightness, settings):
    problem = make_random_problem(0, 600, 20, 12, 3, tightness)
    lists, summary = allocate_and_validate(*problem, 3, **settings)
    optimal_total, total = solve_optimum(*problem, 3, **settings), lists[summary["maximised"]].sum()
    assert 0.99 * optimal_total <= total == pytest.approx(summary["total"], rel=1e-5)
    assert 1 - total / optimal_total <= summary["gap_to_bound"] + 1e-5
    assert total + sum(summary["costs"].values()) == pytest.approx(summary["unconstrained"])
    assert lists.groupby(["user_id", "category"]).size().max() <= settings.get("category_cap", 3)


def test_revenue_is_near_optimal_when_slots_and_budgets_both_bind():
    problem = make_random_problem(22, 1000, 20, 20, 1, 0.8)
    lists, summary = allocate_and_validate(*problem, 1, maximise="revenue")
    assert lists.revenue.sum() >= 0.99 * solve_optimum(*problem, 1, "revenue")
    assert summary["gap_to_bound"] < 0.01


def test_total_is_near_optimal_when_prices_are_fitted_on_sample(monkeypatch):
    monkeypatch.setattr(prices, "SAMPLED_CANDIDATES", 5000)
    problem = make_random_problem(1, 2000, 15, 8, 2, 0.7)
    lists, _ = allocate_and_validate(*problem, 2, blocks=2)
    assert lists.score.sum() >= 0.99 * solve_optimum(*problem, 2)


def test_floor_is_met_at_near_minimal_cost():
    problem = make_random_problem(2, 600, 20, 12, 3, 0.3)
    lists, summary = allocate_and_validate(*problem, 3, floors={"clicks": 0.98})
    floor = summary["floors"]["clicks"]
    assert floor["most"] == pytest.approx(solve_optimum(*problem, 3, "p_ctr"), rel=0.01)
    assert lists.p_ctr.sum() >= floor["floor"] == pytest.approx(0.98 * floor["most"])
    assert summary["costs"]["floors"] > 0 < floor["price"]
    assert lists.score.sum() >= 0.99 * solve_optimum(*problem, 3, min_clicks=floor["floor"])


def test_single_floor_at_maximum_is_feasible():
    lists, summary = allocate_and_validate(
        *make_random_problem(3, 150, 10, 8, 2), 2, floors={"clicks": 1}
    )
    assert lists.p_ctr.sum() >= summary["floors"]["clicks"]["most"] * (1 - 1e-6)


CANDIDATES_CSV = """User ID,Ad ID,score,p_ctr,recent_displays
u,paced,0.9,0.5,0
u,free,-0.2,0.1,0
u,ended,5,0.5,0
v,paced,0.8,0.5,0
v,free,0.1,0.1,0
w,paced,3,0.5,2
w,free,0.1,0.1,0
"""
ADS_CSV = """ad_id,bid,budget,spent,end_time
paced,2,20,5,2025-03-19
free,,,,
ended,1,100,0,2025-03-09
"""


def prepare_allocate_command(directory, *settings, ads=ADS_CSV):
    (directory / "candidates.csv").write_text(CANDIDATES_CSV)
    (directory / "ads.csv").write_text(ads)
    files = ("--candidates", directory / "candidates.csv", "--ads", directory / "ads.csv")
    flags = ("--artifact-dir", directory, "--top-k", 1, "--timestamp", "2025-03-10")
    return (
        "allocate",
        *files,
        *flags,
        *(part for setting in settings for part in ("--set", setting)),
    )


def test_allocation_applies_pacing_flights_and_frequency_cap(tmp_path):
    run_cli_successfully(*prepare_allocate_command(tmp_path, "allocate.frequency_cap=2"))
    lists = pd.read_parquet(tmp_path / "allocation/lists")
    # The remaining budget of 15 over 10 days allows 1.5 today, which covers one display at p_ctr
    # 0.5 and bid 2.
    assert dict(zip(lists.user_id, lists.ad_id, strict=True)) == {
        "u": "paced",
        "v": "free",
        "w": "free",
    }
    ads = pd.read_parquet(tmp_path / "allocation/ads.parquet").set_index("ad_id")
    assert ads.loc["paced", ["allowance", "expected_spend"]].tolist() == [1.5, 1]
    costs = read_json(tmp_path / "allocation/summary.json")["costs"]
    assert costs == pytest.approx(
        {"frequency_cap": 2.9, "category_cap": 0, "budgets": 0.7, "floors": 0}
    )


@pytest.mark.parametrize(
    ("setting", "ads", "message"),
    [
        (
            "floors.clicks=1.2",
            ADS_CSV,
            "Infeasible within the budgets and caps: allocate.floors.clicks",
        ),
        ("maximise=score", ADS_CSV.replace("20,5", "20,"), "'paced' has an end_time, but"),
        ("maximise=score", ADS_CSV.replace("budget", "Budget Left"), "'budget_left' but no budget"),
        ("maximise=score", ADS_CSV.replace("2,20", "2,#N/A"), "budget of ad 'paced' is '#N/A'"),
        ("maximise=score", "ad_id;bid;budget\npaced;2;1.500\n", "Set tables.ads.decimal"),
        ("floors.orders=0.9", ADS_CSV, "need a p_order"),
        ("maximise=score", ADS_CSV.replace("2,20", ",20"), "'paced' has a budget but no bid"),
        ("maximise=score", ADS_CSV.replace("2,20", "2,lots"), "budget of ad 'paced' is 'lots'"),
    ],
)
def test_invalid_ads_or_settings_are_rejected(tmp_path, capsys, setting, ads, message):
    assert message in run_expecting_usage_error(
        capsys, *prepare_allocate_command(tmp_path, f"allocate.{setting}", ads=ads)
    )
    assert not (tmp_path / "allocation").exists()


@pytest.mark.parametrize("settings", [(), ("tables.ads.decimal=,",)])
def test_ads_file_accepts_decimal_commas_and_column_aliases(tmp_path, settings):
    ads = (
        "Ad ID;Bid;Budget (EUR);Daily Budget (EUR);Amount Spent;End Date\n"
        "paced;0,50;1.500;;500;19.03.2025\n"
        "free;0,25;;12.000;;10.03.2025\n"
        "ended;1;100;;0;09.03.2025\n"
    )
    run_cli_successfully(*prepare_allocate_command(tmp_path, *settings, ads=ads))
    actual = pd.read_parquet(tmp_path / "allocation/ads.parquet").set_index("ad_id").allowance
    assert actual.to_dict() == {"paced": 100, "free": 12_000}


def test_clicks_and_recent_displays_are_counted_from_log():
    events = [
        make_event(minute, kind, "a") for minute in (0, 10, 20, 30) for kind in (DISPLAY, CLICK)
    ]
    log, start, now = to_log(Rows(events)), T0 + 10 * MINUTE, T0 + 30 * MINUTE
    campaigns = pa.table({"ad_id": ["a", "b"], "start_time": [start, None]})
    assert np.array_equal(count_clicks_in_flight(log, campaigns, now), [2, np.nan], equal_nan=True)
    candidates = to_blocks(pa.table({"user_id": ["u", "u"], "ad_id": ["a", "b"]}))
    actual = with_recent_displays(candidates, log, start, now).to_table()["recent_displays"]
    assert np.array_equal(actual, [2, 0])
