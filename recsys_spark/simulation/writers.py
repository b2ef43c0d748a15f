"""Chunked writers of local tables in each input format."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet


@contextmanager
def open_table_writer(path: Path, schema: pa.Schema) -> Iterator[Callable[[pa.Table], object]]:
    """Yield a function that appends a table to `path`, in the format given by its suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".xlsx":
        parts: list[pa.Table] = []
        yield parts.append
        pa.concat_tables(parts).to_pandas().to_excel(
            path,
            index=False,
            engine="xlsxwriter",
            engine_kwargs={"options": {"strings_to_formulas": False}},
        )
    elif path.suffix == ".jsonl":
        with path.open("w", encoding="utf-8") as file:
            yield (
                lambda table: (
                    len(table)
                    and table.to_pandas(integer_object_nulls=True).to_json(
                        file, orient="records", lines=True, date_format="iso", double_precision=15
                    )
                )
            )
    elif path.suffix == ".parquet":
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            yield writer.write_table
    else:
        options = pyarrow.csv.WriteOptions(delimiter="\t" if path.suffix == ".tsv" else ",")
        with pyarrow.csv.CSVWriter(path, schema, write_options=options) as writer:
            yield writer.write_table


def write_table(path: Path, table: pa.Table) -> None:
    with open_table_writer(path, table.schema) as append:
        append(table)
