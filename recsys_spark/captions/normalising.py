"""Normalises equivalent spellings of a caption to one canonical form."""

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column
from pyspark.sql import functions as F

MAX_CHARACTERS = 512
CANONICAL_LETTERS = {"ي": "ی", "ى": "ی", "ك": "ک", "ۀ": "ه", "ة": "ه", "أ": "ا", "إ": "ا", "٪": "%"}
ASCII_DIGITS = {
    digit: str(value)
    for digits in ("۰۱۲۳۴۵۶۷۸۹", "٠١٢٣٤٥٦٧٨٩")
    for value, digit in enumerate(digits)
}
# Arabic diacritics, tatweel, the zero-width joiner, bidirectional controls and the BOM.
DIACRITICS_AND_BIDI_PATTERN = (
    "[\u064b-\u065f\u0670\u0640\u200d-\u200f\u202a-\u202e\u2066-\u2069\ufeff]"
)
# The parts of a Persian word may be separated by a zero-width non-joiner, a space or both.
WHITESPACE_PATTERN = "(?U)[\\s\u200b\u200c]+"


def normalise_caption(caption: Column) -> Column:
    """Normalise `caption` and truncate it to `MAX_CHARACTERS`. Null becomes the empty string."""

    # NFKC maps Arabic presentation forms, as in text copied from a PDF, to base letters.
    @F.arrow_udf("string")  # type: ignore[call-overload]
    def normalise_nfkc(text: pa.Array) -> pa.Array:
        return pc.utf8_normalize(text, "NFKC")

    replacements = CANONICAL_LETTERS | ASCII_DIGITS
    text = F.translate(
        normalise_nfkc(F.coalesce(caption, F.lit(""))),
        "".join(replacements),
        "".join(replacements.values()),
    )
    text = F.regexp_replace(
        F.regexp_replace(text, DIACRITICS_AND_BIDI_PATTERN, ""), WHITESPACE_PATTERN, " "
    )
    return F.trim(F.substring(F.trim(text), 1, MAX_CHARACTERS))
