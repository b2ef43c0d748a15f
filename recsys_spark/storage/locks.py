"""Exclusive locks that become available again when the holder crashes."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import random

import psutil
from filelock import FileLock, Timeout

from recsys_spark.errors import UserError
from recsys_spark.storage.paths import RemotePath, StoragePath, list_file_infos, remove_path

RENEW_SECONDS, EXPIRE_SECONDS = 15, 120


class LockTimeoutError(Exception):
    pass


@contextmanager
def acquire_lock(path: StoragePath, wait_seconds: float) -> Iterator[Callable[[], None]]:
    """Hold the lock at `path`. Yield a function that raises `UserError` if the lock was lost."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(path, Path):
        try:
            file_lock = FileLock(path).acquire(timeout=wait_seconds)
        except Timeout:
            raise LockTimeoutError from None
        with file_lock:
            yield lambda: None
    else:
        with _acquire_lease(path, wait_seconds) as check_lease:
            yield check_lease


@contextmanager
def _acquire_lease(directory: RemotePath, wait_seconds: float) -> Iterator[Callable[[], None]]:
    """Acquire a lease on a remote file system.

    S3 has no atomic create-if-absent here, but its listings are strongly consistent. So each
    contender writes a claim file and then lists the other claims. Two contenders can both back off,
    but can never both acquire the lease.
    """
    owner = f"{_get_machine_id()}-{os.getpid()}-{uuid.uuid4().hex}"
    deadline, released = time.monotonic() + wait_seconds + 2, threading.Event()
    directory.mkdir(parents=True, exist_ok=True)
    while not _try_claim(claim := directory / f"{owner}.0"):
        remove_path(claim)
        if time.monotonic() > deadline:
            raise LockTimeoutError
        time.sleep(0.2 + random())
    # Renewals go to a second file, so that a late renewal cannot recreate a removed claim.
    renewal = directory / f"{owner}.1"

    def renew_lease() -> None:
        while not released.wait(RENEW_SECONDS):
            # `check_lease` detects a lease that was lost as a result.
            with suppress(Exception):
                renewal.write_bytes(b"")

    def check_lease() -> None:
        if not claim.exists():
            raise UserError(
                f"This run's lease expired, and another run has locked {directory.parent.parent}."
            )

    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield check_lease
    finally:
        released.set()
        renewal_thread.join()
        remove_path(claim)
        remove_path(renewal)


def _try_claim(claim: RemotePath) -> bool:
    claim.write_bytes(b"")
    modified_times = {info.base_name: info.mtime_ns / 1e9 for info in list_file_infos(claim.parent)}
    # Measure ages with the file system's clock, which set the modification time of `claim`.
    now = modified_times[claim.name]
    other_owners = {name[:-2] for name in modified_times} - {claim.name[:-2]}
    for owner in other_owners:
        machine_id, pid, _ = owner.split("-")
        is_dead = machine_id == _get_machine_id() and not psutil.pid_exists(int(pid))
        last_renewal = max(modified_times.get(f"{owner}.{suffix}", 0) for suffix in (0, 1))
        if not is_dead and now - last_renewal < EXPIRE_SECONDS:
            return False
        for suffix in (0, 1):
            remove_path(claim.parent / f"{owner}.{suffix}")
    return True


def _get_machine_id() -> str:
    """Return an id that differs between containers with one host name but separate PID spaces."""
    init_start_time = psutil.Process(min(psutil.pids())).create_time()
    return uuid.uuid5(uuid.NAMESPACE_DNS, f"{socket.gethostname()} {init_start_time}").hex
