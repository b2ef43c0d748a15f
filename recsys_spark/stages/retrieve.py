import logging
from functools import partial
from importlib.util import find_spec
from itertools import compress
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from scipy.sparse import csr_array

from recsys_spark.errors import create_missing_extra_error
from recsys_spark.progress import log_step
from recsys_spark.retrieval.blending import blend_lists
from recsys_spark.retrieval.members import plan_members
from recsys_spark.retrieval.quality import CONTEST_K, evaluate_lists
from recsys_spark.retrieval.scoring import Request
from recsys_spark.retrieval.weighting import check_weight_names, distribute_weights, fit_weights
from recsys_spark.spark.block_files import write_blocks
from recsys_spark.spark.kernels import read_chunks
from recsys_spark.spark.options import size_shuffles
from recsys_spark.steps.inputs.list_files import read_template, write_contest_csv
from recsys_spark.steps.inputs.retrieval import (
    RetrievalDataset,
    collect_up_to_max_rows,
    extend_ids,
    find_id_indices,
    read_dataset,
    read_pairs,
)
from recsys_spark.steps.results import RetrievalMetrics
from recsys_spark.steps.retrieval_members import (
    load_member,
    publish_member_lists,
    train_outdated_members,
)
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import write_json

logger = logging.getLogger(__name__)


LISTS_PATH, METRICS_PATH, SUBMISSION_PATH = (
    "retrieval/lists",
    "retrieval/metrics.json",
    "retrieval/submission.csv",
)


def retrieve_items(
    run: Run,
    interactions_path: str | None,
    data_dir: str,
    users_path: str | None,
    items_path: str | None,
    test_path: str | None,
    candidates_path: str | None,
    template_path: str | None,
    top_k: int,
    seed: int | None,
    fold: int | None,
    predict_only: bool,
) -> RetrievalMetrics:
    settings = run.config.retrieval
    if any(
        member.is_neural for member in plan_members(settings, True, seed, fold)
    ) and not find_spec("torch"):
        raise create_missing_extra_error(
            "torch",
            "neural",
            "Or disable the neural models: --set 'retrieval.models=[als,popular]'",
        )
    spark = run.spark
    with log_step("read interactions"):
        dataset, listed_user_ids = read_dataset(
            run, interactions_path, data_dir, users_path, items_path
        )
        test_pairs, candidate_pairs = (
            read_pairs(run, path) if path else None for path in (test_path, candidates_path)
        )
        template = read_template(run, template_path).localCheckpoint() if template_path else None
        extra_user_ids = [
            collect_up_to_max_rows(run, rows.select("user_id"), "users")[0]
            for rows in (test_pairs, template)
            if rows
        ]
        # By default, seen items are allowed only for ad logs: a clicked ad can be displayed again,
        # whereas an item such as a watched film should rarely be recommended again.
        allows_seen = dataset.is_from_log if settings.allow_seen is None else settings.allow_seen
        request = _build_request(
            run, dataset, [listed_user_ids, *extra_user_ids], candidate_pairs, allows_seen, top_k
        )
    members = plan_members(settings, dataset.has_attributes, seed, fold)
    check_weight_names(
        plan_members(settings, dataset.has_attributes, None, None) + members, settings.weights
    )
    should_fit_weights = not settings.weights and len({member.model for member in members}) > 1

    with log_step("train the members"):
        required_members = [
            *members,
            *(member.validation_member for member in members if should_fit_weights),
        ]
        train_outdated_members(run, list(dict.fromkeys(required_members)), dataset, predict_only)
    with log_step("each member's lists"):
        lists = publish_member_lists(run, members, request)
    outputs = [LISTS_PATH, METRICS_PATH, *([SUBMISSION_PATH] if template else [])]
    with (
        log_step("blend"),
        run.artifacts.stage_outputs(LISTS_PATH, METRICS_PATH, SUBMISSION_PATH) as staged,
    ):
        model_weights, validation_score = settings.weights, None
        if should_fit_weights:
            model_weights, validation_score = fit_weights(
                members, partial(load_member, run), request
            )
        weights = distribute_weights(members, model_weights)
        rows_per_member = len(request.user_ids) * min(request.depth, len(request.item_ids))
        size_shuffles(spark, rows_per_member * len(members) // 4)
        active_lists, active_weights = list(compress(lists, weights)), list(filter(None, weights))
        entries = [read_chunks(rows.drop("score")) for rows in active_lists]
        blended = blend_lists(
            entries, active_weights, max(top_k, CONTEST_K), rows_per_member * len(active_weights)
        ).persist_to_disk()
        top_lists = blended.map(lambda rows: rows.filter(pc.field("rank") <= top_k))
        write_blocks(top_lists, staged / LISTS_PATH)
        if template and (
            empty_list_count := write_contest_csv(
                staged / SUBMISSION_PATH, top_lists.to_dataframe(), template
            )
        ):
            logger.warning(
                f"{empty_list_count:,} of the template's users have no eligible item, and get an "
                "empty list."
            )
        member_names = [member.name for member in members]
        metrics: dict[str, Any] = {
            "users": dataset.data.shape[0],
            "items": dataset.data.shape[1],
            "interactions": len(dataset.data.users),
            "newest_interaction_micros": int(dataset.data.times.max()) or None,
            "top_k": top_k,
            "weights": dict(zip(member_names, weights, strict=True)),
            "validation_score": validation_score,
        }
        if test_pairs:
            cutoffs = sorted({10, CONTEST_K, top_k})
            blend_metrics, *member_metrics = evaluate_lists(
                [blended.to_dataframe(), *lists], test_pairs, cutoffs, len(request.item_ids)
            )
            metrics["test"] = {
                "blend": blend_metrics,
                "members": dict(zip(member_names, member_metrics, strict=True)),
            }
        write_json(staged / METRICS_PATH, metrics)
    if seed is not None or fold is not None:
        logger.info(
            "These lists blend only the selected members. Run without --seed and --fold to use "
            "all members."
        )
    return cast(RetrievalMetrics, metrics | {"outputs": outputs})


def _build_request(
    run: Run,
    dataset: RetrievalDataset,
    extra_user_ids: list[Any],
    candidates: DataFrame | None,
    allows_seen: bool,
    top_k: int,
) -> Request:
    user_ids, item_ids, candidate_mask = (
        extend_ids(dataset.user_ids, *extra_user_ids),
        dataset.item_ids,
        None,
    )
    if candidates:
        users, items = collect_up_to_max_rows(run, candidates, "candidates").columns
        user_ids, item_ids = extend_ids(user_ids, users), extend_ids(item_ids, items)
        coordinates = (find_id_indices(users, user_ids), find_id_indices(items, item_ids))
        candidate_mask = csr_array(
            (np.ones(len(users), bool), coordinates), (len(user_ids), len(item_ids))
        )
    depth = max(run.config.retrieval.depth, top_k, CONTEST_K)
    return Request(user_ids, item_ids, dataset.data, candidate_mask, allows_seen, depth)
