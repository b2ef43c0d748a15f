"""Reruns on an artifact directory that already has a published model."""

import shutil

import pandas as pd
import pytest
from chispa import assert_df_equality

from recsys_spark.artifacts.history import load_log
from recsys_spark.cli.main import main
from recsys_spark.features.samples import with_basis_features
from recsys_spark.spark.block_files import read_blocks
from tests.support.commands import read_json, run_cli_successfully, run_expecting_usage_error
from tests.support.processes import read_rankings

pytestmark = [pytest.mark.nightly, pytest.mark.usefixtures("spark")]


@pytest.fixture
def artifact_directory(baseline_run, tmp_path):
    return shutil.copytree(baseline_run.artifact_directory, tmp_path / "out")


@pytest.fixture
def rolled_data_directory(data_directory, tmp_path):
    """A copy of the log without its first days, so that segments and caption axes are refitted."""
    directory = shutil.copytree(data_directory, tmp_path / "rolled")
    log = pd.read_parquet(data_directory / "user_app_behavior.parquet")
    log[log.event_time >= "2025-03-05"].to_parquet(directory / "user_app_behavior.parquet")
    return directory


def run_and_list_steps(capsys, *arguments):
    capsys.readouterr()
    run_cli_successfully(*arguments, "--set", "mlflow.enabled=false")
    output = capsys.readouterr().out
    return [step for step in ("read and clean", "train and", "rank by") if step in output]


def test_setting_change_reruns_only_dependent_steps(data_directory, artifact_directory, capsys):
    arguments = ("--data-dir", data_directory, "--artifact-dir", artifact_directory)
    assert run_and_list_steps(capsys, *arguments) == []
    assert run_and_list_steps(capsys, *arguments, "--top-k", 3) == ["rank by"]
    assert run_and_list_steps(capsys, *arguments, "--set", "train.seed=1") == [
        "train and",
        "rank by",
    ]


def test_published_model_is_refitted_on_all_closed_labels(baseline_run):
    samples = pd.read_parquet(baseline_run.artifact_directory / "samples")
    refit, evaluated = (
        read_json(baseline_run.artifact_directory / directory / "model.json")["heads"]["ctr"]
        for directory in ("model", "model/evaluated")
    )
    assert refit["training_rows"] == samples.label_click.count()
    assert evaluated["training_rows"] == len(samples.query("split == 'train' and learn_ctr"))
    assert (refit["trees"], refit["norm"]) == (evaluated["trees"], evaluated["norm"])


def test_rank_uses_feature_basis_of_model_when_logs_are_new(
    data_directory, rolled_data_directory, artifact_directory, baseline_run, capsys
):
    model_json = (artifact_directory / "model/model.json").read_text()
    run_cli_successfully(
        "rank", "--artifact-dir", artifact_directory, "--data-dir", rolled_data_directory
    )
    new_log_rankings = read_rankings(artifact_directory)
    assert not new_log_rankings.equals(read_rankings(baseline_run.artifact_directory))
    run_cli_successfully(
        "samples",
        "--artifact-dir",
        other_directory := artifact_directory.with_name("other"),
        "--data-dir",
        rolled_data_directory,
    )
    assert (other_directory / "history/basis.json").read_text() != (
        artifact_directory / "model/basis.json"
    ).read_text()
    shutil.copytree(artifact_directory / "model", other_directory / "model")
    run_cli_successfully("rank", "--artifact-dir", other_directory)
    pd.testing.assert_frame_equal(read_rankings(other_directory), new_log_rankings)

    (rolled_data_directory / "ads.parquet").unlink()
    assert "needs the ads" in run_expecting_usage_error(
        capsys, "rank", "--artifact-dir", artifact_directory, "--data-dir", rolled_data_directory
    )
    run_cli_successfully("rank", "--artifact-dir", artifact_directory, "--data-dir", data_directory)
    pd.testing.assert_frame_equal(
        read_rankings(artifact_directory), read_rankings(baseline_run.artifact_directory)
    )
    assert (artifact_directory / "model/model.json").read_text() == model_json


def test_recomputed_basis_features_equal_those_in_samples(spark, artifact_directory):
    rows = read_blocks(spark, artifact_directory / "samples")
    names = [name for name in rows.empty.column_names if name.startswith(("segment_", "caption_"))]
    samples = with_basis_features(
        rows, load_log(spark, artifact_directory / "history"), "again_"
    ).to_dataframe()
    samples = samples.where("hour = 9")
    assert samples.count() > 100
    recomputed = samples.select(*(f"again_{name}" for name in names)).toDF(*names)
    assert_df_equality(recomputed, samples.select(*names), ignore_row_order=True)


def test_gate_rejects_worse_model_and_publishes_comparable_model(
    rolled_data_directory, artifact_directory, capsys
):
    published_trees = (artifact_directory / "model/ctr.txt").read_text()
    arguments = [
        "train",
        "--data-dir",
        str(rolled_data_directory),
        "--artifact-dir",
        str(artifact_directory),
    ]
    arguments += ["--set", "mlflow.enabled=false"]
    assert main([*arguments, "--set", "train={trees: 1, leaves: 2}"]) == 3
    assert "for the published model" in capsys.readouterr().err
    assert (artifact_directory / "model/ctr.txt").read_text() == published_trees
    assert read_json(artifact_directory / "set_aside/metrics.json")["gate"]["objections"]

    run_cli_successfully(*arguments)
    assert len(read_json(artifact_directory / "metrics.json")["gate"]["comparisons"]) == 4
    assert (artifact_directory / "model/ctr.txt").read_text() != published_trees
    assert not (artifact_directory / "set_aside").exists()

    (rolled_data_directory / "user_order.parquet").unlink()
    assert main(arguments) == 3
    assert "it has no order model" in capsys.readouterr().err
