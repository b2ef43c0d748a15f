"""Parses a batch of source values to typed fields, with a rejection reason per invalid row."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.arrays.tables import Columns, factorize_column
from recsys_spark.columns import (
    ACTIVITY,
    ANONYMOUS_PREFIX,
    CLICK,
    DISPLAY,
    MAX_VALID_TS,
    MIN_VALID_TS,
)
from recsys_spark.config import EventSettings
from recsys_spark.ingest.parsing import values
from recsys_spark.ingest.schema import (
    BEHAVIOR,
    CAPTIONS,
    CONFIGURABLE,
    RECEIVED_TIME,
    Field,
    Table,
)

# Required fields that may be null. The log needs `ad_id` and `click` for some event kinds only.
NULLABLE_REQUIRED_FIELDS = {
    (BEHAVIOR.name, "ad_id"),
    (BEHAVIOR.name, "click"),
    (CAPTIONS.name, "caption"),
}
# A numeric entry of `null_values`, such as 0, applies only to the fields that match this regex.
NUMERIC_NULL_FIELD_PATTERN = r"(user|order|session|request)_id|(user|ad|product)_attr_.*"
FULL_WIDTH_TO_ASCII = {ord(letter) + 0xFEE0: letter for letter in ascii_lowercase}
PARSE_ERROR_BY_KIND = {
    "id": "is a rounded number, an object, a formula error or not UTF-8; save ids as UTF-8 text",
    "text": "is a formula error or not UTF-8 text; save the file as UTF-8",
    "money": "is not text",
    "number": "is not a clear number; for 1,500 set tables.{table}.decimal",
    "amount": "is not a clear number",
    "flag": "is not 0, 1, true or false",
    "time": (
        "is not a time in a known form; set tables.{table}.time_format, or timezone for an "
        "abbreviation such as CST"
    ),
}

type Check = tuple[pa.Array, str]


@dataclass(frozen=True)
class RowParser:
    """Parses the fields of a batch.

    Spark has already parsed the times, and put the text of unparsable ones in `_unread_<field>`.
    """

    table: Table
    headers: dict[Field, str]
    decimal: str | None
    events: EventSettings
    null_values: Sequence[str]

    def __call__(self, batch: pa.RecordBatch) -> Columns:
        fields: Columns = {}
        is_blank: Columns = {}
        for field in self.headers:
            fields[field.name], is_blank[field.name] = self._parse_field(batch, field)
        if self.table == BEHAVIOR and pc.any(is_blank["user_id"]).as_py():
            generated_ids = _generate_anonymous_ids(fields)
            fields["user_id"] = pc.if_else(is_blank["user_id"], generated_ids, fields["user_id"])
            is_blank["user_id"] = pc.and_(is_blank["user_id"], generated_ids.is_null())
        checks = [
            *self._generate_field_checks(field, fields[field.name], is_blank[field.name])
            for field in self.headers
        ]
        if self.table == BEHAVIOR:
            fields |= self._classify_events(fields, len(batch))
            checks += _generate_event_checks(fields)
        reason = batch["reason"]
        for is_invalid, message in checks:
            if pc.any(is_invalid).as_py():
                reason = pc.coalesce(
                    reason, pc.if_else(is_invalid, message, pa.scalar(None, pa.string()))
                )
        return fields | {"reason": reason}

    def _parse_field(self, batch: pa.RecordBatch, field: Field) -> tuple[pa.Array, pa.Array]:
        """Return the parsed values of `field`, and a mask of the blank source values."""
        null_values = pa.array(self.null_values, pa.string())
        if not re.fullmatch(NUMERIC_NULL_FIELD_PATTERN, field.name):
            null_values = null_values.filter(values.parse_number(null_values, ".").is_null())
        if field.kind == "time":
            unparsed_text = values.without_blanks(batch[f"_unread_{field.name}"], False)
            unparsed_text = values.without_values(unparsed_text, null_values)
            return batch[field.name], pc.and_(batch[field.name].is_null(), unparsed_text.is_null())
        # "NA" is also a country code, so text and money fields keep such null markers.
        source_values = values.without_blanks(batch[field.name], field.kind in ("text", "money"))
        source_values = values.without_values(source_values, null_values)
        if field.kind == "id":
            source_values = values.without_values(source_values, values.NULL_ID_MARKERS)
        if field.kind == "text":
            source_values = values.without_matches(
                source_values, r"^(#N/A|\\N|NULL)$", "#", "\\", "NULL"
            )
        if field.kind == "money":
            return values.parse_money(source_values, self.decimal), source_values.is_null()
        if field.kind == "number":
            return values.parse_number(source_values, self.decimal), source_values.is_null()
        if field.kind == "amount":
            return values.parse_amount(source_values, self.decimal), source_values.is_null()
        parse = {"flag": values.parse_flag, "id": values.parse_id, "text": values.parse_text}
        return parse[field.kind](source_values), source_values.is_null()

    def _generate_field_checks(
        self, field: Field, value: pa.Array, is_blank: pa.Array
    ) -> Iterator[Check]:
        header, table = self.headers[field], self.table.name
        parse_error = f"{header} {PARSE_ERROR_BY_KIND[field.kind].format(table=table)}"
        if table not in CONFIGURABLE:  # drop the hint, since this table has no settings
            parse_error = parse_error.split(";")[0]
        yield pc.and_not(value.is_null(), is_blank), parse_error
        if field.required and (table, field.name) not in NULLABLE_REQUIRED_FIELDS:
            yield is_blank, f"{header} is empty or a null marker"
        # An open end, as in `end_time` or a first `valid_from`, can be the year 9999 or 1900.
        if field.kind == "time" and not self.table.key and field != RECEIVED_TIME:
            is_out_of_range = pc.or_(pc.less(value, MIN_VALID_TS), pc.greater(value, MAX_VALID_TS))
            yield is_out_of_range, f"{header} is not in 1971-2089"

    def _classify_events(self, fields: Columns, row_count: int) -> Columns:
        if "event_type" not in fields:
            return {"kind": pa.array(np.full(row_count, DISPLAY, np.int8))}
        # If the log has a `click` flag, a click event would count the click twice.
        kind_by_type = {
            event_type.strip().lower(): CLICK
            for event_type in self.events.click
            if "click" not in fields
        }
        kind_by_type |= {event_type.strip().lower(): DISPLAY for event_type in self.events.display}
        event_types, codes = factorize_column(fields["event_type"])
        event_types = [event_type.lower() for event_type in event_types.to_pylist()]
        normalized_types = (
            event_type.translate(FULL_WIDTH_TO_ASCII).strip(".,;:!*'\" ")
            for event_type in event_types
        )
        kinds = [
            kind_by_type.get(event_type, kind_by_type.get(normalized_type, ACTIVITY))
            for event_type, normalized_type in zip(event_types, normalized_types, strict=True)
        ]
        return {
            "event_type": pa.array([*event_types, None], pa.string()).take(codes),
            "kind": pa.array(np.array([*kinds, ACTIVITY], np.int8)[codes]),
        }


def _generate_event_checks(fields: Columns) -> Iterator[Check]:
    kind = fields["kind"]
    is_ad_event = pc.not_equal(kind, ACTIVITY)
    yield pc.and_(is_ad_event, fields["ad_id"].is_null()), "a display or click has no ad id"
    if "click" in fields:
        yield pc.and_(pc.equal(kind, DISPLAY), fields["click"].is_null()), "the click flag is empty"
    if "dwell" in fields:
        yield pc.less(fields["dwell"], 0), "dwell is negative"


def _generate_anonymous_ids(fields: Columns) -> pa.Array:
    """Return a user id for each event, or null if clicks could not be matched to its display.

    Click events are matched to their display through `session_id` or `request_id`.
    """
    if "click" in fields:
        hashes = hash_rows(
            pa.table(fields), [name for name in fields if name != RECEIVED_TIME.name]
        )
        keys = [fields.get("request_id"), pa.array(hashes).cast(pa.string())]
    else:
        keys = [fields.get("session_id"), fields.get("request_id")]
    nulls = pa.nulls(len(fields["user_id"]), pa.string())
    key = pc.coalesce(*(key for key in keys if key is not None), nulls)
    return pc.binary_join_element_wise(ANONYMOUS_PREFIX, key, "")
