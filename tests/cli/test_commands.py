"""End-to-end tests of the commands on one simulated log."""

import os
import subprocess
import sys
from functools import reduce
from operator import getitem

import pandas as pd
import pytest

from recsys_spark.cli.main import main
from tests.support.commands import (
    read_json,
    run_cli_process,
    run_cli_successfully,
    run_expecting_usage_error,
)

pytestmark = pytest.mark.nightly

OWN_PRODUCT_FLAGS = ("--set", "labels.own_product_orders=true")
NO_REFIT_FLAGS = ("--set", "train.refit=false")  # makes rankings comparable to test_predictions
AD_COUNT = 40


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    run_cli_successfully(
        "simulate",
        "--out",
        directory,
        "--users",
        1500,
        "--ads",
        AD_COUNT,
        "--displays",
        150_000,
        "--format",
        "csv",
    )
    return directory


@pytest.fixture(scope="module")
def pipeline_run(data_dir, tmp_path_factory):
    artifact_dir = tmp_path_factory.mktemp("artifacts [1]")
    flags = (
        "--data-dir",
        data_dir,
        "--artifact-dir",
        artifact_dir,
        "--top-k",
        AD_COUNT,
        *OWN_PRODUCT_FLAGS,
        *NO_REFIT_FLAGS,
    )
    result = run_cli_process(*flags, TZ="Asia/Tokyo")
    assert result.returncode == 0, result.stderr
    return artifact_dir, result


@pytest.fixture
def artifact_dir(pipeline_run):
    return pipeline_run[0]


def read_ranking(artifact_dir, objective):
    return pd.read_parquet(artifact_dir / f"rankings/objective={objective}").sort_values(
        ["user_id", "rank"]
    )


def test_stdout_has_progress_and_results_but_no_library_logs(pipeline_run):
    artifact_dir, result = pipeline_run
    assert result.stderr == ""
    for text in (
        "labels and features",
        "roc_auc",
        "by multi, at 2025-03-1",
        "report.html",
        str(artifact_dir),
    ):
        assert text in result.stdout
    assert not any(
        log_marker in result.stdout for log_marker in ("WARN", "INFO", "[LightGBM]", "[Stage")
    )


def test_rankings_list_all_live_ads_per_user_sorted_by_score(data_dir, artifact_dir):
    lists = read_ranking(artifact_dir, "multi")
    assert list(lists) == [
        "user_id",
        "rank",
        "ad_id",
        "score",
        "p_ctr",
        "p_order",
        "pred_dwell_sec",
    ]
    assert set(lists.user_id) == set(pd.read_csv(data_dir / "user_app_behavior.csv").user_id)
    assert set(lists.groupby("user_id").size()) == {
        read_json(data_dir / "truth/summary.json")["grid_ads"]
    }
    resorted = lists.sort_values(["user_id", "score", "ad_id"], ascending=[True, False, True])
    assert resorted.index.equals(lists.index)


def test_models_beat_random_and_match_simulated_click_rate(data_dir, artifact_dir):
    actual = read_json(artifact_dir / "metrics.json")["test"]["ranking"]
    for objective, metric_name in (("ctr", "top1_click_rate"), ("order", "top1_order_rate_24h")):
        assert actual[objective][metric_name] > 1.1 * actual[objective]["random"][metric_name]
    truth = read_json(data_dir / "truth/summary.json")["grid_mean_p_click"]
    assert read_ranking(artifact_dir, "multi").p_ctr.mean() == pytest.approx(truth, rel=0.15)


def test_evaluation_parquet_matches_metrics_json(artifact_dir):
    metrics, rows = (
        read_json(artifact_dir / "metrics.json"),
        pd.read_parquet(artifact_dir / "evaluation").dropna(subset="value"),
    )
    assert len(rows) > 100
    for row in rows.itertuples():
        assert reduce(getitem, row.metric.split("."), metrics[row.split]) == row.value


