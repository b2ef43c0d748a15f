"""Validation of a block of candidate rows, and its conversion to slates and to ranked lists."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.groups import find_run_starts
from recsys_spark.arrays.tables import (
    argsort_by_keys,
    factorize_column,
    factorize_sorted,
    get_existing_columns,
    to_float_array,
    with_columns,
)
from recsys_spark.arrays.types import Array
from recsys_spark.config import AllocationSettings
from recsys_spark.decisions.allocation.slates import Slates, get_matrix_indices
from recsys_spark.definitions.declared_columns import PREDICTION_PREFIXES
from recsys_spark.errors import UserError

MAX_SCORE_RATIO = 10_000
MAX_CANDIDATES = 2000  # per user
# Each KPI of a candidate is the product of these columns.
KPI_FACTORS = {
    "clicks": ("p_ctr",),
    "orders": ("p_ctr", "p_order"),
    "dwell": ("pred_dwell_sec",),
    "revenue": ("p_ctr", "bid"),
    "score": ("score",),
}


@dataclass(frozen=True)
class CandidateConverter:
    ids: pa.Array
    bids: Array
    settings: AllocationSettings
    offset: float = 0
    is_capped: bool = True

    def prepare_block(self, rows: pa.Table) -> pa.Table:
        """Sort `rows` by user and ad, and add the column `ad`.

        `ad` is the row index in the campaigns table, or -1 for an ad that is not live.
        """
        unique_ad_ids, ad_codes = factorize_column(rows["ad_id"])
        ads = pc.index_in(unique_ad_ids, self.ids).fill_null(-1).to_numpy()[ad_codes]
        return with_columns(rows, {"ad": ads}).take(
            argsort_by_keys(factorize_sorted(rows["user_id"])[1], ads)
        )

    def summarise_block(self, rows: pa.Table) -> dict[str, Any]:
        users, ads = factorize_column(rows["user_id"])[1], rows["ad"].to_numpy()
        duplicates = rows.filter(~find_run_starts(users, ads) & (ads >= 0)).select(
            ["user_id", "ad_id"]
        )
        click_probabilities = (
            to_float_array(rows["p_ctr"]) if get_existing_columns(rows, "p_ctr") else np.zeros(1)
        )
        kpi_names = [
            self.settings.maximise,
            *self.settings.floors,
            *["revenue"] * int(self.bids.any()),
        ]
        required_columns = {name for kpi_name in kpi_names for name in KPI_FACTORS[kpi_name]} - {
            "bid"
        }
        missing_columns = [
            name
            for name in required_columns
            if not get_existing_columns(rows, name) or rows[name].null_count
        ]
        values = (
            np.empty(0)
            if missing_columns
            else self._compute_kpi(rows, self.settings.maximise)[ads >= 0]
        )
        return {
            "candidates": int((ads >= 0).sum()),
            "users": int(find_run_starts(users).sum()),
            "max_candidates_per_user": int(np.bincount(users).max(initial=0)),
            "not_live": int((ads < 0).sum()),
            "min_value": values.min(initial=np.inf),
            "median_magnitude": np.median(np.abs(values[:: len(values) // 1000 + 1]))
            if len(values)
            else 0,
            "duplicates": duplicates[:1].to_pylist(),
            "missing_columns": missing_columns,
            "has_valid_p_ctr": not ((click_probabilities < 0) | (click_probabilities > 1)).any(),
        }

    def to_slates(self, rows: pa.Table) -> Slates:
        ads = rows["ad"].to_numpy()
        allowed = ads >= 0
        if self.is_capped and self.settings.frequency_cap:
            allowed &= rows["recent_displays"].fill_null(0).to_numpy() < self.settings.frequency_cap
        gains = np.array(
            [
                self._compute_kpi(rows, name)
                for name in (self.settings.maximise, *self.settings.floors)
            ]
        )
        gains[0] += self.offset
        return Slates.from_pairs(
            factorize_column(rows["user_id"])[1],
            ads.clip(0),
            gains,
            self._compute_spend(rows),
            allowed,
        )

    def to_lists(self, block: tuple[pa.Table, Array]) -> pa.Table:
        rows, chosen = block
        rows = rows.filter(chosen[get_matrix_indices(factorize_column(rows["user_id"])[1])])
        users = factorize_column(rows["user_id"])[1]
        order = np.lexsort(
            (-self._compute_kpi(rows, self.settings.maximise), find_run_starts(users).cumsum())
        )
        rows = rows.take(order)
        predictions = (name for name in rows.column_names if name.startswith(PREDICTION_PREFIXES))
        output_columns = get_existing_columns(rows, "ad_id", "score", *predictions)
        ranks = (get_matrix_indices(users)[1] + 1).astype(np.int32)
        columns = {"user_id": rows["user_id"], "rank": ranks} | {
            name: rows[name] for name in output_columns
        }
        return pa.table(columns | {"expected_spend": self._compute_spend(rows)})

    def _compute_spend(self, rows: pa.Table) -> Array:
        if not self.bids.any():
            return np.zeros(len(rows))
        return self._compute_kpi(rows, "revenue") * self.settings.views_per_list

    def _compute_kpi(self, rows: pa.Table, name: str) -> Array:
        factors = (
            self.bids[rows["ad"]] if column == "bid" else to_float_array(rows[column])
            for column in KPI_FACTORS[name]
        )
        return np.asarray(np.prod(list(factors), axis=0))


def validate_summaries(summaries: list[dict[str, Any]]) -> tuple[int, int, int, float]:
    """Validate the results of `CandidateConverter.summarise_block`, and aggregate them.

    Return the candidate counts of live ads and of other ads, the user count, and the minimum value
    of the maximised KPI.
    """
    for summary in summaries:
        if summary["missing_columns"]:
            raise UserError(
                f"These bids and settings need a {min(summary['missing_columns'])} "
                "for every candidate."
            )
        for row in summary["duplicates"]:
            raise UserError(
                f"User '{row['user_id']}' has ad '{row['ad_id']}' as a candidate twice."
            )
        if not summary["has_valid_p_ctr"]:
            raise UserError("A candidate's p_ctr is not a probability from 0 to 1.")
        if summary["max_candidates_per_user"] > MAX_CANDIDATES:
            raise UserError(f"A user has more than the limit of {MAX_CANDIDATES:,} candidates.")
    candidate_count, user_count = (
        sum(summary[name] for summary in summaries) for name in ("candidates", "users")
    )
    if not candidate_count:
        raise UserError("No candidate is a live ad. Check the ids, the flights and --timestamp.")
    min_value, median_magnitude = (
        min(summary["min_value"] for summary in summaries),
        max(summary["median_magnitude"] for summary in summaries),
    )
    if median_magnitude and min_value < -MAX_SCORE_RATIO * median_magnitude:
        raise UserError(
            f"The candidate score {min_value:g} is below the minimum of "
            f"{-MAX_SCORE_RATIO * median_magnitude:g} "
            f"(-{MAX_SCORE_RATIO:,} times the median absolute score). Remove those candidates."
        )
    return (
        candidate_count,
        sum(summary["not_live"] for summary in summaries),
        user_count,
        float(min_value),
    )
