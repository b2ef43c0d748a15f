"""Lifts with confidence intervals, CUPED, the sample-ratio check, and guardrail verdicts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import chdtrc, stdtr, stdtrit

from recsys_spark.arrays.tables import factorize_column, to_float_array
from recsys_spark.arrays.types import Floats
from recsys_spark.config import ExperimentSettings
from recsys_spark.errors import UserError, suggest_name
from recsys_spark.stats.moments import Estimate, Moments, compute_t_interval

PRE_PERIOD_PREFIX = "pre_"
MAX_ARMS = 20
SAMPLE_RATIO_ALPHA = 0.001
DEFAULT_CONTROL_NAMES = ("control", "ctrl", "baseline", "holdout", "old", "a", "0", "false")

type Arms = dict[str, Moments]


def compute_arm_moments(users: pa.Table, names: Sequence[str]) -> Arms:
    """Return the moments of the columns `names` for each arm.

    Nulls count as 0, which is a valid covariate value for a user without pre-period data.
    """
    arms, arm_codes = factorize_column(users["arm"])
    values = {name: np.nan_to_num(to_float_array(users[name])) for name in names}
    return {
        arm: Moments.from_columns(
            {name: column[arm_codes == code] for name, column in values.items()}
        )
        for code, arm in enumerate(arms[: MAX_ARMS + 1].to_pylist())
    }


def merge_arms(blocks: Iterable[Arms]) -> Arms:
    blocks = list(blocks)
    names = sorted({arm for block in blocks for arm in block})
    if len(names) > MAX_ARMS:
        raise UserError(f"There are more than {MAX_ARMS} arms. Is the right column named arm?")
    return {arm: Moments.merge_all(block[arm] for block in blocks if arm in block) for arm in names}


def analyse_experiment(
    arms: Arms, shares: Mapping[str, float], settings: ExperimentSettings
) -> dict[str, Any]:
    control = _find_control_arm(arms, shares, settings)
    metrics = _resolve_metrics(arms[control].names, settings)
    sample_ratio = _check_sample_ratio(arms, shares)
    alpha = settings.alpha / (len(arms) - 1)  # Bonferroni correction over the arms
    comparisons: dict[str, Any] = {
        arm: {
            name: compare_arms(arms[control], arms[arm], columns, alpha)
            for name, columns in metrics.items()
        }
        for arm in arms
        if arm != control
    }
    guardrails = {
        arm: {
            name: _evaluate_guardrail(lifts[name], margin, name in settings.lower_is_better, alpha)
            if sample_ratio["is_sound"]
            else "invalid"
            for name, margin in settings.guardrails.items()
        }
        for arm, lifts in comparisons.items()
    }
    return {
        "control": control,
        "confidence": 1 - alpha,
        "sample_ratio": sample_ratio,
        "metrics": comparisons,
        "guardrails": guardrails,
    }


def compare_arms(
    control: Moments, treatment: Moments, columns: Sequence[str], alpha: float
) -> dict[str, Any]:
    """Compare the mean of one column, or the ratio of the sums of two `columns`."""
    arms = (control, treatment)
    if len(columns) == 2 and not all(arm[columns[1]].value for arm in arms):
        return {"reason": f"{columns[1]} is 0 throughout an arm"}
    estimates = [
        arm[columns[0]] / arm[columns[1]] if columns[1:] else arm[columns[0]] for arm in arms
    ]
    covariates = [
        PRE_PERIOD_PREFIX + name for name in columns if PRE_PERIOD_PREFIX + name in control.names
    ]
    means, gradients = (
        np.array([estimate.value for estimate in estimates]),
        _get_gradients(estimates),
    )
    unadjusted = _compute_lift(arms, means, gradients, alpha)
    adjusted = (
        _compute_lift(arms, *_apply_cuped(arms, estimates, covariates), alpha)
        if covariates
        else unadjusted
    )
    unadjusted_error = unadjusted["standard_error"]
    reduction = (
        1 - (adjusted["standard_error"] / unadjusted_error) ** 2 if unadjusted_error else 0.0
    )
    return adjusted | {"variance_reduction": reduction, "unadjusted": unadjusted}


def _get_gradients(estimates: list[Estimate]) -> Floats:
    """Element [i, j] is the gradient of arm i's estimate along the means of arm j."""
    return np.eye(2)[:, :, None] * np.array([estimate.slopes for estimate in estimates])


def _apply_cuped(
    arms: Sequence[Moments], estimates: list[Estimate], covariates: list[str]
) -> tuple[Floats, Floats]:
    """Return the means and gradients, adjusted by a pooled regression on `covariates`.

    Each arm is adjusted toward the pre-period mean of both arms. That mean is itself an estimate:
    its error cancels in a difference, but not in a ratio.
    """
    selector = np.array([arms[0][name].slopes for name in covariates])
    covariate_products = sum(selector @ arm.products @ selector.T for arm in arms)
    cross_products = sum(
        selector @ arm.products @ estimate.slopes
        for arm, estimate in zip(arms, estimates, strict=True)
    )
    slopes, counts = (
        np.linalg.lstsq(covariate_products, cross_products, rcond=None)[0] @ selector,
        [arm.count for arm in arms],
    )
    centering = np.eye(2) - np.divide(counts, sum(counts))
    adjustments = centering @ [slopes @ arm.means for arm in arms]
    means = np.array([estimate.value for estimate in estimates]) - adjustments
    return means, _get_gradients(estimates) - centering[:, :, None] * slopes


