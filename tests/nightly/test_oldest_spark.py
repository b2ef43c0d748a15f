"""The whole job on the oldest supported Spark and Java."""

import os
from pathlib import Path

import pandas as pd
import pytest

from tests.support.processes import build_job_command, read_rankings, run_process

pytestmark = pytest.mark.nightly


def test_rankings_are_unchanged_on_spark_4_1_and_java_17_without_ansi_mode(
    data_directory, baseline_run, tmp_path
):
    environment = {
        "PYTHONPATH": str(Path(__file__).parents[2] / ".spark41"),
        "JAVA_HOME": os.environ["JAVA_17_HOME"],
        "RECSYS_SPARK_CACHE": str(tmp_path / "cache"),
    }
    output = run_process(
        *build_job_command(data_directory, tmp_path),
        *("--verbose", "--set=spark.sql.ansi.enabled=false"),
        "--set=spark.eventLog.enabled=true",
        "--set=spark.eventLog.compress=false",
        f"--set=spark.eventLog.dir={tmp_path}",
        **environment,
    )
    [event_log] = tmp_path.glob("eventlog*/events_*")
    assert '"Spark Version":"4.1.' in event_log.read_text()
    assert '"Java Version":"17.' in event_log.read_text()
    assert "Warning" not in output
    assert not (tmp_path / "cache").exists(), "the default job downloads nothing"
    pd.testing.assert_frame_equal(
        read_rankings(tmp_path), read_rankings(baseline_run.artifact_directory)
    )
