"""Collects the inputs of `retrieve` on the driver, each limited to `retrieval.max_rows` rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy.sparse import csr_array

from recsys_spark.arrays.tables import look_up, with_columns, without_anonymous
from recsys_spark.arrays.versions import select_versions
from recsys_spark.artifacts.directory import compute_fingerprint
from recsys_spark.columns import MALFORMED, MONEY_COLUMNS
from recsys_spark.definitions.declared_columns import is_declared_column
from recsys_spark.errors import UserError
from recsys_spark.features.facts import get_ad_events
from recsys_spark.ingest.log import LogBlock
from recsys_spark.ingest.readers.sources import Source, find_source
from recsys_spark.ingest.schema import INTERACTIONS, Field, Table
from recsys_spark.retrieval.attributes import tokenize_attributes
from recsys_spark.retrieval.interactions import Interactions
from recsys_spark.spark.dataframes import collect_up_to, create_dataframe
from recsys_spark.steps.inputs.input_files import (
    find_text_columns,
    open_source,
    parse_table_strictly,
    read_raw_table,
    read_table_strictly,
)
from recsys_spark.steps.inputs.list_files import get_id_field
from recsys_spark.steps.inputs.log import ingest_log, ingest_table
from recsys_spark.steps.run import Run

NON_ATTRIBUTE_COLUMNS = ("start_time", "end_time", *MONEY_COLUMNS)


@dataclass(frozen=True)
class RetrievalDataset:
    user_ids: pa.Array
    item_ids: pa.Array
    data: Interactions
    tokens: tuple[csr_array | None, csr_array | None]
    is_from_log: bool

    @property
    def has_attributes(self) -> bool:
        return any(matrix is not None for matrix in self.tokens)

    @cached_property
    def fingerprint(self) -> str:
        ids = [id_array.to_pylist() for id_array in (self.user_ids, self.item_ids)]
        return compute_fingerprint(ids, self.data.users, self.data.items, self.data.times)


def read_dataset(
    run: Run,
    interactions_path: str | None,
    data_dir: str,
    users_path: str | None,
    items_path: str | None,
) -> tuple[RetrievalDataset, pa.Array]:
    """Return the training dataset, and the ids of the users table, or else of the dataset.

    The users table may contain users without interactions.
    """
    if source := _find_interactions_source(run, interactions_path, data_dir):
        rows, user_rows, item_rows = (
            ingest_table(run, INTERACTIONS, source).to_dataframe(),
            None,
            None,
        )
    else:
        log = ingest_log(run, data_dir).log
        rows, user_rows = (
            log.map(_extract_clicks).to_dataframe(),
            log.map(_extract_user_attributes).to_dataframe(),
        )
        item_rows = log.ads and create_dataframe(
            run.spark,
            _without_declared_columns(select_versions(log.ads, "ad_id", log.metadata.end + 1)),
        ).drop(*NON_ATTRIBUTE_COLUMNS)
        item_rows = item_rows and item_rows.withColumnRenamed("ad_id", "item_id")
    user_rows = (
        _read_attribute_file(run, users_path, get_id_field(run, "user_id"))
        if users_path
        else user_rows
    )
    item_rows = (
        _read_attribute_file(run, items_path, get_id_field(run, "item_id"))
        if items_path
        else item_rows
    )

    latest_ts = F.max("ts") if "ts" in rows.columns else F.lit(None).cast("long")
    # A hash breaks timestamp ties, so that the order depends on neither file order nor Spark.
    pairs = rows.groupBy("user_id", "item_id").agg(
        latest_ts.alias("time"), F.xxhash64("user_id", "item_id").alias("hash")
    )
    if not (pairs := collect_up_to_max_rows(run, pairs, "distinct interactions")):
        raise UserError(
            f"{interactions_path or data_dir} has no interactions or clicks to learn from."
        )
    pairs = pairs.sort_by([("user_id", "ascending"), ("time", "descending"), ("hash", "ascending")])
    user_table, item_table = (
        collect_up_to_max_rows(run, rows, description) if rows else None
        for rows, description in ((user_rows, "users"), (item_rows, "items"))
    )
    user_ids, item_ids = _get_sorted_unique(pairs["user_id"]), _get_sorted_unique(pairs["item_id"])
    data = Interactions(
        find_id_indices(pairs["user_id"], user_ids),
        find_id_indices(pairs["item_id"], item_ids),
        (len(user_ids), len(item_ids)),
        pairs["time"].fill_null(0).to_numpy(),
    )
    tokens = (
        _build_token_matrix(user_table, "user_id", user_ids),
        _build_token_matrix(item_table, "item_id", item_ids),
    )
    dataset = RetrievalDataset(user_ids, item_ids, data, tokens, is_from_log=source is None)
    return dataset, user_table["user_id"] if user_table else user_ids


def read_pairs(run: Run, path: str) -> DataFrame:
    table = Table("pairs", (get_id_field(run, "user_id"), get_id_field(run, "item_id")))
    rows = read_table_strictly(run, path, table).distinct().localCheckpoint()
    if rows.isEmpty():
        raise UserError(f"{path} has no rows.")
    return rows


def collect_up_to_max_rows(run: Run, rows: DataFrame, description: str) -> pa.Table:
    limit = run.config.retrieval.max_rows
    return collect_up_to(rows.localCheckpoint(), limit, description, "retrieval.max_rows sets it.")


def extend_ids(ids: pa.Array, *id_arrays: pa.Array) -> pa.Array:
    """Return `ids` with unchanged indices, followed by the new values of `id_arrays`, sorted."""
    all_ids = _get_sorted_unique(ids, *id_arrays)
    return pa.concat_arrays([ids, all_ids.filter(pc.invert(pc.is_in(all_ids, ids)))])


def find_id_indices(column: pa.Array, ids: pa.Array) -> np.ndarray:
    return np.asarray(pc.index_in(column, ids), np.int32)


def _extract_clicks(log: LogBlock) -> pa.Table:
    clicks = without_anonymous(get_ad_events(log)).filter(
        pc.field("is_click") & (pc.field("ts") <= log.metadata.end)
    )
    return pa.table({"user_id": clicks["user_id"], "item_id": clicks["ad_id"], "ts": clicks["ts"]})


def _extract_user_attributes(log: LogBlock) -> pa.Table:
    ids = pa.table({"user_id": log.user_ids})
    users = (
        ids if log.users is None else select_versions(log.users, "user_id", log.metadata.end + 1)
    )
    attributes = look_up(users, ids, ["user_id"])
    return with_columns(_without_declared_columns(attributes), {"user_id": ids["user_id"]})


def _without_declared_columns(rows: pa.Table) -> pa.Table:
    return rows.drop_columns(list(filter(is_declared_column, rows.column_names)))


def _find_interactions_source(run: Run, path: str | None, data_dir: str) -> Source | None:
    settings = run.config.tables.interactions
    if not path and (settings.path or settings.table):
        return find_source(data_dir, INTERACTIONS.name, settings)
    return open_source(run, path) if path else None


def _get_sorted_unique(*columns: pa.Array) -> pa.Array:
    return pa.concat_arrays([pc.unique(column) for column in columns]).unique().sort()


def _read_attribute_file(run: Run, path: str, key: Field) -> DataFrame:
    """Read every column except `key` as an attribute: numeric if all values are, else text."""
    source, raw = read_raw_table(run, path, Table("attributes", (key,), key=key.name))
    key_header = next((name for name in key.spellings if name in raw.columns), None)
    names = [name for name in raw.columns if name not in (key_header, MALFORMED)]
    text_columns = find_text_columns(raw, names)
    fields = (Field(name, "text" if name in text_columns else "number") for name in names)
    return parse_table_strictly(run, source, raw, Table("attributes", (key, *fields), key=key.name))


def _build_token_matrix(table: pa.Table | None, key: str, ids: pa.Array) -> csr_array | None:
    if not table:
        return None
    rows: pd.DataFrame = table.take(pc.index_in(ids, table[key].combine_chunks())).to_pandas()
    return tokenize_attributes(rows.drop(columns=key))
