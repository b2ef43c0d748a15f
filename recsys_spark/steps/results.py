"""The results that stages return. Each is also the content of the stage's JSON file.

Only the keys that other code reads are declared. docs/outputs.md lists all of them.
"""

from typing import Any, NotRequired, TypedDict

type MetricValues = dict[str, Any]  # by metric name, with None for an undefined one


class TimeSpan(TypedDict):
    start: str
    end: str
    days: float


class Profile(TypedDict):
    span: TimeSpan
    users: int
    ads: int
    displays: int
    clicks: int
    hottest: dict[str, list[dict[str, Any]]]
    unknown_ads: dict[str, int] | None


class GateResult(TypedDict):
    objections: list[str]
    comparisons: list[dict[str, Any]]
    notes: list[str]


class ModelMetrics(TypedDict):
    val: dict[str, MetricValues]  # by target name, and under "ranking" by objective
    test: dict[str, MetricValues]
    group: str
    unavailable_objectives: dict[str, str]
    notes: list[str]
    gate: GateResult | None


class BacktestResult(TypedDict):
    objective: str
    top_k: int
    outcome: str
    group: str
    confidence: float
    users: int
    groups: int
    policies: dict[str, dict[str, Any]]
    days: list[dict[str, Any]]


class SvmMetrics(TypedDict):
    test: MetricValues
    threshold: float
    chosen: dict[str, str | float | None]
    features: list[dict[str, Any]]
    lightgbm: dict[str, MetricValues] | None


class RetrievalMetrics(TypedDict):
    top_k: int
    weights: dict[str, float]
    test: NotRequired[dict[str, MetricValues]]
    outputs: list[str]


class PreferenceValidation(TypedDict):
    banners: int
    folds: int
    models: dict[str, dict[str, float]]
    mix: dict[str, float]
    out: str


class PolicyEvaluation(TypedDict):
    policy: str
    rows: int
    confidence: float
    estimates: dict[str, dict[str, float]]
    logged: dict[str, float]
    gain_over_logged: dict[str, float]
    effective_sample_size: float
    unsupported_share: float
    notes: list[str]


class AllocationSummary(TypedDict):
    timestamp: str | None
    top_k: int
    ads: int
    ads_with_budget: int
    users: int
    candidates_not_live: int
    maximised: str
    total: float
    gap_to_bound: float
    expected_spend: float
    costs: dict[str, float]
    floors: dict[str, dict[str, float]]
    short_lists: int
    slots_left_empty_by: dict[str, int]


class ExperimentResult(TypedDict, total=False):
    """An assignment has only `users`, and an analysis has the other keys."""

    name: str
    path: str
    users: dict[str, int]
    sample_ratio: dict[str, Any]
    control: str
    confidence: float
    metrics: dict[str, dict[str, MetricValues]]  # by arm and metric
    guardrails: dict[str, dict[str, str]]
    arms_by_hash: bool
