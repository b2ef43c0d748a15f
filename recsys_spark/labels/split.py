"""Splits the displays chronologically into train, validation and test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import Columns
from recsys_spark.arrays.types import Array
from recsys_spark.columns import ALL_SPLITS, DISPLAY, MAX_TIMESTAMP, MINUTE
from recsys_spark.config import SplitSettings
from recsys_spark.definitions.targets import Target
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.labels.outcomes import compute_label_close_times
from recsys_spark.spark.aggregation import count_by_key

SPLIT_NAMES = pa.array(ALL_SPLITS)


@dataclass(frozen=True)
class Split:
    """The times of the first validation display and the first test display."""

    val_start: int
    test_start: int

    def get_training_end(self, log: Log) -> int:
        return min(self.val_start, log.metadata.end + 1)


def find_split(log: Log, settings: SplitSettings) -> Split:
    """Return the exact start times of the validation and test splits.

    A split starts at the first timestamp that has the combined fraction of the earlier splits
    before it. Displays within a click outcome gap are not counted, because a split could otherwise
    have no labels. The driver collects one row per minute of the log, and one row per timestamp in
    the few minutes around the boundaries.
    """
    cumulative_fractions = np.array([settings.train, settings.train + settings.val]) - 1e-12
    minutes, minute_indices = _find_quantile_indices(
        log, lambda ts: ts - ts % MINUTE, cumulative_fractions
    )
    boundary_minutes = np.append(minutes, MAX_TIMESTAMP)[np.r_[minute_indices - 1, minute_indices]]

    def round_outside_boundary_minutes(ts: Array) -> Array:
        return np.where(np.isin(rounded := ts - ts % MINUTE, boundary_minutes), ts, rounded)

    times, start_indices = _find_quantile_indices(
        log, round_outside_boundary_minutes, cumulative_fractions
    )
    return Split(*np.append(times, MAX_TIMESTAMP)[start_indices].tolist())


def _find_quantile_indices(
    log: Log, round_times: Callable[[Array], Array], cumulative_fractions: Array
) -> tuple[Array, Array]:
    """Return the distinct rounded display times, and an index per `cumulative_fractions` entry.

    The index is that of the first time with at least that fraction of the displays before it.
    """
    metadata = log.metadata

    def select_display_times(events: pa.Table) -> pa.Table:
        display_times = events["ts"].to_numpy()[events["kind"].to_numpy() == DISPLAY]
        return pa.table(
            {
                "ts": round_times(
                    display_times[~metadata.overlaps_gap("click", display_times, display_times)]
                )
            }
        )

    counts = count_by_key(log.events.map(select_display_times), "ts").toArrow().sort_by("ts")
    cumulative_counts = counts["count"].to_numpy().cumsum()
    return counts["ts"].to_numpy(), np.searchsorted(
        cumulative_counts, cumulative_fractions * cumulative_counts[-1]
    ) + 1


def compute_split_columns(
    log: LogBlock, labels: Columns, split: Split, targets: Sequence[Target]
) -> Columns:
    """Return each display's `split`, and per target whether its label is usable for training."""
    start_times, close_times = (
        np.array([split.val_start, split.test_start]),
        compute_label_close_times(log),
    )
    split_indices = np.searchsorted(start_times, log.displays["ts"].to_numpy(), "right").astype(
        np.int32
    )
    next_split_starts = np.append(start_times, -MAX_TIMESTAMP)[split_indices]
    return {"split": pa.DictionaryArray.from_arrays(split_indices, SPLIT_NAMES)} | {
        target.learnable: np.asarray(labels[target.label].is_valid())
        & (close_times[target.label] < next_split_starts)
        for target in targets
    }
