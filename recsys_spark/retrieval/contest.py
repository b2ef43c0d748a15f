"""The contest's list format: one field such as "[124, 125]". It is parsed, never evaluated."""

import json
import re
from collections.abc import Iterable

from pyspark.sql import Column
from pyspark.sql import functions as F

from recsys_spark.columns import FLOAT_INTEGER_PATTERN
from recsys_spark.ingest.parsing.casts import trim_padding
from recsys_spark.ingest.parsing.values import ROUNDED_ID

HEADER = ("profile_id", "predicted_list")
QUOTED_ID = r'"(?:[^"\\]|\\.)*"' + r"|'[^']*'"
UNQUOTED_ID = r"(?<=[\[,])\s*([\w.:-]+)\s*(?=[,\]])"


def parse_list(value: Column) -> Column:
    """Return an array of ids, or null if `value` is not a single flat list of ids."""
    # Quote the ids first, because JSON does not allow numbers with leading zeros, such as 007.
    text = F.when(value.rlike("[\"']"), value).otherwise(
        F.regexp_replace(value, UNQUOTED_ID, '"$1"')
    )
    ids = F.transform(F.from_json(text, "array<string>"), _normalise_item_id)
    is_flat = F.regexp_replace(value, QUOTED_ID, "").rlike(r"^\[[^\[\]{}]*\]$")
    return F.when(is_flat & F.forall(ids, lambda item: F.length(item) > 0), ids)


def _normalise_item_id(item: Column) -> Column:
    return F.when(
        ~item.rlike(ROUNDED_ID), F.regexp_replace(trim_padding(item), FLOAT_INTEGER_PATTERN, "$1")
    )


def format_list(ids: Iterable[str]) -> str:
    """
    >>> format_list(["124", "007", "a,b"])
    '[124, "007", "a,b"]'
    """
    literals = (
        text if re.fullmatch(r"0|-?[1-9][0-9]*", text) else json.dumps(text) for text in ids
    )
    return f"[{', '.join(literals)}]"
