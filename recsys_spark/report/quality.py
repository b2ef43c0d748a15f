"""Model quality findings, curves and slice metrics, from a sample of the test displays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve

from recsys_spark.definitions.targets import Target
from recsys_spark.report.charts import Chart, build_line_chart

BIN_COUNT = 10
CALIBRATION_TOLERANCE = 0.1  # relative to the observed rate
MIN_RELATIVE_GAIN = 0.005
MIN_POSITIVES = 50
STANDARD_ERRORS = 2
MAX_SLICES = 8


@dataclass(frozen=True)
class Finding:
    is_good: bool | None  # `None` if the test period is too small for a conclusion
    text: str


def assess_baselines(metrics: dict[str, Any], targets: Sequence[Target]) -> list[Finding]:
    findings = []
    for target in (target for target in targets if target.name in metrics["test"]):
        values, loss_name = metrics["test"][target.name], "logloss" if target.binary else "rmse"
        if values[loss_name] is not None and values["baseline"][loss_name]:
            gain = 1 - values[loss_name] / values["baseline"][loss_name]
            auc_text = f" AUC is {values['roc_auc']:.3f}." if values.get("roc_auc") else ""
            text = (
                f"{target.title}: {'log loss' if target.binary else 'RMSE'} is "
                f"{abs(gain):.1%} {'lower' if gain > 0 else 'higher'} than with a constant."
                f"{auc_text}"
            )
            findings.append(Finding(gain > 0 if abs(gain) > MIN_RELATIVE_GAIN else None, text))
    for comparison in (metrics.get("gate") or {}).get("comparisons", []):
        if "published" not in comparison["rival"]:
            gap = comparison["rival_loss"] - comparison["loss"]
            is_significant = abs(gap) > STANDARD_ERRORS * comparison["standard_error"]
            text = (
                f"Clicks: log loss is {abs(gap) / comparison['rival_loss']:.1%} "
                f"{'lower' if gap > 0 else 'higher'} than with {comparison['rival']}"
                f"{'' if is_significant else ', which is within the noise'}."
            )
            findings.insert(1, Finding(gap > 0 if is_significant else None, text))
    return findings


def assess_calibration(
    metrics: dict[str, Any], rows: pd.DataFrame, targets: Sequence[Target]
) -> list[Finding]:
    """Return a calibration finding for each binary target.

    A model is miscalibrated if its error, overall or per bin, exceeds both `CALIBRATION_TOLERANCE`
    and the sampling noise.
    """
    findings = []
    for target, labelled in _get_labelled_rows(rows, targets):
        values, title = metrics["test"][target.name], target.title
        if labelled[target.label].sum() < MIN_POSITIVES:
            findings.append(Finding(None, f"{title}: too few in the test period to tell."))
            continue
        ratio, bins = values["predicted_over_observed"], _compute_calibration_bins(labelled, target)
        excess = (bins.predicted - bins.observed).abs() - STANDARD_ERRORS * bins.error
        bin_error = np.average(excess.clip(lower=0), weights=bins.rows) / values["positive_rate"]
        user_residuals = (
            (labelled[target.prediction] - labelled[target.label]).groupby(labelled.user_id).sum()
        )
        margin_of_error = (
            STANDARD_ERRORS
            * user_residuals.std(ddof=0)
            * len(user_residuals) ** 0.5
            / labelled[target.label].sum()
        )
        is_calibrated = max(abs(ratio - 1), bin_error, margin_of_error / 2) <= CALIBRATION_TOLERANCE
        is_miscalibrated = (
            abs(ratio - 1) > max(CALIBRATION_TOLERANCE, margin_of_error)
            or bin_error > CALIBRATION_TOLERANCE
        )
        shape_text = "They deviate from" if bin_error > CALIBRATION_TOLERANCE else "They follow"
        text = (
            f"{title}: predictions add up to {ratio:.0%} of what happened "
            f"(± {margin_of_error:.0%}). "
            f"{shape_text} the observed rate from low to high."
        )
        findings.append(Finding(is_calibrated if is_calibrated or is_miscalibrated else None, text))
    return findings


def combine_findings(findings: list[Finding]) -> str:
    results = {finding.is_good for finding in findings}
    if False in results:
        return "Partly" if True in results else "No"
    return "Yes" if results == {True} else "Probably" if True in results else "Too little data"


def build_curves(rows: pd.DataFrame, targets: Sequence[Target]) -> list[Chart]:
    charts = []
    for target, labelled in _get_labelled_rows(rows, targets):
        if labelled[target.label].nunique() < 2:
            continue
        labels, predicted, title = (
            labelled[target.label],
            labelled[target.prediction],
            target.title,
        )
        precision, recall, _ = precision_recall_curve(labels, predicted)
        bins = _compute_calibration_bins(labelled, target)
        axis_range = [0, bins[["predicted", "observed"]].max(axis=None)]
        chart_specs = {
            "ROC": (
                "False positive rate",
                "True positive rate",
                roc_curve(labels, predicted)[:2],
                [[0, 1]] * 2,
            ),
            "precision and recall": (
                *("Recall", "Precision"),
                # Precision below 2% recall is noisy, and would dominate the axis range.
                (recall[recall >= 0.02], precision[recall >= 0.02]),
                [[0, 1], [labels.mean()] * 2],
            ),
            "calibration": (
                "Predicted",
                "Observed",
                (bins.predicted, bins.observed),
                [axis_range] * 2,
            ),
        }
        for name, (x_label, y_label, model_curve, reference_curve) in chart_specs.items():
            guide = "perfect" if name == "calibration" else "chance"
            series = {"model": model_curve, guide: reference_curve}
            charts.append(build_line_chart(f"{title}: {name}", (x_label, y_label), series, guide))
    return charts


def compute_slice_metrics(rows: pd.DataFrame, targets: Sequence[Target]) -> list[dict[str, Any]]:
    """Return per-slice metrics of the click model, or if there is none, of the order model."""
    for target, labelled in _get_labelled_rows(rows, targets):
        start_hours = labelled.hour // 6 * 6
        dimensions = {
            "User": labelled.is_new_user.map({True: "new", False: "known"}),
            "Ad": labelled.is_new_ad.map({True: "new", False: "known"}),
            "Hour": start_hours.map(lambda hour: f"{hour:02}-{hour + 5:02}"),
            "Creative": labelled.creative_type.str.lower(),
        }
        return [
            {"by": dimension, "name": name, "target_title": target.title}
            | _compute_binary_metrics(labelled[slice_names == name], target)
            for dimension, slice_names in dimensions.items()
            for name in sorted(slice_names.value_counts().index[:MAX_SLICES])
        ]
    return []


def _compute_binary_metrics(rows: pd.DataFrame, target: Target) -> dict[str, Any]:
    labels, predicted = rows[target.label], rows[target.prediction]
    return {
        "rows": len(rows),
        "rate": labels.mean(),
        "auc": roc_auc_score(labels, predicted) if labels.nunique() == 2 else None,
        "ratio": predicted.sum() / labels.sum() if labels.any() else None,
        "has_few_positives": labels.sum() < MIN_POSITIVES,
    }


def _get_labelled_rows(
    rows: pd.DataFrame, targets: Sequence[Target]
) -> list[tuple[Target, pd.DataFrame]]:
    parts = (
        (target, rows.dropna(subset=[target.label, target.prediction]))
        for target in targets
        if target.binary
    )
    return [(target, labelled) for target, labelled in parts if len(labelled)]


def _compute_calibration_bins(rows: pd.DataFrame, target: Target) -> pd.DataFrame:
    """Return the mean prediction and label of each prediction decile, with a standard error.

    `error` is clustered by user, because one order labels several of a user's displays.
    """
    predicted, labels = rows[target.prediction], rows[target.label]
    bins = np.ceil(predicted.rank(pct=True) * BIN_COUNT)
    summary = pd.DataFrame({"predicted": predicted, "observed": labels}).groupby(bins).mean()
    summary["rows"] = predicted.groupby(bins).size()
    residuals = (
        predicted - labels - (summary.predicted - summary.observed).reindex(bins).to_numpy()
    ).groupby([bins, rows.user_id])
    summary["error"] = (residuals.sum() ** 2).groupby(level=0).sum() ** 0.5 / summary.rows
    return summary
