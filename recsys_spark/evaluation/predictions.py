"""Predictions and scores for the validation and test displays."""

import operator
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    argsort_by_keys,
    compute_group_codes,
    factorize_sorted,
    find_first_in_group,
    get_existing_columns,
    with_columns,
)
from recsys_spark.arrays.types import Floats, Indices
from recsys_spark.definitions.features import Source
from recsys_spark.definitions.targets import LABEL_NAMES
from recsys_spark.errors import UserError
from recsys_spark.labels.sessions import get_session_key
from recsys_spark.models.lightgbm.forest import ROWS_PER_CHUNK
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.spark.blocks import Tables
from recsys_spark.training.sampling import is_in_splits

SPLITS = ("val", "test")


def choose_group(samples: Tables, setting: str) -> str:
    has_requests = "request_id" in samples.empty.column_names
    if setting == "request" and not has_requests:
        raise UserError("evaluation.group is 'request', but the log has no request_id.")
    return "request" if has_requests and setting != "session" else "session"


def predict_samples(
    samples: Tables, model: LightGbmModel, objectives: Objectives, group: str
) -> Tables:
    """Return predictions and scores for the validation and test rows of `samples`.

    The columns are the keys, labels, predictions, `score_<objective>`, `group_id` and
    `group_score_<objective>`.

    A group score uses the user and context inputs of the group's first display, and the ad and pair
    inputs of that ad's first display in the group. Otherwise the position, the remaining session
    time and earlier clicks in the group would determine the order instead of the ad.
    """
    return samples.map(partial(predict_rows, model=model, objectives=objectives, group=group))


def predict_rows(
    rows: pa.Table, model: LightGbmModel, objectives: Objectives, group: str
) -> pa.Table:
    """Predict one block. `rows` must contain all displays of each of its users."""
    rows = rows.filter(is_in_splits(rows, SPLITS))
    keys = ["user_id", "request_id"] if group == "request" else get_session_key(rows)
    groups = compute_group_codes(["split", *keys], rows)
    context_columns = [
        feature.name for feature in model.features if feature.source == Source.CONTEXT
    ]
    sort_columns = [
        "event_time",
        *get_existing_columns(rows, "position"),
        "ad_id",
        *context_columns,
    ]
    order = argsort_by_keys(groups, *(factorize_sorted(rows[name])[1] for name in sort_columns))
    rows = with_columns(rows.take(order), {"group": groups[order]})
    first_indices = (
        find_first_in_group(compute_group_codes(group_keys, rows))
        for group_keys in (["group"], ["group", "ad_id"], ["ad_id"])
    )
    row_predictions, group_predictions = _predict_row_and_group_inputs(
        model, model.spec.encoder.encode(rows), *first_indices
    )

    null_column = pa.nulls(len(rows), pa.float64())
    added_columns = {
        target.prediction: row_predictions.get(target.name, null_column)
        for target in model.spec.targets
    }
    for kind, predicted in (("score", row_predictions), ("group_score", group_predictions)):
        added_columns |= {
            f"{kind}_{name}": objectives.score(name, predicted, rows)
            if name in objectives.available
            else null_column
            for name in objectives.definitions
        }
    rows = with_columns(rows, {"group_id": _build_group_ids(rows, keys)})
    source_keys = get_existing_columns(rows, "request_id", "session_id", "position")
    kept_names = ["user_id", "ad_id", "event_time", *source_keys, "split", "group_id"]
    kept_names += dict.fromkeys([*LABEL_NAMES, *(target.label for target in model.spec.targets)])
    return with_columns(rows.select(kept_names), added_columns)


def _predict_row_and_group_inputs(
    model: LightGbmModel,
    matrix: Floats,
    user_rows: Indices,
    ad_rows: Indices,
    first_rows_of_ad: Indices,
) -> list[dict[str, Floats]]:
    """Return predictions for the rows of `matrix`, and for the rows with group-level inputs.

    The latter take user features from row `user_rows[i]`, and ad and pair features from row
    `ad_rows[i]`. A feature that is constant within each group, or across the rows of each ad
    (`first_rows_of_ad`), is looked up once for all those rows.
    """
    encoder, column_groups = model.spec.encoder, []
    for columns, group_rows, representative_rows in (
        (encoder.get_indices("user"), user_rows, user_rows),
        (encoder.get_indices("ad") + encoder.get_indices("pair"), ad_rows, first_rows_of_ad),
    ):
        shared_columns = [
            column
            for column in columns
            if np.array_equal(matrix[:, column], matrix[representative_rows, column], True)
        ]
        varying_columns = [column for column in columns if column not in shared_columns]
        column_groups += [
            (shared_columns, matrix[:, shared_columns], representative_rows[None]),
            (
                varying_columns,
                matrix[:, varying_columns],
                np.array([np.arange(len(matrix)), group_rows]),
            ),
        ]
    margins = {name: np.empty((2, len(matrix))) for name in model.trees}
    for start in range(0, len(matrix), ROWS_PER_CHUNK):
        chunk, inputs = slice(start, start + ROWS_PER_CHUNK), []
        for columns, values, source_rows in column_groups:
            unique_rows, inverse = np.unique(source_rows[:, chunk], return_inverse=True)
            inputs.append((columns, values[unique_rows], inverse.reshape(len(source_rows), -1)))
        for name, forest in model.forests.items():
            masks = (
                forest.get_reachable_leaves(input_values, input_columns).take(indices, axis=0)
                for input_columns, input_values, indices in inputs
            )
            margins[name][:, chunk] = list(map(forest.sum_leaves, reduce(operator.and_, masks)))
    heads = model.spec.heads
    return [
        {
            name: heads[name].calibration(variant_margins[variant])
            for name, variant_margins in margins.items()
        }
        for variant in (0, 1)
    ]


def _build_group_ids(rows: pa.Table, keys: list[str]) -> pa.Array:
    """Return each row's `keys` as a JSON array string, or null if its `request_id` is null."""

    def encode_json_value(key: str) -> pa.Array:
        values = (rows[key].cast(pa.int64()) if key == "session_start" else rows[key]).cast(
            "string"
        )
        escaped = pc.replace_substring(pc.replace_substring(values, "\\", "\\\\"), '"', '\\"')
        quoted = pc.binary_join_element_wise('"', escaped, '"', "")
        return quoted.fill_null("null") if key == "session_id" else quoted

    joined = pc.binary_join_element_wise(*map(encode_json_value, keys), ",")
    return pc.binary_join_element_wise("[", joined, "]", "").dictionary_encode()
