"""The input columns that declarations name. They are ingested, but are no model inputs."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from recsys_spark.config import Declarations, RuleSettings
from recsys_spark.definitions.conditions import list_column_paths
from recsys_spark.definitions.default_features import define_default_features
from recsys_spark.definitions.expressions import list_variables
from recsys_spark.definitions.features import is_ad_column, is_display_input
from recsys_spark.errors import UserError

# "order" is the table of orders, or the log if orders are a flag on its displays.
type Entity = Literal["ad", "product", "user", "event", "order"]

BUILT_IN_EVENTS = ("display", "click", "dwell", "order")
PREDICTION_PREFIXES = ("p_", "pred_")
PREFIX_BY_ENTITY = {
    "ad": "ad_column_",
    "product": "product_column_",
    "user": "user_column_",
    "event": "event_column_",
    "order": "event_column_",
}


@dataclass(frozen=True)
class DeclaredColumn:
    entity: Entity
    source_name: str  # a standard column name, or else a header
    setting: str  # the key of the declaration
    is_numeric: bool = False  # otherwise the values decide
    is_optional: bool = False

    @property
    def name(self) -> str:
        return PREFIX_BY_ENTITY[self.entity] + self.source_name

    def find_name(self, column_names: Collection[str]) -> str:
        """Return its name in a snapshot, which may have it as a feature without a declaration."""
        entity, name = self.entity, self.source_name
        candidates = [self.name, f"{entity}_attr_{name}", f"{entity}_{name}"]
        if entity == "ad" or name == f"{entity}_id":
            candidates.insert(1, name)
        for candidate in candidates:
            if candidate in column_names:
                return candidate
        raise UserError(
            f"{self.setting} names the {entity} column '{name}', which the stored log does not "
            "have. Read the logs again with this setting: run `recsys-spark rank --data-dir`."
        )


def is_declared_column(name: str) -> bool:
    return name.startswith(tuple(PREFIX_BY_ENTITY.values()))


def list_declared_columns(declarations: Declarations) -> list[DeclaredColumn]:
    columns = list_rule_columns(declarations.rules)
    for name, feature in declarations.features.items():
        names = [path[-1] for path in list_column_paths(feature.where)] if feature.where else []
        columns += _list_event_columns(
            f"features.custom.{name}", feature.event, feature.column, names
        )
    for name, target in declarations.targets.items():
        columns += _list_event_columns(f"targets.{name}", target.event, target.column, [])
    for name, expression in declarations.objectives.items():
        columns += [
            DeclaredColumn("ad", variable, f"objectives.{name}", is_numeric=True)
            for variable in list_variables(expression)
            if not variable.startswith(PREDICTION_PREFIXES)
            and not _is_ad_feature(variable, declarations)
        ]
    return columns


def list_rule_columns(rules: RuleSettings) -> list[DeclaredColumn]:
    return [*list_eligibility_columns(rules), *filter(None, [find_diversity_column(rules)])]


def list_eligibility_columns(rules: RuleSettings) -> list[DeclaredColumn]:
    entities: dict[str, Entity] = {"ad": "ad", "product": "product", "user": "user"}
    paths = list_column_paths(rules.eligibility) if rules.eligibility else ()
    return [DeclaredColumn(entities[table], name, "rules.eligibility") for table, name in paths]


def find_diversity_column(rules: RuleSettings) -> DeclaredColumn | None:
    if not rules.diversity:
        return None
    name, setting = rules.diversity.column.removeprefix("ad_attr_"), "rules.diversity.column"
    if name.startswith("product_") and name != "product_id":
        return DeclaredColumn("product", name[len("product_") :].removeprefix("attr_"), setting)
    return DeclaredColumn("ad", name, setting)


def list_custom_events(declarations: Declarations) -> dict[str, str]:
    """Map the key of each declaration to its event, unless that is a built-in event."""
    events = {f"features.custom.{name}": f.event for name, f in declarations.features.items()}
    events |= {f"targets.{name}": target.event for name, target in declarations.targets.items()}
    return {setting: event for setting, event in events.items() if event not in BUILT_IN_EVENTS}


def _list_event_columns(
    setting: str, event: str, value_column: str | None, condition_columns: list[str]
) -> list[DeclaredColumn]:
    entity: Entity = "order" if event == "order" else "event"
    columns = [
        DeclaredColumn(entity, name, setting, is_numeric=name == value_column)
        for name in filter(None, [value_column, *condition_columns])
        if not is_display_input(name)
    ]
    if event not in BUILT_IN_EVENTS:  # such as a cart event, which has a product but no ad
        columns.append(DeclaredColumn(entity, "product_id", setting, is_optional=True))
    return columns


def _is_ad_feature(name: str, declarations: Declarations) -> bool:
    default_names = (feature.name for feature in define_default_features({}, []))
    is_recent_history = name.startswith("ad_") and "h_prior_" in name
    return (
        is_ad_column(name) or is_recent_history or name in (*default_names, *declarations.features)
    )
