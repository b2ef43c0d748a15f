"""Defines the fields of the input tables, and binds each field to a source column."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

from recsys_spark.columns import normalise_name
from recsys_spark.config import TableSettings
from recsys_spark.definitions.features import AD_CATEGORIES, PAIR_ATTRIBUTE_PREFIX
from recsys_spark.errors import UserError, suggest_name

# An "amount" is a number or a flag. "money" stays text, so that a value such as "unlimited" does
# not cause its row to be rejected.
type Kind = Literal["id", "text", "number", "flag", "amount", "money", "time"]

CURRENCY_SUFFIX = (
    r"_(in_)?(usd|eur|gbp|jpy|cny|rmb|inr|brl|cad|aud|nzd|chf|sek|nok|dkk|pln|czk|rub|try|irr|aed"
    r"|sar|krw|sgd|hkd|idr|mxn|zar)$"
)


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    required: bool = False
    aliases: tuple[str, ...] = ()
    # A regex for headers that probably hold this field. Such a header must not be ignored while the
    # field is unbound.
    similar_headers: str | None = None

    @property
    def spellings(self) -> tuple[str, ...]:
        """The accepted headers by priority. `name` is first, unless `aliases` includes it."""
        return self.aliases if self.name in self.aliases else (self.name, *self.aliases)


@dataclass(frozen=True)
class Table:
    name: str
    fields: tuple[Field, ...]
    attribute_prefix: str | None = None
    key: str | None = None


RECEIVED_TIME, VALID_FROM = Field("received_time", "time"), Field("valid_from", "time")
OUTCOME_FIELDS = (
    Field("click", "flag", required=True, aliases=("is_click", "clicked")),
    Field("order", "flag", aliases=("is_order", "ordered")),
    Field("dwell", "number", aliases=("dwell_sec",)),
)
BEHAVIOR = Table(
    "user_app_behavior",
    (
        Field("user_id", "id", required=True),
        Field("event_time", "time", required=True),
        Field("event_type", "text", required=True),
        Field("ad_id", "id", required=True),
        Field("session_id", "id"),
        Field("request_id", "id"),
        Field("position", "number"),
        Field("propensity", "number"),
        RECEIVED_TIME,
        *OUTCOME_FIELDS,
    ),
    attribute_prefix="context_",
)
FLIGHT_FIELDS = (
    Field(
        "start_time",
        "time",
        aliases=("start_date", "starts", "starts_at", "start_at", "started_at", "flight_start"),
        similar_headers=r"(^|_)(start(s|ed)?|begins?|from)(date|time)?(_|$)",
    ),
    Field(
        "end_time",
        "time",
        aliases=("end_date", "ends", "ends_at", "end_at", "ended_at", "flight_end", "expires_at"),
        similar_headers=r"(^|_)(end(s|ed)?|stop|finish|expir[a-z]+|until|to)(date|time)?(_|$)",
    ),
)
MONEY_FIELDS = (
    Field("bid", "money", aliases=("bid_amount", "max_cpc", "cpc_bid")),
    Field(
        "budget",
        "money",
        aliases=("total_budget", "lifetime_budget"),
        similar_headers=r"^(?!.*(daily|day)).*budget",
    ),
    Field(
        "daily_budget",
        "money",
        aliases=("budget_per_day", "budget_daily", "daily_cap"),
        similar_headers=r"(daily|day).*(budget|cap|limit)|budget.*(daily|day)",
    ),
    Field(
        "spent",
        "money",
        aliases=("amount_spent", "total_spent", "spend"),
        similar_headers=r"(^|_)spen[dt](_|$)",
    ),
)
ORDERS = Table(
    "user_order",
    (
        Field("order_id", "id", required=True),
        Field("user_id", "id", required=True),
        Field("order_time", "time", required=True),
        Field("product_id", "id"),
        Field("quantity", "number"),
        Field("amount", "money"),
        RECEIVED_TIME,
    ),
)
ADS = Table(
    "ads",
    (
        Field("ad_id", "id", required=True),
        Field("creative_type", "text"),
        Field("main_color", "text"),
        Field("design_style", "text"),
        Field("caption", "text"),
        Field("product_id", "id"),
        *FLIGHT_FIELDS,
        *MONEY_FIELDS,
        VALID_FROM,
    ),
    attribute_prefix="ad_attr_",
    key="ad_id",
)
PRODUCTS = Table(
    "product",
    (
        Field("product_id", "id", required=True),
        Field("category", "text"),
        Field("price", "number"),
        VALID_FROM,
    ),
    attribute_prefix="product_attr_",
    key="product_id",
)
USERS = Table(
    "users",
    (Field("user_id", "id", required=True), VALID_FROM),
    attribute_prefix="user_attr_",
    key="user_id",
)
PAIR_FEATURES = Table(
    "pair_features",
    (
        Field("user_id", "id", required=True),
        Field("valid_from", "time", required=True),
        Field("ad_id", "id"),
        Field("product_id", "id"),
        *(Field(name, "text") for name in AD_CATEGORIES),
    ),
    attribute_prefix=PAIR_ATTRIBUTE_PREFIX,
)
TABLES = (BEHAVIOR, ORDERS, ADS, PRODUCTS, USERS, PAIR_FEATURES)

USER = Field("user_id", "id", required=True, aliases=("profile_id",))
ITEM = Field("item_id", "id", required=True, aliases=("ad_id",))
INTERACTIONS = Table(
    "interactions", (USER, ITEM, Field("event_time", "time", aliases=("timestamp",)))
)
AD = Field("ad_id", "id", required=True, aliases=("item_id",))
PROPENSITY = Field("propensity", "number", required=True, aliases=("propensity_score",))
REWARD = Field("reward", "amount", required=True, aliases=("click",))
USER_AND_POSITION_FIELDS = (Field("user_id", "id"), Field("position", "number"))
POLICY_LOG = Table(
    "policy_log",
    (AD, REWARD, PROPENSITY, *USER_AND_POSITION_FIELDS),
    attribute_prefix="context_",
)
CONFIGURABLE = {table.name for table in (*TABLES, INTERACTIONS, POLICY_LOG)}

# Tables passed by a CLI flag. They have no settings, so their headers must match these names or
# aliases.
BANNER = Field("j", "id", required=True, aliases=("ad_id", "banner", "banner_id"))
SEGMENT = Field("i", "id", required=True, aliases=("segment",))
QUERY_PAIRS = Table("test", (SEGMENT, BANNER))
PREFERENCES = Table("train", (SEGMENT, BANNER, Field("p", "number", required=True)))
CAPTIONS = Table(
    "captions",
    (
        Field("ad_id", "id", required=True, aliases=("j", "id")),
        Field("caption", "text", required=True),
    ),
    key="ad_id",
)
MEMBERS = Table(
    "segments",
    (Field("user_id", "id", required=True), Field("segment", "id", required=True)),
    key="user_id",
)
LISTS = Table("lists", (USER, Field("rank", "number", required=True), ITEM))
CONTEST_LISTS = Table("contest", (USER, Field("predicted_list", "text", required=True)))
POLICY = Table(
    "policy", (AD, Field("probability", "number", required=True), *USER_AND_POSITION_FIELDS)
)
CANDIDATES = Table(
    "candidates",
    (
        USER,
        AD,
        *(Field(name, "number") for name in ("score", "p_ctr", "p_order", "pred_dwell_sec")),
        Field("recent_displays", "number"),
    ),
)
CAMPAIGNS = Table(
    "campaigns",
    (
        AD,
        *MONEY_FIELDS,
        *FLIGHT_FIELDS,
        VALID_FROM,
        Field("category", "text", aliases=("product_category",)),
    ),
    key="ad_id",
)
ARM = Field(
    "arm",
    "text",
    required=True,
    aliases=("variant", "group", "test_group", "bucket", "cohort", "treatment"),
)
ARMS = Table("arms", (USER, ARM), key="user_id")


def get_expected_headers(table: Table, settings: TableSettings) -> set[str]:
    attributes = map(normalise_name, (*settings.categorical, *settings.numeric))
    return {*_get_accepted_headers(field, settings) for field in table.fields} | set(attributes)


def find_similar_headers(
    table: Table,
    settings: TableSettings,
    headers: Collection[str],
    bindings: dict[Field, str],
    has_values_of_kind: Callable[[str, Kind], bool],
) -> dict[str, str]:
    """Map the name of each unbound field to an unused header that probably holds it."""
    unused_headers = [header for header in headers if header not in bindings.values()]
    return {
        field.name: header
        for field in table.fields
        if field.similar_headers and field not in bindings and field.name not in settings.columns
        for header in unused_headers
        if re.search(field.similar_headers, header) and has_values_of_kind(header, field.kind)
    }


def require_mapping(similar_headers: dict[str, str], source_name: str) -> None:
    for name, header in similar_headers.items():
        raise UserError(
            f"{source_name} has the column '{header}' but no {name}. Map it with --set "
            f"tables.ads.columns.{name}={header}, or set it to null if the column is unrelated."
        )


def bind_columns(
    table: Table,
    settings: TableSettings,
    headers: Collection[str],
    source_name: str,
    has_clicks: Callable[[str], bool],
) -> dict[Field, str]:
    """Return the source column of each field that is present, including the attributes.

    `has_clicks` returns whether the given source column contains a click event type.
    """
    field_names = [field.name for field in table.fields]
    for name in settings.columns:
        if name not in field_names:
            raise UserError(
                f"Unknown setting 'tables.{table.name}.columns.{name}'. "
                f"{suggest_name(name, field_names)}"
            )
    bindings: dict[Field, str] = {}
    for field in _select_fields_for_layout(table, settings, headers, has_clicks):
        accepted_headers = _get_accepted_headers(field, settings)
        matches = [name for name in accepted_headers if name in headers]
        if field.kind == "money" and not matches:
            matches = [
                name for name in headers if re.sub(CURRENCY_SUFFIX, "", name) in accepted_headers
            ]
            matches = matches if len(matches) == 1 else []  # several currencies need a mapping
        if field in (RECEIVED_TIME, VALID_FROM) and field.name not in settings.columns:
            # The column has another role, as in `start_time: valid_from`.
            matches = [name for name in matches if name not in bindings.values()]
        if matches:
            bindings[field] = matches[0]
        elif field.required or settings.columns.get(field.name):
            hint = (
                "Map the source column with "
                f"--set tables.{table.name}.columns.{field.name}=COLUMN. "
                f"If the first row is data, set tables.{table.name}.header=false."
            )
            raise UserError(
                f"{source_name} has no column '{(*accepted_headers, field.name)[0]}'; it has: "
                f"{', '.join(headers) or 'none'}.\n"
                + (hint if table.name in CONFIGURABLE else "Rename the source column.")
            )
    return bindings | _bind_attributes(table, settings, headers, source_name, bindings)


def _select_fields_for_layout(
    table: Table,
    settings: TableSettings,
    headers: Collection[str],
    has_clicks: Callable[[str], bool],
) -> list[Field]:
    """Return the fields for the layout of `table`: a log has click events or a click flag."""
    if table is not BEHAVIOR:
        return list(table.fields)
    event_type_header = normalise_name(settings.columns.get("event_type") or "event_type")
    has_flag = any(name in headers for name in _get_accepted_headers(OUTCOME_FIELDS[0], settings))
    if settings.columns.get("click") or (
        has_flag and not (event_type_header in headers and has_clicks(event_type_header))
    ):
        return [
            replace(field, required=False) if field.name == "event_type" else field
            for field in table.fields
        ]
    return [field for field in table.fields if field not in OUTCOME_FIELDS]


def _bind_attributes(
    table: Table,
    settings: TableSettings,
    headers: Collection[str],
    source_name: str,
    bindings: dict[Field, str],
) -> dict[Field, str]:
    outcome_headers = {
        column for field, column in bindings.items() if field in (*OUTCOME_FIELDS, REWARD)
    }
    kinds: dict[str, Kind] = {normalise_name(name): "text" for name in settings.categorical}
    kinds |= {normalise_name(name): "number" for name in settings.numeric}
    if kinds and not table.attribute_prefix:
        raise UserError(f"tables.{table.name} takes no categorical or numeric attributes.")
    for name in kinds:
        if name not in headers:
            raise UserError(f"{source_name} has no column '{name}'. {suggest_name(name, headers)}")
        if name in outcome_headers:
            raise UserError(
                f"{source_name}: '{name}' is an outcome, so it cannot be a feature as well."
            )
    return {Field(f"{table.attribute_prefix}{name}", kind): name for name, kind in kinds.items()}


def _get_accepted_headers(field: Field, settings: TableSettings) -> tuple[str, ...]:
    if field.name in settings.columns:
        header = settings.columns[field.name]
        return () if header is None else (normalise_name(header),)
    return field.spellings
