"""The commands and the Python API against a Spark Connect server in another process."""

import json
import shutil
import sys

import pandas as pd
import pytest

from tests.support.commands import read_json, run_cli_process
from tests.support.connect import CLIENT_SCRIPT, run_client, run_remote_commands
from tests.support.processes import find_free_ports, read_rankings, read_samples, run_process

pytestmark = pytest.mark.nightly

API_SCRIPT = """
import sys
import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from recsys_spark.api import Logs, Trained

url, data, model, output = sys.argv[1:]
spark = SparkSession.builder.remote(url).create()
names = {"events": "user_app_behavior", "orders": "user_order", "ads": "ads", "products": "product"}
tables = {key: spark.read.parquet(f"{data}/{name}.parquet") for key, name in names.items()}
logs = Logs(**tables, settings={"train": {"trees": 5, "refit": False}})
assert logs.train().predictions.count() > 0
trained = Trained.load(model)
assert logs.predict(trained).count() == logs.samples.count()
pq.write_table(logs.rank(trained).toArrow(), output)
"""


def test_samples_and_rankings_equal_those_of_a_classic_session(connect_run, baseline_run):
    for read in (read_samples, read_rankings):
        pd.testing.assert_frame_equal(
            read(connect_run.after_job), read(baseline_run.artifact_directory), check_exact=True
        )


def test_api_gives_the_lists_of_the_commands(connect_url, data_directory, baseline_run, tmp_path):
    model_directory = baseline_run.artifact_directory / "model"
    run_client(API_SCRIPT, connect_url, data_directory, model_directory, tmp_path / "lists.parquet")
    actual = pd.read_parquet(tmp_path / "lists.parquet")
    pd.testing.assert_frame_equal(
        actual.sort_values(["user_id", "rank"], ignore_index=True),
        read_rankings(baseline_run.artifact_directory),
    )


def test_commands_that_read_single_files(connect_url, connect_run, data_directory, tmp_path):
    artifacts = shutil.copytree(connect_run.after_job, tmp_path / "artifacts")
    flags = ("--data-dir", data_directory, "--artifact-dir", artifacts)
    (tmp_path / "users.csv").write_text("user_id;x;y\na;0;1\nb;5;5\nc;5;6\n")
    (tmp_path / "captions.txt").write_text("Free delivery\nFresh coffee\n")
    (tmp_path / "lists.csv").write_text('profile_id,predicted_list\nu1,"[7, 8]"\n')
    run_remote_commands(
        connect_url,
        ("preference", *flags, "--out", tmp_path / "p.csv", "--set", "preference.neural=false"),
        ("rank", *flags[2:], "--set", "rank.two_stage=true"),
        ("recommend", *flags[2:], "--user-id", "u1", "--timestamp", "2025-04-01"),
        ("segments", *flags[2:], "--users", tmp_path / "users.csv", "--k", 2),
        ("captions", *flags[2:], "--captions", tmp_path / "captions.txt"),
        ("blend", tmp_path / "lists.csv", "--out", tmp_path / "blended.csv"),
    )
    assert pd.read_csv(tmp_path / "p.csv").p.between(0, 1).all()
    assert read_json(artifacts / "rankings/objective=multi/_ranking.json")["two_stage"]
    assert len(pd.read_csv(artifacts / "one_click_recommendations_u1_multi.csv")) > 0
    segments = pd.read_parquet(artifacts / "segments/users").set_index("user_id").segment
    assert segments["a"] != segments["b"] == segments["c"]
    assert len(pd.read_parquet(artifacts / "captions")) == 2
    assert pd.read_csv(tmp_path / "blended.csv").predicted_list.tolist() == ["[7, 8]"]


def test_api_mode_setting_starts_a_local_server(data_directory, baseline_run, tmp_path):
    script = f"""{CLIENT_SCRIPT}
from pyspark.sql import SparkSession
assert "connect" in type(SparkSession.active()).__module__
"""
    command = ["profile", "--set=spark.api.mode=connect", f"--data-dir={data_directory}"]
    output = run_process(
        sys.executable, "-c", script, json.dumps([[*command, f"--artifact-dir={tmp_path}"]])
    )
    assert "Warning" not in output
    expected = read_json(baseline_run.artifact_directory / "profile.json")
    assert read_json(tmp_path / "profile.json") == expected


def test_unreachable_server_is_reported_at_once(tmp_path):
    url = f"sc://127.0.0.1:{find_free_ports(1)[0]}/;token=hunter2"
    result = run_cli_process("profile", "--remote", url, "--artifact-dir", tmp_path)
    assert result.returncode == 2
    assert "Cannot connect to a Spark Connect server" in result.stderr
    assert "hunter2" not in result.stderr + result.stdout
