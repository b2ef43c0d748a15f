"""Analyses of ranked lists: the trade-off between objectives, and exposure concentration."""

from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import as_batch
from recsys_spark.arrays.types import Array
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.report.charts import Chart, build_line_chart

TOP_K = 5
WEIGHT_STEPS = np.linspace(0, 1, 11)

type Grid = dict[str, Array]  # each head's predictions, users x ads


def predict_grid(ranker: Ranker, users: pa.Table) -> Grid:
    user_indices, ad_indices = np.indices((len(users), ranker.ad_count)).reshape(2, -1)
    predicted = ranker.predict_pairs(as_batch(users), user_indices, ad_indices)
    return {name: values.reshape(len(users), -1) for name, values in predicted.items()}


def compute_expected_outcomes(
    grid: Grid, objectives: Objectives, ads: pa.Table
) -> dict[str, dict[str, float]]:
    predictions = _select_targets(grid, objectives)
    outcomes = {
        name: _average_top_predictions(predictions, objectives.score(name, grid, ads))
        for name in objectives.available
    }
    return outcomes | {"random": {name: values.mean() for name, values in predictions.items()}}


def _select_targets(grid: Grid, objectives: Objectives) -> Grid:
    return {target.name: grid[target.name] for target in objectives.spec.trained_targets}


def compute_trade_offs(grid: Grid, objectives: Objectives) -> list[Chart]:
    """Return one chart per `multi` weight, varying that weight from 0 to 1.

    The other weights divide the remainder in their current proportions.
    """
    weights, grid = objectives.multi_weights, _select_targets(grid, objectives)
    titles = {target.name: target.title for target in objectives.spec.targets}
    if len(weights) < 2:
        return []
    normalized = {name: objectives.spec.heads[name].norm(grid[name]) for name in weights}
    current_means, charts = _average_top_predictions(grid, objectives.score("multi", grid)), []
    for varied_target, weight in weights.items():
        other_score = sum(
            normalized[name] * other_weight
            for name, other_weight in weights.items()
            if name != varied_target
        )
        other_score = other_score / (sum(weights.values()) - weight)
        step_means = [
            _average_top_predictions(
                grid, step * normalized[varied_target] + (1 - step) * other_score
            )
            for step in WEIGHT_STEPS
        ]
        series = {
            titles[name].lower(): (
                WEIGHT_STEPS,
                [means[name] / current_means[name] - 1 for means in step_means],
            )
            for name in grid
            if current_means[name]
        }
        title = (
            f"The weight of {titles[varied_target].lower()}, "
            f"now {weight / sum(weights.values()):.2g}"
        )
        charts.append(
            build_line_chart(
                title,
                ("Weight", "Change"),
                series,
                formats=("g", "+.0%" if np.ptp([y for _, y in series.values()]) > 0.05 else "+.1%"),
            )
        )
    return charts


def compute_exposure(counts: dict[str, Array], ad_count: int) -> dict[str, Any]:
    """Return concentration statistics and a cumulative exposure chart.

    `counts` has, for the log and for each ranking, the occurrence count of every ad that occurs in
    it.
    """
    ad_count = max(ad_count, *map(len, counts.values()))
    series, rows = {}, []
    for name, occurrences in counts.items():
        fractions = (
            np.append(np.sort(occurrences)[::-1], np.zeros(ad_count - len(occurrences)))
            / occurrences.sum()
        )
        series[name] = np.linspace(0, 1, ad_count + 1), np.append(0, fractions.cumsum().clip(0, 1))
        gini = 2 * fractions.cumsum().mean() - 1 - 1 / ad_count
        rows.append(
            {"name": name, "ads": len(occurrences), "top": fractions[:10].sum(), "gini": gini}
        )
    series["even"] = np.array([0.0, 1.0]), np.array([0.0, 1.0])
    axis_labels = "Ads, most exposed first", "Share of exposure"
    return {
        "rows": rows,
        "chart": build_line_chart("Exposure", axis_labels, series, "even", (".0%", ".0%")),
    }


def _average_top_predictions(grid: Grid, scores: Array) -> dict[str, float]:
    top_indices = np.argsort(-scores, axis=1)[:, :TOP_K]
    return {
        name: np.take_along_axis(predictions, top_indices, 1).mean()
        for name, predictions in grid.items()
    }
