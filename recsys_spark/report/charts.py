"""Computes the SVG coordinates of line charts, which the template renders."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

WIDTH, HEIGHT = 340, 250
LEFT, RIGHT, TOP, BOTTOM = 56, 326, 10, 208
MAX_POINTS = 200


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]
    guide: str | None  # name of the reference line


def build_line_chart(
    title: str,
    axis_labels: tuple[str, str],
    series: Mapping[str, Any],
    guide: str | None = None,
    formats: tuple[str, str] = ("g", "g"),
) -> Chart:
    """Build a chart from `series`, each of whose values is a pair of arrays (x, y)."""
    points = {name: np.array(xy, float) for name, xy in series.items()}
    x_ticks, y_ticks = map(choose_ticks, np.hstack(list(points.values())))

    def to_pixels(x: Any, y: Any) -> tuple[Any, Any]:
        x_pixels = np.interp(x, x_ticks[[0, -1]], [LEFT, RIGHT])
        return x_pixels.round(1), np.interp(y, y_ticks[[0, -1]], [BOTTOM, TOP]).round(1)

    def build_polyline(x: Any, y: Any) -> list[tuple[float, float]]:
        indices = np.unique(np.linspace(0, len(x) - 1, MAX_POINTS).round().astype(int))
        return list(zip(*to_pixels(x[indices], y[indices]), strict=True))

    x_pixels, y_pixels = to_pixels(x_ticks, y_ticks)
    return Chart(
        title,
        *axis_labels,
        [(pixel, format(tick, formats[0])) for pixel, tick in zip(x_pixels, x_ticks, strict=True)],
        [(pixel, format(tick, formats[1])) for pixel, tick in zip(y_pixels, y_ticks, strict=True)],
        {name: build_polyline(*xy) for name, xy in points.items()},
        guide,
    )


def choose_ticks(values: Any) -> Any:
    """Return evenly spaced round numbers that span `values`.

    >>> choose_ticks([0.03, 0.11]).tolist()
    [0.02, 0.04, 0.06, 0.08, 0.1, 0.12]
    """
    low, high = float(np.min(values)), float(np.max(values))
    high = max(high, low + 1e-3)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(
        unit * multiple
        for multiple in (1, 2, 5, 10)
        if unit * multiple * 5 >= (high - low) * (1 - 1e-9)
    )
    steps = np.arange(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    return (steps * step).round(12) + 0.0
