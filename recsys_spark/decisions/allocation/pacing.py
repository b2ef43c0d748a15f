"""Budget pacing: the amount of each ad's budget that one run may spend."""

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import to_float_array
from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY


def compute_allowances(ads: pa.Table, now: int, period: int) -> Array:
    """Return each ad's spend limit for `period`, capped by its prorated `daily_budget`.

    The remaining budget is distributed evenly over the remaining duration of the flight.

    >>> ads = {"budget": [90, 90, 90, None], "spent": [10, 10, 100, 0], "end_time": [9 * DAY] * 4}
    >>> ads["daily_budget"] = [None, 7, None, None]
    >>> compute_allowances(pa.table(ads), 5 * DAY, period=DAY)
    array([20.,  7.,  0., inf])
    """
    remaining_budget = np.maximum(to_float_array(ads["budget"]) - to_float_array(ads["spent"]), 0)
    period_fraction = np.nan_to_num(
        period / np.maximum(to_float_array(ads["end_time"]) - now, period), nan=1
    )
    limits = np.fmin(
        remaining_budget * period_fraction, to_float_array(ads["daily_budget"]) * period / DAY
    )
    return np.where(np.isnan(limits), np.inf, limits)


def estimate_spend(
    ads: pa.Table, now: int, clicks: Array, log_time_range: tuple[int, int]
) -> Array:
    """Return each ad's `spent`, or an estimate where it is null.

    The estimate is `clicks` times `bid`, plus even pacing for the part of the flight outside
    `log_time_range`. `clicks` is NaN for an ad that is not in the log.

    >>> ads = {"budget": [100] * 3, "bid": [2] * 3, "spent": [1, None, None], "start_time": [0] * 3}
    >>> estimate_spend(pa.table(ads | {"end_time": [10] * 3}), 6, np.array([4, 4, np.nan]), (2, 5))
    array([ 1., 38., 60.])
    """
    start, end, reported_spend = (
        to_float_array(ads[name]) for name in ("start_time", "end_time", "spent")
    )
    logged_duration = np.maximum(
        min(now, log_time_range[1]) - np.maximum(start, log_time_range[0]), 0
    ) * ~np.isnan(clicks)
    paced_spend = to_float_array(ads["budget"]) * (now - start - logged_duration) / (end - start)
    estimated_spend = np.nansum([clicks * to_float_array(ads["bid"]), paced_spend], axis=0)
    return np.where(np.isnan(reported_spend), estimated_spend, reported_spend)
