"""The declarations of objectives: the scores by which ads are ranked."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from recsys_spark.config import ScoreSettings

LAMBDARANK = "lambdarank"  # the name of an objective, and of its head, which predicts no target


@dataclass(frozen=True)
class Term:
    """A target's prediction. Normalization maps its 1st and 99th percentile to 0 and 1."""

    target: str
    weight: float = 1
    is_normalized: bool = False


@dataclass(frozen=True)
class Objective:
    """The weighted sum of `terms`, with `is_product` their product, or else an `expression`.

    Weights are not negative, so a score of `terms` never falls as a prediction rises. Exact ranking
    relies on that. With `is_reweighted`, the weight of a missing or constant model goes to the
    other terms. Otherwise the objective needs a model for every term.
    """

    name: str
    terms: tuple[Term, ...]
    is_product: bool = False
    is_reweighted: bool = False
    expression: str | None = None

    def with_weights(self, weights: Mapping[str, float]) -> Objective:
        terms = (replace(term, weight=weights.get(term.target, term.weight)) for term in self.terms)
        return replace(self, terms=tuple(terms))


def define_objectives(
    scores: ScoreSettings, expressions: Mapping[str, str], has_lambdarank: bool = False
) -> tuple[Objective, ...]:
    multi_terms = (Term(name, weight, True) for name, weight in scores.multi.model_dump().items())
    return (
        Objective("ctr", (Term("ctr"),), is_product=True),
        Objective("order", (Term("ctr"), Term("order")), is_product=True),
        Objective(
            "dwell", (Term("ctr", scores.dwell.ctr), Term("dwell", scores.dwell.dwell, True))
        ),
        Objective("multi", tuple(multi_terms), is_reweighted=True),
        *([Objective(LAMBDARANK, (Term(LAMBDARANK),))] if has_lambdarank else []),
        *(Objective(name, (), expression=text) for name, text in expressions.items()),
    )


DEFAULT_OBJECTIVES = define_objectives(ScoreSettings(), {})
OBJECTIVE_NAMES = tuple(objective.name for objective in DEFAULT_OBJECTIVES)
