"""Estimates how much of the end of a log with `received_time` may lack outcomes in transit."""

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.types import Array
from recsys_spark.columns import CLICK, DISPLAY, MAX_VALID_TS, SECOND
from recsys_spark.spark.blocks import Tables

DELAY_QUANTILE = 0.98
# The upper bounds of the histogram's bins: 0, and then 1 second to 136 years in steps of 4%.
DELAY_BOUNDS_US = np.append(0, SECOND * np.exp2(np.arange(512) / 16)).astype(np.int64)


def measure_incomplete_period(rows: Tables | None, log_end_us: int) -> int:
    """Return the microseconds before `log_end_us` from which outcomes can still be in transit.

    That period starts one typical delay before the last arrival. The delay is the larger of the
    `DELAY_QUANTILE` of clicks, and that of the other rows that are no displays.
    """
    if rows is None or "received_time" not in rows.empty.column_names:
        return 0
    histograms, last_arrivals = zip(*rows.map(_summarise_arrivals).collect(), strict=True)
    cumulative_counts = np.sum(histograms, axis=0).cumsum(axis=1)
    bin_index = max(
        np.searchsorted(counts, DELAY_QUANTILE * counts[-1]) for counts in cumulative_counts
    )
    return max(0, int(DELAY_BOUNDS_US[bin_index]) - max(0, max(last_arrivals) - log_end_us))


def _summarise_arrivals(rows: pa.Table) -> tuple[Array, int]:
    arrivals = rows["received_time"].to_numpy()
    is_valid = arrivals <= MAX_VALID_TS
    kinds = rows["kind"].to_numpy() if "kind" in rows.column_names else np.full(len(rows), CLICK)
    bin_indices = np.searchsorted(DELAY_BOUNDS_US, arrivals - rows["ts"].to_numpy())
    histograms = [
        np.bincount(bin_indices[is_valid & mask], minlength=len(DELAY_BOUNDS_US))
        for mask in (kinds == CLICK, ~np.isin(kinds, (DISPLAY, CLICK)))
    ]
    return np.array(histograms), int(arrivals[is_valid].max(initial=0))
