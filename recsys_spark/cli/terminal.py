"""Prints tables and file lists to the terminal."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.table import Table

from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.progress import create_console

WRAPPED_COLUMNS = ("caption", "feature", "verdict", "member")


def print_line(text: str) -> None:
    create_console().print(text, soft_wrap=True)


def show_files(artifacts: Artifacts, *names: str) -> None:
    print_line(f"\nIn {artifacts.root}:")
    for name in names:
        print_line(f"  {name}{'/' if (artifacts / name).is_dir() else ''}")


def show_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, overflow="fold", no_wrap=header not in WRAPPED_COLUMNS)
    for row in rows:
        table.add_row(*map(format_value, row))
    print_line(f"\n{title}")
    create_console().print(table)


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) < 10 else f"{value:.1f}"
    # Replace control characters, so that a caption cannot inject terminal escape sequences.
    return "-" if value is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value))
