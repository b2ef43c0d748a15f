"""Selects and weights the training rows of each model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.hashing import hash_to_uniform
from recsys_spark.arrays.tables import (
    factorize_column,
    get_existing_columns,
    to_float_array,
    to_millionths,
)
from recsys_spark.arrays.types import Array
from recsys_spark.config import TrainSettings
from recsys_spark.definitions.targets import Target, list_outcome_columns
from recsys_spark.spark.blocks import Tables

# Above `train.sample_above_rows`, a model is trained on this fraction of its rows.
SAMPLED_FRACTION = 0.15
MIN_MINORITY_ROWS = 10_000


@dataclass(frozen=True)
class SamplingPlan:
    """The sampling rates and class weight of one target.

    `sampling_rate` applies to the negatives, or for a numeric target to all training rows.
    """

    target: Target
    is_refit: bool
    row_count: int
    label_mean: float
    sampled_count: int
    sampling_rate: float
    positive_sampling_rate: float
    validation_count: int
    validation_sampling_rate: float
    positive_weight: float

    @property
    def has_few_outcomes(self) -> bool:
        """Whether the minority class has fewer than `MIN_MINORITY_ROWS` rows.

        For dwell, sessions are counted instead, at about ten rows each.
        """
        minority_fraction = min(self.label_mean, 1 - self.label_mean) if self.target.binary else 0.1
        return self.row_count * minority_fraction < MIN_MINORITY_ROWS

    @property
    def margin_correction(self) -> float:
        """The log-odds offset that corrects a margin for sampling and `positive_weight`."""
        return math.log(self.sampling_rate / self.positive_sampling_rate / self.positive_weight)

    def select_rows(self, rows: pa.Table, draws: Array) -> Array:
        is_train, is_validation = get_train_validation_masks(rows, self.target, self.is_refit)
        rates = np.where(
            to_float_array(rows[self.target.label]) == 1,
            self.positive_sampling_rate,
            self.sampling_rate,
        )
        return np.asarray(
            (is_train & (draws < rates)) | (is_validation & (draws < self.validation_sampling_rate))
        )

    def get_training_columns(self, rows: pa.Table) -> dict[str, Array]:
        label, is_validation = (
            to_float_array(rows[self.target.label]),
            get_train_validation_masks(rows, self.target, self.is_refit)[1],
        )
        if self.target.is_sum:
            # Scaled to a mean of 1, so that the L2 penalty is independent of the currency.
            label, weight = label.clip(0) / self.label_mean, np.ones(len(rows))
        elif not self.target.binary:
            label, weight = np.log1p(label), np.ones(len(rows))
        else:
            # Validation rows are not sampled by class, so their weights restore the training odds.
            positive_weights = np.where(
                is_validation, math.exp(-self.margin_correction), self.positive_weight
            )
            weight = np.where(label == 0, 1.0, positive_weights)
        return {"label": label, "weight": weight, "is_validation": is_validation}


def is_in_splits(rows: pa.Table, splits: Sequence[str]) -> Array:
    split_names, codes = factorize_column(rows["split"])
    return np.asarray(np.isin([*split_names.to_pylist(), ""], splits)[codes])


def get_train_validation_masks(
    rows: pa.Table, target: Target, is_refit: bool
) -> tuple[Array, Array]:
    """Return boolean masks of the rows eligible to train and to validate `target`'s model."""
    if is_refit:
        return np.asarray(rows[target.label].is_valid()), np.zeros(len(rows), bool)
    learnable = np.asarray(rows[target.learnable])
    return learnable & is_in_splits(rows, ["train"]), learnable & is_in_splits(rows, ["val"])


def get_display_keys(rows: pa.Table) -> list[str]:
    return get_existing_columns(rows, "user_id", "ad_id", "event_time", "position")


