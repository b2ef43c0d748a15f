"""The members of an ensemble, and the training rows of each member."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from recsys_spark.config import RetrievalSettings
from recsys_spark.errors import UserError
from recsys_spark.retrieval.interactions import Interactions

type Scheme = Literal["fold", "holdout", "bootstrap", "all", "validation"]


@dataclass(frozen=True)
class Member:
    """One model of an ensemble.

    The scheme "all" trains on every row. The scheme "validation" holds out items of every user.
    """

    model: str
    scheme: Scheme
    seed: int = 0
    fold: int = 0
    folds: int = 1

    @property
    def is_neural(self) -> bool:
        return self.model.startswith("neumf")

    @property
    def name(self) -> str:
        if not self.is_neural:
            return self.model if self.scheme == "all" else f"{self.model}-{self.scheme}"
        suffix = f"fold{self.fold}" if self.scheme == "fold" else self.scheme
        return f"{self.model}-seed{self.seed}-{suffix}"

    @property
    def validation_member(self) -> Member:
        """The equivalent member that is not trained on the validation rows."""
        return self if self.is_neural else replace(self, scheme="validation")

    def get_validation_mask(self, user_count: int) -> NDArray[np.bool_]:
        """Return the mask of validation users, by group K-fold on the user.

        A holdout or bootstrap member samples a group of the size of one fold.
        """
        if not self.is_neural:
            return np.full(user_count, self.scheme == "validation")
        rng = np.random.default_rng([self.seed, *self.scheme.encode()])
        return rng.permutation(user_count) % self.folds == self.fold

    def split(self, data: Interactions) -> tuple[Interactions, Interactions]:
        return data.hold_out(self.get_validation_mask(data.shape[0]))


def plan_members(
    settings: RetrievalSettings, has_attributes: bool, seed: int | None, fold: int | None
) -> list[Member]:
    """Return the members. `seed` and `fold` restrict them to the matching NeuMF members."""
    models = settings.models or [
        "neumf_attributes" if has_attributes else "neumf",
        "als",
        "popular",
    ]
    if "neumf_attributes" in models and not has_attributes:
        raise UserError("neumf_attributes needs --users or --items with attribute columns.")
    seeds: dict[Scheme, list[int]] = {
        "fold": settings.seeds,
        "holdout": settings.holdout_seeds,
        "bootstrap": settings.bootstrap_seeds,
    }
    if seed is not None and fold is not None:
        seeds = {"fold": [seed]}
    elif seed is not None:
        seeds = {
            scheme: [seed] for scheme, scheme_seeds in seeds.items() if seed in scheme_seeds
        } or {"fold": [seed]}
    members = []
    for model in models:
        members += [
            Member(model, scheme, member_seed, member_fold, settings.folds)
            for scheme, scheme_seeds in seeds.items()
            for member_seed in scheme_seeds
            for member_fold in range(settings.folds if scheme == "fold" else 1)
            if model.startswith("neumf")
            and (fold is None or (scheme, member_fold) == ("fold", fold))
        ]
        if not model.startswith("neumf") and seed is None and fold is None:
            members.append(Member(model, "all"))
    if not members:
        raise UserError(
            "No ensemble member is selected. Check retrieval.models and retrieval.seeds, "
            f"and that --fold is from 0 to {settings.folds - 1}."
        )
    return list(dict.fromkeys(members))
