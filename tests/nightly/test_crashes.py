import time

import pandas as pd
import pytest

from tests.support.commands import read_json, run_cli_successfully
from tests.support.processes import (
    build_job_command,
    kill_process_tree,
    read_rankings,
    read_until,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.nightly

# The step after which the job is killed, and the steps that the next attempt must not repeat.
KILL_POINTS = (
    ("segments", ("profile",)),
    ("labels and features", ("read and clean",)),
    ("train and calibrate", ("read and clean",)),
    ("features at the timestamp", ("train and calibrate", "features at the timestamp")),
)


def test_local_mode_listens_on_loopback_only(baseline_run):
    assert baseline_run.addresses
    assert all(address.is_loopback for address in baseline_run.addresses)


def test_outputs_stay_consistent_and_job_resumes_when_driver_is_killed(
    spark, data_directory, baseline_run, tmp_path, capsys
):
    command = build_job_command(data_directory, tmp_path)
    flags = ("--data-dir", data_directory, "--artifact-dir", tmp_path)
    run_cli_successfully(*flags, "--as-of", "2025-03-14")
    previous_rankings, completed_steps = read_rankings(tmp_path), ()
    for step, completed_at_kill in KILL_POINTS:
        process = start_process(*command)
        output = read_until(process, step)
        if step == "labels and features":  # the step's line precedes the commit of its outputs
            wait_until((tmp_path / "next_history").exists)
        # The work after the last kill point is too short for a delay.
        if step != KILL_POINTS[-1][0]:
            time.sleep(0.4)
        kill_process_tree(process.pid)
        assert process.wait() != 0
        assert not any(f"\n{name} " in output for name in completed_steps), output
        completed_steps = completed_at_kill

        pd.testing.assert_frame_equal(read_rankings(tmp_path), previous_rankings)
        next_history = tmp_path / "next_history"
        log_metadata = read_json(
            (next_history if next_history.exists() else tmp_path / "history") / "log.json"
        )
        assert len(pd.read_parquet(tmp_path / "samples")) == log_metadata["displays"]
        test_row_count = pd.read_parquet(tmp_path / "test_predictions").label_click.count()
        assert read_json(tmp_path / "metrics.json")["test"]["ctr"]["rows"] == test_row_count
        # The new samples are published, but the model is still the previous one.
        if step == "labels and features":
            run_cli_successfully("recommend", "--artifact-dir", tmp_path, "--user-id", "u1")
            actual = pd.read_csv(tmp_path / "one_click_recommendations_u1_multi.csv")
            assert list(actual.ad_id) == list(previous_rankings.query("user_id == 'u1'").ad_id)

    capsys.readouterr()
    run_cli_successfully(*flags)
    output = capsys.readouterr().out
    assert "rank by multi" in output
    assert not any(name in output for name in completed_steps)
    pd.testing.assert_frame_equal(
        read_rankings(tmp_path), read_rankings(baseline_run.artifact_directory)
    )
    assert not list(tmp_path.glob(".recsys-spark/staging/*"))
