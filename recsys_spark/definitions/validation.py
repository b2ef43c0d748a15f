"""Checks the declarations against each other and against the settings, without reading data."""

from collections.abc import Iterator

from recsys_spark.columns import normalise_name
from recsys_spark.config import Config
from recsys_spark.definitions.conditions import list_column_paths
from recsys_spark.definitions.custom_features import define_custom_features
from recsys_spark.definitions.declared_columns import (
    PREDICTION_PREFIXES,
    is_declared_column,
    list_custom_events,
)
from recsys_spark.definitions.default_features import define_default_features
from recsys_spark.definitions.expressions import list_variables
from recsys_spark.definitions.features import (
    AD_CATEGORIES,
    ID_KEYS,
    PAIR_ATTRIBUTE_PREFIX,
    PREFIX_BY_SOURCE,
    TABLE_BY_SOURCE,
    Feature,
    is_display_input,
)
from recsys_spark.definitions.objectives import LAMBDARANK, OBJECTIVE_NAMES
from recsys_spark.definitions.targets import DEFAULT_TARGETS, LABEL_NAMES, define_targets
from recsys_spark.errors import UserError, suggest_name

# The columns of the samples, the snapshot and the training data that are no features.
RESERVED_NAMES = (
    *ID_KEYS,
    *("event_time", "ts", "split", "request_id", "session_id", "session_start", "propensity"),
    *("segment", "position", "caption", "bid", "label", "weight", "draw", "group", "group_id"),
    *("is_validation", "is_unseen", "retrieved", "preference", "excluded_ads", "pairs"),
    "is_stopped",
)
RESERVED_PREFIXES = (
    *PREFIX_BY_SOURCE.values(),
    *PREDICTION_PREFIXES,
    PAIR_ATTRIBUTE_PREFIX,
    *("label_", "learn_", "pairs_", "score_", "published_", "backtest_"),
)

type Errors = Iterator[tuple[str, str]]  # the key of a setting, and what is wrong with it


def validate_declarations(config: Config) -> None:
    is_categorical = dict.fromkeys((*ID_KEYS, *AD_CATEGORIES), True)
    is_categorical |= {"product_price": False, "position": False}
    for source, table_name in TABLE_BY_SOURCE.items():
        table = getattr(config.tables, table_name)
        for name in (*table.categorical, *table.numeric):
            feature_name = PREFIX_BY_SOURCE[source] + normalise_name(name)
            is_categorical[feature_name] = name not in table.numeric
    if config.tables.pair_features.categorical:
        raise UserError("Setting tables.pair_features: list its features under numeric.")
    defaults = define_default_features(is_categorical, config.features.recent_hours)
    custom = define_custom_features(config.declarations, is_categorical)
    for errors in (
        _find_feature_errors(custom, defaults, is_categorical),
        _find_event_errors(config),
        _find_target_errors(config),
        _find_objective_errors(config, [*defaults, *custom]),
        _find_rule_errors(config),
    ):
        for setting, message in errors:
            raise UserError(f"Setting {setting}: {message}")


def _find_feature_errors(
    custom: list[Feature], defaults: list[Feature], is_categorical: dict[str, bool]
) -> Errors:
    used_names = {*RESERVED_NAMES, *(feature.name for feature in defaults)}
    key_names = [name for name in is_categorical if is_categorical[name]]
    for name, history in ((item.name, item.aggregation) for item in custom if item.aggregation):
        setting = f"features.custom.{name}"
        if name in used_names or name.startswith(RESERVED_PREFIXES) or is_declared_column(name):
            yield setting, "this name or its prefix is in use. Choose another name."
        for key in (key for key in history.keys if key not in key_names):
            hint = "List a further column under tables.<name>.categorical."
            yield setting, f"'{key}' is no key. {suggest_name(key, key_names)} {hint}"
        if history.event == "dwell":
            yield setting, "dwell is no event. The default features have its means."
        if history.column and is_categorical.get(history.column):
            yield setting, f"the column '{history.column}' is not numeric."
        paths = list_column_paths(history.where) if history.where else ()
        for path in (path for path in paths if len(path) > 1):
            yield setting, f"write '{'.'.join(path)}' in `where` without a table name."
        for column in filter(None, [history.column, *(path[0] for path in paths)]):
            if is_display_input(column) and column not in is_categorical:
                yield setting, f"'{column}' is no column. {suggest_name(column, is_categorical)}"


def _find_event_errors(config: Config) -> Errors:
    """Displays and clicks must have their own names, under which their outcomes are delayed."""
    for setting, event in list_custom_events(config.declarations).items():
        for kind, words in (("display", config.events.display), ("click", config.events.click)):
            if event in (word.strip().lower() for word in words):
                yield setting, f"'{event}' is in events.{kind}, so write the event as {kind}."


def _find_target_errors(config: Config) -> Errors:
    used_names = {
        "ranking",
        "reasons",
        "score",
        LAMBDARANK,
        *(target.name for target in DEFAULT_TARGETS),
    }
    for name, target in config.targets.items():
        if name in used_names or f"label_{name}" in LABEL_NAMES:
            yield f"targets.{name}", "a built-in target has this name. Choose another name."
        if target.event in ("display", "dwell"):
            yield f"targets.{name}", f"the event cannot be {target.event}."


def _find_objective_errors(config: Config, features: list[Feature]) -> Errors:
    predictions = [target.prediction for target in define_targets(config.declarations)]
    invalid_names = {f.name for f in features if f.side != "ad" or f.categorical} | {*ID_KEYS}
    for name, expression in config.objectives.items():
        setting, variables = f"objectives.{name}", list_variables(expression)
        if name in (*OBJECTIVE_NAMES, LAMBDARANK, "random"):
            yield setting, "a built-in objective has this name. Choose another name."
        for variable in variables:
            if variable in invalid_names:
                yield setting, f"'{variable}' is no numeric column or feature of the ad."
            if variable.startswith(PREDICTION_PREFIXES) and variable not in predictions:
                hint = suggest_name(variable, predictions)
                yield setting, f"no target predicts '{variable}'. {hint}"
        for variable in set(list_variables(expression, only_normalized=True)) - set(predictions):
            yield setting, f"norm takes a prediction, not '{variable}'."
        if not set(variables) & set(predictions):
            yield setting, f"it needs one of the predictions {', '.join(predictions)}."


def _find_rule_errors(config: Config) -> Errors:
    condition = config.rules.eligibility
    for path in list_column_paths(condition) if condition else ():
        if len(path) != 2 or path[0] not in ("ad", "product", "user"):
            hint = "Write ad.<column>, product.<column> or user.<column>, and text in single quotes"
            yield "rules.eligibility", f"'{'.'.join(path)}' is no column. {hint}."


def require_objective(config: Config, name: str) -> None:
    if name == LAMBDARANK and not config.train.lambdarank:
        raise UserError("The lambdarank objective needs --set train.lambdarank=true.")
    if name not in (names := [*OBJECTIVE_NAMES, LAMBDARANK, *config.objectives]):
        raise UserError(f"There is no objective '{name}'. {suggest_name(name, names)}")
