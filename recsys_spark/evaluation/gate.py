"""Tests whether a new model is significantly worse than a baseline on held-out rows."""

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from recsys_spark.arrays.tables import compute_group_codes, to_float_array
from recsys_spark.arrays.types import Floats
from recsys_spark.definitions.targets import CLICK_TARGET, Target
from recsys_spark.models.protocol import Model
from recsys_spark.spark.blocks import Tables
from recsys_spark.stats.metrics import compute_log_losses
from recsys_spark.stats.moments import Moments

STANDARD_ERRORS = 3
MIN_USERS = 30
PUBLISHED = "published_"
PUBLISHED_MODEL = "the published model"


class Comparison(BaseModel, frozen=True, serialize_by_alias=True):
    """The losses of the new model and of `baseline`.

    The loss is log loss, the squared error of a sum, or for dwell the squared error of log1p.
    """

    target: str
    baseline: str = Field(serialization_alias="rival")
    rows: int
    loss: float
    baseline_loss: float = Field(serialization_alias="rival_loss")
    standard_error: float | None
    is_clearly_worse: bool


def compare_with_baselines(
    rows: Tables, new_model: Model, published: Model | None, tolerance: float
) -> list[Comparison]:
    """Compare `new_model` with the smoothed ad click rate and with `published`.

    The comparison with `published` uses only the rows where `is_unseen` is true. The inputs of
    `published` are the columns with the prefix `PUBLISHED`.
    """
    targets = new_model.spec.trained_targets
    target_baselines = [
        (target, "the smoothed ad click rate") for target in targets if target == CLICK_TARGET
    ]
    target_baselines += [
        (target, PUBLISHED_MODEL)
        for target in targets
        if published and target in published.spec.trained_targets
    ]

    def compute_block_moments(rows: pa.Table) -> list[Moments]:
        new_predictions = _predict_targets(new_model, rows, "")
        published_predictions = _predict_targets(published, rows, PUBLISHED) if published else {}
        user_codes, block_moments = compute_group_codes(["user_id"], rows), []
        for target, baseline in target_baselines:
            labels = to_float_array(rows[target.label])
            is_compared = labels >= 0
            if baseline == PUBLISHED_MODEL:
                baseline_predicted = published_predictions[target.name]
                is_compared &= np.asarray(rows["is_unseen"])
            else:
                baseline_predicted = rows["ad_prior_ctr"].to_numpy()
            values = {
                "rows": np.ones(len(rows)),
                "loss": _compute_losses(target, labels, new_predictions[target.name]),
                "baseline_loss": _compute_losses(target, labels, baseline_predicted),
            }
            # One user's displays are not independent, so the user is the unit of the moments.
            users = np.unique(user_codes[is_compared], return_inverse=True)[1]
            totals = {
                name: np.bincount(users, value[is_compared]) for name, value in values.items()
            }
            block_moments.append(Moments.from_columns(totals))
        return block_moments

    if not target_baselines:
        return []
    moments = map(Moments.merge_all, zip(*rows.map(compute_block_moments).collect(), strict=True))
    return [
        _compare_losses(target, baseline, user_moments, tolerance)
        for (target, baseline), user_moments in zip(target_baselines, moments, strict=True)
        if user_moments.count
    ]


def _compare_losses(target: Target, baseline: str, users: Moments, tolerance: float) -> Comparison:
    loss, baseline_loss = (users[name] / users["rows"] for name in ("loss", "baseline_loss"))
    gap = loss - baseline_loss
    standard_error = users.compute_variance(gap, ddof=0) ** 0.5
    max_gap = max(STANDARD_ERRORS * standard_error, tolerance * baseline_loss.value)
    return Comparison(
        target=target.name,
        baseline=baseline,
        rows=round(users["rows"].value * users.count),
        loss=loss.value,
        baseline_loss=baseline_loss.value,
        standard_error=standard_error,
        is_clearly_worse=users.count >= MIN_USERS and gap.value > max_gap,
    )


def _predict_targets(model: Model, rows: pa.Table, prefix: str) -> dict[str, Floats]:
    """Return predictions by target name. A duration stays on the log scale used in training."""
    inputs = pa.table({feature.name: rows[prefix + feature.name] for feature in model.features})
    margins = model.predict_margins(inputs)
    return {
        name: head.calibration(margins[name])
        if head.calibration.binary or head.calibration.is_sum
        else margins[name]
        for name, head in model.spec.heads.items()
    }


def _compute_losses(target: Target, label: Floats, predicted: Floats) -> Floats:
    if target.is_sum:
        return (label - predicted) ** 2
    if not target.binary:
        return (np.log1p(label) - predicted) ** 2
    return compute_log_losses(label, predicted)
