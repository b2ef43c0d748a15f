"""Reads and writes ranked lists, as Parquet rows or in the contest CSV format."""

from dataclasses import replace
from itertools import chain
from typing import Any, Literal

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recsys_spark.columns import normalise_name
from recsys_spark.errors import UserError
from recsys_spark.ingest.schema import CONTEST_LISTS, ITEM, LISTS, USER, Field, Table
from recsys_spark.retrieval import contest
from recsys_spark.retrieval.blending import group_items_by_user
from recsys_spark.spark.dataframes import collect_up_to
from recsys_spark.spark.kernels import Kernel, read_chunks
from recsys_spark.steps.inputs.input_files import (
    parse_blocks,
    parse_table_strictly,
    read_raw_table,
    read_table_strictly,
)
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import write_spreadsheet_safe_csv
from recsys_spark.storage.paths import StoragePath

MAX_CSV_USERS = 2_000_000


def get_id_field(run: Run, name: Literal["user_id", "item_id"]) -> Field:
    """Return the id field `name`, with its header from `tables.interactions` as an alias.

    The files that accompany the interactions may thus use the same header.
    """
    field = USER if name == USER.name else ITEM
    mapped_header = run.config.tables.interactions.columns.get(name)
    return replace(
        field,
        aliases=(*([normalise_name(mapped_header)] if mapped_header else []), *field.spellings),
    )


def read_lists(run: Run, path: str) -> tuple[Kernel[pa.Table], int]:
    """Return tables with `user_id`, `rank` and `item_id`, and the total row count."""
    source, raw = read_raw_table(run, path, LISTS, CONTEST_LISTS)
    if contest.HEADER[1] in raw.columns:
        entries = _parse_contest_entries(
            parse_table_strictly(run, source, raw, CONTEST_LISTS), path
        )
        return read_chunks(entries), entries.count()

    def check_ranks(rows: pa.Table) -> tuple[int, list[dict[str, Any]]]:
        ranks = rows["rank"].to_numpy()
        is_invalid = (ranks < 1) | (ranks >= 2**31) | (ranks % 1 > 0)
        return len(rows), rows.filter(is_invalid)[:1].to_pylist()

    blocks = parse_blocks(run, source, raw, LISTS, allow_empty=True)
    row_counts, invalid_rows = zip(*blocks.map(check_ranks).collect(), strict=True)
    for invalid_row in chain(*invalid_rows):
        raise UserError(
            f"{path}: user {invalid_row['user_id']} has rank {invalid_row['rank']:g}. Ranks must "
            "be integers starting at 1."
        )
    return blocks.kernel, sum(row_counts)


def read_template(run: Run, path: str) -> DataFrame:
    """Return the columns `user_id` and `line`, which increases monotonically in file order."""
    users = read_table_strictly(run, path, Table("template", (get_id_field(run, "user_id"),)))
    return users.select(_unescape_user_id(), F.monotonically_increasing_id().alias("line"))


def write_contest_csv(path: StoragePath, lists: DataFrame, template: DataFrame | None) -> int:
    """Write the lists of the users of `template` in its order, or of all users sorted by id.

    Return the number of users without a list.
    """
    rows = group_items_by_user(lists)
    if template is None:
        rows = rows.withColumn("line", F.length("user_id"))
    else:
        rows = template.join(rows, "user_id", "left")
    table = collect_up_to(rows.localCheckpoint(), MAX_CSV_USERS, "users", "Write Parquet instead.")
    table = table.sort_by([("line", "ascending"), ("user_id", "ascending")])
    lines = (
        (row["user_id"], contest.format_list(row["items"] or []))
        for batch in table.to_batches(10_000)
        for row in batch.to_pylist()
    )
    write_spreadsheet_safe_csv(path, contest.HEADER, lines, encoding="utf-8")
    return int(table["items"].null_count)


def _parse_contest_entries(rows: DataFrame, path: str) -> DataFrame:
    list_column = F.col(contest.HEADER[1])
    rows = rows.select(
        _unescape_user_id(), list_column, contest.parse_list(list_column).alias("items")
    )
    rows = rows.localCheckpoint()
    if malformed_row := rows.where("items IS NULL").head():
        raise UserError(
            f'{path}: the list of user {malformed_row.user_id} is not like "[124, 125]": '
            f"{malformed_row[1][:80]!r}"
        )
    if (
        duplicate := rows.groupBy("user_id")
        .agg(F.count_distinct("items").alias("n"))
        .where("n > 1")
        .head()
    ):
        raise UserError(f"{path} has several lists for user {duplicate.user_id}. Keep one.")
    entries = rows.select("user_id", F.posexplode("items").alias("index", "item_id"))
    return entries.withColumn("rank", F.col("index") + 1)


def _unescape_user_id() -> Column:
    """Return `user_id` without the apostrophe that the CSV writer adds to formula-like values."""
    return F.regexp_replace("user_id", r"^'(?=[=+@-])", "").alias("user_id")
