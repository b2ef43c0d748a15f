"""Storage paths: a local `Path`, or a `RemotePath` on a file system that Arrow supports."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from recsys_spark.storage.file_systems import get_file_system

OBJECT_STORES = ("s3", "gcs")


@dataclass(frozen=True)
class RemotePath:
    """A subset of the `pathlib.Path` interface, implemented with an Arrow file system."""

    uri: str
    # Set in a task, whose process does not have the driver's file system options.
    resolved: tuple[fs.FileSystem, str] | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.uri

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath, (self.uri, self.location)

    def __truediv__(self, name: str) -> RemotePath:
        resolved = self.resolved and (self.resolved[0], f"{self.resolved[1]}/{name}")
        return RemotePath(f"{self.uri}/{name}", resolved)

    @property
    def location(self) -> tuple[fs.FileSystem, str]:
        return self.resolved or get_file_system(self.uri)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> RemotePath:
        resolved = self.resolved and (self.resolved[0], self.resolved[1].rpartition("/")[0])
        return RemotePath(self.uri.rpartition("/")[0], resolved)

    def exists(self) -> bool:
        return bool(get_file_info(self).type != fs.FileType.NotFound)

    def is_dir(self) -> bool:
        return bool(get_file_info(self).type == fs.FileType.Directory)

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        file_system, path = self.location
        # An object store needs no directories, and may deny writing markers for the ancestors.
        if file_system.type_name not in OBJECT_STORES and not self.is_dir():
            file_system.create_dir(path)

    def replace(self, target: RemotePath) -> None:
        """A directory `target` must not exist. An object store moves one file at a time."""
        file_system, path = self.location
        if file_system.type_name in OBJECT_STORES and self.is_dir():
            copy_directory(self, target)
            file_system.delete_dir(path)
        else:
            file_system.move(path, target.location[1])

    def read_bytes(self) -> bytes:
        with open_for_reading(self) as file:
            return bytes(file.read())

    def write_bytes(self, content: bytes) -> None:
        with open_for_writing(self) as file:
            file.write(content)


type StoragePath = Path | RemotePath


def get_location(path: StoragePath) -> tuple[fs.FileSystem, str]:
    return (fs.LocalFileSystem(), str(path)) if isinstance(path, Path) else path.location


def get_file_info(path: StoragePath) -> fs.FileInfo:
    file_system, name = get_location(path)
    return file_system.get_file_info(name)


def list_file_infos(directory: StoragePath, recursive: bool = False) -> list[fs.FileInfo]:
    """Return the entries of `directory`, or an empty list if it does not exist."""
    file_system, name = get_location(directory)
    selector = fs.FileSelector(name, allow_not_found=True, recursive=recursive)
    return list(file_system.get_file_info(selector))


def open_for_reading(path: StoragePath) -> pa.NativeFile:
    file_system, name = get_location(path)
    return file_system.open_input_file(name)


def open_for_writing(path: StoragePath) -> pa.NativeFile:
    file_system, name = get_location(path)
    return file_system.open_output_stream(name, compression=None)


def resolve_path(location: str | StoragePath) -> StoragePath:
    if isinstance(location, str) and re.match(r"(?!file:)\w+:/", location):
        return RemotePath(location.rstrip("/"))
    if isinstance(location, RemotePath):
        return location
    return Path(re.sub(r"^file:(//)?", "", str(location))).expanduser().resolve()


def as_uri(location: str | StoragePath) -> str:
    """Return a URI with an explicit scheme, since a cluster's default file system may differ."""
    path = resolve_path(location)
    return f"file://{path}" if isinstance(path, Path) else path.uri


def list_child_names(directory: StoragePath) -> list[str]:
    if isinstance(directory, Path):  # Arrow cannot decode a name that is not UTF-8
        return sorted(child.name for child in directory.iterdir()) if directory.exists() else []
    return sorted(info.base_name for info in list_file_infos(directory))


def get_file_sizes(root: StoragePath, name: str) -> dict[str, int]:
    """Return the size of the file `root / name` or of each file below it, by path from `root`."""
    path, sizes = root / name, {}
    if isinstance(path, RemotePath):
        infos = list_file_infos(path, recursive=True) if path.is_dir() else [get_file_info(path)]
        prefix = path.location[1]
        return {name + info.path.removeprefix(prefix): info.size for info in infos if info.is_file}
    entries = (
        Path(parent, entry)
        for parent, subdirectories, file_names in os.walk(path)
        for entry in subdirectories + file_names
    )
    files = [entry for entry in entries if entry.is_symlink() or entry.is_file()]
    for file in files or ([path] if path.is_file() else []):
        sizes[file.relative_to(str(root)).as_posix()] = file.lstat().st_size
    return sizes


def read_first_bytes(path: StoragePath, limit: int) -> bytes:
    with open_for_reading(path) as file:
        return bytes(file.read(limit))


def write_bytes(path: StoragePath, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    # Without fsync, a power failure could leave a published file empty.
    if isinstance(path, Path):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def move_path(source: Any, target: Any) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def remove_path(path: StoragePath) -> None:
    if isinstance(path, RemotePath):
        (file_system, name), file_type = path.location, get_file_info(path).type
        # Another process may remove the same expired lease.
        with suppress(FileNotFoundError):
            if file_type == fs.FileType.Directory:
                file_system.delete_dir(name)
            elif file_type == fs.FileType.File:
                file_system.delete_file(name)
    elif path.is_dir():
        # Ignore errors, because the tasks of a killed run may still be writing.
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def copy_directory(source: StoragePath, target: StoragePath) -> None:
    """Copy within one file system. An object store copies on the server."""
    (file_system, source_root), target_root = get_location(source), get_location(target)[1]
    target.mkdir(parents=True, exist_ok=True)
    for info in sorted(list_file_infos(source, recursive=True), key=lambda info: info.path):
        target_name = target_root + info.path.removeprefix(source_root)
        if info.is_file:
            file_system.copy_file(info.path, target_name)
        elif file_system.type_name not in OBJECT_STORES:
            file_system.create_dir(target_name)
