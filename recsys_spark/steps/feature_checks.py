"""Checks of the configured features that need only the log, shared by the CLI and the API."""

from functools import partial

from recsys_spark.config import Config
from recsys_spark.definitions.declared_columns import list_custom_events
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import Log, describe_event_types
from recsys_spark.labels.events import select_events
from recsys_spark.training.checks.attribute_leakage import check_attribute_leakage
from recsys_spark.training.checks.context_columns import check_context_columns


def check_configured_features(log: Log, config: Config) -> None:
    _require_declared_events(log)
    check_context_columns(log, config.rank.context)
    if config.max_single_feature_fit < 1:
        check_attribute_leakage(log)


def _require_declared_events(log: Log) -> None:
    for name, feature in log.metadata.declarations.features.items():
        if feature.event == "order" and not log.orders and not log.has_column("order"):
            raise UserError(f"features.custom.{name} needs the user_order table, or an order flag.")
    for setting, event in list_custom_events(log.metadata.declarations).items():
        if not log.has_column("event_type"):
            raise UserError(f"{setting} has the event '{event}', but the log has no event_type.")
        if not log.map(partial(select_events, event=event)).count_rows():
            raise UserError(
                f"{setting} has the event '{event}', which the log does not have. "
                + describe_event_types(log.events).partition("\n")[0]
            )
