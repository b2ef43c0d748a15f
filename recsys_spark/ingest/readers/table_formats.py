"""Recognises Delta, Iceberg and Hudi tables, whose directories also hold deleted rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from recsys_spark.errors import UserError
from recsys_spark.ingest.readers.files import File
from recsys_spark.storage.paths import list_child_names, resolve_path

DELTA_LOG = "_delta_log"
FORMAT_BY_DIRECTORY_NAME = {DELTA_LOG: "Delta", ".hoodie": "Hudi"}
ICEBERG_SUFFIXES = (".metadata.json", ".metadata.json.gz")


def require_plain_files(roots: Sequence[File], descendants: Iterable[File]) -> None:
    """Raise UserError if `roots` are inside or contain a Delta, Iceberg or Hudi table."""
    for table_format, uri in (*_find_descendant_tables(descendants), *_find_ancestor_tables(roots)):
        hint = (
            "Give that directory itself as the path, so that its log is read."
            if table_format == "Delta"
            else "Register it in Spark's catalog, and name it in tables.<name>.table."
        )
        raise UserError(
            f"{uri.removeprefix('file:')} holds a table in the {table_format} format, whose files "
            f"include deleted and replaced rows. {hint}"
        )


def _find_descendant_tables(descendants: Iterable[File]) -> Iterator[tuple[str, str]]:
    for file in descendants:
        if file.name in FORMAT_BY_DIRECTORY_NAME:
            yield FORMAT_BY_DIRECTORY_NAME[file.name], file.uri.rsplit("/", 1)[0]
        elif file.name.endswith(ICEBERG_SUFFIXES):
            yield "Iceberg", file.uri.rsplit("/", 2)[0]


def _find_ancestor_tables(roots: Sequence[File]) -> Iterator[tuple[str, str]]:
    ancestors = {
        root.uri.rsplit("/", depth)[0]
        for root in roots
        for depth in range(1, root.uri.replace("://", ":").count("/"))
    }
    for uri in sorted(ancestors):
        directory = resolve_path(uri)
        # The user may lack permission to list an ancestor directory of the input.
        with suppress(OSError):
            for name, table_format in FORMAT_BY_DIRECTORY_NAME.items():
                if (directory / name).exists():
                    yield table_format, uri
            if any(
                name.endswith(ICEBERG_SUFFIXES) for name in list_child_names(directory / "metadata")
            ):
                yield "Iceberg", uri