def sample_rows(
    samples: Tables,
    splits: Sequence[str],
    limit: int,
    names: Iterable[str],
    keys: Sequence[str] = (),
    seed: int = 0,
) -> Tables:
    """Return the columns `names` of a random sample of `splits`, capped at about `limit` rows.

    Rows with equal `keys` are kept or dropped together.
    """
    keys, column_names = keys or get_display_keys(samples.empty), list(dict.fromkeys(names))
    counts = samples.select(["split"]).map(lambda rows: is_in_splits(rows, splits).sum()).collect()
    sampling_rate = limit / max(sum(counts), 1)

    def sample_block(rows: pa.Table) -> pa.Table:
        return rows.select(column_names).filter(
            is_in_splits(rows, splits) & (hash_to_uniform(rows, keys, seed) < sampling_rate)
        )

    return samples.select([*column_names, *keys, "split"]).map(sample_block)


def plan_targets(
    samples: Tables, targets: Sequence[Target], settings: TrainSettings, is_refit: bool = False
) -> tuple[list[SamplingPlan], dict[str, str]]:
    """Return the plans of the trainable targets, and a reason for each untrainable target."""
    summarise = partial(_summarise_labels, targets=targets, is_refit=is_refit)
    blocks = samples.select(list_outcome_columns(targets)).map(summarise).collect()
    plans, unavailable = [], {}
    for target, summaries in zip(targets, zip(*blocks, strict=True), strict=True):
        *counts, minima, maxima = zip(*summaries, strict=True)
        labelled_count, row_count, validation_count, label_sum_millionths = map(sum, counts)
        if not labelled_count:
            unavailable[target.name] = (
                f"the input has nothing to make {target.label} from, or its window is still open"
            )
        elif not row_count:
            unavailable[target.name] = (
                f"the training period is shorter than {target.label}'s window"
            )
        elif min(minima) == max(maxima):
            unavailable[target.name] = f"{target.label} is {min(minima):g} on every training row"
        elif label_sum_millionths <= 0:
            unavailable[target.name] = f"the mean of {target.label} is not positive"
        else:
            mean = label_sum_millionths / (row_count * 10**6)
            plans.append(_build_plan(target, is_refit, row_count, mean, validation_count, settings))
    return plans, unavailable


def compute_class_sampling_rates(
    row_count: int, positive_rate: float, sample_size: int
) -> tuple[float, float]:
    """Return the sampling rates of positives and negatives for a sample of `sample_size` rows.

    The minority class is kept entirely if it makes up at most half of the sample.
    """
    positives = round(row_count * positive_rate)
    negatives = row_count - positives
    kept_positives = min(positives, max(sample_size / 2, sample_size - negatives))
    return kept_positives / positives, (sample_size - kept_positives) / negatives


def _summarise_labels(
    rows: pa.Table, targets: Sequence[Target], is_refit: bool
) -> list[tuple[int, int, int, int, float, float]]:
    def summarise_target(target: Target) -> tuple[int, int, int, int, float, float]:
        labels, (is_train, is_validation) = (
            rows[target.label],
            get_train_validation_masks(rows, target, is_refit),
        )
        train_labels = to_float_array(labels)[is_train]
        return (
            len(labels) - labels.null_count,
            len(train_labels),
            int(is_validation.sum()),
            int(to_millionths(train_labels).sum(dtype=object)),
            train_labels.min(initial=np.inf),
            train_labels.max(initial=-np.inf),
        )

    return list(map(summarise_target, targets))


def _build_plan(
    target: Target,
    is_refit: bool,
    row_count: int,
    label_mean: float,
    validation_count: int,
    settings: TrainSettings,
) -> SamplingPlan:
    sampled_count = min(
        row_count,
        settings.max_rows,
        max(settings.sample_above_rows, round(row_count * SAMPLED_FRACTION)),
    )
    sampling_rate = positive_sampling_rate = sampled_count / row_count
    positive_weight = 1.0
    if target.binary:
        positive_sampling_rate, sampling_rate = compute_class_sampling_rates(
            row_count, label_mean, sampled_count
        )
        if settings.balanced_class_weights:
            positive_weight = (
                sampling_rate * (1 - label_mean) / (positive_sampling_rate * label_mean)
            )
    validation = validation_count, min(1.0, settings.max_validation_rows / max(validation_count, 1))
    return SamplingPlan(
        target,
        is_refit,
        row_count,
        label_mean,
        sampled_count,
        sampling_rate,
        positive_sampling_rate,
        *validation,
        positive_weight,
    )
