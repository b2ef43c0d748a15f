"""The root of the settings."""

from collections.abc import Mapping
from datetime import date
from zoneinfo import ZoneInfo

from pydantic import (
    Field,
    field_validator,
)

from recsys_spark.config.decisions import AllocationSettings, ExperimentSettings, PolicySettings
from recsys_spark.config.declarations import (
    CustomTarget,
    Declarations,
    Expression,
    Name,
    RuleSettings,
)
from recsys_spark.config.features import (
    CaptionSettings,
    FeatureSettings,
    LabelSettings,
    SegmentSettings,
    SplitSettings,
)
from recsys_spark.config.inputs import EventSettings, InputSettings
from recsys_spark.config.ranking import (
    RankSettings,
    ScoreSettings,
)
from recsys_spark.config.retrieval import (
    BlendSettings,
    PreferenceSettings,
    RetrievalSettings,
)
from recsys_spark.config.section import Section, flatten_settings
from recsys_spark.config.training import (
    EvaluationSettings,
    GateSettings,
    MlflowSettings,
    SvmSettings,
    TrainSettings,
)


class Config(Section):
    timezone: str = "UTC"
    """The IANA zone of times without an offset, and of the hour and weekday features."""
    as_of: str | None = None
    """Run as if the logs ended at this time, as `--as-of` does."""
    min_matched_share: float = Field(default=0.05, ge=0, le=1)
    """The fraction of ids that two tables must have in common. 0 also allows any number of clicks
    without a display."""
    max_rejected_share: float = Field(default=0.01, ge=0, le=1)
    """The fraction of a table's rows that may be unusable."""
    max_user_share: float = Field(default=0.1, gt=0, le=1)
    """Above this fraction of the events, an outlying user id counts as a placeholder. 1 turns the
    check off."""
    max_single_feature_fit: float = Field(default=0.98, gt=0.5, le=1)
    """The AUC or R² that one configured feature may reach alone. 1 also allows attributes that
    restate the log."""
    tables: InputSettings = InputSettings()
    events: EventSettings = EventSettings()
    labels: LabelSettings = LabelSettings()
    split: SplitSettings = SplitSettings()
    features: FeatureSettings = FeatureSettings()
    targets: dict[Name, CustomTarget] = {}
    objectives: dict[Name, Expression] = {}
    """Further objectives by name, each an arithmetic expression such as `1000 * bid * p_ctr`."""
    rules: RuleSettings = RuleSettings()
    segments: SegmentSettings = SegmentSettings()
    captions: CaptionSettings = CaptionSettings()
    preference: PreferenceSettings = PreferenceSettings()
    train: TrainSettings = TrainSettings()
    gate: GateSettings = GateSettings()
    scores: ScoreSettings = ScoreSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    rank: RankSettings = RankSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    blend: BlendSettings = BlendSettings()
    svm: SvmSettings = SvmSettings()
    policy: PolicySettings = PolicySettings()
    allocate: AllocationSettings = AllocationSettings()
    experiment: ExperimentSettings = ExperimentSettings()
    mlflow: MlflowSettings = MlflowSettings()
    spark: dict[str, str | bool] = {}
    """Spark's own settings, which may be nested and may omit the `spark.` prefix."""

    @property
    def declarations(self) -> Declarations:
        return Declarations(
            features=self.features.custom,
            targets=self.targets,
            objectives=self.objectives,
            rules=self.rules,
        )

    @field_validator("spark", mode="before")
    @classmethod
    def _flatten_spark_options(cls, options: object) -> object:
        """Accept nested keys, keys without the `spark.` prefix, and lists of values."""
        if not isinstance(options, Mapping):
            return options
        return {
            f"spark.{key.removeprefix('spark.')}": (
                ",".join(map(str, value)) if isinstance(value, list) else value
            )
            for key, value in flatten_settings(options)
        }

    @field_validator("as_of", mode="before")
    @classmethod
    def _convert_date_to_string(cls, value: object) -> object:
        # YAML parses an unquoted date or timestamp into a `date`.
        return str(value) if isinstance(value, date) else value

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except KeyError, ValueError, OSError:
            raise ValueError("expected an IANA time zone such as Europe/Berlin") from None
        return name
