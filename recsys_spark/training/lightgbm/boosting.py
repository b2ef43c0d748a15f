"""LightGBM on Spark. Both backends take the same rows and parameters, and return model text."""

import logging
import math
import socket
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import BarrierTaskContext
from pyspark.sql import SparkSession

from recsys_spark.arrays.tables import argsort_by_keys
from recsys_spark.config import TrainSettings
from recsys_spark.definitions.features import Feature
from recsys_spark.spark.blocks import Tables
from recsys_spark.spark.dataframes import run_concurrently
from recsys_spark.spark.executors import cancel_on_executor_loss, measure_executors
from recsys_spark.training.lightgbm.synapseml import fit_with_synapseml

logger = logging.getLogger(__name__)


ROWS_PER_TASK = 500_000
# With fewer rows per thread, synchronization dominates, especially on a loaded machine.
ROWS_PER_THREAD = 50_000
MIN_ROWS_PER_TASK = 50
NDCG_CUTOFF = 10
# With fewer rows, a split on many categories at once overfits.
MIN_ROWS_FOR_LARGE_CATEGORY_SETS = 500_000
DEFAULT_EXTRA_SEED = 6  # default of LightGBM's `extra_seed`
METRIC_BY_OBJECTIVE = {"binary": "binary_logloss", "tweedie": "tweedie", "lambdarank": "ndcg"}


@dataclass(frozen=True)
class TrainingJob:
    """`rows` has a float32 column per feature, `label`, `weight`, `is_validation` and `draw`.

    For `lambdarank`, the rows with equal `draw` form a group.
    """

    rows: Tables
    row_count: int
    features: Sequence[Feature]
    objective: Literal["binary", "regression", "regression_l1", "tweedie", "lambdarank"]
    tree_count: int
    has_few_outcomes: bool
    has_validation: bool

    @property
    def categorical_indices(self) -> list[int]:
        return [index for index, feature in enumerate(self.features) if feature.categorical]


def choose_backend(settings: TrainSettings) -> str:
    """Resolve the `auto` backend to `barrier`.

    SynapseML loads rows more slowly, is built for x86-64 only, and always opens a port.
    """
    return "barrier" if settings.backend == "auto" else settings.backend


def fit_forests(jobs: Sequence[TrainingJob], settings: TrainSettings) -> list[str]:
    """Return the model text of each of `jobs`.

    With the barrier backend, the jobs run concurrently if each needs only one task and thread.
    """
    fit_calls = [partial(fit_trees, job, settings) for job in jobs]
    are_small = all(
        choose_task_layout(job.rows.spark, job.row_count, settings) == (1, 1) for job in jobs
    )
    if are_small and choose_backend(settings) == "barrier":
        return run_concurrently(*fit_calls)
    return [fit_call() for fit_call in fit_calls]


