"""Detects the decimal separator of a table from the numbers in its first rows."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from recsys_spark.columns import IS_SEMICOLON_SEPARATED
from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.values import DECIMAL_COMMA_PATTERN, DECIMAL_POINT_PATTERN, PADDING

SAMPLE_VALUE_COUNT = 100_000  # the sample is collected on the driver
DOTTED_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
COMMA_THOUSANDS = r"^[-+]?[1-9]\d{0,2},\d{3}$"
# The text form of a numeric value from a workbook or a JSON file. It has a decimal point, whichever
# separator the text values use.
NUMBER_CELL = r"^(-?\d+)\.(\d+([eE][-+]?\d+)?)$"


def detect_decimal(
    rows: DataFrame,
    names: Sequence[str],
    has_number_cells: bool,
    source_name: str,
    setting: str | None = None,
) -> str | None:
    """Return the decimal separator of the string columns in `names`, or None if it is unknown."""
    names = [name for name, dtype in rows.dtypes if name in names and dtype == "string"]
    if not names:
        return None
    sample = rows.select(*names).limit(max(SAMPLE_VALUE_COUNT // len(names), 100)).toArrow()
    values = pa.chunked_array([*column.chunks for column in sample.columns], pa.string()).unique()
    if has_number_cells:
        values = values.filter(pc.invert(pc.match_substring_regex(values, NUMBER_CELL)))
    values = pc.utf8_trim(values, PADDING)

    def find_matches(pattern: str) -> set[str]:
        return set(values.filter(pc.match_substring_regex(values, pattern)).to_pylist())

    dotted_thousands = find_matches(DOTTED_THOUSANDS)
    # pandas writes whole numbers as 1.0, whichever separator the text values use.
    ambiguous_values = (
        dotted_thousands | find_matches(COMMA_THOUSANDS) | find_matches(r"^[^.,]*(\.0)?$")
    )
    has_comma = bool(find_matches(DECIMAL_COMMA_PATTERN) - ambiguous_values)
    has_point = bool(
        (find_matches(DECIMAL_POINT_PATTERN) | find_matches(NUMBER_CELL)) - ambiguous_values
    )
    if has_comma != has_point and not (has_comma and find_matches(r"\.0$")):
        return "," if has_comma else "."
    is_semicolon_file = any(rows.schema[n].metadata.get(IS_SEMICOLON_SEPARATED) for n in names)
    if dotted_thousands and (has_comma or is_semicolon_file):
        hint = "Save the file with commas between its columns and without thousands separators."
        hint = f"Set {setting} to the decimal separator, ',' or '.'." if setting else hint
        raise UserError(
            f"{source_name}: the point in '{min(dotted_thousands)}' could be a decimal point or "
            f"a thousands separator. {hint}"
        )
    return None
