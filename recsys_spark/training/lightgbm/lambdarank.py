"""Trains LambdaMART on the order of the clicked and other ads within each request."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.hashing import hash_to_uniform
from recsys_spark.arrays.tables import (
    argsort_by_keys,
    get_event_times_us,
    get_existing_columns,
    to_float_array,
)
from recsys_spark.arrays.types import Array
from recsys_spark.config import TrainSettings
from recsys_spark.definitions.objectives import LAMBDARANK
from recsys_spark.definitions.targets import CLICK_TARGET, list_outcome_columns
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.models.spec import Calibration, Head, Norm
from recsys_spark.spark.blocks import Tables
from recsys_spark.training.lightgbm.boosting import TrainingJob, fit_trees
from recsys_spark.training.sampling import (
    MIN_MINORITY_ROWS,
    get_display_keys,
    get_train_validation_masks,
)

MAX_REQUEST_ROWS = 10_000  # LightGBM's limit
MIN_REQUEST_COUNT = 50
# The score is exp(margin), the ad's weight in the model's choice among the ads of a request.
SCORE_CALIBRATION = Calibration(binary=False, slope=1, is_sum=True)


def with_lambdarank(
    model: LightGbmModel, samples: Tables, settings: TrainSettings, refit_head: Head | None = None
) -> LightGbmModel:
    """Add the `LAMBDARANK` head. With `refit_head`, train as many trees on all closed labels."""
    encoder, keys = model.spec.encoder, get_display_keys(samples.empty)
    names = [feature.name for feature in encoder.features]
    key_columns = [
        *keys,
        *get_existing_columns(samples.empty, "request_id"),
        *list_outcome_columns([CLICK_TARGET]),
    ]

    def count_rows(rows: pa.Table) -> Array:
        draws, is_train, is_validation = _select_requests(
            rows, refit_head is not None, settings.seed
        )
        return np.array([is_train.sum(), is_validation.sum(), len(np.unique(draws[is_train]))])

    row_count, validation_count, request_count = (
        samples.select(key_columns).map(count_rows).sum().tolist()
    )
    if request_count < MIN_REQUEST_COUNT:
        reason = (
            f"only {request_count} training requests have ads both with and without a click, and "
            f"{MIN_REQUEST_COUNT} are needed"
        )
        unavailable = model.spec.unavailable | {LAMBDARANK: reason}
        return LightGbmModel(
            model.spec.model_copy(update={"unavailable": unavailable}), model.trees
        )
    sampled_count = min(row_count, settings.max_rows)

    def encode_block(rows: pa.Table) -> pa.Table:
        draws, is_train, is_validation = _select_requests(
            rows, refit_head is not None, settings.seed
        )
        is_kept = is_train & (draws * row_count < sampled_count)
        is_kept |= is_validation & (draws * validation_count < settings.max_validation_rows)
        # LightGBM breaks ties by row order, which must not be the order of the slots.
        order = argsort_by_keys(hash_to_uniform(rows, keys, settings.seed).view(np.int64))
        rows = rows.take(indices := order[is_kept[order]])
        return pa.table(
            dict(zip(names, encoder.encode(rows).T.astype(np.float32), strict=True))
            | {
                "label": to_float_array(rows[CLICK_TARGET.label]),
                "weight": np.ones(len(rows)),
                "is_validation": is_validation[indices],
                "draw": draws[indices],
            }
        )

    job = TrainingJob(
        samples.select([*key_columns, *names]).map(encode_block),
        sampled_count,
        encoder.features,
        "lambdarank",
        refit_head.trees if refit_head else settings.trees,
        has_few_outcomes=request_count < MIN_MINORITY_ROWS,
        has_validation=validation_count >= MIN_REQUEST_COUNT,
    )
    model_text = fit_trees(job, settings)
    head = Head(
        calibration=SCORE_CALIBRATION,
        norm=Norm(low=0, high=1),
        training_mean=1,
        training_rows=sampled_count,
        trees=model_text.count("\nTree="),
    )
    spec = model.spec.model_copy(update={"heads": model.spec.heads | {LAMBDARANK: head}})
    return LightGbmModel(spec, model.trees | {LAMBDARANK: model_text})


def _select_requests(rows: pa.Table, is_refit: bool, seed: int) -> tuple[Array, Array, Array]:
    """Return a uniform draw per request, and masks of the training and validation rows.

    The masks select the requests with both labels. Without a `request_id`, a request is a user's
    displays at one time.
    """
    request_ids = pa.array(get_event_times_us(rows)).cast(pa.string())
    if get_existing_columns(rows, "request_id"):
        request_ids = pc.coalesce(rows["request_id"].cast(pa.string()), request_ids)
    is_train, is_validation = get_train_validation_masks(rows, CLICK_TARGET, is_refit)
    keys = pa.table({"user": rows["user_id"], "request": request_ids, "period": is_validation * 1})
    draws = hash_to_uniform(keys, keys.column_names, seed)
    groups, is_usable = np.unique(draws, return_inverse=True)[1], is_train | is_validation
    is_click = is_usable & (to_float_array(rows[CLICK_TARGET.label]) == 1)
    sizes, click_counts = (np.bincount(groups, mask)[groups] for mask in (is_usable, is_click))
    is_mixed = (click_counts > 0) & (click_counts < sizes) & (sizes <= MAX_REQUEST_ROWS)
    return draws, is_train & is_mixed, is_validation & is_mixed
