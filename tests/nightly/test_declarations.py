"""The settings of docs/declarations.md and docs/rules.md, through the commands."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from recsys_spark.api import Logs, Trained, UserError
from tests.support.commands import read_json, run_cli_successfully, run_expecting_usage_error

pytestmark = pytest.mark.nightly

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def job(spark, tmp_path_factory):
    directory = tmp_path_factory.mktemp("declared")
    data, artifacts, conf = directory / "data", directory / "artifacts", directory / "conf.yaml"
    size_flags = ("--users", 300, "--ads", 60, "--displays", 30_000, "--days", 10)
    run_cli_successfully(
        "simulate", "--out", data, *size_flags, "--trending", 30, "--repeat-buyers", 50
    )
    log = pd.read_parquet(data / "user_app_behavior.parquet")
    carts = log[log.event_type == "click"][::2].assign(event_type="Add_To_Cart")
    pd.concat([log, carts]).to_parquet(data / "user_app_behavior.parquet", index=False)
    ads = pd.read_parquet(data / "ads.parquet")
    ads["Status"] = np.resize(["active", "Active", "paused"], len(ads))
    ads["country"] = np.resize([None, "DE", None, "FR"], len(ads))
    (data / "ads.parquet").unlink()
    ads.to_csv(data / "ads.csv", index=False)
    users = pd.DataFrame({"user_id": log.user_id.unique()})
    users["country"] = np.resize(["de", "fr", None], len(users))
    users.to_csv(data / "users.csv", index=False)
    # This pair feature reveals each user's topic, from the second day on.
    topics = pd.read_parquet(data / "truth/users.parquet").merge(
        pd.read_parquet(data / "truth/ads.parquet"), on="topic"
    )
    topics[["user_id", "ad_id"]].assign(valid_from="2025-03-04", affinity=1).to_csv(
        data / "pair_features.csv", index=False
    )
    pages = ((DOCS / name).read_text() for name in ("declarations.md", "rules.md"))
    conf.write_text("".join(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1] for page in pages))
    settings = ("train.trees=20", "mlflow.enabled=false", "features.segments_and_captions=false")
    settings += ("train.lambdarank=true",)
    flags = ("--conf", conf, "--data-dir", data, "--artifact-dir", artifacts, "--top-k", 5)
    flags = [*flags, *[*("--set", setting) for setting in settings]]
    run_cli_successfully(*flags, "--objective", "ecpm")
    ads = ads.merge(pd.read_parquet(data / "product.parquet"))
    return SimpleNamespace(
        data=data, artifacts=artifacts, flags=flags, log=log, ads=ads, users=users
    )


def assert_rules_hold(job, lists):
    rows = lists.merge(job.ads).merge(job.users, on="user_id", suffixes=("", "_of_user"))
    assert len(rows) == len(lists) > 4 * len(job.users)
    assert (rows.Status.str.lower() == "active").all()
    assert (rows.country.isna() | (rows.country.str.lower() == rows.country_of_user)).all()
    assert rows.country.notna().any()
    assert rows.groupby(["user_id", "category"]).size().max() == 2
    log, orders = job.log, pd.read_parquet(job.data / "user_order.parquet")
    age = log.event_time.max() - log.event_time
    clicks = log[(log.event_type == "click") & (age < pd.Timedelta(days=6.99))]
    displays = log[(log.event_type == "display") & (age < pd.Timedelta(days=0.99))]
    capped = displays.groupby(["user_id", "ad_id"]).size().loc[lambda n: n >= 3].reset_index()
    for excluded, key in ((clicks, "ad_id"), (capped, "ad_id"), (orders, "product_id")):
        assert len(excluded)
        assert rows.merge(excluded, on=["user_id", key]).empty
    return rows


def test_job_has_the_declared_columns_metrics_and_lists(job):
    rows = assert_rules_hold(job, pd.read_parquet(job.artifacts / "rankings/objective=ecpm"))
    assert rows.score.tolist() == pytest.approx(1000 * rows.bid * rows.p_ctr)
    samples = pd.read_parquet(job.artifacts / "samples")
    assert samples.user_category_clicks_7d.max() > 1
    assert samples.event_time[samples.pair_attr_affinity == 1].min().day == 4
    assert "The affinity of this user and ad" in (job.artifacts / "report.html").read_text()
    predictions = pd.read_parquet(job.artifacts / "val_predictions").dropna(subset="label_revenue")
    assert predictions.score_profit.tolist() == pytest.approx(
        predictions.pred_revenue + 0.5 * predictions.p_cart
    )
    assert predictions.pred_revenue.mean() == pytest.approx(
        predictions.label_revenue.mean(), rel=0.5
    )
    metrics = read_json(job.artifacts / "metrics.json")["test"]
    assert metrics["cart"]["roc_auc"] > 0.55
    assert metrics["ranking"]["ecpm"]["groups"]
    assert "Cart: calibration" in (job.artifacts / "report.html").read_text()


def test_later_commands_keep_the_rules_without_the_conf_file(job, capsys):
    flags = ("--artifact-dir", job.artifacts, "--top-k", 5, "--objective", "profit")
    explore_flags = ("--set", "rank.exploration.share=0.2")
    run_cli_successfully("rank", *flags, *explore_flags, "--set", "rank.two_stage=true")
    lists = assert_rules_hold(job, pd.read_parquet(job.artifacts / "rankings/objective=profit"))
    run_cli_successfully("recommend", *flags, *explore_flags, "--user-id", "u1", "--explain")
    recommended = pd.read_csv(job.artifacts / "one_click_recommendations_u1_profit.csv")
    explained = pd.read_csv(job.artifacts / "one_click_recommendations_u1_profit_explained.csv")
    assert "pair_attr_affinity" in set(explained.feature)
    assert list(recommended.ad_id) == list(lists[lists.user_id == "u1"].sort_values("rank").ad_id)
    run_cli_successfully("allocate", *flags)
    assert_rules_hold(job, pd.read_parquet(job.artifacts / "allocation/lists"))

    error = run_expecting_usage_error(
        capsys,
        "rank",
        *flags,
        "--set",
        "rules.eligibility=ad.status = 'actve' AND user.country = 'de'",
    )
    assert "live ads meets rules.eligibility" in error
    assert len(pd.read_parquet(job.artifacts / "rankings/objective=profit")) == len(lists)


def test_lambdarank_is_evaluated_ranked_explained_and_allocated(job):
    metrics = read_json(job.artifacts / "metrics.json")["test"]["ranking"]["lambdarank"]
    assert metrics["top1_click_rate"] > 1.2 * metrics["random"]["top1_click_rate"]
    assert "LambdaMART" in (job.artifacts / "report.html").read_text()
    flags = ("--artifact-dir", job.artifacts, "--top-k", 5, "--objective", "lambdarank")
    run_cli_successfully("rank", *flags)
    lists = pd.read_parquet(job.artifacts / "rankings/objective=lambdarank")
    assert_rules_hold(job, lists)
    run_cli_successfully("recommend", *flags, "--user-id", "u1", "--explain")
    assert len(pd.read_csv(job.artifacts / "one_click_recommendations_u1_lambdarank_explained.csv"))
    run_cli_successfully("allocate", *flags)
    both = lists.merge(pd.read_parquet(job.artifacts / "allocation/lists"), on=["user_id", "ad_id"])
    assert len(both) > 100
    assert both.score_x.tolist() == pytest.approx(both.score_y)


def test_settings_without_rules_keep_the_stored_rules(job, capsys):
    settings = yaml.safe_load(job.flags[1].read_text())
    del settings["rules"]
    (conf := job.data.parent / "without_rules.yaml").write_text(yaml.safe_dump(settings))
    run_cli_successfully("--conf", conf, *job.flags[2:], "--objective", "ecpm")
    assert "finished stages are skipped" in capsys.readouterr().out
    assert_rules_hold(job, pd.read_parquet(job.artifacts / "rankings/objective=ecpm"))


def test_api_refuses_a_model_whose_features_are_not_declared(job, spark):
    events, ads = (
        spark.createDataFrame(job.log[:100].iloc[:, :4]),
        spark.createDataFrame(job.ads[["ad_id"]]),
    )
    logs = Logs(events, ads=ads, settings={"features": {"segments_and_captions": False}})
    with pytest.raises(UserError, match=r"features\.custom\.user_category_clicks_7d"):
        logs.rank(Trained.load(job.artifacts / "model"))


def test_backtest_scores_the_last_day_and_opens_the_report(job):
    run_cli_successfully(
        "backtest",
        *job.flags,
        "--days",
        1,
        "--objective",
        "ctr",
        "--set",
        "rules={}",
        "--set",
        "rank.exclude_stopped_ads=false",
    )
    result = read_json(job.artifacts / "backtest.json")
    assert [day["start"] for day in result["days"]] == ["2025-03-12T00:00:00+00:00"]
    clicks = job.log[(job.log.event_type == "click") & job.log.ad_id.isin(job.ads.ad_id)]
    is_past, start = clicks.event_time < "2025-03-12", pd.Timestamp("2025-03-12")
    live_ads = job.ads.ad_id[(job.ads.start_time <= start) & ~(job.ads.end_time <= start)]
    counts = clicks[is_past & clicks.ad_id.isin(live_ads)].groupby("ad_id").size()
    popular = counts.sort_values(ascending=False, kind="stable").index[:5]
    hits = clicks[~is_past].ad_id.isin(popular).groupby(clicks.user_id).any()
    assert result["users"] == len(hits)
    assert result["policies"]["popular"]["hit_rate"]["value"] == pytest.approx(hits.mean())
    displays = job.log[(job.log.event_type == "display") & (job.log.event_time >= start)]
    displays = displays[displays.event_time <= job.log.event_time.max() - pd.Timedelta(minutes=30)]
    displays = displays[displays.ad_id.isin(live_ads)].assign(
        score=lambda rows: rows.ad_id.map(counts).fillna(0)
    )
    displays = displays.merge(clicks[["request_id", "ad_id"]].assign(label=1), how="left").fillna(
        {"label": 0}
    )
    groups = (rows for _, rows in displays.groupby("request_id") if rows.label.nunique() == 2)
    expected_auc = np.mean([roc_auc_score(rows.label, rows.score) for rows in groups])
    assert result["policies"]["popular"]["group_auc"]["value"] == pytest.approx(
        expected_auc, abs=0.01
    )
    assert result["policies"]["model"]["group_auc"]["low"] > 0.5
    run_cli_successfully("report", "--artifact-dir", job.artifacts)
    assert "Hit rate of the top 5: " in (job.artifacts / "report.html").read_text()
