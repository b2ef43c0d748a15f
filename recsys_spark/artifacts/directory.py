"""The artifact directory. Outputs are published atomically and never overwrite a user's files."""

import hashlib
import json
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from recsys_spark.artifacts.manifest import (
    Manifest,
    Move,
    Output,
    compute_signature,
    read_manifest,
    write_manifest,
)
from recsys_spark.errors import UserError
from recsys_spark.storage import paths
from recsys_spark.storage.formats import read_json, write_json
from recsys_spark.storage.locks import LockTimeoutError, acquire_lock
from recsys_spark.storage.paths import StoragePath

ORIGIN_FILE = "_origin.json"
VERSION_0_1_FILE_PATTERN = (
    r"/\.?(part-.*|_SUCCESS.*|(ctr|order|dwell)\.txt|(ads|users|displays|metrics)\.parquet"
    r"|(model|log|build|snapshot|centres|summary|_origin|_ranking)\.json)$"
)
COMMIT_LOCK_TIMEOUT_SECONDS, READ_ATTEMPTS = 1800, 30


class Artifacts:
    """A run holds the "run" lock throughout, and the "move" (commit) lock while it publishes.

    A read-only command needs only the commit lock, so it can run while another run is training.
    """

    def __init__(self, directory: str | StoragePath) -> None:
        self.root = paths.resolve_path(directory)
        self.state_directory = self.root / ".recsys-spark"
        self.is_writable = True
        self._held_locks: dict[str, Callable[[], None]] = {}

    def __truediv__(self, name: str) -> StoragePath:
        return self.root / name

    def get_origin(self, name: str) -> str | None:
        """Return the value that `mark_origin` stored in the output `name`, or None."""
        marker = self / name / ORIGIN_FILE
        return str(read_json(marker)) if marker.exists() else None

    def get_fingerprint(self, name: str) -> str | None:
        """Return the input fingerprint of the output `name`, or None if it is incomplete."""
        output = self._load_manifest().outputs.get(name)
        if not output:
            return None
        actual_sizes = paths.get_file_sizes(self.root, name)
        expected_sizes = {
            path: int(signature.split(":")[0]) for path, signature in output.files.items()
        }
        # Ignore hidden checksum files, which are often lost when a directory is copied.
        is_complete = all(
            actual_sizes.get(path) == size or "/." in path for path, size in expected_sizes.items()
        )
        return output.fingerprint if is_complete else None

    def is_up_to_date(self, names: Iterable[str], fingerprint: str) -> bool:
        return all(self.get_fingerprint(name) == fingerprint for name in names)

    def check_writable(self) -> bool:
        probe = self.state_directory / f"{uuid.uuid4().hex}.probe"
        try:
            paths.write_bytes(probe, b"")
            paths.remove_path(probe)
        except OSError:
            self.is_writable = False
        return self.is_writable

    def read_consistently[T](self, read: Callable[[], T]) -> T:
        """Call `read` without a lock, and retry until no output is published during the call."""
        for _ in range(READ_ATTEMPTS):
            if not (manifest := self._load_manifest()).moving:
                try:
                    result = read()
                except Exception:
                    if self._load_manifest() == manifest:
                        raise
                else:
                    if self._load_manifest() == manifest:
                        return result
            time.sleep(1)
        raise UserError(
            f"{self.root} is read-only, and another run is publishing there or was interrupted. "
            "Try again, or run any command with write permission."
        )

    @contextmanager
    def acquire_run_lock(self) -> Iterator[None]:
        is_outermost = "run" not in self._held_locks
        with self._acquire_named_lock("run", 0):
            if is_outermost:
                with self.acquire_commit_lock():
                    # Remove the staging directories of crashed runs.
                    paths.remove_path(self.state_directory / "staging")
            yield

    @contextmanager
    def acquire_commit_lock(self) -> Iterator[None]:
        """Block publishing while held. First complete any move that a crash interrupted."""
        with self._acquire_named_lock("move", COMMIT_LOCK_TIMEOUT_SECONDS):
            if move := (manifest := self._load_manifest()).moving:
                self._check_replaceable(manifest, move.outputs)
                self._finish_move(manifest)
            yield

    @contextmanager
    def stage_outputs(self, *names: str, fingerprint: str | None = None) -> Iterator[StoragePath]:
        """Yield a staging directory for the outputs `names`, and publish them on exit.

        An output in `names` that is not written is removed from the artifact directory.
        """
        with ExitStack() as locks:
            if not self._held_locks:
                locks.enter_context(self.acquire_run_lock())
            with self.acquire_commit_lock():
                self._check_replaceable(self._load_manifest(), dict.fromkeys(names, Output(id="")))
            staging_id = uuid.uuid4().hex
            staged = self.state_directory / "staging" / staging_id
            staged.mkdir(parents=True, exist_ok=True)
            try:
                yield staged
                outputs = {
                    name: _describe_output(staged, name, staging_id, fingerprint) for name in names
                }
                locks.enter_context(self.acquire_commit_lock())
                manifest = self._load_manifest()
                self._check_replaceable(manifest, outputs)
            except BaseException:
                with suppress(Exception):
                    paths.remove_path(staged)
                raise
            manifest.moving = Move(staging=staging_id, outputs=outputs)
            # This is the commit point: after a crash, any command completes the move.
            self._save_manifest(manifest)
            self._finish_move(manifest)

    def _check_replaceable(self, manifest: Manifest, outputs: dict[str, Output]) -> None:
        """Raise `UserError` if publishing `outputs` would overwrite a user's file.

        Additional files that a user has put in a managed directory are allowed, and are kept.
        """
        for name, new_output in outputs.items():
            managed_files = manifest.get_files(name)
            for path, size in paths.get_file_sizes(self.root, name).items():
                if path == name or path in managed_files or path in new_output.files:
                    signatures = (managed_files.get(path), new_output.files.get(path))
                    is_safe = not size or compute_signature(self / path, size) in signatures
                else:
                    is_safe = (
                        bool(manifest.get_outputs_under(name) or manifest.moving) or "/." in path
                    )
                if not is_safe:
                    raise UserError(
                        f"{self / path} would be replaced, but it is not in the manifest "
                        "or its checksum differs. Move it, or choose another output directory."
                    )

    def _finish_move(self, manifest: Manifest) -> None:
        """Complete `manifest.moving`. Each step is idempotent, so it can resume after a crash."""
        if not (move := manifest.moving):
            return
        staged = self.state_directory / "staging" / move.staging
        if not move.is_cleared:
            for name, output in move.outputs.items():
                self._remove_replaced_files(
                    name, {*manifest.get_files(name), *output.files}, staged
                )
                for key in manifest.get_outputs_under(name):
                    del manifest.outputs[key]
            move.is_cleared = True
            self._save_manifest(manifest)
        for name in move.outputs:
            if not (self / name).exists() and (staged / name).exists():
                paths.move_path(staged / name, self / name)
            for path in paths.get_file_sizes(staged, name):
                # An S3 rename is a copy and a delete, so the target may already exist.
                paths.remove_path(self / path)
                paths.move_path(staged / path, self / path)
        manifest.outputs |= move.outputs
        manifest.moving = None
        self._save_manifest(manifest)
        paths.remove_path(staged)

    def _remove_replaced_files(self, name: str, replaced: set[str], staged: StoragePath) -> None:
        existing = paths.get_file_sizes(self.root, name).keys()
        if existing - replaced:
            for path in existing & replaced:
                paths.remove_path(self / path)
            kept_directories = {
                directory
                for path in existing - replaced
                for directory in PurePosixPath(path).parents
            }
            for directory in {
                parent for path in replaced for parent in PurePosixPath(path).parents
            } - kept_directories:
                paths.remove_path(self / str(directory))
        elif isinstance(self.root, Path) and (self / name).exists():
            # A local rename is atomic, unlike a recursive delete.
            paths.move_path(self / name, staged / ".retired" / name)
        else:
            paths.remove_path(self / name)

    def _load_manifest(self) -> Manifest:
        manifest = read_manifest(self.state_directory / "manifest")
        if not manifest.outputs and (legacy_path := self.state_directory / "written.json").exists():
            # Version 0.1.0 stored signatures for single files, but only names for directories.
            for name, signatures in read_json(legacy_path).items():
                output = _describe_output(self.root, name, "0.1.0", None)
                if "folder" in signatures:
                    output.files = {
                        path: signature
                        for path, signature in output.files.items()
                        if re.search(VERSION_0_1_FILE_PATTERN, path)
                    }
                if "folder" in signatures or output.files.get(name) in signatures:
                    manifest.outputs[name] = output
        return manifest

    def _save_manifest(self, manifest: Manifest) -> None:
        for check_lock in self._held_locks.values():
            check_lock()
        write_manifest(self.state_directory / "manifest", manifest)

    @contextmanager
    def _acquire_named_lock(self, name: str, wait_seconds: float) -> Iterator[None]:
        with ExitStack() as stack:
            if name not in self._held_locks:
                try:
                    lock = acquire_lock(self.state_directory / f"{name}.lock", wait_seconds)
                    self._held_locks[name] = stack.enter_context(lock)
                except LockTimeoutError:
                    raise UserError(
                        f"Another run is writing to {self.root}. Wait, or use another directory."
                    ) from None
                stack.callback(self._held_locks.pop, name)
            yield


def _describe_output(
    staged: StoragePath, name: str, output_id: str, fingerprint: str | None
) -> Output:
    sizes = paths.get_file_sizes(staged, name)
    files = {path: compute_signature(staged / path, size) for path, size in sizes.items()}
    return Output(id=output_id, fingerprint=fingerprint, files=files)


def compute_fingerprint(*inputs: Any) -> str:
    """Return the SHA-256 digest of `inputs`, which are JSON values or NumPy arrays."""

    def hash_array(array: Any) -> str:
        return hashlib.sha256(array.tobytes()).hexdigest()

    return hashlib.sha256(
        json.dumps(inputs, sort_keys=True, default=hash_array).encode()
    ).hexdigest()


def mark_origin(directory: StoragePath, origin: Literal["file", "log", "samples"]) -> None:
    """Record the source of an output directory that several commands can write.

    `origin` is "file" for an input file given by a flag, "log" for the output's own command on the
    data directory, and "samples" for the `samples` command.
    """
    write_json(directory / ORIGIN_FILE, origin)
