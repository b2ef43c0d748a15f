"""SQL conditions, which DuckDB parses and evaluates on Arrow tables."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

lazy import duckdb
lazy import pyarrow as pa

from recsys_spark.columns import normalise_name
from recsys_spark.errors import UserError


@cache
def _get_connection() -> Any:
    # Text is compared without regard to case, as categories are everywhere.
    return duckdb.connect(
        config={"enable_external_access": False, "threads": 1, "default_collation": "nocase"}
    )


@cache
def list_column_paths(condition: str) -> tuple[tuple[str, ...], ...]:
    """Return the columns of `condition`, each split at its dots.

    >>> list_column_paths("ad.Status = 'a.b' OR price > 1")
    (('ad', 'status'), ('price',))
    """
    cursor = _get_connection().cursor()
    cursor.execute("SELECT json_serialize_sql(?)", [f"SELECT {condition}"])
    tree = json.loads(cursor.fetchall()[0][0])
    if tree["error"]:
        raise UserError(f"The condition `{condition}` is not valid SQL: {tree['error_message']}.")
    query, nodes = tree["statements"][0]["node"], list(_iterate_nodes(tree))
    if (
        len(tree["statements"]) > 1
        or len(query.get("select_list", ())) != 1
        or query["from_table"]["type"] != "EMPTY"
        or query["where_clause"]
        or query["select_list"][0]["alias"]
        or any(node.get("class") in ("SUBQUERY", "WINDOW", "STAR") for node in nodes)
    ):
        raise UserError(f"The condition `{condition}` must be one expression over one row.")
    for node in nodes:
        if node.get("class") == "FUNCTION" and not node["is_operator"]:
            _require_deterministic_function(condition, node["function_name"].lower())
    paths = [node["column_names"] for node in nodes if node.get("class") == "COLUMN_REF"]
    for name in (*path for path in paths):
        if name.lower() != (expected := normalise_name(name)):
            raise UserError(f"The condition `{condition}` must name '{name}' as {expected}.")
    return tuple(dict.fromkeys(tuple(map(str.lower, path)) for path in paths))


def _require_deterministic_function(condition: str, name: str) -> None:
    """A function such as now() would ignore the ranking timestamp."""
    cursor = _get_connection().cursor()
    cursor.execute("SELECT stability FROM duckdb_functions() WHERE function_name = ?", [name])
    stabilities = {row[0] for row in cursor.fetchall()}
    if not stabilities or stabilities - {"CONSISTENT", None}:
        cause = "is not deterministic" if stabilities else "does not exist"
        raise UserError(f"The condition `{condition}` calls {name}, which {cause}.")


def _iterate_nodes(tree: Any) -> Iterator[dict[str, Any]]:
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from _iterate_nodes(child)


def erase_null_type(values: Any) -> Any:
    """Give a column without any value no type, so that it compares with both text and numbers."""
    return pa.nulls(len(values)) if values.null_count == len(values) else values


def evaluate_condition(condition: str, rows: pa.Table) -> Any:
    """Return a boolean NumPy array with a value for each of `rows`. A null result is false."""
    try:
        expression = duckdb.SQLExpression(condition).cast(duckdb.sqltypes.BOOLEAN)
        result = _get_connection().cursor().from_arrow(rows).select(expression).to_arrow_table()
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"The condition `{condition}` cannot be evaluated. {cause}") from None
    if len(result) != len(rows):
        raise UserError(f"The condition `{condition}` must be one expression over one row.")
    return result.column(0).fill_null(False).to_numpy()
