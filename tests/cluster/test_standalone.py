"""Compares the job under spark-submit, on a master and two workers, with local mode."""

import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyspark
import pytest

from tests.support.clusters import FLAGS, ROOT, start_standalone_cluster
from tests.support.commands import read_json, run_cli_successfully
from tests.support.processes import (
    get_process_tree,
    kill_process_tree,
    read_rankings,
    read_samples,
    read_until,
    run_process,
    start_process,
    wait_until,
)

pytestmark = pytest.mark.cluster

# The steps that precede the features, the training and the ranking.
KILL_POINTS = ("write segments, captions", "labels and features", "features at the timestamp")


def run_and_kill_worker(cluster, command, step, find_busy_worker):
    """After `step`, kill the worker that `find_busy_worker` returns. Return the job's exit code."""
    process = start_process(*command)
    try:
        read_until(process, step)
        kill_process_tree(cluster.get_worker_pid(wait_until(find_busy_worker)))
        output, _ = process.communicate(timeout=300)
    finally:
        kill_process_tree(process.pid)
    assert not process.returncode or "\nerror: " in f"\n{output}", output
    return process.returncode


def find_worker_running_task(cluster):
    for worker in (1, 2):
        log = cluster.read_executor_log(worker)
        if log.count("Running task") > log.count("Finished task"):
            return worker


def find_training_worker(cluster):
    """Return worker 2, five seconds after both workers have loaded LightGBM, or else None."""

    def has_loaded_lightgbm(process):
        with suppress(OSError):  # The process may have just exited.
            return "lib_lightgbm" in Path(f"/proc/{process.pid}/maps").read_text()

    if all(
        any(map(has_loaded_lightgbm, get_process_tree(cluster.get_worker_pid(worker))))
        for worker in (1, 2)
    ):
        time.sleep(5)
        return 2


def test_dist_matches_local_mode_when_python_has_no_packages(cluster, local_artifacts, tmp_path):
    dist_directory = tmp_path / "dist"
    artifact_directory = tmp_path / "out"
    empty_venv = tmp_path / "bare"
    run_process(ROOT / "scripts/build_dist.sh", dist_directory)
    run_process(sys.executable, "-m", "venv", "--without-pip", empty_venv)
    run_process(
        *(
            dist_directory / "submit.sh",
            "--master",
            cluster.url,
            dist_directory / "jobs/run_all.py",
        ),
        *("--data-dir", ROOT / "data", "--artifact-dir", artifact_directory),
        PYSPARK_PYTHON=str(empty_venv / "bin/python"),
        SPARK_HOME=pyspark.__path__[0],
        SPARK_LOCAL_IP="127.0.0.1",
        RECSYS_SPARK_CACHE=str(tmp_path / "empty"),
        RECSYS_SPARK_MAVEN="unreachable",
    )
    assert all("Finished task" in cluster.read_executor_log(worker) for worker in (1, 2))
    pd.testing.assert_frame_equal(read_samples(artifact_directory), read_samples(local_artifacts))
    pd.testing.assert_frame_equal(read_rankings(artifact_directory), read_rankings(local_artifacts))


def test_outputs_equal_local_mode_when_an_executor_dies_in_each_stage(
    spark, cluster, local_artifacts, tmp_path
):
    """A worker replaces the first two executors. The last one dies with its worker."""
    process = start_process(
        *cluster.build_submit_command("run_all", *FLAGS, "--artifact-dir", tmp_path)
    )
    try:
        for step in KILL_POINTS:
            read_until(process, step)
            worker_pid = cluster.get_worker_pid(
                wait_until(lambda: find_worker_running_task(cluster))
            )
            target_process = get_process_tree(worker_pid)[0 if step == KILL_POINTS[-1] else 1]
            kill_process_tree(target_process.pid)
        output, _ = process.communicate(timeout=300)
    finally:
        kill_process_tree(process.pid)
    assert process.returncode == 0, output
    assert len(list(cluster.state_directory.glob("worker-*/*/*/stderr"))) == 4
    pd.testing.assert_frame_equal(read_samples(tmp_path), read_samples(local_artifacts))
    pd.testing.assert_frame_equal(read_rankings(tmp_path), read_rankings(local_artifacts))

    # A local rerun finds the cluster's outputs up to date.
    expected = read_json(metadata_path := tmp_path / "rankings/objective=multi/_ranking.json")
    run_cli_successfully(*FLAGS, "--artifact-dir", tmp_path)
    assert read_json(metadata_path) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_distributed_training_fails_when_a_worker_dies_and_succeeds_on_rerun(
    cluster, local_artifacts, tmp_path
):
    artifact_directory = shutil.copytree(local_artifacts, tmp_path / "out")
    job = (
        "train",
        *FLAGS,
        "--artifact-dir",
        artifact_directory,
        "--set",
        "train.tasks=2",
    )
    unbounded_training_flags = (
        "--set",
        "train.trees=1000000",
        "--set",
        "train.early_stopping_rounds=1000000",
    )

    assert run_and_kill_worker(
        cluster,
        cluster.build_submit_command(*job, *unbounded_training_flags),
        "start Spark",
        lambda: find_training_worker(cluster),
    )
    assert (artifact_directory / "model/ctr.txt").read_text() == (
        local_artifacts / "model/ctr.txt"
    ).read_text()

    with start_standalone_cluster(tmp_path / "again") as new_cluster:
        run_process(*new_cluster.build_submit_command(*job))
    assert "[num_machines: 2]" in (artifact_directory / "model/ctr.txt").read_text()
    actual, expected = (
        read_json(directory / "metrics.json")["test"]
        for directory in (artifact_directory, local_artifacts)
    )
    for target, metric in (("ctr", "logloss"), ("order", "logloss"), ("dwell", "rmse")):
        assert actual[target][metric] == pytest.approx(expected[target][metric], rel=0.03)


@pytest.mark.extras
def test_executors_get_the_caption_model_from_the_driver(spark, cluster, tmp_path):
    flags = ("--data-dir", ROOT / "data", "--set", "captions.embedder=transformer")
    run_cli_successfully("captions", *flags, "--artifact-dir", tmp_path / "local")
    run_process(
        *cluster.build_submit_command("captions", *flags, "--artifact-dir", tmp_path / "cluster")
    )
    actual, expected = (
        np.stack(pd.read_parquet(tmp_path / name / "captions").sort_values("ad_id").vector)
        for name in ("cluster", "local")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert any(cluster.state_directory.glob("worker-*/*/*/*/model.safetensors"))
