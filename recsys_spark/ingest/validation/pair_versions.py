"""Checks that the pair_features table has one key of the ad, and one row per version."""

from typing import Any

import pyarrow as pa

from recsys_spark.arrays.tables import is_repeat, with_lowercase
from recsys_spark.definitions.features import AD_CATEGORIES, ID_KEYS, is_ad_column
from recsys_spark.errors import UserError
from recsys_spark.spark.blocks import Tables


def require_pair_versions(blocks: Tables, source_name: str) -> None:
    keys = list(filter(is_ad_column, blocks.empty.column_names))
    if len(keys) != 1:
        raise UserError(
            f"{source_name} needs exactly one of {', '.join((*ID_KEYS[1:], *AD_CATEGORIES))}, but "
            f"has {', '.join(keys) or 'none'}. Map the key under tables.pair_features.columns, and "
            "map any other to null."
        )

    def find_conflict(rows: pa.Table) -> list[dict[str, Any]]:
        rows = with_lowercase(rows, [key for key in keys if key not in ID_KEYS])
        rows = rows.filter(~is_repeat(rows, rows.column_names))
        return list(rows.filter(is_repeat(rows, ["user_id", *keys, "ts"]))[:1].to_pylist())

    for row in (*conflicts for conflicts in blocks.map(find_conflict).collect()):
        raise UserError(
            f"{source_name} has differing rows with one valid_from for user '{row['user_id']}' and "
            f"{keys[0]} '{row[keys[0]]}'. Keep one of them."
        )
