"""Converts a table of numbers to the columns `user_id` and `vector`."""

import re
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recsys_spark.arrays.tables import to_float_array
from recsys_spark.columns import MALFORMED
from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.casts import as_number_or_text, as_text
from recsys_spark.ingest.parsing.decimals import NUMBER_CELL, detect_decimal
from recsys_spark.ingest.parsing.values import parse_id, parse_number, without_blanks
from recsys_spark.spark.dataframes import with_arrow_columns
from recsys_spark.spark.vectors import as_lists

ID_HEADERS = ("user_id", "id")
# The names that the readers and pandas generate for unnamed columns.
GENERATED_HEADER_PATTERN = r"(c|column_)?\d+"
ROWS_IN_PARTITION = 2**33  # the partition stride of monotonically_increasing_id


def parse_matrix(
    raw: DataFrame, source_name: str, is_one_file: bool, has_number_cells: bool = False
) -> DataFrame:
    """Return `user_id` and `vector`: the only array column, or else all columns except the id.

    An invalid row raises UserError and is never dropped, because in a file without ids that would
    renumber the users after it.
    """
    dtypes = {name: dtype for name, dtype in raw.dtypes if name != MALFORMED}
    key = next((name for name in ID_HEADERS if name in dtypes), None)
    if key and "<" in dtypes[key]:
        raise UserError(
            f"{source_name}: '{key}' has the type {dtypes[key]}, which cannot be an id."
        )
    array_names = [name for name, dtype in dtypes.items() if dtype.startswith("array")]
    if not key and not is_one_file:
        raise UserError(f"{source_name} has several files, so it needs a user_id column.")
    rows = raw.dropna("all") if key else raw
    names = array_names if len(array_names) == 1 else [name for name in dtypes if name != key]
    decimal = detect_decimal(raw, names, has_number_cells, source_name)
    columns = {name: as_number_or_text(raw[name], dtypes[name]) for name in names}
    if has_number_cells and decimal == ",":
        columns = {
            name: F.regexp_replace(column, NUMBER_CELL, "$1,$2") for name, column in columns.items()
        }
    if len(array_names) == 1:
        columns = {array_names[0]: raw[array_names[0]].try_cast("array<double>")}
    ids = as_text(raw[key], dtypes[key]) if key else F.lit("")
    malformed = raw[MALFORMED].isNotNull() if MALFORMED in raw.columns else F.lit(False)
    rows = rows.withColumns(columns | {"_id": ids, "_is_malformed": malformed})

    def parse_batch(batch: pa.RecordBatch) -> list[pa.Array]:
        vectors = (
            batch[names[0]] if len(array_names) == 1 else _parse_vectors(batch, names, decimal)
        )
        ids = parse_id(without_blanks(batch["_id"], keep_null_markers=False))
        return [ids, pc.if_else(batch["_is_malformed"], None, vectors)]

    output_types = {"user_id": "string", "vector": "array<double>"}
    rows = with_arrow_columns(rows, [], [*names, "_id", "_is_malformed"], output_types, parse_batch)
    if not key:
        rows = rows.withColumn("user_id", F.monotonically_increasing_id())
    rows = rows.localCheckpoint()
    if not key:
        rows = rows.withColumn("user_id", _compute_row_index(rows).cast("string"))
    elif (
        invalid_row := rows.groupBy("user_id").count().where("count > 1 OR user_id IS NULL").head()
    ):
        raise UserError(
            f"{source_name}: user_id '{invalid_row.user_id or ''}' is empty or on several rows."
        )
    _check_vectors(rows, source_name)
    is_named = len(names) > 1 and not all(
        re.fullmatch(GENERATED_HEADER_PATTERN, name) for name in names
    )
    return rows.withMetadata("vector", {"columns": names if is_named else []})


def get_vector_columns(vectors: DataFrame) -> list[str]:
    """Return the column names of the vector, or an empty list if the file has none."""
    return list(vectors.schema["vector"].metadata.get("columns", []))


def reorder_vector_columns(vectors: DataFrame, columns: list[str], source_name: str) -> DataFrame:
    """Order the vector as `columns`: by name if both sides have names, otherwise by index."""
    actual_columns = get_vector_columns(vectors)
    if not actual_columns or not columns or actual_columns == columns:
        return vectors
    if missing_columns := [name for name in columns if name not in actual_columns]:
        raise UserError(
            f"{source_name} has no column '{missing_columns[0]}', which the segments were "
            "fitted on."
        )
    return vectors.withColumn(
        "vector", F.array(*(F.col("vector")[actual_columns.index(name)] for name in columns))
    )


def _parse_vectors(batch: pa.RecordBatch, names: list[str], decimal: str | None) -> pa.Array:
    matrix = np.empty((len(batch), len(names)))
    for index, name in enumerate(names):
        column = without_blanks(batch[name], keep_null_markers=False)
        matrix[:, index] = to_float_array(parse_number(column, decimal))
    return as_lists(matrix)


def _compute_row_index(rows: DataFrame) -> Column:
    partition = F.expr(f"CAST(user_id DIV {ROWS_IN_PARTITION} AS int)")
    counts: dict[int, int] = dict(rows.groupBy(partition).count().collect())
    sizes = (counts.get(index, 0) for index in range(max(counts, default=0)))
    offsets = F.array(*(F.lit(offset).cast("long") for offset in accumulate(sizes, initial=0)))
    return offsets[partition] + F.col("user_id") % ROWS_IN_PARTITION


def _check_vectors(rows: DataFrame, source_name: str) -> None:
    is_invalid = F.expr("NOT coalesce(forall(vector, x -> abs(x) < 1e30), false)")
    invalid_user_id, min_length, max_length = rows.agg(
        F.first(F.when(is_invalid, F.col("user_id")), ignorenulls=True),
        F.min(F.size("vector")),
        F.max(F.size("vector")),
    ).collect()[0]
    if invalid_user_id is not None:
        raise UserError(
            f"{source_name}: the vector of user {invalid_user_id} has an empty or non-numeric "
            "value. Every column but user_id must hold numbers, without thousands separators."
        )
    if not min_length or min_length != max_length:
        raise UserError(f"{source_name} must hold vectors, all of one length.")
