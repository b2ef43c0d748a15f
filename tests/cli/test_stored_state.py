"""Tests that commands use the artifacts of earlier commands consistently."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from tests.support.commands import read_json, run_cli_successfully, run_expecting_usage_error
from tests.support.processes import find_free_ports, read_rankings, run_process
from tests.support.tables import make_displays, write_tables

pytestmark = [pytest.mark.nightly, pytest.mark.usefixtures("spark")]

SETTING_FLAGS = (
    *("--set", "features.segments_and_captions=false", "--set", "gate.enabled=false"),
    *("--set", "train={trees: 10, min_leaf_rows: 5, l2: 0, early_stopping_rounds: 0}"),
    *("--set", "scores.multi={ctr: 3, order: 1, dwell: 1}"),
)


@pytest.fixture(scope="module")
def trained_dir(spark, tmp_path_factory):
    """Run the pipeline on a log in which clicks, orders and dwell depend on the ad.

    The dependence of dwell is reversed after the training period.
    """
    directory, rng = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    log = make_displays(3000)
    ad_index = log.ad_id.str[1].astype(int)
    log["click"] = rng.random(3000) < 0.1 + 0.1 * ad_index
    log["order"] = rng.random(3000) < 0.5 - 0.1 * ad_index
    log["dwell"] = 10 + 10 * np.where(log.index < 2100, ad_index, 4 - ad_index)
    (directory / "data").mkdir()
    ads = {"ad_id": [f"a{index}" for index in range(5)], "main_color": [*"vwxyz"]}
    write_tables(directory / "data", user_app_behavior=log, ads=ads)
    run_cli_successfully(
        "--data-dir", directory / "data", "--artifact-dir", directory / "artifacts", *SETTING_FLAGS
    )
    return directory


@pytest.fixture
def artifacts(trained_dir, tmp_path, monkeypatch):
    """Copy `trained_dir`, and make the copy's artifacts the default --artifact-dir."""
    monkeypatch.chdir(shutil.copytree(trained_dir, tmp_path / "copy"))
    return tmp_path / "copy/artifacts"


def get_file_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def test_dwell_model_predicts_mean_with_zero_weight_when_worse_than_constant(artifacts):
    lists, model = read_rankings(artifacts), read_json(artifacts / "model/model.json")
    assert set(lists.pred_dwell_sec) == {model["heads"]["dwell"]["training_mean"]}
    assert "dwell trees are no better" in read_json(artifacts / "metrics.json")["notes"][-1]

    def normalize_prediction(name):
        norm = model["heads"][name]["norm"]
        return (lists[f"p_{name}"] - norm["low"]) / (norm["high"] - norm["low"])

    np.testing.assert_allclose(
        lists.score, 3.75 * normalize_prediction("ctr") + 1.25 * normalize_prediction("order")
    )


def test_rank_and_recommend_keep_the_trained_score_weights(artifacts):
    expected = read_rankings(artifacts)
    run_cli_successfully("rank")
    pd.testing.assert_frame_equal(read_rankings(artifacts), expected)
    run_cli_successfully("recommend", "--user-id", "u0")
    recommendations = pd.read_csv(artifacts / "one_click_recommendations_u0_multi.csv")
    np.testing.assert_allclose(recommendations.score, expected.query("user_id == 'u0'").score)


def test_other_objectives_are_reranked_when_logs_change(artifacts):
    run_cli_successfully(
        "rank", "--objective", "ctr", "--top-k", 2, "--set", "rank.exploration.share=0.01"
    )
    ads = pd.read_csv("data/ads.csv")
    ads.assign(end_time=[None] * 4 + ["2025-03-11"]).to_csv("data/ads.csv", index=False)
    run_cli_successfully("rank", "--data-dir", "data")
    lists = pd.read_parquet(artifacts / "rankings/objective=ctr")
    assert len(lists) == 100
    assert "a4" not in set(lists.ad_id)
    assert "propensity" in lists


def test_other_objectives_are_reranked_when_timestamp_is_later(artifacts):
    run_cli_successfully("rank", "--objective", "ctr", "--timestamp", "2025-03-20")
    metadata = read_json(artifacts / "rankings/objective=multi/_ranking.json")
    assert metadata["timestamp"] == "2025-03-20T00:00:00+00:00"


