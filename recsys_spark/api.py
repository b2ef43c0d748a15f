"""The Python API: runs the pipeline on the caller's SparkSession and DataFrames, without files.

See docs/python.md for an example.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame

from recsys_spark.arrays.tables import with_columns
from recsys_spark.artifacts.history import load_basis, save_basis
from recsys_spark.artifacts.model_files import load_evaluated_model, load_model, save_model
from recsys_spark.config import validate_settings
from recsys_spark.definitions.validation import validate_declarations
from recsys_spark.errors import UserError
from recsys_spark.features.samples import build_samples
from recsys_spark.features.values import list_features
from recsys_spark.ingest import schema
from recsys_spark.ingest.cleaning import select_rejected_rows
from recsys_spark.ingest.log import Log
from recsys_spark.ingest.readers.sources import Source
from recsys_spark.labels.split import find_split
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.models.spec import require_features
from recsys_spark.progress import (
    PACKAGE_LOGGER,
    ConsoleHandler,
    create_console,
    log_step,
    use_log_handler,
)
from recsys_spark.ranking.distributed import rank_users
from recsys_spark.ranking.exploration import with_exploration
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.segments.basis import Basis
from recsys_spark.spark.blocks import Tables
from recsys_spark.spark.options import override_session_conf
from recsys_spark.spark.shipping import ship_package
from recsys_spark.steps.feature_basis import apply_feature_basis
from recsys_spark.steps.in_memory import (
    PreparedLog,
    compute_samples,
    prepare_log,
    train_and_evaluate,
)
from recsys_spark.steps.inputs.log import read_log
from recsys_spark.steps.ranking.context import (
    create_ranking_context,
    resolve_rules,
    resolve_timestamp,
    select_model,
)
from recsys_spark.steps.ranking.snapshot import compute_snapshot
from recsys_spark.steps.run import Context

__all__ = ["Logs", "Trained", "UserError"]


@dataclass(frozen=True)
class Trained:
    """The models of clicks, orders, dwell and any declared targets.

    `metrics` and `predictions` are computed before the refit. `save` does not write them.
    """

    model: LightGbmModel
    basis: Basis | None
    metrics: dict[str, Any] | None = None
    predictions: DataFrame | None = None
    # The model before the refit, which ranks for timestamps in the test period.
    evaluated: LightGbmModel | None = None

    def save(self, folder: str | Path) -> None:
        """Write the models to the new directory `folder`, in the format of the CLI's `model/`."""
        if Path(folder).exists():
            raise UserError(f"{folder} already exists. Pass the path of a new directory.")
        save_model(self.model, Path(folder))
        if self.evaluated:
            save_model(self.evaluated, Path(folder, "evaluated"))
        if self.basis:
            save_basis(self.basis, Path(folder))

    @classmethod
    def load(cls, folder: str | Path) -> Trained:
        model = load_model(Path(folder))
        basis = load_basis(Path(folder)) if model.spec.feature_settings["vectors"] else None
        return cls(model, basis, evaluated=load_evaluated_model(Path(folder)))


