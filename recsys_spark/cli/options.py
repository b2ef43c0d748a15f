"""The flags that several commands share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, Token

from recsys_spark.definitions.objectives import OBJECTIVE_NAMES
from recsys_spark.errors import UserError

MAX_TOP_K = 10_000


def create_integer_parameter(minimum: int, maximum: int, help: str) -> Parameter:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise ValueError(f"is not a whole number from {minimum} to {maximum:,}")
        return int(text)

    return Parameter(converter=create_converter(parse_integer), help=help)


def create_converter(parse: Callable[[str], Any]) -> Callable[[Any, Sequence[Token]], Any]:
    """Wrap `parse` as a Cyclopts converter.

    The message of a ValueError from `parse` is appended to the flag and its value.
    """

    def convert_tokens(_: Any, tokens: Sequence[Token]) -> Any:
        try:
            return parse(" ".join(token.value for token in tokens))
        except ValueError as error:
            raise UserError(f"{tokens[0].keyword} '{tokens[0].value}' {error}.") from None

    return convert_tokens


def parse_directory_name(text: str) -> str:
    if not re.fullmatch(r"[^\W_][\w.-]{0,99}", text):
        raise ValueError("is not a name of letters, digits, - and _")
    return text


Objective = Annotated[
    str,
    Parameter(help=f"Rank by {', '.join(OBJECTIVE_NAMES)}, lambdarank, or a declared objective."),
]
TopK = Annotated[int, create_integer_parameter(1, MAX_TOP_K, "The length of each user's list.")]
Timestamp = Annotated[
    str | None, Parameter(help="The ISO time to rank at; by default just after the log ends.")
]
AsOf = Annotated[str | None, Parameter(help="An ISO time; run as if the logs ended then.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    conf: Annotated[Path | None, Parameter(help="A YAML file of settings.")] = None
    set: Annotated[
        Sequence[str],
        Parameter(help="Change one setting, as KEY=VALUE. Can be repeated.", show_default=False),
    ] = ()
    verbose: Annotated[bool, Parameter(help="Show Spark's log and full error traces.")] = False
    # Spark options with the credentials that `main` extracted from the URIs in the arguments.
    s3_options: Annotated[dict[str, str | bool] | None, Parameter(parse=False)] = field(
        default=None
    )


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SparkOptions(CommonOptions):
    master: Annotated[
        str | None, Parameter(help="The Spark master; by default spark-submit's, or local[*].")
    ] = None
    remote: Annotated[
        str | None, Parameter(help="A Spark Connect server to run on, as sc://HOST:PORT.")
    ] = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ArtifactOptions(SparkOptions):
    artifact_dir: Annotated[str, Parameter(help="The directory or URI of the results.")] = (
        "artifacts"
    )


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class DataOptions(ArtifactOptions):
    data_dir: Annotated[str, Parameter(help="The directory or URI of the input tables.")] = "data"
    as_of: AsOf = None
