"""Builds the outdated models and lists of the ensemble members, under retrieval/members/."""

import logging
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from pyspark.sql import DataFrame

from recsys_spark.artifacts.directory import compute_fingerprint
from recsys_spark.errors import UserError
from recsys_spark.retrieval.baselines import fit_als, fit_popular
from recsys_spark.retrieval.members import Member
from recsys_spark.retrieval.scoring import Request, compute_member_lists
from recsys_spark.spark.executors import cancel_jobs, count_task_slots, tag_jobs
from recsys_spark.spark.kernels import Kernel
from recsys_spark.steps.inputs.retrieval import RetrievalDataset
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_arrays, read_parquet, write_arrays, write_parquet

logger = logging.getLogger(__name__)


def train_outdated_members(
    run: Run, members: Sequence[Member], dataset: RetrievalDataset, predict_only: bool
) -> None:
    fingerprints = {member: _compute_member_fingerprint(run, member, dataset) for member in members}
    outdated = [
        member
        for member in members
        if run.artifacts.get_fingerprint(_get_model_path(member)) != fingerprints[member]
    ]
    if predict_only and (
        untrained_names := [member.name for member in outdated if member.model != "popular"]
    ):
        raise UserError(
            f"No saved model of {', '.join(untrained_names)} matches these interactions and "
            "settings. Run once without --predict-only."
        )
    if len(outdated) < len(fingerprints):
        logger.info(
            f"{len(fingerprints) - len(outdated)} of {len(fingerprints)} models are up to date"
        )
    spark, settings = run.spark, run.config.retrieval
    data, tokens, tag = dataset.data, dataset.tokens, uuid.uuid4().hex

    def fit_in_task(member: Member) -> dict[str, Any]:
        from recsys_spark.retrieval.neumf_training import fit_neumf

        return fit_neumf(member, data, tokens, settings)

    def fit_neural_member(member: Member) -> dict[str, Any]:
        task = Kernel(spark.range(1, numPartitions=1), lambda _: [fit_in_task(member)])
        with tag_jobs(spark, tag):
            return task.collect()[0]

    def save_member(member: Member, arrays: dict[str, Any]) -> None:
        model_path = _get_model_path(member)
        with run.artifacts.stage_outputs(model_path, fingerprint=fingerprints[member]) as staged:
            write_arrays(staged / model_path, arrays)
        logger.info(f"trained {member.name}")

    # Each member is saved on completion, so a crash loses only the unfinished ones.
    # Over Spark Connect, Spark ML works only in the thread that started the session.
    for member in (member for member in outdated if not member.is_neural):
        train, _ = member.split(data)
        is_als = member.model == "als"
        save_member(member, fit_als(spark, train, settings) if is_als else fit_popular(train))
    pool = ThreadPoolExecutor(count_task_slots(spark))
    try:
        member_by_future = {
            pool.submit(fit_neural_member, member): member
            for member in outdated
            if member.is_neural
        }
        for future in as_completed(member_by_future):
            save_member(member_by_future.pop(future), future.result())
    except BaseException:
        cancel_jobs(spark, tag)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def load_member(run: Run, member: Member) -> dict[str, Any]:
    return read_arrays(run.artifacts / _get_model_path(member))


def publish_member_lists(run: Run, members: Sequence[Member], request: Request) -> list[DataFrame]:
    spark, candidates = run.spark, request.candidates
    request_fingerprint = compute_fingerprint(
        [ids.to_pylist() for ids in (request.user_ids, request.item_ids)],
        None if candidates is None else [candidates.indptr, candidates.indices],
        request.allows_seen,
        request.depth,
    )
    paths = []
    for member in members:
        paths.append(path := f"retrieval/members/{member.name}/lists")
        fingerprint = compute_fingerprint(
            run.artifacts.get_fingerprint(_get_model_path(member)), request_fingerprint
        )
        if run.artifacts.get_fingerprint(path) != fingerprint:
            model = load_member(run, member)
            with run.artifacts.stage_outputs(path, fingerprint=fingerprint) as staged:
                write_parquet(compute_member_lists(spark, model, request), staged / path)
    return [read_parquet(spark, run.artifacts / path) for path in paths]


def _get_model_path(member: Member) -> str:
    return f"retrieval/members/{member.name}/model.npz"


def _compute_member_fingerprint(run: Run, member: Member, dataset: RetrievalDataset) -> str:
    setting_names = {"factors", "half_weight_age", "neumf" if member.is_neural else member.model}
    tokens = dataset.tokens if member.model == "neumf_attributes" else ()
    return compute_fingerprint(
        dataset.fingerprint,
        member.folds,
        run.config.retrieval.model_dump(include=setting_names),
        [None if matrix is None else [matrix.indptr, matrix.indices] for matrix in tokens],
    )