@pytest.mark.parametrize(
    "flags", [("--timestamp", "2025-03-12"), ("--data-dir", "data", "--as-of", "2025-03-12")]
)
def test_past_time_is_ranked_by_the_evaluated_model_into_backfills(artifacts, flags):
    expected_mtimes = [
        get_file_mtimes(artifacts / name) for name in ("rankings", "history", "snapshot")
    ]
    run_cli_successfully("rank", *flags)
    [metadata] = artifacts.glob("backfills/timestamp=2025031[12]T*/objective=multi/_ranking.json")
    assert read_json(metadata)["model"] == read_json(artifacts / "model/evaluated/model.json")["id"]
    assert len(pd.read_parquet(metadata.parent)) == 250
    assert [
        get_file_mtimes(artifacts / name) for name in ("rankings", "history", "snapshot")
    ] == expected_mtimes


@pytest.mark.parametrize("command", [["rank"], ["recommend", "--user-id", "u0"], ["allocate"]])
def test_time_before_the_test_period_is_rejected(artifacts, capsys, command):
    assert "--as-of" in run_expecting_usage_error(capsys, *command, "--timestamp", "2025-03-08")


def test_recommend_reads_a_read_only_directory(artifacts):
    run_process("chmod", "-R", "a-w", artifacts)
    expected_mtimes = get_file_mtimes(artifacts)
    # With CAP_DAC_OVERRIDE, root would bypass the file permissions.
    setpriv_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    output = run_process(
        *setpriv_prefix, sys.executable, "-m", "recsys_spark", "recommend", "--user-id=u0"
    )
    run_process("chmod", "-R", "u+w", artifacts)
    assert "Top 5 for user u0" in output
    assert get_file_mtimes(artifacts) == expected_mtimes


def test_mlflow_store_is_relocated_when_directory_is_copied(trained_dir, artifacts):
    expected_mtimes = get_file_mtimes(trained_dir / "artifacts")
    run_cli_successfully("train", *SETTING_FLAGS)
    assert get_file_mtimes(trained_dir / "artifacts") == expected_mtimes
    assert len(list(artifacts.glob("mlflow/**/MLmodel"))) == 2
    with closing(sqlite3.connect(artifacts / "mlflow/mlflow.db")) as database:
        locations = database.execute("SELECT artifact_location FROM logged_models").fetchall()
    assert [location.startswith(artifacts.as_uri()) for (location,) in locations] == [True, True]


def test_logged_model_has_a_signature_that_samples_satisfy(artifacts):
    import mlflow

    model_id = read_json(artifacts / "mlflow_run.json")["model_id"]
    model = mlflow.pyfunc.load_model(
        str(artifacts / f"mlflow/artifacts/models/{model_id}/artifacts")
    )
    assert "main_color" in model.metadata.get_input_schema().input_names()
    samples = pd.read_parquet(artifacts / "samples")[::2]
    predictions = model.predict(samples)
    assert list(predictions) == model.metadata.get_output_schema().input_names()
    assert predictions.index.equals(samples.index)


def test_mlflow_store_is_reinitialized_when_setup_was_interrupted(artifacts):
    shutil.rmtree(artifacts / "mlflow")
    (artifacts / "mlflow_run.json").unlink()
    (artifacts / "mlflow").mkdir()
    with closing(sqlite3.connect(artifacts / "mlflow/mlflow.db")) as database:
        database.execute("CREATE TABLE experiments (experiment_id)")
    run_cli_successfully("train", *SETTING_FLAGS)
    assert (artifacts / "mlflow_run.json").exists()


def test_rankings_are_published_when_tracking_server_is_unreachable(artifacts, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{find_free_ports(1)[0]}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    run_cli_successfully(*SETTING_FLAGS, "--top-k", 2)
    assert "Connection refused" in capsys.readouterr().out
    assert len(read_rankings(artifacts)) == 100
    assert not (artifacts / "mlflow_run.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rnak"], "Did you mean 'rank'?"),
        (["--top-k", "0"], "not a whole number from 1"),
        (["--objective", "profit"], "no objective 'profit'"),
        (["rank", "--objective", "../ctr"], "no objective '../ctr'"),
        (["--set", "objectives.ecpm=bid * p_crt"], "Did you mean 'p_ctr'?"),
        (["rank", "--set", "rules.eligibility=ad.status = 'on'"], "rank --data-dir"),
        (["--conf", "missing.yaml"], "Cannot read the conf file"),
        (["rank", "--artifact-dir", "nowhere"], "contains no model"),
        (["rank", "--timestamp", "noon"], "not an ISO time"),
        (["rank", "--set", "rank.context.x=1"], "no context column"),
    ],
)
def test_usage_error_exits_with_code_2_without_traceback(artifacts, capsys, arguments, message):
    [line] = run_expecting_usage_error(capsys, *arguments).splitlines()
    assert message in line
