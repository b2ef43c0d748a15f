"""Converts the test period's displays to a log, and the ranker's lists to a policy."""

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.hashing import hash_rows
from recsys_spark.arrays.tables import (
    get_event_times_us,
    get_existing_columns,
    look_up,
    to_float_array,
    with_columns,
)
from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.training.sampling import get_display_keys, is_in_splits

KEYS = ["user_id", "period", "position"]
# These features are known before the display, and do not depend on the displayed ad.
CONTEXT_FEATURES = ("user_prior_ctr", "user_orders_per_day", "user_mean_log_dwell")


def choose_refresh_times(start: int, end: int, max_refreshes: int) -> Array:
    """Return daily times, like a nightly job, or evenly spaced ones within `max_refreshes`."""
    return np.arange(start, end + 1, max(DAY, (end - start) // max_refreshes + 1))


def build_logged_rows(
    samples: pa.Table,
    objectives: Objectives,
    objective: str,
    refresh_times: Array,
    top_position: float,
) -> pa.Table:
    """Return the test displays as a log with a 1-based `position`.

    Displays whose label window is still open are excluded.
    """
    rows = samples.filter(is_in_splits(samples, ["test"]))
    observed = {
        target.name: to_float_array(rows[target.label]) for target in objectives.spec.targets
    }
    rewards = objectives.score_outcomes(objective, observed, rows)
    positions = (
        to_float_array(rows["position"]) - top_position + 1
        if get_existing_columns(rows, "position")
        else 1.0
    )
    display_times_us = get_event_times_us(rows)
    columns = {
        "line": hash_rows(rows, get_display_keys(rows)),
        "period": np.searchsorted(refresh_times, display_times_us, "right") - 1,
        "position": np.nan_to_num(np.ones(len(rows)) * positions, nan=1),
        "reward": rewards,
        **{f"context_{name}": rows[name] for name in CONTEXT_FEATURES},
    }
    log = with_columns(rows.select(["user_id", "ad_id", "propensity"]), columns)
    return log.filter(~np.isnan(rewards))


def convert_to_policy(lists: pa.Table, period: int) -> pa.Table:
    columns = {
        "period": np.full(len(lists), period),
        "position": lists["rank"].cast(pa.float64()),
        "probability": np.ones(len(lists)),
    }
    return with_columns(lists.select(["user_id", "ad_id", "score"]), columns)


def with_list_scores(log: pa.Table, policy: pa.Table) -> pa.Table:
    """Add the score of the listed ad as `context_score`, the reward model's best predictor."""
    return with_columns(log, {"context_score": look_up(policy, log, KEYS)["score"]})
