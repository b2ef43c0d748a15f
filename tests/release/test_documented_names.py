"""Every name that the docs of the release show still exists."""

import inspect
import re
from importlib.metadata import metadata
from operator import attrgetter
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from recsys_spark import api
from recsys_spark.cli.main import main
from recsys_spark.config import Config
from tests.support.commands import read_json, run_cli_successfully

ROOT = Path(__file__).parents[2]


def test_commands_accept_their_flags(documented, capsys):
    for command, flags in documented["flags"].items():
        assert main([command, "--help"]) == 0
        assert set(flags) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out)), command


def test_settings_exist(documented):
    assert [key for key in documented["settings"] if not has_attribute(Config(), key)] == []


def test_api_names_keep_their_parameters(documented):
    for name, expected in documented["api"].items():
        assert has_attribute(api, name)
        if expected is not None:
            parameters = inspect.signature(attrgetter(name)(api)).parameters
            assert [p for p in parameters if p != "self"][: len(expected)] == expected


def test_jobs_confs_and_extras_exist(documented):
    assert [path for path in documented["checkout_files"] if not (ROOT / path).exists()] == []
    assert set(documented["extras"]) <= set(metadata("recsys-spark").get_all("Provides-Extra"))


@pytest.mark.nightly
def test_commands_write_the_documented_outputs(spark, documented, release, monkeypatch):
    monkeypatch.chdir(release)
    released, current = Path("artifacts").rename("released"), Path("artifacts")
    few_trees = ("--set", "train={trees: 20, early_stopping_rounds: 0}")
    run_cli_successfully("--top-k", 5, *few_trees, "--set", "gate.enabled=false")
    run_cli_successfully("recommend", "--user-id", "u1", "--explain")
    run_cli_successfully(
        "svm", "--set", "svm={kernels: [linear], class_weights: [3], regularisations: [0.01]}"
    )
    Path("template.csv").write_text("profile_id,predicted_list\nu1,[]\n")
    run_cli_successfully(
        "retrieve", "--template", "template.csv", "--set", "retrieval.models=[als, popular]"
    )
    run_cli_successfully(
        "experiment", "--name=spring", "--assign", "--set=experiment.arms={control: 9, new: 1}"
    )
    run_cli_successfully("experiment", "--name=spring", "--start", "2025-03-07")
    run_cli_successfully("policy-eval", "--objective", "ctr")
    run_cli_successfully("allocate", "--top-k", 3)
    run_cli_successfully(
        "preference", "--out", "preference.csv", "--set", "preference.neural=false"
    )

    for path in released.glob("**/*.parquet"):
        name = path.relative_to(released)
        if name.parts[0] not in ("history", "snapshot"):
            name = name.parent if name.name.startswith("part-") else name
            assert set(pq.read_schema(path).names) <= set(pd.read_parquet(current / name)), name
    for name in documented["outputs"]:
        if name.endswith(".json") and isinstance(old := read_optional_json(released / name), dict):
            assert old.keys() <= read_json(current / name).keys(), name
    expected, actual = (
        pd.read_parquet(directory / "samples").sort_values(
            ["request_id", "position"], ignore_index=True
        )
        for directory in (released, current)
    )
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-5)

    Path("users.csv").write_text("user_id,x,y\na,0,1\nb,5,5\nc,9,0\n")
    run_cli_successfully("segments", "--users", "users.csv", "--k", 2)
    run_cli_successfully("segments", "--users", "users.csv", "--assign")
    # A log without orders loses the order model, so the gate rejects it.
    Path("fresh_data/user_order.parquet").unlink()
    log = pd.read_parquet("fresh_data/user_app_behavior.parquet")
    log.loc[0, "event_time"] = None
    log.to_parquet("fresh_data/user_app_behavior.parquet")
    assert main(["train", "--data-dir", "fresh_data", *few_trees]) == 3
    assert [name for name in documented["outputs"] if not (current / name).exists()] == []


def has_attribute(owner, dotted_name):
    try:
        attrgetter(dotted_name)(owner)
    except AttributeError:
        return False
    return True


def read_optional_json(path):
    return read_json(path) if path.exists() else None
