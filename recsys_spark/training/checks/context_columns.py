"""Detects a context column that differs among the ads of one request.

Ranking uses the same context for all of a user's ads, so it cannot reproduce such a column.
"""

from collections.abc import Collection
from functools import partial

import numpy as np

from recsys_spark.arrays.tables import compute_group_codes, find_first_in_group, with_lowercase
from recsys_spark.arrays.types import Array
from recsys_spark.columns import normalise_name
from recsys_spark.errors import UserError
from recsys_spark.ingest.log import Log, LogBlock

MIN_DIFFERING_DISPLAYS, MAX_DIFFERING_FRACTION = 20, 0.05


def check_context_columns(log: Log, fixed_columns: Collection[str]) -> None:
    """Raise `UserError` if a context column differs among the ads of one request.

    `fixed_columns`, whose ranking values are set in `rank.context`, are exempt.
    """
    fixed_names = {f"context_{normalise_name(name)}" for name in fixed_columns}
    names = [name for name in log.blocks.empty.context if name not in fixed_names]
    if not names or (log.metadata.has_coarse_times and not log.has_column("request_id")):
        return
    counts = log.map(partial(_count_differences, names=names)).sum()
    for name, (compared_count, differing_count, differing_in_slot_count) in zip(
        names, counts, strict=True
    ):
        # A column determined by `position`, such as the slot size, is valid for the top slot.
        if differing_in_slot_count and differing_count > max(
            MIN_DIFFERING_DISPLAYS, MAX_DIFFERING_FRACTION * compared_count
        ):
            name = name.removeprefix("context_")
            raise UserError(
                f"The column '{name}' of user_app_behavior differs among the ads of one request, "
                "but ranking gives all of a user's ads one value.\nIf it describes the ad, list it "
                "under tables.ads, whose path may be the log. If it describes the slot, set "
                f"rank.context.{name} to the value to rank for. Otherwise remove it."
            )


def _count_differences(log: LogBlock, names: list[str]) -> Array:
    displays = with_lowercase(log.displays, names)
    if log.has_column("request_id"):
        displays = displays.filter(displays["request_id"].is_valid())

    def find_first_indices(*keys: str) -> Array:
        return find_first_in_group(compute_group_codes(keys, displays))

    first_in_request = find_first_indices(
        "user_id", "request_id" if log.has_column("request_id") else "ts"
    )
    ad_codes = compute_group_codes(["ad_id"], displays)
    is_compared = ad_codes != ad_codes[first_in_request]
    first_in_slot = (
        find_first_indices("position") if log.has_column("position") else first_in_request
    )
    values_by_column = (compute_group_codes([name], displays) for name in names)
    return np.array(
        [
            [
                is_compared.sum(),
                (is_compared & (values != values[first_in_request])).sum(),
                (values != values[first_in_slot]).sum(),
            ]
            for values in values_by_column
        ]
    )
