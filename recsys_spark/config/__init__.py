"""Typed settings with their defaults, and how YAML and `--set` change them."""

from recsys_spark.config.decisions import AllocationSettings, ExperimentSettings, PolicySettings
from recsys_spark.config.declarations import Declarations, RuleSettings, parse_duration
from recsys_spark.config.features import (
    CaptionSettings,
    FeatureSettings,
    LabelSettings,
    SegmentSettings,
    SplitSettings,
)
from recsys_spark.config.inputs import EventSettings, TableSettings
from recsys_spark.config.loading import load_config, validate_settings
from recsys_spark.config.ranking import (
    CandidateSettings,
    ExplorationSettings,
    ScoreSettings,
)
from recsys_spark.config.retrieval import (
    RetrievalSettings,
)
from recsys_spark.config.settings import Config
from recsys_spark.config.training import (
    GateSettings,
    MlflowSettings,
    SvmSettings,
    TrainSettings,
)

__all__ = [
    "AllocationSettings",
    "CandidateSettings",
    "CaptionSettings",
    "Config",
    "Declarations",
    "EventSettings",
    "ExperimentSettings",
    "ExplorationSettings",
    "FeatureSettings",
    "GateSettings",
    "LabelSettings",
    "MlflowSettings",
    "PolicySettings",
    "RetrievalSettings",
    "RuleSettings",
    "ScoreSettings",
    "SegmentSettings",
    "SplitSettings",
    "SvmSettings",
    "TableSettings",
    "TrainSettings",
    "load_config",
    "parse_duration",
    "validate_settings",
]
