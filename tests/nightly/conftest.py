import ipaddress
import shutil
import time
from contextlib import suppress
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest

from tests.support.commands import run_cli_successfully
from tests.support.connect import run_remote_commands, start_connect_server
from tests.support.logs import PERSIAN_CAPTION, XSS_CAPTION
from tests.support.processes import build_job_command, get_process_tree, start_process


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    run_cli_successfully(
        "simulate", "--out", directory, "--users", 400, "--ads", 30, "--displays", 40_000
    )
    ads = pd.read_parquet(directory / "ads.parquet")
    ads.loc[::2, "caption"], ads.loc[1::4, "caption"] = XSS_CAPTION, PERSIAN_CAPTION
    ads.to_parquet(directory / "ads.parquet")
    return directory


@pytest.fixture(scope="session")
def baseline_run(data_directory, tmp_path_factory):
    """Run the whole job once with default settings, and record the addresses it listens on."""
    artifact_directory, addresses = tmp_path_factory.mktemp("baseline"), set()
    job_process = start_process(*build_job_command(data_directory, artifact_directory))
    while job_process.poll() is None:
        pids = {process.pid for process in get_process_tree(job_process.pid)}
        with suppress(psutil.Error):
            connections = psutil.net_connections("tcp")
            addresses |= {
                connection.laddr.ip
                for connection in connections
                if connection.pid in pids and connection.status == "LISTEN"
            }
        time.sleep(0.2)
    assert job_process.returncode == 0, job_process.stdout.read()
    ip_addresses = {ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses}
    return SimpleNamespace(artifact_directory=artifact_directory, addresses=ip_addresses)


@pytest.fixture(scope="session")
def connect_url(tmp_path_factory):
    with start_connect_server(tmp_path_factory.mktemp("connect")) as url:
        yield url


@pytest.fixture(scope="session")
def connect_run(connect_url, data_directory, tmp_path_factory):
    """Run the whole job, and then the other commands, over Spark Connect."""
    directory = tmp_path_factory.mktemp("remote")
    artifact_flags = ("--artifact-dir", directory / "all")
    flags = ("--data-dir", data_directory, *artifact_flags)
    run_remote_commands(connect_url, ("run-all", *flags))
    shutil.copytree(directory / "all", directory / "job")
    allocation_settings = "allocate={frequency_cap: 2, category_cap: 2, floors: {revenue: 0.9}}"
    run_remote_commands(
        connect_url,
        ("rank", *artifact_flags, "--set", "rank.exploration.share=0.1"),
        ("svm", *flags, "--set", "svm={kernels: [linear], rounds: 10}"),
        ("retrieve", *flags, "--set", "retrieval.models=[als, popular]"),
        ("policy-eval", *flags, "--objective", "ctr"),
        ("allocate", *artifact_flags, "--top-k", 5, "--set", allocation_settings),
        ("experiment", *flags, "--assign"),
        ("experiment", *flags, "--start", "2025-03-10", "--set", "experiment.guardrails.ctr=0.5"),
        ("report", *artifact_flags),
    )
    return SimpleNamespace(after_job=directory / "job", after_all_commands=directory / "all")
