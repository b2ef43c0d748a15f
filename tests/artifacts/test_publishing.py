"""Tests that use `open_artifacts` run on a local path and through Hadoop's file system API."""

import json
import os
import socket
import time
import zlib
from itertools import count

import pytest

from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.errors import UserError
from recsys_spark.storage import locks, paths
from recsys_spark.storage.paths import RemotePath, write_bytes
from tests.support.commands import run_cli_process

FILES = ("a.json", "folder/same", "folder/deep/{}")


class SimulatedCrash(BaseException):
    pass


@pytest.fixture(params=["plain", "hadoop"])
def open_artifacts(request, tmp_path):
    """Return a factory of `Artifacts` on one directory, with no state shared between them."""
    if request.param == "hadoop":
        request.getfixturevalue("spark")
        return lambda: Artifacts(RemotePath(f"file:{tmp_path}"))
    return lambda: Artifacts(tmp_path)


def publish_outputs(artifacts, text):
    with artifacts.stage_outputs("a.json", "folder", fingerprint=text) as staged:
        for name in FILES:
            write_bytes(staged / name.format(text), text.encode())


def read_visible_files(directory):
    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {str(file): (directory / file).read_text() for file in files if "/." not in f"/{file}"}


def get_expected_files(text):
    return {name.format(text): text for name in FILES}


@pytest.mark.parametrize(
    ("open_artifacts", "user_files"),
    [
        ("plain", {}),
        ("plain", {"folder/notes.txt": "mine"}),
        pytest.param("hadoop", {}, marks=pytest.mark.nightly),
    ],
    indirect=["open_artifacts"],
)
def test_outputs_are_all_old_or_all_new_when_publishing_crashes_at_any_step(
    open_artifacts, tmp_path, monkeypatch, user_files
):
    publish_outputs(open_artifacts(), current := "first")
    for name, text in user_files.items():
        (tmp_path / name).write_text(text)
    outcomes = set()
    for crash_index in count():
        step_counter = count()

        def inject_crash(action, step_counter=step_counter, crash_index=crash_index):
            def run_step(*arguments):
                if next(step_counter) >= crash_index:
                    raise SimulatedCrash
                return action(*arguments)

            return run_step

        with monkeypatch.context() as patch:
            for name in ("move_path", "remove_path"):
                patch.setattr(paths, name, inject_crash(getattr(paths, name)))
            try:
                publish_outputs(open_artifacts(), f"try{crash_index}")
                break
            except SimulatedCrash:
                pass
        with (reader := open_artifacts()).acquire_commit_lock():
            outcomes.add(reader.get_fingerprint("folder") == current)
            current = reader.get_fingerprint("folder")
            assert read_visible_files(tmp_path) == get_expected_files(current) | user_files
    assert outcomes == {True, False}
    assert read_visible_files(tmp_path) == get_expected_files(f"try{crash_index}") | user_files
    assert not list(tmp_path.glob(".recsys-spark/staging/*"))


@pytest.mark.parametrize("name", ["a.json", "folder/same"])
@pytest.mark.parametrize("is_published", [False, True])
def test_publish_never_overwrites_user_file(open_artifacts, tmp_path, name, is_published):
    if is_published:
        publish_outputs(open_artifacts(), "ours")
    write_bytes(open_artifacts() / name, b"mine")
    with pytest.raises(UserError, match="is not in the manifest or its checksum differs"):
        publish_outputs(open_artifacts(), "new")
    assert (tmp_path / name).read_text() == "mine"


def test_output_is_out_of_date_when_a_file_is_missing(open_artifacts, tmp_path):
    publish_outputs(open_artifacts(), "one")
    assert open_artifacts().is_up_to_date(["a.json", "folder"], "one")
    (tmp_path / "folder/same").unlink()
    assert not open_artifacts().is_up_to_date(["a.json", "folder"], "one")


def test_run_lock_rejects_second_writer_but_allows_reader(open_artifacts, tmp_path):
    with (first := open_artifacts()).acquire_run_lock():
        publish_outputs(first, "one")
        with pytest.raises(UserError, match="Another run is writing"):
            publish_outputs(open_artifacts(), "two")
        with open_artifacts().acquire_commit_lock():
            assert read_visible_files(tmp_path) == get_expected_files("one")
    publish_outputs(open_artifacts(), "two")


def test_run_lock_rejects_another_process(tmp_path):
    with Artifacts(tmp_path).acquire_run_lock():
        second = run_cli_process("simulate", "--out", tmp_path)
    assert second.returncode == 2
    assert "Another run is writing" in second.stderr


def test_publish_fails_after_lease_expires(spark, tmp_path, monkeypatch):
    stalled, other = (Artifacts(RemotePath(f"file:{tmp_path}")) for _ in range(2))
    with stalled.acquire_run_lock():
        monkeypatch.setattr(socket, "gethostname", lambda: "another-machine")
        for claim in tmp_path.glob(".recsys-spark/run.lock/*"):
            os.utime(claim, (1, time.time() - locks.EXPIRE_SECONDS - 5))
        publish_outputs(other, "other")
        with pytest.raises(UserError, match="another run has locked"):
            publish_outputs(stalled, "stalled")
    assert read_visible_files(tmp_path) == get_expected_files("other")


def test_publish_replaces_outputs_of_version_0_1_and_keeps_user_files(tmp_path):
    for name in ("a.json", "folder/model.json", "folder/deep/part-1.parquet", "folder/notes.txt"):
        write_bytes(tmp_path / name, b"old")
    legacy_manifest = {"a.json": [f"3:{zlib.crc32(b'old')}"], "folder": ["folder"]}
    write_bytes(tmp_path / ".recsys-spark/written.json", json.dumps(legacy_manifest).encode())
    publish_outputs(Artifacts(tmp_path), "new")
    assert read_visible_files(tmp_path) == get_expected_files("new") | {"folder/notes.txt": "old"}