def fit_trees(job: TrainingJob, settings: TrainSettings) -> str:
    task_count, thread_count = choose_task_layout(job.rows.spark, job.row_count, settings)
    parameters = {
        "objective": job.objective,
        "metric": METRIC_BY_OBJECTIVE.get(job.objective, "l2"),
        "num_leaves": settings.leaves,
        # Balanced trees had better validation metrics than deep ones, and score the grid faster.
        "max_depth": settings.max_depth or math.ceil(math.log2(settings.leaves)),
        "learning_rate": settings.learning_rate,
        "min_data_in_leaf": max(1, min(settings.min_leaf_rows, job.row_count // 20)),
        "lambda_l2": settings.l2,
        "feature_fraction": settings.feature_share,
        "feature_fraction_seed": settings.seed,
        "extra_seed": (DEFAULT_EXTRA_SEED + settings.seed) % 2**31,
        # With few outcomes the best split threshold is mostly noise, so a random one overfits less.
        "extra_trees": str(job.has_few_outcomes).lower(),
        "num_threads": thread_count,
        "deterministic": "true",
        "force_col_wise": "true",
        "feature_pre_filter": "false",
        "verbosity": -1,
    }
    if job.row_count < MIN_ROWS_FOR_LARGE_CATEGORY_SETS:
        parameters["max_cat_threshold"] = 4
    if is_ranking := job.objective == "lambdarank":
        parameters["eval_at"] = NDCG_CUTOFF
    early_stopping_rounds = settings.early_stopping_rounds if job.has_validation else 0
    fit = (
        _fit_synapseml
        if choose_backend(settings) == "synapseml" and not is_ranking
        else _fit_barrier
    )
    rows = (
        job.rows
        if early_stopping_rounds
        else job.rows.map(partial(_filter_by_validation, is_validation=False))
    )
    fit_call = partial(
        fit,
        rows.partition_by(["draw"], task_count).map(_sort_by_draw),
        job,
        parameters,
        early_stopping_rounds,
    )
    # Spark can retry a single task, so it needs no watchdog.
    if task_count == 1 and fit is _fit_barrier:
        return fit_call()
    with cancel_on_executor_loss(rows.spark):
        return fit_call()


def choose_task_layout(
    spark: SparkSession, row_count: int, settings: TrainSettings
) -> tuple[int, int]:
    """Return the task count and the threads per task.

    The default is at most one task per executor, with threads on its cores. The task count is
    capped at the slot count, because training would hang with more.
    """
    executor_count, slot_count = measure_executors(spark)
    requested_task_count = settings.tasks or min(executor_count, row_count // ROWS_PER_TASK)
    task_count = max(1, min(requested_task_count, slot_count, row_count // MIN_ROWS_PER_TASK))
    return task_count, max(
        1, min(slot_count // max(task_count, executor_count), row_count // ROWS_PER_THREAD)
    )


def _fit_synapseml(
    rows: Tables, job: TrainingJob, parameters: dict[str, Any], early_stopping_rounds: int
) -> str:
    model_text = fit_with_synapseml(
        rows.to_dataframe(),
        feature_names=[feature.name for feature in job.features],
        categorical_indices=job.categorical_indices,
        parameters=parameters,
        tree_count=job.tree_count,
        early_stopping_rounds=early_stopping_rounds,
        task_count=rows.block_count,
    )
    if model_text is None:
        logger.warning(
            f"SynapseML stopped before {job.tree_count} trees without early stopping, so the "
            "lightgbm package trains this model.",
        )
        return _fit_barrier(rows, job, parameters, early_stopping_rounds)
    return model_text


def _fit_barrier(
    rows: Tables, job: TrainingJob, parameters: dict[str, Any], early_stopping_rounds: int
) -> str:
    names, categorical_indices = [feature.name for feature in job.features], job.categorical_indices
    task_count, tree_count, validation_rows = rows.block_count, job.tree_count, None
    extract_arrays = partial(_extract_arrays, names=names, has_groups=job.objective == "lambdarank")
    # All tasks validate on the same capped sample, so that they stop in the same round.
    if early_stopping_rounds and task_count > 1:
        validation_rows = _sort_by_draw(
            job.rows.map(partial(_filter_by_validation, is_validation=True)).to_table()
        )

    def train_partition(tables: Iterable[pa.Table]) -> str:
        with _join_network(task_count) as network:
            import lightgbm

            (table,) = tables
            dataset = lightgbm.Dataset(
                **extract_arrays(table, is_validation=False),
                feature_name=names,
                categorical_feature=categorical_indices,
            )
            validation_arrays = extract_arrays(validation_rows or table, is_validation=True)
            del table
        booster = lightgbm.train(
            parameters | {"early_stopping_round": early_stopping_rounds} | network,
            dataset,
            tree_count,
            valid_sets=[dataset.create_valid(**validation_arrays)] if early_stopping_rounds else [],
            keep_training_booster=True,
        )
        model_text = booster.model_to_string()
        booster.free_network()
        return model_text

    def train_and_release_memory(tables: Iterable[pa.Table]) -> list[str]:
        model_text = train_partition(tables)
        # Otherwise each worker that has trained a model retains gigabytes of memory.
        pa.default_memory_pool().release_unused()
        return [model_text]

    return rows.kernel.map_partitions(train_and_release_memory).collect(barrier=task_count > 1)[0]


def _sort_by_draw(rows: pa.Table) -> pa.Table:
    """Sort `rows` by `draw`, which makes the trees independent of the samples' partitioning."""
    return rows.take(argsort_by_keys(rows["draw"].to_numpy().view(np.int64)))


def _filter_by_validation(rows: pa.Table, is_validation: bool) -> pa.Table:
    return rows.filter(pc.equal(rows["is_validation"], is_validation))


def _extract_arrays(
    rows: pa.Table, names: list[str], is_validation: bool, has_groups: bool
) -> dict[str, Any]:
    """Return `data`, `label` and `weight` arrays of the rows that match `is_validation`.

    Columns are filtered one at a time, which avoids a copy of the table.
    """
    is_selected = rows["is_validation"].to_numpy() == is_validation
    data = np.empty((len(names), is_selected.sum()), np.float32)
    for column, name in zip(data, names, strict=True):
        column[:] = rows[name].to_numpy()[is_selected]
    arrays = {name: rows[name].to_numpy()[is_selected] for name in ("label", "weight")}
    if has_groups:  # `rows` is sorted by `draw`
        arrays["group"] = np.unique(rows["draw"].to_numpy()[is_selected], return_counts=True)[1]
    return {"data": data.T} | arrays


def choose_interface_address(addresses: Sequence[str], own_index: int) -> str:
    """Return an address of one of this host's interfaces, by which LightGBM finds its own rank.

    On Debian a host's own name resolves to 127.0.1.1, which no interface lists.
    """
    if not ip_address(addresses[own_index]).is_loopback:
        return addresses[own_index]
    for peer in (address for address in addresses if not ip_address(address).is_loopback):
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((peer, 9))  # selects the interface without sending a packet
            return str(route.getsockname()[0])
    return "127.0.0.1"


@contextmanager
def _join_network(task_count: int) -> Iterator[dict[str, Any]]:
    """Yield LightGBM's network parameters, to which `machines` is added on exit.

    The addresses are gathered in the background, because Spark's `allGather` takes a second.
    """
    if task_count == 1:
        yield {}
        return
    context = BarrierTaskContext.get()
    hosts = [task.address.rpartition(":")[0] for task in context.getTaskInfos()]
    host = choose_interface_address(list(map(socket.gethostbyname, hosts)), context.partitionId())
    # The port stays bound until every task has chosen one, so that no two get the same port.
    with socket.socket() as reserved, ThreadPoolExecutor(1) as pool:
        reserved.bind((host, 0))
        port = reserved.getsockname()[1]
        machines = pool.submit(context.allGather, f"{host}:{port}")
        network = {
            "tree_learner": "data",
            "pre_partition": True,
            "num_machines": task_count,
            "local_listen_port": port,
            "time_out": 2,
        }
        yield network
        network["machines"] = ",".join(machines.result())
