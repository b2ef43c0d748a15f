"""Each member's weight in the blend."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from recsys_spark.arrays.types import Array
from recsys_spark.errors import UserError, suggest_name
from recsys_spark.retrieval.lists import Lists, fuse_lists
from recsys_spark.retrieval.members import Member
from recsys_spark.retrieval.quality import CONTEST_K, compute_contest_score
from recsys_spark.retrieval.scoring import Request, select_best_items

MAX_VALIDATION_USERS = 10_000
VALIDATION_DEPTH = 2 * CONTEST_K
WEIGHT_GRID = (0, 0.1, 0.25, 0.5, 1, 2, 4)


def distribute_weights(
    members: Sequence[Member], configured_weights: Mapping[str, float]
) -> list[float]:
    """Split each model's weight equally among its members. A per-member weight overrides it."""
    member_counts = Counter(member.model for member in members)
    weights = [
        configured_weights.get(
            member.name, configured_weights.get(member.model, 1) / member_counts[member.model]
        )
        for member in members
    ]
    if not any(weights):
        raise UserError("retrieval.weights gives every member a weight of 0.")
    return weights


def check_weight_names(members: Sequence[Member], configured_weights: Mapping[str, float]) -> None:
    names = dict.fromkeys(name for member in members for name in (member.model, member.name))
    for name in configured_weights.keys() - names.keys():
        raise UserError(
            f"retrieval.weights has an unknown member '{name}'. {suggest_name(name, names)}"
        )


def fit_weights(
    members: Sequence[Member],
    load_member: Callable[[Member], Mapping[str, Array]],
    request: Request,
) -> tuple[dict[str, float], dict[str, float]]:
    """Return each model's weight, and the validation scores of each model and of the blend.

    A user is evaluated only with members whose training rows exclude that user's newest items.
    """
    data, user_count = request.known, request.known.shape[0]
    member_indices_by_model: dict[str, Array] = defaultdict(lambda: np.full(user_count, -1))
    for index, member in enumerate(members):
        member_indices_by_model[member.model][
            member.validation_member.get_validation_mask(user_count)
        ] = index
    is_validation_user = (np.min(list(member_indices_by_model.values()), axis=0) >= 0) & (
        data.counts > 1
    )
    if not is_validation_user.any():
        return dict.fromkeys(member_indices_by_model, 1.0), {}
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(is_validation_user))
    is_validation_user[shuffled[MAX_VALIDATION_USERS:]] = False
    train, held_out = data.hold_out(is_validation_user)
    request = replace(
        request,
        item_ids=request.item_ids[: data.shape[1]],
        known=train,
        candidates=None,
        allows_seen=False,
        depth=VALIDATION_DEPTH,
    )
    lists = {
        model: Lists.concatenate(
            [
                part
                for index in np.unique(member_indices[is_validation_user])
                for part in select_best_items(
                    load_member(members[index].validation_member),
                    request,
                    np.flatnonzero(is_validation_user & (member_indices == index)),
                )
            ]
        )
        for model, member_indices in member_indices_by_model.items()
    }

    def score_lists(ranked_lists: Lists) -> float:
        is_hit = (
            held_out.matrix[ranked_lists.users, ranked_lists.items]
            if len(ranked_lists.users)
            else []
        )
        return compute_contest_score(
            ranked_lists.users[is_hit], ranked_lists.ranks[is_hit], held_out.counts
        )

    def score_blend(weights: dict[str, float]) -> float:
        return score_lists(fuse_lists(list(lists.values()), list(weights.values()), CONTEST_K))

    # Greedy search: the best model has weight 1, and each other model in turn gets the weight from
    # `WEIGHT_GRID` that maximises the score of the blend.
    model_scores = {model: score_lists(ranked_lists) for model, ranked_lists in lists.items()}
    best_model, *other_models = sorted(model_scores, key=model_scores.__getitem__, reverse=True)
    weights = {model: float(model == best_model) for model in lists}
    for model in other_models:
        weights = max((weights | {model: float(weight)} for weight in WEIGHT_GRID), key=score_blend)
    return weights, model_scores | {"blend": score_blend(weights)}
