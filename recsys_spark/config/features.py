"""How labels, features, segments and caption vectors are built."""

import operator
from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from recsys_spark.columns import DAY, HOUR, MINUTE, SEGMENT_IDS
from recsys_spark.config.declarations import CustomFeature, Name
from recsys_spark.config.section import Section, Seed


class LabelSettings(Section):
    click_window_minutes: PositiveFloat = 30
    """How long after a display a click still counts for it."""
    order_window_hours: PositiveFloat = 24
    """The window of `label_order_24h`, which keeps its name."""
    long_order_window_days: PositiveFloat = 7
    """The window of `label_order_7d`, which keeps its name."""
    session_gap_minutes: PositiveFloat = 30
    """A longer inactivity gap ends a session."""
    own_product_orders: bool = False
    """Count only orders of the ad's own product."""

    @property
    def click_window(self) -> int:
        return round(self.click_window_minutes * MINUTE)

    @property
    def order_window(self) -> int:
        return round(self.order_window_hours * HOUR)

    @property
    def long_order_window(self) -> int:
        return round(self.long_order_window_days * DAY)

    @property
    def session_gap(self) -> int:
        return round(self.session_gap_minutes * MINUTE)


class SplitSettings(Section):
    train: PositiveFloat = 0.70
    """The fraction of displays that train the models. The three fractions must add up to 1."""
    val: PositiveFloat = 0.15
    """The fraction for early stopping and calibration, which follows in time."""
    test: NonNegativeFloat = 0.15
    """The newest fraction, on which the models are evaluated."""

    @model_validator(mode="after")
    def _check_fractions_sum_to_one(self) -> SplitSettings:
        if abs(self.train + self.val + self.test - 1) > 1e-9:
            raise ValueError("train, val and test must add up to 1")
        return self


class FeatureSettings(Section):
    smoothing_displays: PositiveFloat = 10
    """The weight of the prior in a click rate, in displays."""
    recent_hours: list[PositiveInt] = [1, 24]
    """The windows of an ad's recent click history."""
    segments_and_captions: bool = True
    """Build user segments and caption vectors, and give them to the ranker."""
    custom: dict[Name, CustomFeature] = Field(default={}, exclude_if=operator.not_)


class SegmentSettings(Section):
    k: int | None = Field(default=None, ge=1, le=SEGMENT_IDS)
    """The number of segments. By default it is 500, or fewer on small data."""
    rounds: PositiveInt = 6
    """The iterations of Spark ML KMeans."""
    opening_days: PositiveInt = 3
    """The ranker's segments and caption axes are fitted on this many first days of the log."""
    seed: Seed = 0
    """The random seed of the sample and the initial centres."""


class CaptionSettings(Section):
    embedder: Literal["tfidf", "transformer", "spark_nlp"] = "tfidf"
    """How captions become vectors. All but `tfidf` need an extra."""
    model: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    """The Hugging Face id or directory of the sentence transformer."""
    revision: str | None = None
    """The model's commit, tag or branch. By default the default model is pinned, and another is
    taken at its latest."""
    components: int = Field(default=16, ge=1, le=128)
    """The number of principal components of the caption that the ranker gets."""
