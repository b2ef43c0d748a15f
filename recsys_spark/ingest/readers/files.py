"""Lists input files, and reads their first bytes."""

import fnmatch
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from recsys_spark.storage.formats import GLOB_CHARACTERS
from recsys_spark.storage.paths import (
    RemotePath,
    get_file_info,
    list_file_infos,
    open_for_reading,
)


@dataclass(frozen=True)
class File:
    uri: str
    size: int
    modified: int
    is_directory: bool

    @property
    def name(self) -> str:
        return self.uri.rsplit("/", 1)[-1]

    @property
    def path(self) -> RemotePath:
        return RemotePath(self.uri)

    @property
    def is_hidden(self) -> bool:
        """Whether the name starts with `.`, `_` or `~$` (the lock file of an open workbook).

        A partition directory such as `_day=1` is not hidden.
        """
        is_partition = self.is_directory and "=" in self.name
        return self.name.startswith((".", "~$")) or (self.name[:1] == "_" and not is_partition)

    def __str__(self) -> str:
        return self.uri.removeprefix("file:")

    def list_descendants(self) -> list[File]:
        """Return this entry and its descendants. Hidden directories are not traversed."""
        children = _list_children(self.uri) if self.is_directory else ()
        return [
            self,
            *(*([child] if child.is_hidden else child.list_descendants()) for child in children),
        ]

    def read(self, limit: int) -> bytes:
        """Return the first `limit` bytes of the decompressed content."""
        compression = "gzip" if self.name.lower().endswith(".gz") else None
        with pa.input_stream(open_for_reading(self.path), compression) as stream:
            return bytes(stream.read(limit))

    def read_parquet_footer(self) -> pq.FileMetaData:
        with open_for_reading(self.path) as file:
            return pq.read_metadata(file)


def find_file(uri: str) -> File | None:
    uri = _normalise_uri(uri)
    info = get_file_info(RemotePath(uri))
    return None if info.type == fs.FileType.NotFound else _to_file(uri, info)


def glob_files(pattern: str) -> list[File]:
    """Match a pattern in Spark's syntax: `*`, `?`, `[a-z]`, `{a,b}`, and a backslash to escape."""
    matches = set[File]()
    for expanded in _expand_braces(pattern):
        root, path = _split_uri(expanded)
        uris = [root]
        for component in filter(None, path.split("/")):
            if re.search(GLOB_CHARACTERS, re.sub(r"\\.", "", component)):
                glob = re.sub(r"\\(.)", r"[\1]", re.sub(r"(?<!\\)\[\^", "[!", component))
                children = (*list_files(f"{uri}/") for uri in uris)
                uris = [child.uri for child in children if fnmatch.fnmatchcase(child.name, glob)]
            else:
                uris = [f"{uri}/{re.sub(r'\\(.)', r'\1', component)}" for uri in uris]
        matches.update(filter(None, map(find_file, uris)))
    return sorted(matches, key=lambda file: file.uri)


def list_files(uri: str) -> list[File]:
    return [file for file in _list_children(_normalise_uri(uri)) if not file.is_hidden]


def _list_children(uri: str) -> list[File]:
    if not (directory := RemotePath(uri)).is_dir():
        return []
    if uri.startswith("file:"):  # Arrow cannot decode a name that is not UTF-8
        paths = Path(directory.location[1]).iterdir()
        infos = {path.name: fs.LocalFileSystem().get_file_info(bytes(path)) for path in paths}
    else:
        infos = {info.base_name: info for info in list_file_infos(directory)}
    return [_to_file(f"{uri.rstrip('/')}/{name}", infos[name]) for name in sorted(infos)]


def _expand_braces(pattern: str) -> Iterator[str]:
    """
    >>> list(_expand_braces("{a,b/{c,d}}.csv"))
    ['a.csv', 'b/c.csv', 'a.csv', 'b/d.csv']
    """
    if not (match := re.search(r"(?<!\\)\{((?:\\.|[^{}\\])*)\}", pattern)):
        yield pattern
        return
    for choice in re.split(r"(?<!\\),", match[1]):
        yield from _expand_braces(pattern[: match.start()] + choice + pattern[match.end() :])


def _split_uri(uri: str) -> tuple[str, str]:
    """Return the scheme with any authority, and the path."""
    _, root, path = re.split(r"^(\w+:(?://[^/]+)?)", uri, maxsplit=1)
    return root, path


def _normalise_uri(uri: str) -> str:
    """Return the spelling that Spark reports for the file.

    >>> _normalise_uri("file:///logs/./a/../b/"), _normalise_uri("s3a://bucket/")
    ('file:/logs/b', 's3a://bucket/')
    """
    root, path = _split_uri(uri)
    return root + posixpath.normpath(f"/{path.lstrip('/')}")


def _to_file(uri: str, info: fs.FileInfo) -> File:
    is_directory = info.type == fs.FileType.Directory
    return File(uri, info.size or 0, (info.mtime_ns or 0) // 10**6, is_directory)