def _compute_lift(
    arms: Sequence[Moments], means: Floats, gradients: Floats, alpha: float
) -> dict[str, Any]:
    control, treatment = means.tolist()
    covariance = np.sum(
        [
            gradients[:, index] @ arm.products @ gradients[:, index].T / arm.count / (arm.count - 1)
            for index, arm in enumerate(arms)
        ],
        axis=0,
    )
    difference_gradients = zip(arms, gradients[1] - gradients[0], strict=True)
    arm_variances = np.array(
        [arm.compute_variance(Estimate(0, slopes)) for arm, slopes in difference_gradients]
    )
    variance, difference = float(arm_variances.sum()), treatment - control
    degrees_of_freedom, p_value = 1.0, float(not difference)
    if variance:  # Welch's t-test
        degrees_of_freedom = (
            1 / ((arm_variances / variance) ** 2 / [arm.count - 1 for arm in arms]).sum()
        )
        p_value = float(2 * stdtr(degrees_of_freedom, -abs(difference) / variance**0.5))
    return {
        "control": control,
        "treatment": treatment,
        "difference": compute_t_interval(difference, variance, degrees_of_freedom, alpha),
        "lift": _compute_relative_lift(
            control, treatment, covariance * stdtrit(degrees_of_freedom, alpha / 2) ** 2
        ),
        "variances": covariance.diagonal().tolist(),
        "covariance": float(covariance[0, 1]),
        "degrees_of_freedom": degrees_of_freedom,
        "standard_error": variance**0.5,
        "p_value": p_value,
    }


def _compute_relative_lift(
    control: float, treatment: float, scaled_covariance: Floats
) -> dict[str, float] | None:
    """Return the relative lift with Fieller's interval, or None if `control` could be 0.

    `scaled_covariance` is the covariance matrix of the two means, times the squared critical value.
    """
    if (denominator := control**2 - scaled_covariance[0, 0]) <= 0:
        return None
    centre = (control * treatment - scaled_covariance[0, 1]) / denominator
    half_width = max(centre**2 - (treatment**2 - scaled_covariance[1, 1]) / denominator, 0) ** 0.5
    ratios = (treatment / control, centre - half_width, centre + half_width)
    value, *bounds = (float((ratio - 1) * np.sign(control)) for ratio in ratios)
    return {"value": value, "low": min(bounds), "high": max(bounds)}


def _evaluate_guardrail(
    comparison: dict[str, Any], margin: float, lower_is_better: bool, alpha: float
) -> str:
    """Run a non-inferiority test against the control, degraded by the relative `margin`.

    Return "pass" if the treatment is significantly better than that threshold, "fail" if it is
    significantly worse, and "inconclusive" otherwise.
    """
    if "reason" in comparison:
        return "inconclusive"
    direction = -1 if lower_is_better else 1
    threshold_ratio = 1 - direction * margin * np.sign(comparison["control"])
    difference = direction * (comparison["treatment"] - threshold_ratio * comparison["control"])
    variance = (
        np.dot(comparison["variances"], [threshold_ratio**2, 1])
        - 2 * threshold_ratio * comparison["covariance"]
    )
    interval = compute_t_interval(
        difference, max(variance, 0), comparison["degrees_of_freedom"], alpha
    )
    return "pass" if interval["low"] > 0 else "fail" if interval["high"] < 0 else "inconclusive"


def _check_sample_ratio(arms: Arms, shares: Mapping[str, float]) -> dict[str, Any]:
    user_counts = np.array([arms[arm].count for arm in shares])
    expected = user_counts.sum() * np.array(list(shares.values())) / sum(shares.values())
    p_value = float(chdtrc(len(user_counts) - 1, ((user_counts - expected) ** 2 / expected).sum()))
    return {
        "users": dict(zip(shares, user_counts.tolist(), strict=True)),
        "expected": dict(zip(shares, expected.tolist(), strict=True)),
        "p_value": p_value,
        "is_sound": p_value >= SAMPLE_RATIO_ALPHA,
    }


def _find_control_arm(arms: Arms, shares: Mapping[str, float], settings: ExperimentSettings) -> str:
    for arm in arms.keys() - shares.keys():
        raise UserError(f"Users are assigned to arm '{arm}', which is not in experiment.arms.")
    for arm in shares:
        if len(shares) < 2 or arm not in arms or arms[arm].count < 2:
            raise UserError(f"A test needs two arms of two or more users. Check the arm '{arm}'.")
    names = [settings.control.lower()] if settings.control else DEFAULT_CONTROL_NAMES
    if control := next((name for name in names if name in arms), None):
        return control
    raise UserError(f"Set experiment.control to one of the arms: {', '.join(arms)}.")


def _resolve_metrics(columns: list[str], settings: ExperimentSettings) -> dict[str, Sequence[str]]:
    metric_columns = [
        name
        for name in columns
        if not name.startswith(PRE_PERIOD_PREFIX)
        or name.removeprefix(PRE_PERIOD_PREFIX) not in columns
    ]
    metrics: dict[str, Sequence[str]] = {name: [name] for name in metric_columns}
    if {"clicks", "displays"} <= set(metric_columns) and "ctr" not in metric_columns:
        metrics["ctr"] = ["clicks", "displays"]
    metrics |= settings.ratios
    for setting, names, valid_names in (
        ("ratios", [name for pair in settings.ratios.values() for name in pair], metric_columns),
        ("guardrails", settings.guardrails, metrics),
        ("lower_is_better", settings.lower_is_better, metrics),
    ):
        for name in set(names) - set(valid_names):
            raise UserError(
                f"experiment.{setting} names no metric '{name}'. {suggest_name(name, valid_names)}"
            )
    return metrics
