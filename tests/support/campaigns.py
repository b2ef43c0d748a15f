"""Random allocation problems, and their optimum by SciPy's HiGHS."""

import numpy as np
import pandas as pd
from scipy.optimize import linprog
from scipy.sparse import csr_array, vstack
from scipy.special import expit


def make_random_problem(seed, user_count, ad_count, candidates_per_user, top_k, tightness=1.0):
    """With a `tightness` of 1, the total budget pays for about `user_count * top_k` slots."""
    rng = np.random.default_rng(seed)
    user_indices = np.repeat(np.arange(user_count), candidates_per_user)
    user_chunks = np.array_split(np.arange(user_count), -(-user_count * ad_count // 10**7))
    ad_indices = np.concatenate(
        [
            rng.random((len(chunk), ad_count)).argsort()[:, :candidates_per_user].ravel()
            for chunk in user_chunks
        ]
    )
    logit = (
        -3 + rng.normal(0, 0.6, ad_count)[ad_indices] + rng.normal(0, 0.5, user_count)[user_indices]
    )
    p_ctr = expit(logit + rng.normal(0, 0.5, len(ad_indices)))
    score = (
        p_ctr * rng.lognormal(0, 0.5, ad_count)[ad_indices] * rng.lognormal(0, 0.3, len(ad_indices))
    )
    bids, budget_weights = rng.lognormal(-0.7, 0.4, ad_count), rng.lognormal(0, 0.7, ad_count)
    budgets = (
        budget_weights / budget_weights.sum() * user_count * top_k * p_ctr.mean() * bids / tightness
    )
    ids = np.char.add("a", np.arange(ad_count).astype(str))
    candidates = {
        "user_id": pd.Categorical.from_codes(user_indices, np.arange(user_count).astype(str)),
        "ad_id": pd.Categorical.from_codes(ad_indices, ids),
        "score": score,
        "p_ctr": p_ctr,
    }
    campaigns = {"ad_id": ids, "bid": bids, "budget": budgets}
    return pd.DataFrame(candidates), pd.DataFrame(
        campaigns | {"category": rng.choice([*"wxyz"], ad_count)}
    )


def solve_optimum(
    candidates,
    campaigns,
    top_k,
    maximise="score",
    category_cap=None,
    min_clicks=0,
    is_integer=False,
):
    """Return the optimum of the LP relaxation, which is an upper bound on any allocation.

    With `is_integer`, solve the integer program instead, which is much slower.
    """
    rows = candidates.astype({"ad_id": str}).merge(campaigns, on="ad_id")
    rows["revenue"] = rows.bid * rows.p_ctr

    def build_group_sum_matrix(keys, values):
        groups = rows.groupby(keys, observed=True).ngroup()
        return csr_array((values * np.ones(len(rows)), (groups, rows.index)))

    constraints = [
        (build_group_sum_matrix("user_id", 1), top_k),
        (build_group_sum_matrix("ad_id", rows.revenue), rows.groupby("ad_id").budget.first()),
        (build_group_sum_matrix(["user_id", "category"], 1), category_cap or top_k),
        (build_group_sum_matrix(lambda _: 0, -rows.p_ctr), -min_clicks),
    ]
    upper_bounds = np.concatenate(
        [np.ones(matrix.shape[0]) * limit for matrix, limit in constraints]
    )
    solver_options = (
        {"integrality": 1, "options": {"mip_rel_gap": 1e-3}}
        if is_integer
        else {"method": "highs-ipm"}
    )
    result = linprog(
        -rows[maximise],
        vstack([matrix for matrix, _ in constraints]),
        upper_bounds,
        bounds=(0, 1),
        **solver_options,
    )
    return -result.fun
