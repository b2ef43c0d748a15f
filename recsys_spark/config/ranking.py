"""How ads are scored and listed."""

from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from recsys_spark.config.section import Section, Seed


class DwellWeights(Section):
    ctr: NonNegativeFloat = 0.35
    """The weight of `p_ctr` in the `dwell` objective."""
    dwell: NonNegativeFloat = 0.65
    """The weight of the normalised dwell prediction in the `dwell` objective."""


class MultiWeights(Section):
    ctr: NonNegativeFloat = 0.4
    """The weight of the normalised click prediction in `multi`."""
    order: NonNegativeFloat = 0.4
    """The weight of the normalised order prediction in `multi`."""
    dwell: NonNegativeFloat = 0.2
    """The weight of the normalised dwell prediction in `multi`."""


class ScoreSettings(Section):
    dwell: DwellWeights = DwellWeights()
    multi: MultiWeights = MultiWeights()


class CandidateSettings(Section):
    per_user: PositiveInt = 300
    """The candidates that two-stage ranking scores for each user. It is raised to twice the top
    K."""
    above_ads: PositiveInt = 50_000
    """Above this number of live ads, `rank` uses two stages."""
    preference: str | None = None
    """A file from `preference` that proposes further candidates."""
    new_ad_hours: PositiveFloat = 24
    """An ad that is younger than this is proposed as a new ad."""


class ExplorationSettings(Section):
    share: float = Field(default=0, ge=0, le=1)
    """The fraction of slots that get a random ad."""
    seed: Seed = 0
    """The random seed of those draws."""


class RankSettings(Section):
    context: dict[str, str] = {}
    """The value to rank for, by context column. By default a user's last value is used."""
    max_ads: PositiveInt = 200_000
    """The maximum number of live ads, which are collected to the driver and broadcast."""
    exclude_stopped_ads: bool = True
    """Leave out the ads without an `end_time` that the app has stopped showing, while enough other
    ads remain."""
    click_model: Literal["lightgbm", "svm"] = "lightgbm"
    """The model that predicts clicks. `svm` needs the `svm` command to have run."""
    two_stage: bool | None = None
    """`true` forces two-stage ranking, and `false` exact lists. By default the number of live ads
    decides."""
    candidates: CandidateSettings = CandidateSettings()
    exploration: ExplorationSettings = ExplorationSettings()
