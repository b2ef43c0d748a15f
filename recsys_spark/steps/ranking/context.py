"""Resolves the model and the timestamp of a ranking, without starting Spark."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from recsys_spark.arrays.tables import get_existing_columns
from recsys_spark.artifacts.directory import compute_fingerprint
from recsys_spark.artifacts.layout import HISTORY, NEXT_HISTORY
from recsys_spark.artifacts.lineage import HistoryLineage, load_lineage
from recsys_spark.artifacts.model_files import load_evaluated_model, load_model, load_svm
from recsys_spark.columns import MAX_TIMESTAMP, normalise_name
from recsys_spark.config import Config, Declarations, RuleSettings
from recsys_spark.definitions.features import Feature, Source
from recsys_spark.errors import UserError, suggest_name
from recsys_spark.models.combined import CombinedModel
from recsys_spark.models.protocol import Model
from recsys_spark.models.spec import ModelSpec
from recsys_spark.models.svm.model import SvmModel
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_json
from recsys_spark.timestamps import format_time, get_next_second, parse_timestamp

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RankingContext:
    model: Model
    objectives: Objectives
    ts: int
    timestamp_text: str
    context_features: dict[str, str | float]
    history_id: str
    rules: RuleSettings
    excludes_stopped_ads: bool

    def create_ranker(self, ads: pa.Table) -> Ranker:
        if not self.excludes_stopped_ads:
            ads = ads.drop_columns(get_existing_columns(ads, "is_stopped"))
        return Ranker(self.model, self.objectives, ads, self.rules)

    @property
    def fingerprint(self) -> str:
        """A stored snapshot with this fingerprint contains the features for this ranking."""
        return compute_fingerprint(self.identity)

    @property
    def identity(self) -> dict[str, Any]:
        rules = self.rules.model_dump(exclude_defaults=True)
        return {
            "timestamp": self.timestamp_text,
            "context": self.context_features,
            "model": self.model.spec.id,
            "history": self.history_id,
            **({"rules": rules} if rules else {}),
        }


def load_ranking_context(
    run: Run, timestamp: str | None, objective: str, log_metadata: dict[str, Any] | None = None
) -> RankingContext:
    """Load the context for the stored history, or for the log that `log_metadata` describes."""
    history_directory, lineage = run.artifacts / HISTORY, HistoryLineage()
    if log_metadata is None:
        if not history_directory.exists():
            load_ranking_model(run)
            raise UserError(
                f"{history_directory} is missing. "
                "Pass the logs with `recsys-spark rank --data-dir`."
            )
        log_metadata, lineage = (
            read_json(history_directory / "log.json"),
            load_lineage(history_directory),
        )
    stored_metadata = (
        read_json(history_directory / "log.json") if history_directory.exists() else log_metadata
    )
    model = load_ranking_model(run, resolve_timestamp(timestamp, log_metadata), stored_metadata)
    for submodel in model.parts if isinstance(model, CombinedModel) else [model]:
        is_svm = isinstance(submodel, SvmModel)
        next_lineage = load_lineage(run.artifacts / NEXT_HISTORY)
        if (
            isinstance(submodel, SvmModel)
            and lineage.input
            and next_lineage.id == submodel.history_id
        ):
            raise UserError(
                "The SVM was trained on a newer log than the other models. "
                "Run `recsys-spark train` on that log, or pass it to `rank --data-dir`."
            )
        if differing_settings := submodel.spec.find_differing_settings(log_metadata):
            raise UserError(
                f"The model and {history_directory} were built with different "
                f"{differing_settings[0]}. Run `recsys-spark {'svm' if is_svm else 'train'}` again."
            )
    return create_ranking_context(run.config, model, log_metadata, timestamp, objective, lineage.id)


def create_ranking_context(
    config: Config,
    model: Model,
    log_metadata: dict[str, Any],
    timestamp: str | None,
    objective: str,
    history_id: str,
) -> RankingContext:
    objectives, timezone = (
        Objectives(model.spec, config.scores, config.objectives),
        log_metadata["timezone"],
    )
    objectives.require_available(objective)
    ts = resolve_timestamp(timestamp, log_metadata)
    context_features = _parse_context_features(config, model.features)
    return RankingContext(
        model,
        objectives,
        ts,
        format_time(ts, timezone),
        context_features,
        history_id,
        resolve_rules(config, _read_declarations(log_metadata)),
        config.rank.exclude_stopped_ads,
    )


def resolve_rules(config: Config, stored: Declarations) -> RuleSettings:
    """Without `rules` in `config`, use the stored ones, so that omitting --conf drops no rule."""
    return config.rules if "rules" in config.model_fields_set else stored.rules


def _read_declarations(log_metadata: dict[str, Any]) -> Declarations:
    return Declarations.model_validate(log_metadata.get("declarations", {}))


def load_rules(run: Run, model_spec: ModelSpec | None = None) -> RuleSettings:
    """Return the rules of the settings, else of the stored history, else of `model_spec`."""
    if (path := run.artifacts / HISTORY / "log.json").exists():
        return resolve_rules(run.config, _read_declarations(read_json(path)))
    return resolve_rules(run.config, model_spec.declarations if model_spec else Declarations())


def apply_stored_rules(run: Run) -> None:
    """Put the stored rules in `run.config`, before a log is read that would replace them."""
    if (rules := load_rules(run)) != run.config.rules:
        logger.info("The stored rules apply. To remove them, set 'rules={}'.")
        run.config = run.config.model_copy(update={"rules": rules})


def resolve_timestamp(timestamp: str | None, log_metadata: dict[str, Any]) -> int:
    if timestamp is None:
        return get_next_second(log_metadata["end"])
    return parse_timestamp(timestamp, log_metadata["timezone"])


def load_ranking_model(
    run: Run, timestamp: int = MAX_TIMESTAMP, log_metadata: dict[str, Any] | None = None
) -> Model:
    """Return the model that `rank.click_model` selects.

    With `log_metadata`, the model was trained only on events before `timestamp`.
    """

    def choose_model[M: Model](*models: M) -> M:
        return select_model(models, timestamp, log_metadata) if log_metadata else models[0]

    directory = run.artifacts / "model"
    is_svm = run.config.rank.click_model == "svm"
    svm = choose_model(load_svm(run.artifacts / "svm")) if is_svm else None
    if svm and not directory.exists():
        return svm
    lightgbm_model = choose_model(load_model(directory), load_evaluated_model(directory))
    return (
        CombinedModel([lightgbm_model.without_targets(svm.spec.heads), svm])
        if svm
        else lightgbm_model
    )


def select_model[M: Model](models: Sequence[M], timestamp: int, log_metadata: dict[str, Any]) -> M:
    """Return the first of `models` that was trained on no event at or after `timestamp`."""
    test_start = models[-1].spec.unseen_from
    test_start = 0 if test_start is None or test_start == MAX_TIMESTAMP else test_start
    for model in models:
        # `spec.log_end` may be unset. The training log cannot end before its test period starts.
        log_end = model.spec.log_end or max(log_metadata["end"], test_start)
        if timestamp >= min(model.spec.unseen_from or MAX_TIMESTAMP, log_end + 1):
            return model
    timestamp_text = format_time(timestamp, log_metadata["timezone"])
    raise UserError(
        f"The model has learned from events after {timestamp_text}, which would leak into a "
        f"ranking for that time.\nTrain a model with --as-of '{timestamp_text}' in another "
        "--artifact-dir."
    )


def _parse_context_features(config: Config, features: list[Feature]) -> dict[str, str | float]:
    features_by_name = {
        feature.configured_name: feature for feature in features if feature.source == Source.CONTEXT
    }
    values: dict[str, str | float] = {}
    for name, value in config.rank.context.items():
        if not (feature := features_by_name.get(normalise_name(name))):
            hint = (
                suggest_name(name, features_by_name) if features_by_name else "The model has none."
            )
            raise UserError(f"rank.context names '{name}', which is no context column. {hint}")
        try:
            values[feature.name] = value if feature.categorical else float(value)
        except ValueError:
            raise UserError(f"rank.context.{name} must be a number, not '{value}'.") from None
    return values
