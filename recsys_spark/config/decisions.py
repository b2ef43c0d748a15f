"""The settings of `policy-eval`, `allocate` and `experiment`."""

from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from recsys_spark.config.section import Alpha, Section


class PolicySettings(Section):
    alpha: Alpha = 0.05
    """One minus the confidence level of the intervals."""
    max_unsupported_share: float = Field(default=0.9, ge=0, le=1)
    """A policy is rejected if more than this fraction of its choices never occur in the log."""
    max_refreshes: PositiveInt = 4
    """How often the model's lists are renewed within the test period, at most."""


class AllocationSettings(Section):
    maximise: Literal["score", "revenue"] = "score"
    """The total to maximise: the objective's score, or `bid` times `p_ctr`."""
    candidates: int = Field(default=100, ge=1, le=400)
    """The candidates per user and objective."""
    period_hours: PositiveFloat = 24
    """How long the lists are served."""
    views_per_list: PositiveFloat = 1
    """How often a list is expected to be seen in that time."""
    frequency_cap: PositiveInt | None = None
    """An ad is not listed for a user who has seen it this often in `frequency_hours`."""
    frequency_hours: PositiveFloat = 24
    """The window of the frequency cap."""
    category_cap: PositiveInt | None = None
    """The maximum number of ads of one category in a list."""
    floors: dict[Literal["clicks", "orders", "dwell", "revenue"], PositiveFloat] = {}
    """The minimum of `clicks`, `orders`, `dwell` or `revenue`, as a fraction of what maximising it
    would reach."""


class ExperimentSettings(Section):
    arms: dict[str, PositiveFloat] = {}
    """Each arm's name and relative size. By default the stored arms apply, or else equal ones."""
    control: str | None = None
    """The control arm. By default it is recognised by its name."""
    ratios: dict[str, tuple[str, str]] = {}
    """Further ratio metrics, each as `name: [numerator, denominator]`."""
    guardrails: dict[str, NonNegativeFloat] = {}
    """For each guarded metric, the fraction by which it may get worse."""
    lower_is_better: list[str] = []
    """The metrics for which a decrease is an improvement."""
    alpha: Alpha = 0.05
    """One minus the confidence level of the intervals."""
