"""Converts the entries of `features.custom` to features."""

from collections.abc import Collection

from recsys_spark.columns import HOUR
from recsys_spark.config import Declarations, parse_duration
from recsys_spark.definitions.features import PREFIX_BY_SOURCE, Feature, Source, define_history
from recsys_spark.errors import UserError


def define_custom_features(declarations: Declarations, columns: Collection[str]) -> list[Feature]:
    """`columns` has the feature names of the context columns, which a key may name as headers."""

    def resolve_key(key: str) -> str:
        context_name = PREFIX_BY_SOURCE[Source.CONTEXT] + key
        return context_name if context_name in columns and key not in columns else key

    features = []
    for name, item in declarations.features.items():
        try:
            feature = define_history(
                name,
                tuple(dict.fromkeys(map(resolve_key, item.keys))),
                item.event,
                item.aggregate,
                item.column,
                window_hours=parse_duration(item.window) / HOUR if item.window else None,
                half_life_hours=parse_duration(item.half_life) / HOUR if item.half_life else None,
                where=item.where,
            )
        except UserError as error:
            raise UserError(f"Setting features.custom.{name}: {error}") from None
        features.append(feature)
    return features
