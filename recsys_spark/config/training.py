"""How models are trained, evaluated and published."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from recsys_spark.config.section import Section, Seed

type Kernel = Literal["linear", "polynomial", "rbf"]


class TrainSettings(Section):
    backend: Literal["auto", "synapseml", "barrier"] = "auto"
    """`barrier` trains with the `lightgbm` package in Spark tasks, and `auto` chooses it.
    `synapseml` needs its extra."""
    tasks: PositiveInt | None = None
    """The Spark tasks that train one model together. By default there is one per 500,000 rows, and
    at most one per executor."""
    trees: PositiveInt = 300
    """The maximum number of trees. Early stopping chooses the actual number."""
    leaves: int = Field(default=31, ge=2, le=1024)
    """The maximum number of leaves in a tree."""
    max_depth: PositiveInt | None = None
    """The maximum depth of a tree. By default it is the least that fits `leaves`."""
    learning_rate: float = Field(default=0.1, gt=0, le=1)
    """The factor by which each tree's output is shrunk."""
    min_leaf_rows: PositiveInt = 100
    """The minimum number of rows in a leaf. On tiny logs it is lowered to 5% of the rows."""
    l2: NonNegativeFloat = 50
    """The L2 penalty on leaf values."""
    feature_share: float = Field(default=0.7, gt=0, le=1)
    """The fraction of the features that each tree sees."""
    early_stopping_rounds: int = Field(default=20, ge=0)
    """Training stops after this many trees without a better validation loss. 0 trains every
    tree."""
    max_validation_rows: PositiveInt = 100_000
    """The size of the early-stopping sample, which passes through the driver."""
    max_categories: int = Field(default=1000, ge=1, le=10_000)
    """The values kept per categorical feature. Rarer ones count as missing."""
    sample_above_rows: PositiveInt = 1_000_000
    """A training set with more rows is sampled."""
    max_rows: PositiveInt = 3_000_000
    """The maximum size of that sample."""
    balanced_class_weights: bool = False
    """Weigh both classes equally. Calibration undoes the inflation."""
    lambdarank: bool = False
    """Also train a LambdaMART model of the clicks within each request, for the objective
    `lambdarank`."""
    refit: bool = True
    """Publish a model that is trained again on all closed labels."""
    seed: Seed = 0
    """The random seed of row sampling, feature sampling and random thresholds."""


class GateSettings(Section):
    enabled: bool = True
    """Reject a new model that is clearly worse than the published one or the smoothed ad click
    rate."""
    tolerance: NonNegativeFloat = 0.005
    """A model is rejected only if its loss is higher by more than this fraction."""
    max_rows: PositiveInt = 300_000
    """The maximum number of test displays to compare on."""


class EvaluationSettings(Section):
    group: Literal["auto", "request", "session"] = "auto"
    """The displays that ranking metrics compare with each other. `auto` is `request` if the log has
    `request_id`, and otherwise `session`."""


class SvmSettings(Section):
    class_weights: list[PositiveFloat] = Field(default=[3, 1, 10], min_length=1)
    """The weights of the click class to search. Kernels are compared on the first."""
    regularisations: list[PositiveFloat] = Field(default=[0.01, 0.001, 0.1], min_length=1)
    """The L2 penalties to search. Kernels are compared on the first."""
    kernels: list[Kernel] = Field(default=["linear", "polynomial", "rbf"], min_length=1)
    """The kernels to search."""
    degrees: list[Annotated[int, Field(ge=2, le=5)]] = Field(default=[2, 3], min_length=1)
    """The degrees of the polynomial kernel to search."""
    folds: int = Field(default=3, ge=1, le=20)
    """The number of validation folds, in time order."""
    random_features: int = Field(default=128, ge=1, le=2048)
    """The random features that approximate a nonlinear kernel."""
    min_correlation: float | None = Field(default=None, ge=0, le=1)
    """A feature with a weaker correlation with the click is dropped. By default it is 0.005 or two
    standard errors, whichever is more."""
    max_redundancy: float = Field(default=0.95, gt=0, le=1)
    """A feature with a stronger correlation with a better feature is dropped."""
    search_rows: PositiveInt = 40_000
    """The size of the search's sample, which passes through the driver."""
    max_rows: PositiveInt = 500_000
    """The maximum number of rows that train the chosen model."""
    rounds: PositiveInt = 40
    """The maximum iterations of Spark ML's `LinearSVC`."""
    seed: Seed = 0
    """The random seed of the samples and the random features."""


class MlflowSettings(Section):
    enabled: bool = True
    """Record each trained model in MLflow."""
    tracking_uri: str | None = None
    """Where runs are recorded. By default it is `MLFLOW_TRACKING_URI`, or else SQLite in the
    artifact directory."""
    experiment: str = "recsys-spark"
    """The name of the MLflow experiment."""