class Logs:
    """The input tables, which the constructor reads, cleans and validates.

    `settings` is a dict with the structure of a conf file.
    """

    def __init__(
        self,
        events: DataFrame,
        *,
        orders: DataFrame | None = None,
        ads: DataFrame | None = None,
        products: DataFrame | None = None,
        users: DataFrame | None = None,
        settings: Mapping[str, Any] | None = None,
        quiet: bool = False,
        pair_features: DataFrame | None = None,
    ) -> None:
        self._context, self._is_quiet = Context(validate_settings(settings or {})), quiet
        validate_declarations(self._context.config)
        self._context.spark = events.sparkSession
        # These hold Spark caches, so each is computed once.
        self._logs_by_basis: dict[str, Log] = {}
        self._samples_by_model: dict[str, Tables] = {}
        ship_package(events.sparkSession)
        table_inputs = zip(
            schema.TABLES, (events, orders, ads, products, users, pair_features), strict=True
        )
        sources = {
            table: Source(table.name, "catalog", rows=rows)
            for table, rows in table_inputs
            if rows is not None
        }
        with self._configure_call():
            self._input = read_log(self._context, sources, self._store_rejected_rows)

    @contextmanager
    def _configure_call(self) -> Iterator[None]:
        """Apply the package's SQL settings, and print progress unless logging is configured."""
        with ExitStack() as stack:
            if self._is_quiet:
                stack.enter_context(use_log_handler(logging.NullHandler()))
            elif not PACKAGE_LOGGER.hasHandlers():
                stack.enter_context(use_log_handler(ConsoleHandler(create_console())))
            stack.enter_context(override_session_conf(self._context.spark))
            yield

    def _store_rejected_rows(self, tables_with_rejects: Mapping[str, DataFrame]) -> str:
        self.rejected = {
            name: select_rejected_rows(rows).localCheckpoint()
            for name, rows in tables_with_rejects.items()
        }
        return ""

    @property
    def samples(self) -> DataFrame:
        """One row per display (impression), with its labels, features and split."""
        return self._samples.to_dataframe()

    def train(self) -> Trained:
        prepared, samples = self._prepared, self._samples
        with self._configure_call():
            result = train_and_evaluate(self._context, prepared, samples)
        predictions = result.predictions.to_dataframe()
        return Trained(
            result.published, prepared.basis, result.metrics, predictions, result.evaluated
        )

    def rank(
        self,
        trained: Trained,
        objective: str = "multi",
        top_k: int = 20,
        timestamp: str | None = None,
    ) -> DataFrame:
        """Return the exact top `top_k` ads of every user.

        `trained` may come from other logs with the same schema.
        """
        context = self._context
        Objectives(
            trained.model.spec, context.config.scores, context.config.objectives
        ).require_available(objective)
        if top_k < 1:
            raise UserError(f"top_k must be 1 or more, not {top_k}.")
        log = self._prepare_log_for_model(trained)
        log_metadata = log.metadata.model_dump()
        models = [trained.model, *filter(None, [trained.evaluated])]
        model = select_model(models, resolve_timestamp(timestamp, log_metadata), log_metadata)
        rules = resolve_rules(context.config, model.spec.declarations)
        config = context.config.model_copy(update={"rules": rules})
        ranking_context = create_ranking_context(
            config, model, log_metadata, timestamp, objective, ""
        )
        with self._configure_call(), log_step("features at the timestamp"):
            ads, users = compute_snapshot(log, ranking_context, context.config.rank.max_ads)
        ranker = with_exploration(
            ranking_context.create_ranker(ads), context.config.rank.exploration, ranking_context.ts
        )
        return rank_users(
            users.to_dataframe().where("user_id IS NOT NULL"), ranker, objective, top_k
        )

    def predict(self, trained: Trained) -> DataFrame:
        """Return the samples with `p_ctr` and the predictions of the other targets added.

        The features are computed with the feature basis of `trained`.
        """
        model, log = trained.model, self._prepare_log_for_model(trained)
        if model.spec.id not in self._samples_by_model:
            with self._configure_call():
                split = find_split(log, self._context.config.split)
                features = list_features(log, model.features)
                samples = build_samples(log, split, features).persist_to_disk()
                self._samples_by_model[model.spec.id] = samples
        samples = self._samples_by_model[model.spec.id]
        require_features(model.spec.encoder.features, samples.empty)
        return samples.map(
            lambda rows: with_columns(rows, model.predict_columns(rows))
        ).to_dataframe()

    def _prepare_log_for_model(self, trained: Trained) -> Log:
        """Return the log with the segment centroids and caption components of `trained`."""
        log, spec = self._input.log, trained.model.spec
        spec.require_settings(log.metadata.feature_settings)
        for name, feature in spec.declarations.features.items():
            if log.metadata.declarations.features.get(name) != feature:
                raise UserError(
                    f"The model needs features.custom.{name} in `settings`, as in training."
                )
        if spec.had_ads and not log.ads:
            raise UserError("The model needs the ads table.")
        log = self._prepared.log if "_prepared" in vars(self) else log
        if not (basis := trained.basis):
            return log
        if basis.digest not in self._logs_by_basis:
            with self._configure_call():
                self._logs_by_basis[basis.digest] = apply_feature_basis(self._context, log, basis)
        return self._logs_by_basis[basis.digest]

    @cached_property
    def _prepared(self) -> PreparedLog:
        with self._configure_call():
            return prepare_log(self._context, self._input.log)

    @cached_property
    def _samples(self) -> Tables:
        prepared = self._prepared
        with self._configure_call():
            return compute_samples(self._context, prepared)
