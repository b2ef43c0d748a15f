"""The format of metrics.json, in which an undefined metric is null and has a reason."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Undefined:
    reason: str


def serialize_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Replace each `Undefined` in `metrics` with None, and record its reason under `reasons`.

    >>> serialize_metrics({"roc_auc": Undefined("one class"), "logloss": 0.3})
    {'roc_auc': None, 'logloss': 0.3, 'reasons': {'roc_auc': 'one class'}}
    """
    reasons = {
        name: value.reason for name, value in metrics.items() if isinstance(value, Undefined)
    }
    values = {
        name: serialize_metrics(value)
        if isinstance(value, dict)
        else None
        if name in reasons
        else value
        for name, value in metrics.items()
    }
    return values | ({"reasons": reasons} if reasons else {})


def flatten_metrics(
    metrics: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, float | None, str | None]]:
    """Yield the dotted name, the value and the reason (if undefined) of each metric."""
    for name, value in metrics.items():
        if name == "reasons":
            continue
        if isinstance(value, dict):
            yield from flatten_metrics(value, f"{prefix}{name}.")
        elif value is None:
            yield prefix + name, None, metrics["reasons"][name]
        elif isinstance(value, int | float):
            yield prefix + name, float(value), None
