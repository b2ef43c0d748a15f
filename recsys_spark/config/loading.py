from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from recsys_spark.config.section import find_section
from recsys_spark.config.settings import Config
from recsys_spark.errors import UserError, suggest_name


def load_config(path: Path | None = None, overrides: Sequence[str] = ()) -> Config:
    """Return the defaults, overridden by the YAML file `path` and then by each `key=value`."""
    values = _read_yaml_file(path) if path else {}
    for override in overrides:
        _apply_override(values, override)
    return validate_settings(values)


def validate_settings(values: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UserError(
            "\n".join(_format_validation_error(detail) for detail in error.errors()[:5])
        ) from None


def _read_yaml_file(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    # PyYAML's message quotes the line, which may contain a password.
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(f"The conf file {path} is not valid YAML at line {line}.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the conf file {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must contain 'key: value' settings.")
    return values


def _apply_override(values: dict[str, Any], override: str) -> None:
    key, separator, text = override.partition("=")
    if not separator:
        raise UserError("--set takes key=value, such as train.trees=100.")
    # Spark option keys contain dots, so they are not split.
    *parents, leaf = ["spark", key] if key.startswith("spark.") else key.split(".")
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    try:
        # Keep scalars as strings for pydantic to convert, because YAML would parse 007 as 7.
        is_structured = text.startswith(("[", "{")) or text == "null"
        values[leaf] = yaml.safe_load(text) if is_structured else text
    except yaml.YAMLError:
        raise UserError(f"--set {key}: the value is not a valid list or mapping.") from None


def _format_validation_error(detail: ErrorDetails) -> str:
    path = [str(part) for part in detail["loc"] if part != "[key]"]
    if detail["type"] != "extra_forbidden":
        return f"Setting {'.'.join(path)}: {detail['msg'].removeprefix('Value error, ')}."
    section: Any = Config
    for part in (parts := iter(path[:-1])):
        section, is_mapping = find_section(section.model_fields[part].annotation)
        if is_mapping:
            next(parts)
    return f"Unknown setting '{'.'.join(path)}'. {suggest_name(path[-1], section.model_fields)}"
