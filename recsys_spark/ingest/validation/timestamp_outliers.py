"""Detects timestamp outliers, which would shift the split boundaries and the end of the log."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

OUTLIER_REASON = "the time is far from those of most events"
# Each rule is (min_event_count, tail_fraction, min_gap_days). In a log of at least that many
# events, up to that fraction at each end are outliers if a longer inactivity gap separates them.
OUTLIER_RULES = ((100, 0.1, 400), (10_000, 0.01, 30))


def find_main_period(events_by_day: Mapping[int, int]) -> range:
    """Return the range of days that contains the bulk of the events.

    It ends at an inactivity gap that is longer than both `min_gap_days` and the span of the bulk.

    >>> find_main_period({0: 1, 100: 5000, 105: 5000, 130: 1, 9000: 500})
    range(100, 131)
    """
    days: NDArray[Any] = np.array(sorted(events_by_day))
    for min_event_count, tail_fraction, min_gap_days in OUTLIER_RULES:
        counts = np.array([events_by_day[day] for day in days.tolist()])
        if counts.sum() >= min_event_count:
            first_index, last_index = np.searchsorted(
                counts.cumsum() / counts.sum(), [tail_fraction, 1 - tail_fraction]
            )
            follows_gap = np.diff(days, prepend=days[0]) > max(
                min_gap_days, int(days[last_index] - days[first_index])
            )
            days = days[follows_gap.cumsum() == follows_gap.cumsum()[first_index]]
    return range(days[0], days[-1] + 1) if len(days) else range(0)
