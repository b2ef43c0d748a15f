"""Fits each model's calibration and norm on the validation rows, and its level on the newest."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from scipy.optimize import brentq, minimize
from scipy.special import expit

from recsys_spark.arrays.tables import get_event_times_us, to_float_array, with_columns
from recsys_spark.arrays.types import Array, Floats
from recsys_spark.columns import DAY
from recsys_spark.definitions.targets import Target, list_outcome_columns
from recsys_spark.models.spec import Calibration, Encoder, Norm
from recsys_spark.spark.blocks import Tables
from recsys_spark.training.sampling import (
    SamplingPlan,
    get_train_validation_masks,
    sample_rows,
)

MAX_CALIBRATION_ROWS = 500_000  # collected on the driver
MARGIN_DIGITS = 3
MIN_SLOPE = 0.05
NEWEST_PERIOD_US = DAY
# The standard deviation of the prior on the newest period's drift, in log odds or as a fraction.
DRIFT_PRIOR_SCALE = 0.1


def collect_margins(
    samples: Tables,
    splits: Sequence[str],
    targets: Sequence[Target],
    encoder: Encoder,
    predict_margins: Callable[[Floats], dict[str, Floats]],
    seed: int,
) -> pa.Table:
    """Return the outcomes of a sample of `splits`, with a `margin_<target>` column per model."""
    outcomes = [*list_outcome_columns(targets), "event_time"]

    def add_margins(rows: pa.Table) -> pa.Table:
        margin_columns = {
            f"margin_{name}": values
            for name, values in predict_margins(encoder.encode(rows)).items()
        }
        return with_columns(rows.select(outcomes), margin_columns)

    column_names = [*outcomes, *(feature.name for feature in encoder.features)]
    return (
        sample_rows(samples, splits, MAX_CALIBRATION_ROWS, column_names, seed=seed)
        .map(add_margins)
        .to_table()
    )


def bin_margins(margins: pa.Table, plan: SamplingPlan) -> tuple[Array, Array, Array, Array]:
    """Bin the margins of `plan.target` by rounding them to `MARGIN_DIGITS` decimals.

    Return, per bin, the rounded margin, the row count, the count of rows with a usable label, and
    the sum of those labels.
    """
    target = plan.target
    rounded = margins[f"margin_{target.name}"].to_numpy().round(MARGIN_DIGITS)
    bin_values, bin_indices = np.unique(rounded, return_inverse=True)
    is_usable = np.any(get_train_validation_masks(margins, target, plan.is_refit), axis=0)
    labels = np.where(is_usable, to_float_array(margins[target.label]), 0)
    order = np.argsort(labels)  # makes the sums independent of the row order
    label_sums = np.bincount(bin_indices[order], labels[order])
    return (
        bin_values,
        np.bincount(bin_indices) * 1.0,
        np.bincount(bin_indices, is_usable),
        label_sums,
    )


def fit_calibration(
    margins: pa.Table, plan: SamplingPlan, slope: float | None = None
) -> tuple[Calibration, Norm]:
    """Fit the calibration and norm of `plan.target`.

    If `slope` is given, only the intercept of a binary calibration is fitted.
    """
    bin_values, row_counts, label_counts, label_sums = bin_margins(margins, plan)
    if plan.target.binary:
        calibration = fit_platt(bin_values, label_counts, label_sums, plan.margin_correction, slope)
    elif label_counts.any():
        mean = label_sums.sum() / label_counts.sum()
        mean = plan.label_mean if plan.target.is_sum and mean <= 0 else mean
        calibration = fit_mean_factor(bin_values, label_counts, mean, plan.target.is_sum)
    else:
        calibration = fit_mean_factor(bin_values, row_counts, plan.label_mean, plan.target.is_sum)
    calibration = correct_drift(calibration, *_select_newest_rows(margins, plan))
    predicted = calibration(margins[f"margin_{plan.target.name}"].to_numpy())
    low, high = np.percentile(predicted, [1, 99])
    return calibration, Norm(low=low, high=high)


def _select_newest_rows(margins: pa.Table, plan: SamplingPlan) -> tuple[Floats, Floats]:
    """Return the margins and labels of the last `NEWEST_PERIOD_US` that has usable labels."""
    is_usable = np.any(get_train_validation_masks(margins, plan.target, plan.is_refit), axis=0)
    times = get_event_times_us(margins)
    rows = margins.filter(is_usable & (times > times[is_usable].max(initial=0) - NEWEST_PERIOD_US))
    names = (f"margin_{plan.target.name}", plan.target.label)
    values, labels = (to_float_array(rows[name]) for name in names)
    order = np.lexsort((labels, values))  # makes sums independent of the row order
    return values[order], labels[order]


def correct_drift(calibration: Calibration, margins: Floats, labels: Floats) -> Calibration:
    """Move the level of `calibration` toward `labels`, by as much as their number justifies."""
    if not len(labels):
        return calibration
    if calibration.binary:
        logits = margins * calibration.slope + calibration.intercept

        def compute_gradient(offset: float) -> float:
            return float((labels - expit(logits + offset)).sum() - offset / DRIFT_PRIOR_SCALE**2)

        max_offset = len(labels) * DRIFT_PRIOR_SCALE**2
        offset = brentq(compute_gradient, -max_offset, max_offset)
        return calibration.model_copy(update={"intercept": calibration.intercept + offset})
    errors = labels - (predicted := calibration(margins))
    drift_variance = (DRIFT_PRIOR_SCALE * predicted.sum()) ** 2
    if not drift_variance or labels.sum() <= 0:
        return calibration
    weight = drift_variance / (drift_variance + errors @ errors)
    factor = 1 + weight * errors.sum() / predicted.sum()
    return calibration.model_copy(update={"slope": calibration.slope * factor})


def fit_platt(
    bin_values: Floats,
    row_counts: Floats,
    positive_counts: Floats,
    correction: float,
    slope: float | None = None,
) -> Calibration:
    """Fit a logistic regression with a positive slope to binned margins (Platt scaling).

    A unit Gaussian prior regularizes it towards the uncalibrated model, which matters only when the
    validation set has few rows or one class.
    """
    centre = float(np.average(bin_values, weights=row_counts + 1e-9))
    inputs = np.stack([bin_values - centre, np.ones_like(bin_values)])
    prior = np.array([1.0, centre + correction])
    scale = max(row_counts.sum(), 1)

    def compute_loss(coefficients: Floats) -> tuple[float, Floats]:
        logit, prior_deviation = coefficients @ inputs, coefficients - prior
        value = (
            row_counts @ np.logaddexp(0, logit)
            - positive_counts @ logit
            + prior_deviation @ prior_deviation / 2
        )
        return value / scale, (
            inputs @ (row_counts * expit(logit) - positive_counts) + prior_deviation
        ) / scale

    bounds = [(slope or MIN_SLOPE, slope), (None, None)]
    fitted_slope, centre_logit = minimize(compute_loss, prior, jac=True, bounds=bounds, tol=1e-12).x
    return Calibration(
        binary=True, slope=fitted_slope, intercept=centre_logit - fitted_slope * centre
    )


def fit_mean_factor(
    bin_values: Floats, row_counts: Floats, mean: float, is_sum: bool = False
) -> Calibration:
    """Fit the factor that makes the mean prediction equal `mean`.

    A model of log dwell predicts a geometric mean, and a model of a sum predicts a relative one.
    """
    predictions = Calibration(binary=False, slope=1, is_sum=is_sum)(bin_values)
    mean_prediction = float(np.average(predictions, weights=row_counts))
    slope = mean / mean_prediction if mean_prediction and mean else 1
    return Calibration(binary=False, slope=slope, is_sum=is_sum)
