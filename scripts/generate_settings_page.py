"""Writes the tables of docs/configuration.md from the settings classes. `make docs` runs it."""

import ast
import inspect
import json
import re
from itertools import pairwise
from pathlib import Path

from recsys_spark.config import Config
from recsys_spark.config.section import find_section

PAGE = Path(__file__).parents[1] / "docs/configuration.md"
MARKER = "<!-- `make docs` writes the rest of this page from recsys_spark/config/. -->"
BOUND_SYMBOLS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render_page():
    sections = {"General": list(list_settings(Config, "", is_recursive=False))}
    for name, field in Config.model_fields.items():
        if find_section(field.annotation)[0]:
            sections[f"`{name}`"] = list(list_nested_settings(field, name))
    header = "| Key | Type | Default | Meaning |\n|---|---|---|---|\n"
    tables = (
        f"\n## {title}\n\n{header}" + "".join(dict.fromkeys(rows))
        for title, rows in sections.items()
    )
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + "".join(tables)


def list_settings(section, prefix, is_recursive=True):
    """Yield a table row per setting. One without a docstring raises KeyError."""
    schema, descriptions = section.model_json_schema(), read_docstrings(section)
    for name, field in section.model_fields.items():
        if not find_section(field.annotation)[0]:
            key = re.sub(r"^tables\.\w+", "tables.<name>", prefix + name)
            type_name = describe_type(schema["properties"][name], schema.get("$defs"))
            default = describe_default(field)
            yield f"| `{key}` | {type_name} | {default} | {descriptions[name]} |\n"
        elif is_recursive:
            yield from list_nested_settings(field, prefix + name)


def list_nested_settings(field, key):
    section, is_mapping = find_section(field.annotation)
    return list_settings(section, f"{key}.<name>." if is_mapping else f"{key}.")


def describe_default(field):
    if field.is_required():
        return "required"
    text = json.dumps(field.default).replace('"', "")
    return "" if field.default in (None, [], {}) else f"`{text}`"


def read_docstrings(section):
    [definition] = ast.parse(inspect.getsource(section)).body
    return {
        assignment.target.id: " ".join(next_statement.value.value.split())
        for assignment, next_statement in pairwise(definition.body)
        if isinstance(assignment, ast.AnnAssign) and isinstance(next_statement, ast.Expr)
    }


def describe_type(schema, definitions):
    if "$ref" in schema:
        return describe_type(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return describe_type(schema["anyOf"][0], definitions)
    if "enum" in schema:
        return " or ".join(f"`{value}`" for value in schema["enum"])
    if schema["type"] == "array":
        return f"list of {describe_type(schema['items'], definitions)}"
    bounds = [f"{symbol} {schema[key]:,}" for key, symbol in BOUND_SYMBOLS.items() if key in schema]
    type_name = {"object": "mapping", "string": "text"}.get(schema["type"], schema["type"])
    return f"{type_name} {' and '.join(bounds)}".strip()


if __name__ == "__main__":
    PAGE.write_text(render_page())
