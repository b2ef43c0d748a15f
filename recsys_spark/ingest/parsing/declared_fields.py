"""Binds the columns that declarations name to the columns of a source table."""

from collections.abc import Sequence

import pyarrow as pa
from pyspark.sql import DataFrame

from recsys_spark.arrays.tables import as_batch
from recsys_spark.config import TableSettings
from recsys_spark.definitions.declared_columns import DeclaredColumn
from recsys_spark.errors import UserError, suggest_name
from recsys_spark.ingest.parsing.casts import as_number_or_text, is_numeric
from recsys_spark.ingest.parsing.values import parse_number, without_blanks, without_values
from recsys_spark.ingest.schema import Field, Kind
from recsys_spark.spark.kernels import read_chunks


def bind_declared_columns(
    raw: DataFrame,
    columns: Sequence[DeclaredColumn],
    bindings: dict[Field, str],
    settings: TableSettings,
    source_name: str,
) -> dict[Field, str]:
    """Return a field for each of `columns`, given the `bindings` of the standard fields."""
    standard_headers = {field.name: header for field, header in bindings.items()}
    numeric_names = {column.name for column in columns if column.is_numeric}
    fields: dict[str, tuple[Kind, str]] = {}
    for column in columns:
        header = standard_headers.get(column.source_name, column.source_name)
        if column.name in fields or (column.is_optional and header not in raw.columns):
            continue
        if header not in raw.columns:
            raise UserError(
                f"{source_name} has no column '{header}', which {column.setting} names. "
                f"{suggest_name(header, raw.columns)}"
            )
        if column.name in numeric_names:
            fields[column.name] = "amount", header
        elif column.source_name.endswith("_id"):  # a long id would be rounded as a number
            fields[column.name] = "id", header
        else:
            fields[column.name] = (
                "number" if _has_numbers(raw, header, settings) else "text",
                header,
            )
    return {Field(name, kind): header for name, (kind, header) in fields.items()}


def _has_numbers(raw: DataFrame, header: str, settings: TableSettings) -> bool:
    """Return whether the column has numbers only, apart from blanks."""
    if (dtype := dict(raw.dtypes)[header]) != "string":
        return is_numeric(dtype)

    def is_text_chunk(chunk: pa.Table) -> bool:
        values = without_blanks(as_batch(chunk).column(0), False)
        values = without_values(values, pa.array(settings.null_values, pa.string()))
        return bool(parse_number(values, settings.decimal).null_count > values.null_count)

    values = raw.select(as_number_or_text(raw[header], dtype))
    return not any(read_chunks(values).map(is_text_chunk).collect())
