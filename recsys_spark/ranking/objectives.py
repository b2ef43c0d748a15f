"""Computes the scores of a model's objectives from its predictions."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.tables import is_text, to_float_array
from recsys_spark.arrays.types import Floats
from recsys_spark.config import ScoreSettings
from recsys_spark.definitions.declared_columns import PREDICTION_PREFIXES, DeclaredColumn
from recsys_spark.definitions.expressions import Interval, evaluate_interval, list_variables
from recsys_spark.definitions.objectives import LAMBDARANK, Objective, Term
from recsys_spark.definitions.targets import CLICK_TARGET
from recsys_spark.errors import UserError, suggest_name
from recsys_spark.models.protocol import Margins
from recsys_spark.models.spec import ModelSpec

UNDEFINED_SCORE = -1e30  # after a division by zero, or the logarithm of zero or less


@dataclass(frozen=True)
class Objectives:
    """Predictions and outcomes are keyed by target name."""

    spec: ModelSpec
    settings: ScoreSettings
    expressions: Mapping[str, str] = field(default_factory=dict)  # these replace the model's

    @cached_property
    def definitions(self) -> dict[str, Objective]:
        """The model's objectives, with any weights that are set explicitly in `settings`."""
        overrides = self.settings.model_dump(exclude_unset=True)
        objectives = (
            item.with_weights(overrides.get(item.name, {})) for item in self.spec.objectives
        )
        return {
            item.name: self._reweight_terms(item) if item.is_reweighted else item
            for item in objectives
        } | {name: Objective(name, (), expression=text) for name, text in self.expressions.items()}

    @property
    def available(self) -> list[str]:
        return [name for name in self.definitions if not self.get_unavailable_reason(name)]

    @property
    def multi_weights(self) -> dict[str, float]:
        return {term.target: term.weight for term in self.definitions["multi"].terms}

    def get_unavailable_reason(self, objective: str) -> str | None:
        if not (targets := self.get_targets(objective)):
            return f"scores.{objective} gives no weight to any trained model"
        reasons = {
            name: f"the model has no target '{name}'; train it again"
            for name in set(targets) - set(self.spec.heads)
        } | self.spec.unavailable
        return "; ".join(filter(None, map(reasons.get, targets))) or None

    def require_available(self, objective: str) -> None:
        if objective not in self.definitions:
            hint = suggest_name(objective, self.definitions)
            if objective == LAMBDARANK:
                hint = "Train with --set train.lambdarank=true."
            raise UserError(f"There is no objective '{objective}'. {hint}")
        if reason := self.get_unavailable_reason(objective):
            raise UserError(
                f"The {objective} objective is unavailable: {reason}.\n"
                f"Available: {', '.join(self.available) or 'none'}."
            )

    def get_targets(self, objective: str) -> list[str]:
        if self.definitions[objective].expression:
            return list(self._map_predictions_to_targets(objective).values())
        return [term.target for term in self.definitions[objective].terms]

    def read_ad_inputs(self, objective: str, ads: pa.Table | None) -> dict[str, Floats]:
        """Return the columns of `ads` that `objective` names. A missing value is 0."""
        expression, predictions = (
            self.definitions[objective].expression,
            self._map_predictions_to_targets(objective),
        )
        return {
            name: _read_numbers(ads, DeclaredColumn("ad", name, f"objectives.{objective}"))
            for name in (list_variables(expression) if expression else ())
            if name not in predictions
        }

    def score(
        self, objective: str, predicted: Mapping[str, Any], ads: pa.Table | None = None
    ) -> Any:
        """`ads` has a row for each prediction, or for each column of a users x ads matrix."""
        return self.score_inputs(objective, predicted, self.read_ad_inputs(objective, ads))

    def score_inputs(
        self, objective: str, predicted: Mapping[str, Any], ad_inputs: Mapping[str, Any]
    ) -> Any:
        if not self.definitions[objective].expression:
            return self._combine_terms(self.definitions[objective], predicted)
        low, high = self._evaluate_expression(objective, predicted, predicted, ad_inputs)
        return np.where(np.isfinite(low) & np.isfinite(high), high, UNDEFINED_SCORE)

    def compute_upper_bounds(
        self, objective: str, margins: Mapping[str, Margins], ad_inputs: Mapping[str, Floats]
    ) -> Floats:
        """Return a users x ads matrix that no exact score exceeds."""
        heads = self.spec.heads
        bounds = {
            name: margins[name].compute_upper_bounds() for name in self.get_targets(objective)
        }
        highs = {name: heads[name].calibration(values) for name, values in bounds.items()}
        if not self.definitions[objective].expression:
            return np.asarray(self._combine_terms(self.definitions[objective], highs))
        lows = {
            name: heads[name].calibration(values - margins[name].max_error)
            for name, values in bounds.items()
        }
        high = self._evaluate_expression(objective, lows, highs, ad_inputs)[1]
        return np.nan_to_num(np.maximum(high, UNDEFINED_SCORE), nan=1e200, posinf=1e200)

    def score_outcomes(
        self, objective: str, outcomes: Mapping[str, Any], ads: pa.Table | None = None
    ) -> Any:
        """Return the realized value of `objective`, computed from the observed `outcomes`.

        Binary outcomes are not normalized, because they are already 0 or 1.
        """
        if objective == LAMBDARANK:
            return outcomes[CLICK_TARGET.name]
        definition, heads = self.definitions[objective], self.spec.heads
        if definition.expression:
            is_unknown = np.isnan([outcomes[name] for name in self.get_targets(objective)]).any(0)
            values = np.where(is_unknown, np.nan, self.score(objective, outcomes, ads))
            if (values == UNDEFINED_SCORE).any():
                raise UserError(f"The {objective} objective is undefined for an observed outcome.")
            return values
        terms = (
            replace(term, is_normalized=False) if heads[term.target].calibration.binary else term
            for term in definition.terms
        )
        return self._combine_terms(replace(definition, terms=tuple(terms)), outcomes)

    def _map_predictions_to_targets(self, objective: str) -> dict[str, str]:
        names = {target.prediction: target.name for target in self.spec.targets}
        expression = self.definitions[objective].expression
        return {
            variable: names.get(variable, variable.partition("_")[2])
            for variable in (list_variables(expression) if expression else ())
            if variable.startswith(PREDICTION_PREFIXES)
        }

    def _evaluate_expression(
        self,
        objective: str,
        lows: Mapping[str, Any],
        highs: Mapping[str, Any],
        ad_inputs: Mapping[str, Any],
    ) -> Interval:
        targets = self._map_predictions_to_targets(objective).items()
        variables = {name: (values, values) for name, values in ad_inputs.items()}
        variables |= {name: (lows[target], highs[target]) for name, target in targets}
        norms = {name: self.spec.heads[target].norm for name, target in targets}
        return evaluate_interval(str(self.definitions[objective].expression), variables, norms)

    def _combine_terms(self, objective: Objective, values: Mapping[str, Any]) -> Any:
        def compute_term(term: Term) -> Any:
            value = values[term.target]
            value = self.spec.heads[term.target].norm(value) if term.is_normalized else value
            return value if term.weight == 1 else value * term.weight

        combine = operator.mul if objective.is_product else operator.add
        return reduce(combine, map(compute_term, objective.terms))

    def _reweight_terms(self, objective: Objective) -> Objective:
        heads, total = self.spec.heads, sum(term.weight for term in objective.terms)
        trained = [term for term in objective.terms if term.target in heads and term.weight]
        active = [term for term in trained if not heads[term.target].is_constant] or trained
        active_total = sum(term.weight for term in active)
        terms = (replace(term, weight=term.weight * total / active_total) for term in active)
        return replace(objective, terms=tuple(terms))


def _read_numbers(ads: pa.Table, column: DeclaredColumn) -> Floats:
    if is_text(values := ads[column.find_name(ads.column_names)]):
        raise UserError(f"{column.setting} names '{column.source_name}', which is not numeric.")
    return np.nan_to_num(to_float_array(values))