def test_mlflow_run_has_params_metrics_and_loadable_model(artifact_dir):
    script = """
import sys, mlflow, pandas
out = sys.argv[1]
mlflow.set_tracking_uri(f"sqlite:///{out}/mlflow/mlflow.db")
[run] = mlflow.search_runs(experiment_names=["recsys-spark"], output_format="list")
model = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
rows = pandas.read_parquet(f"{out}/samples").query("split == 'test'")
print(run.data.params["train.trees"], run.data.metrics["test.ctr.roc_auc"])
print(model.predict(rows).p_ctr.mean())
"""
    environment = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    stdout = subprocess.check_output([sys.executable, "-c", script, artifact_dir], env=environment)
    auc = read_json(artifact_dir / "metrics.json")["test"]["ctr"]["roc_auc"]
    mean = pd.read_parquet(artifact_dir / "test_predictions").p_ctr.mean()
    assert list(map(float, stdout.split())) == pytest.approx([300, auc, mean])


def test_recommend_needs_no_java_when_snapshot_is_up_to_date(artifact_dir):
    def run_recommend(user):
        return run_cli_process(
            "recommend",
            "--artifact-dir",
            artifact_dir,
            "--user-id",
            user,
            "--top-k",
            AD_COUNT,
            JAVA_HOME="/none",
        )

    known, unknown = run_recommend("u7"), run_recommend("../nobody")
    assert "is unknown" in unknown.stdout
    assert known.returncode == 0
    assert "is unknown" not in known.stdout
    assert len(pd.read_csv(artifact_dir / "one_click_recommendations_..%2Fnobody_multi.csv")) > 20
    actual = pd.read_csv(artifact_dir / "one_click_recommendations_u7_multi.csv")
    ranked = read_ranking(artifact_dir, "multi").query("user_id == 'u7'").reset_index(drop=True)
    pd.testing.assert_frame_equal(actual[list(ranked)], ranked, check_dtype=False, check_exact=True)


def test_explain_needs_no_java(artifact_dir):
    flags = ("--artifact-dir", artifact_dir, "--user-id", "u7", "--top-k", 3, "--explain")
    assert "average ad" in run_cli_process("recommend", *flags, JAVA_HOME="/none").stdout
    recommendations = pd.read_csv(
        artifact_dir / "one_click_recommendations_u7_multi.csv"
    ).set_index("ad_id")
    contributions = pd.read_csv(artifact_dir / "one_click_recommendations_u7_multi_explained.csv")
    assert (recommendations.score - contributions.groupby("ad_id").contribution.sum()).std() < 1e-8


def test_scores_match_test_predictions_when_timestamp_is_past(spark, artifact_dir):
    samples = pd.read_parquet(artifact_dir / "samples").query("split == 'test' and position == 1")
    display = samples.query("session_event_index > 4 and pair_prior_displays > 0").iloc[0]
    keys = ["user_id", "ad_id", "request_id"]
    expected = (
        pd.read_parquet(artifact_dir / "test_predictions").set_index(keys).loc[tuple(display[keys])]
    )
    flags = (
        "--artifact-dir",
        artifact_dir,
        "--timestamp",
        display.event_time,
        "--objective",
        "order",
        "--top-k",
        AD_COUNT,
    )
    run_cli_successfully("recommend", *flags, "--user-id", display.user_id)
    run_cli_successfully("rank", *flags)

    recommendations = pd.read_csv(
        artifact_dir / f"one_click_recommendations_{display.user_id}_order.csv"
    )
    [backfill] = artifact_dir.glob("backfills/timestamp=*/objective=order")
    for lists in (recommendations, pd.read_parquet(backfill)):
        actual = lists.set_index(["user_id", "ad_id"]).loc[display.user_id, display.ad_id]
        assert actual.score == pytest.approx(expected.score_order, abs=1e-12)
        assert actual.pred_dwell_sec == pytest.approx(expected.pred_dwell_sec, abs=1e-9)


def test_two_stage_ranking_has_high_recall_and_exact_scores(spark, data_dir, artifact_dir):
    retrieval_flags = ("--set", "retrieval.models=[popular]", "--top-k", 3)
    run_cli_successfully(
        "retrieve", "--data-dir", data_dir, "--artifact-dir", artifact_dir, *retrieval_flags
    )
    flags = ("--artifact-dir", artifact_dir, "--objective", "ctr", "--top-k", 3)
    run_cli_successfully(
        "rank", *flags, "--set", "rank={two_stage: true, candidates: {per_user: 15}}"
    )

    actual = read_ranking(artifact_dir, "ctr")
    all_scores = read_ranking(artifact_dir, "multi").sort_values(
        ["p_ctr", "ad_id"], ascending=[False, True]
    )
    assert len(actual.merge(all_scores, on=["user_id", "ad_id", "p_ctr", "p_order"])) == len(actual)
    exact = all_scores.groupby("user_id").head(3)
    assert len(actual) == len(exact)
    recall = len(actual.merge(exact, on=["user_id", "ad_id"])) / len(exact)
    audit = read_json(artifact_dir / "rankings/objective=ctr/_ranking.json")["two_stage"]
    assert audit["uses_retrieval"]
    assert recall > 0.8
    assert audit["exact_ads_kept"] == pytest.approx(recall, abs=0.06)
    mean_p_ctr = all_scores.p_ctr.mean()
    gain = (actual.p_ctr.mean() - mean_p_ctr) / (exact.p_ctr.mean() - mean_p_ctr)
    assert audit["score_gain_kept"] == pytest.approx(gain, abs=0.03)


