"""Finds the ads that the app no longer shows.

Such an ad has a long history and an empty recent one, which is rare in training. The trees
extrapolate from the time when it was shown, and so overrate an ad that has gone out of date.
"""

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import Columns, to_float_array
from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY, SECOND
from recsys_spark.definitions.features import define_history
from recsys_spark.ingest.log import EventLogMetadata

# An ad that runs only at some hours of the day is idle for less than this.
MIN_IDLE_SECONDS = DAY / SECOND
# An ad that is still shown at its earlier rate misses this many with a probability of 2e-9.
MIN_MISSED_DISPLAYS = 20
ACTIVITY_FEATURES = [
    define_history(aggregate, ("ad_id",), "display", aggregate)
    for aggregate in ("count", "age", "seconds_since_last")
]


def find_stopped_ads(
    ads: pa.Table, activity: Columns, timestamp_us: int, metadata: EventLogMetadata
) -> Array:
    """`activity` has the `ACTIVITY_FEATURES` of `ads` at `timestamp_us`."""
    counts, ages, seconds_since_last = (
        to_float_array(pa.array(values)) for values in activity.values()
    )
    # Only the time within the log tells whether an ad was shown.
    shown_seconds = (
        np.minimum(ages, (timestamp_us - metadata.first_display) / SECOND) - seconds_since_last
    )
    idle_seconds = seconds_since_last - max(timestamp_us - metadata.end, 0) / SECOND
    displays_per_second = (counts - 1) / np.maximum(shown_seconds, DAY / SECOND)
    return np.asarray(
        np.asarray(ads["end_time"].is_null())
        & (shown_seconds >= 0)  # otherwise `start_time` has begun a new flight
        & (idle_seconds > MIN_IDLE_SECONDS)
        & (idle_seconds * displays_per_second >= MIN_MISSED_DISPLAYS)
    )
