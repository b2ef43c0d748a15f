"""An artifact directory that the release wrote gives the same results with the current code."""

import sys

import pandas as pd
import pytest

from recsys_spark.api import Logs, Trained
from recsys_spark.artifacts.history import load_log
from recsys_spark.artifacts.model_files import load_model, load_svm
from recsys_spark.definitions.targets import DEFAULT_TARGETS
from recsys_spark.features.values import list_features
from tests.support.commands import run_cli_successfully, run_expecting_usage_error
from tests.support.processes import run_process

pytestmark = pytest.mark.usefixtures("spark")


def assert_same_lists(actual, expected):
    """Each argument is a Parquet directory or a pandas DataFrame."""
    actual, expected = (
        (rows if isinstance(rows, pd.DataFrame) else pd.read_parquet(rows)).sort_values(
            ["user_id", "rank"], ignore_index=True
        )
        for rows in (actual, expected)
    )
    assert len(expected) >= 5
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-9, check_dtype=False)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("stored_snapshot", []),
        ("later_timestamp", ["--timestamp", "2025-03-11 18:00"]),
        ("fresh_logs", ["--data-dir", "fresh_data"]),
        ("exploration", ["--set", "rank.exploration.share=0.3"]),
        ("svm", ["--set", "rank.click_model=svm"]),
    ],
)
def test_rank_gives_the_released_lists(release, monkeypatch, name, flags):
    monkeypatch.chdir(release)
    run_cli_successfully("rank", "--top-k", 5, *flags)
    assert_same_lists(release / "artifacts/rankings/objective=multi", release / "expected" / name)


def test_released_model_gets_the_default_definitions_of_its_features(spark, release):
    model = load_model(release / "artifacts/model")
    defaults = list_features(load_log(spark, release / "artifacts/history"))
    names = {feature.name for feature in model.features}
    assert model.features == [feature for feature in defaults if feature.name in names]
    assert model.spec.targets == DEFAULT_TARGETS
    assert all(
        feature.source != "external" for feature in load_svm(release / "artifacts/svm").features
    )


@pytest.mark.extras
def test_transformer_model_keeps_the_tokenization_it_was_trained_with(release, monkeypatch):
    monkeypatch.chdir(release)
    artifacts = release / "transformer_artifacts"
    released_ads = pd.read_parquet(artifacts / "history/ads").filter(like="caption_")
    run_cli_successfully(
        "rank", "--top-k", 5, "--artifact-dir", artifacts, "--data-dir", "fresh_data"
    )
    actual_ads = pd.read_parquet(artifacts / "history/ads").filter(like="caption_")
    pd.testing.assert_frame_equal(actual_ads, released_ads, atol=1e-4)
    assert_same_lists(artifacts / "rankings/objective=multi", release / "expected/transformer")


@pytest.mark.parametrize(
    ("name", "flags"),
    [("stored_snapshot", []), ("later_timestamp", ["--timestamp", "2025-03-11 18:00"])],
)
def test_recommend_gives_the_released_list(release, monkeypatch, name, flags):
    monkeypatch.chdir(release)
    run_cli_successfully("recommend", "--user-id", "u1", "--top-k", 5, *flags)
    actual = pd.read_csv("artifacts/one_click_recommendations_u1_multi.csv")
    expected = pd.read_parquet(f"expected/{name}").query("user_id == 'u1'")
    assert_same_lists(actual[expected.columns], expected)


def test_released_model_is_rejected_for_a_log_that_ends_in_its_training(
    release, monkeypatch, capsys
):
    monkeypatch.chdir(release)
    assert "has learned from" in run_expecting_usage_error(
        capsys, "rank", "--data-dir=data", "--as-of=2025-03-07"
    )


def test_api_loads_the_released_model(spark, release):
    events, orders, ads, products = (
        spark.read.parquet(str(release / f"fresh_data/{name}.parquet"))
        for name in ("user_app_behavior", "user_order", "ads", "product")
    )
    logs = Logs(events, orders=orders, ads=ads, products=products, quiet=True)
    lists = logs.rank(Trained.load(release / "artifacts/model"), top_k=5)
    assert_same_lists(lists.toArrow().to_pandas(), release / "expected/fresh_logs")


def test_report_shows_every_released_section(release):
    def read_headings():
        lines = (release / "artifacts/report.html").read_text().splitlines()
        return [line for line in lines if "<h2" in line]

    expected = read_headings()
    (release / "artifacts/report.html").unlink()
    run_cli_successfully("report", "--artifact-dir", release / "artifacts")
    assert len(expected) > 5
    assert read_headings()[3:] == expected  # after the three answers of the decision


@pytest.mark.parametrize("first_import", ["sys", "recsys_spark"], ids=["logged code", "new code"])
def test_logged_mlflow_model_gives_the_released_predictions(release, first_import):
    """MLflow uses the code logged with a model, unless the process has imported the package."""
    [model_file] = (release / "artifacts/mlflow").rglob("MLmodel")
    script = f"""
import {first_import}, mlflow, pandas
model = mlflow.pyfunc.load_model({str(model_file.parent)!r})
predictions = model.predict(pandas.read_parquet({str(release / "artifacts/samples")!r}))
predictions.to_parquet({str(release / "actual.parquet")!r})
"""
    run_process(sys.executable, "-c", script, MLFLOW_DISABLE_TELEMETRY="true")
    pd.testing.assert_frame_equal(
        pd.read_parquet(release / "actual.parquet"),
        pd.read_parquet(release / "expected/mlflow.parquet"),
    )