def test_preference_trains_on_log_by_default(spark, data_dir, artifact_dir, tmp_path, capsys):
    flags = (
        "--data-dir",
        data_dir,
        "--artifact-dir",
        artifact_dir,
        "--out",
        tmp_path / "p.csv",
        *OWN_PRODUCT_FLAGS,
    )
    run_cli_successfully("preference", *flags, "--set", "preference={folds: 2, neural: false}")
    assert "labels and features" not in capsys.readouterr().out
    actual = pd.read_csv(tmp_path / "p.csv")
    assert len(actual) == AD_COUNT * len(pd.read_parquet(artifact_dir / "segments/centroids"))
    assert 0 < actual.p.min() < actual.p.max() < 1
    true_rates = (
        pd.read_parquet(data_dir / "truth/displays.parquet").groupby("ad_id").p_click.mean()
    )
    assert actual.groupby("j").p.mean().corr(true_rates) > 0.3


def test_click_column_log_trains_and_rebuilds_samples_only_when_outdated(
    spark, data_dir, tmp_path, capsys
):
    truth = pd.read_parquet(data_dir / "truth/displays.parquet")[:3000]
    log = truth[["user_id", "ad_id"]].assign(
        event_time=1_700_000_000 + 100 * truth.index,
        clicked=truth.p_click > 0.1,
        tab=truth.position,
    )
    artifact_dir = tmp_path / "out"
    flags = (
        "--data-dir",
        tmp_path,
        "--artifact-dir",
        artifact_dir,
        "--set",
        "mlflow.enabled=false",
    )
    flags += (
        "--set",
        "tables.user_app_behavior.categorical=[tab]",
        "--set",
        "train.backend=barrier",
    )

    def train_and_detect_rebuild():
        run_cli_successfully("train", *flags)
        return "labels and features" in capsys.readouterr().out

    log[:2000].to_csv(tmp_path / "user_app_behavior.csv")
    run_cli_successfully("samples", *flags)
    capsys.readouterr()
    assert not train_and_detect_rebuild()
    log.to_csv(tmp_path / "user_app_behavior.csv")
    assert train_and_detect_rebuild()

    assert list(read_json(artifact_dir / "metrics.json")["unavailable_objectives"]) == ["order"]
    assert main(["rank", "--artifact-dir", str(artifact_dir), "--objective", "order"]) == 2
    run_cli_successfully(
        "rank", "--artifact-dir", artifact_dir, "--top-k", 3, "--set", "rank.context.tab=2"
    )
    lists = read_ranking(artifact_dir, "multi")
    assert len(lists) == 3 * log.user_id.nunique()
    assert lists.p_order.isna().all()
    assert set(pd.read_parquet(artifact_dir / "snapshot/users").context_tab) == {"2"}


def test_policy_eval_evaluates_trained_model_on_test_period(spark, data_dir, artifact_dir, capsys):
    flags = (
        "policy-eval",
        "--data-dir",
        data_dir,
        "--artifact-dir",
        artifact_dir,
        "--objective",
        "ctr",
    )
    assert "trained on other files or settings" in run_expecting_usage_error(capsys, *flags)
    run_cli_successfully(*flags, *OWN_PRODUCT_FLAGS)
    actual, test_metrics = (
        read_json(artifact_dir / "policy_eval.json"),
        read_json(artifact_dir / "metrics.json")["test"],
    )
    assert actual["rows"] == test_metrics["ctr"]["rows"]
    assert actual["logged"]["value"] == pytest.approx(test_metrics["ctr"]["positive_rate"])
    assert actual["mean_weight"] == pytest.approx(1, abs=0.2)
    assert actual["gain_over_logged"]["value"] > 0
