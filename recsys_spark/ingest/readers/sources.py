"""Resolves an input table to its files or its catalog table."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame

from recsys_spark.columns import FORMATS, normalise_name
from recsys_spark.config import TableSettings
from recsys_spark.errors import UserError
from recsys_spark.ingest.readers.files import File, find_file, glob_files, list_files
from recsys_spark.ingest.readers.table_formats import DELTA_LOG, require_plain_files
from recsys_spark.storage.formats import escape_glob
from recsys_spark.storage.paths import as_uri

BYTES_PER_ROW = {"parquet": 20, "delta": 20, "xlsx": 40, "csv": 60, "tsv": 60, "jsonl": 150}
GZIP_RATIO = 6
FOOTER_THREAD_COUNT = 16
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Suffixes of the table name in the files of a multi-file table: _2, _part3, _2025_03_10.
PART_NUMBER_SUFFIX, DATE_SUFFIX = r"_?(part_?)?\d{1,5}", r"_?\d{4}(_?\d\d){1,5}(_(part_?)?\d{1,5})?"


@dataclass(frozen=True)
class Source:
    label: str
    format: str
    roots: tuple[File, ...] = ()
    files: tuple[File, ...] = ()
    rows: DataFrame | None = field(default=None, compare=False)  # used instead of a catalog table

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def estimated_row_count(self) -> int:
        """A row count estimate from the file sizes, for sizing the first shuffle."""
        sizes = (
            file.size * (GZIP_RATIO if file.name.lower().endswith(".gz") else 1)
            for file in self.files
        )
        return sum(sizes) // BYTES_PER_ROW.get(self.format, 1)

    @cached_property
    def footers(self) -> dict[File, pq.FileMetaData]:
        """Each file's Parquet footer. It is empty for the other formats."""

        def read_footer(file: File) -> pq.FileMetaData:
            with add_file_name_to_errors(file.name):
                return file.read_parquet_footer()

        files = self.files if self.format == "parquet" else ()
        with ThreadPoolExecutor(FOOTER_THREAD_COUNT) as pool:
            return dict(zip(files, pool.map(read_footer, files), strict=True))

    @cached_property
    def partition_values(self) -> dict[File, dict[str, str | None]]:
        """The keys and values of the `key=value` directories in each file's path."""
        uris = [
            root.uri if root.is_directory else root.uri.rpartition("/")[0] for root in self.roots
        ]
        depth = len(posixpath.commonpath(uris or ["."]).split("/"))
        return {
            file: {
                normalise_name(unquote(key)): None if value == HIVE_NULL else unquote(value)
                for directory in PurePosixPath(file.uri).parts[depth:-1]
                for key, value in re.findall(r"^([^=]+)=(.*)", directory)
            }
            for file in self.files
        }

    @cached_property
    def partition_keys(self) -> list[str]:
        return list({**values for values in self.partition_values.values()})

    @property
    def has_number_cells(self) -> bool:
        """Whether both numeric and text values reach the parser as strings."""
        return self.format in ("xlsx", "jsonl")


@contextmanager
def add_file_name_to_errors(name: str) -> Iterator[None]:
    """Prefix read errors with `name`, since Arrow does not name the corrupt file."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise OSError(f"{name}: {error}") from None


def find_source(data_dir: str, table: str, settings: TableSettings) -> Source | None:
    if settings.table:
        return Source(settings.table, "catalog")
    if settings.path:
        return resolve_source(settings.path, data_dir)
    suffix_by_file = {
        file: match[1]
        for file in list_files(as_uri(data_dir))
        for stem in _get_stems(file)
        if (match := re.fullmatch(f"{table}(|{PART_NUMBER_SUFFIX}|{DATE_SUFFIX})", stem))
        and (file.is_directory or _detect_format(file))
    }
    files, names = list(suffix_by_file), [file.name for file in suffix_by_file]
    # Next to a file without a suffix, one with a date or "(1)" may be a backup or another part.
    has_copy = "" in suffix_by_file.values() and any(
        "(" in file.name or re.fullmatch(r"_?\d{4}.*", suffix)
        for file, suffix in suffix_by_file.items()
    )
    if len(set(suffix_by_file.values())) < len(files) or (has_copy and len(files) > 1):
        raise UserError(
            f"{data_dir} has {' and '.join(names[:4])} for one table. "
            f"Remove one, or set tables.{table}.path (a pattern such as *.csv reads several)."
        )
    count_suffix = f" and {len(files) - 1} more" if len(files) > 1 else ""
    return _create_source(files, f"{files[0]}{count_suffix}") if files else None


def find_unread_parts(data_dir: str, table: str, sources: Iterable[Source]) -> list[Source]:
    """Return the files that are named like a part of `table` but are not a root of `sources`."""
    roots = {*source.roots for source in sources}
    files = (
        file for file in list_files(as_uri(data_dir)) if file not in roots and _detect_format(file)
    )
    return [
        _create_source([file], str(file))
        for file in files
        if _get_stems(file)[1].startswith(f"{table}_")
    ]


def resolve_source(path: str, base: str = ".") -> Source:
    files = resolve_files(path, base)
    return _create_source(files, str(files[0]) if len(files) == 1 else path)


def resolve_files(path: str, base: str = ".") -> list[File]:
    """Return the matches of `path`: a file, directory or glob, absolute or relative to `base`."""
    is_absolute = ":/" in path or path.startswith(("/", "~"))
    uri = as_uri(path) if is_absolute else f"{as_uri(base)}/{path}"
    pattern = uri if is_absolute else f"{escape_glob(as_uri(base))}/{path}"
    files = [file] if (file := find_file(uri)) else glob_files(pattern)
    if not files:
        raise UserError(f"No file matches {uri.removeprefix('file://')}. Check the path.")
    return files


def _create_source(roots: list[File], source_name: str) -> Source:
    descendants = [*root.list_descendants() for root in roots]
    leaves = [
        file
        for file in descendants
        if not file.is_directory and (not file.is_hidden or file in roots)
    ]
    log_uri = f"{roots[0].uri}/{DELTA_LOG}"
    if len(roots) == 1 and any(file.uri == log_uri for file in descendants):
        # `files` includes the commit files, so that each commit changes the fingerprint.
        return Source(source_name, "delta", tuple(roots), (*leaves, *list_files(log_uri)))
    require_plain_files(roots, descendants)
    # Hive writes Parquet parts without a suffix.
    formats = {_detect_format(leaf) if "." in leaf.name else "parquet" for leaf in leaves}
    if len(formats) != 1 or None in formats:
        raise UserError(f"{source_name} must hold files of one kind out of: {', '.join(FORMATS)}.")
    return Source(source_name, str(formats.pop()), tuple(roots), tuple(leaves))


def _get_stems(file: File) -> list[str]:
    """Return the normalised name up to the first dot, and up to the format suffix.

    The second stem has priority if both match a table name.
    """
    suffixes = rf"(\.(snappy|zstd|gzip))?\.({'|'.join(FORMATS)})(\.gz)?$"
    name = file.name.lower()
    return [normalise_name(stem) for stem in (name.split(".")[0], re.sub(suffixes, "", name))]


def _detect_format(file: File) -> str | None:
    suffix = file.name.lower().removesuffix(".gz").rsplit(".", 1)[-1]
    return suffix if suffix in FORMATS else None
