"""Parses Arrow strings to ids, text, numbers and flags. An unparsable value becomes null."""

import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.columns import FLOAT_INTEGER_PATTERN

NULL_MARKERS = pa.array(
    ["", "-", "na", "n/a", "#n/a", "<na>", "nan", "nat", "\\n", "null", "(null)", "none", "nil"]
)
NULL_ID_MARKERS = pa.array(["undefined", "(not set)", "00000000-0000-0000-0000-000000000000"])
SPREADSHEET_ERROR = r"^#(DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!|SPILL!|CALC!|N/A)$"
JSON_CONTAINER = r'^(\{".*\}|\[.*\])$'
TRUE_WORDS, FALSE_WORDS = pa.array(["t", "true", "y", "yes"]), pa.array(["f", "false", "n", "no"])
PADDING = " \t\r\n\u00a0\ufeff"
SPACES = " \u00a0\u202f"
# An id in exponent notation, which lost digits when it was stored as a float.
ROUNDED_ID = r"^-?\d\.\d+[eE]\+?\d+$"
PLAIN_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
DECIMAL_POINT_PATTERN = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
DECIMAL_COMMA_PATTERN = rf"^[-+]?(\d*|[1-9]\d{{0,2}}([.{SPACES}]\d{{3}})+)(,\d+([eE][-+]?\d+)?)?$"


def without_blanks(column: pa.Array, keep_null_markers: bool) -> pa.Array:
    """Trim `column`, and set empty strings and NaN to null.

    NULL_MARKERS such as 'null' also become null, unless `keep_null_markers` is set, as for text
    fields.
    """
    if column.type != pa.string():
        return _set_null_where(pc.is_null(column, nan_is_null=True), column)
    text = pc.utf8_trim(column, PADDING)
    is_blank = pc.less_equal(pc.binary_length(text), 0 if keep_null_markers else 6)
    if pc.any(is_blank).as_py() and not keep_null_markers:
        is_blank = pc.is_in(pc.ascii_lower(text), NULL_MARKERS)
    return _set_null_where(is_blank, text)


def parse_text(text: pa.Array) -> pa.Array:
    """Strip the '.0' that a spreadsheet or pandas appends to whole numbers.

    Spreadsheet errors and text with the replacement character U+FFFD become null.
    """
    if _buffer_contains(text, "."):
        text = pc.replace_substring_regex(text, FLOAT_INTEGER_PATTERN, r"\1")
    text = without_matches(text, SPREADSHEET_ERROR, "#")
    return without_matches(text, "\ufffd", "\ufffd")


def parse_id(text: pa.Array) -> pa.Array:
    text = without_matches(parse_text(text), ROUNDED_ID, ".")
    return without_matches(text, JSON_CONTAINER, "{", "[")


def parse_money(text: pa.Array, decimal: str | None) -> pa.Array:
    """Rewrite numbers so that they parse equally under any `decimal`. Other text is unchanged."""
    canonical = parse_number(text, decimal).cast(pa.string())
    return pc.coalesce(pc.replace_substring_regex(canonical, r"^(-?\d+\.\d+)$", r"\1e0"), text)


def without_matches(text: pa.Array, pattern: str, *markers: str) -> pa.Array:
    """Set values that match `pattern` to null. Every match must contain one of the `markers`."""
    if any(_buffer_contains(text, marker) for marker in markers):
        return _set_null_where(pc.match_substring_regex(text, pattern), text)
    return text


def without_values(column: pa.Array, values: pa.Array) -> pa.Array:
    """Set the elements of `column` that equal one of the strings in `values` to null."""
    if column.type != pa.string():
        values = parse_number(values, ".").drop_null()
    return _set_null_where(pc.is_in(column, values), column) if len(values) else column


def parse_number(column: pa.Array, decimal: str | None) -> pa.Array:
    """Parse `column` to finite doubles.

    If `decimal` is None, a comma is accepted only where it is unambiguous: 1,5 but not 1,500.
    """
    if column.type == pa.string():
        distinct = column.dictionary_encode()
        column = _parse_number_text(distinct.dictionary, decimal).take(distinct.indices)
    return _set_null_where(pc.invert(pc.is_finite(column)), column)


def parse_flag(column: pa.Array) -> pa.Array:
    number = parse_number(column, ".")
    is_true, is_false = pc.equal(number, 1), pc.equal(number, 0)
    if column.type == pa.string():
        word = pc.ascii_lower(column)
        is_true, is_false = (
            pc.coalesce(is_true, pc.is_in(word, TRUE_WORDS)),
            pc.coalesce(is_false, pc.is_in(word, FALSE_WORDS)),
        )
    return pc.if_else(pc.or_(is_true, is_false), is_true.cast(pa.int32()), None)


def parse_amount(column: pa.Array, decimal: str | None) -> pa.Array:
    number = parse_number(column, decimal)
    return (
        pc.coalesce(number, parse_flag(column).cast(pa.float64())) if number.null_count else number
    )


def _parse_number_text(text: pa.Array, decimal: str | None) -> pa.Array:
    def cast_to_double(normalized_text: pa.Array, mask: pa.Array) -> pa.Array:
        is_number = pc.and_(mask, pc.match_substring_regex(normalized_text, PLAIN_NUMBER))
        return pc.utf8_ltrim(pc.if_else(is_number, normalized_text, None), "+").cast(pa.float64())

    plain_numbers = cast_to_double(text, pc.is_valid(text))
    if decimal != "," and not plain_numbers.null_count:
        return plain_numbers
    matches_point, matches_comma = (
        pc.match_substring_regex(text, pattern)
        for pattern in (DECIMAL_POINT_PATTERN, DECIMAL_COMMA_PATTERN)
    )
    normalized_comma_text = pc.replace_substring(
        pc.replace_substring_regex(text, f"[.{SPACES}]", ""), ",", "."
    )
    if decimal == ",":
        has_exponent = pc.match_substring_regex(text, r"^[-+]?\d+(\.\d+)?[eE]")
        return pc.coalesce(
            cast_to_double(normalized_comma_text, matches_comma),
            pc.if_else(has_exponent, plain_numbers, None),
        )
    if decimal == ".":
        matches_comma = pc.invert(
            pc.or_(pc.match_substring_regex(text, "[.,]"), pc.invert(matches_comma))
        )
    # A point is an unambiguous thousands separator only if the value also has a decimal comma.
    is_dotted = pc.and_not(pc.match_substring(text, "."), pc.match_substring(text, ","))
    return pc.coalesce(
        plain_numbers,
        cast_to_double(
            pc.replace_substring(text, ",", ""), pc.and_not(matches_point, matches_comma)
        ),
        cast_to_double(
            normalized_comma_text, pc.and_not(matches_comma, pc.or_(matches_point, is_dotted))
        ),
    )


def _set_null_where(mask: pa.Array, column: pa.Array) -> pa.Array:
    return pc.if_else(mask, None, column) if pc.any(mask).as_py() else column


def _buffer_contains(text: pa.Array, substring: str) -> bool:
    """Return whether the data buffer of `text` contains `substring`.

    One search of the buffer is much faster than one per value, but can give a false positive.
    """
    return substring.encode() in bytes(text.buffers()[2] or b"")
