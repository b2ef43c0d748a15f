"""The settings of `retrieve`, `blend` and `preference`."""

from typing import Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from recsys_spark.config.section import Section, Seed


class NeuMFSettings(Section):
    epochs: PositiveInt = 16
    """The maximum number of training epochs."""
    patience: PositiveInt = 6
    """Training stops after this many epochs without a better validation NDCG."""
    dropout: float = Field(default=0.5, ge=0, lt=1)
    """The dropout rate on the MLP's user input."""
    negatives: int = Field(default=32, ge=1, le=256)
    """The random items in each training row."""
    learning_rate: float = Field(default=0.006, gt=0, le=1)
    """AdamW's initial learning rate, which falls linearly."""
    weight_decay: NonNegativeFloat = 0.7
    """AdamW's weight decay."""


class AlsSettings(Section):
    rounds: int = Field(default=8, ge=1, le=30)
    """The iterations of Spark ML's ALS."""
    regularisation: PositiveFloat = 0.3
    """Its L2 penalty."""
    confidence: PositiveFloat = 3
    """Its `alpha`: the weight of an observed interaction."""


class RetrievalSettings(Section):
    models: list[Literal["neumf", "neumf_attributes", "als", "popular"]] = []
    """The models of the ensemble. By default they are one NeuMF, `als` and `popular`."""
    seeds: list[Seed] = [0]
    """Each seed gives one NeuMF member per fold."""
    folds: int = Field(default=5, ge=2, le=100)
    """The number of folds over users."""
    holdout_seeds: list[Seed] = []
    """Each seed gives a NeuMF member that is validated on a random fifth of the users."""
    bootstrap_seeds: list[Seed] = []
    """Each seed gives such a member that is also trained on a resample of the interactions."""
    weights: dict[str, NonNegativeFloat] = {}
    """The blend's weights by model or member, where an unnamed one has 1. By default they are
    fitted."""
    allow_seen: bool | None = None
    """Whether a user's own items may be listed. By default they may for the log's clicks, and not
    for `--interactions`."""
    depth: int = Field(default=100, ge=1, le=10_000)
    """The length of each member's lists."""
    max_rows: PositiveInt = 20_000_000
    """The maximum number of rows per table, which pass through the driver."""
    factors: int = Field(default=64, ge=1, le=1024)
    """The dimension of the user and item vectors."""
    half_weight_age: PositiveFloat | None = 8
    """An item with this many newer ones in the user's history has half the weight. `null` weighs
    all alike."""
    neumf: NeuMFSettings = NeuMFSettings()
    als: AlsSettings = AlsSettings()


class BlendSettings(Section):
    files: list[str] = []
    """The lists to blend, if the command line names none."""
    weights: list[NonNegativeFloat] = []
    """One weight for each of those files. By default they are equal."""


class PreferenceSettings(Section):
    folds: int = Field(default=5, ge=2)
    """The number of cross-validation folds over banners."""
    neural: bool | None = None
    """Whether to include the neural model. By default it is included if PyTorch is installed."""
