"""Collects the inputs of `preference` on the driver, with a row limit for each."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recsys_spark.errors import UserError
from recsys_spark.ingest.parsing.casts import as_text
from recsys_spark.ingest.readers.headerless import read_array
from recsys_spark.ingest.schema import MEMBERS, PREFERENCES, QUERY_PAIRS
from recsys_spark.retrieval.preference.click_rates import compute_click_rates
from recsys_spark.retrieval.preference.pairs import Catalogue, Pairs
from recsys_spark.segments.clustering import summarise_segments
from recsys_spark.spark.dataframes import collect_up_to
from recsys_spark.spark.vectors import as_matrix
from recsys_spark.steps.caption_vectors import embed_ads
from recsys_spark.steps.inputs.input_files import (
    read_captions,
    read_table_strictly,
    read_user_vectors,
)
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_parquet
from recsys_spark.storage.paths import list_child_names, resolve_path

MAX_PAIRS, MAX_BANNERS, MAX_SEGMENTS = 5_000_000, 20_000, 50_000


@dataclass(frozen=True)
class Inputs:
    ids: dict[str, pd.Index]  # the catalogue's segment ids under "i", and banner ids under "j"
    catalogue: Catalogue
    train_pairs: Pairs
    test_pairs: Pairs


def read_inputs(
    run: Run,
    train_path: str | None,
    test_path: str | None,
    captions_path: str | None,
    segments_path: str | None,
    users_path: str | None,
) -> Inputs:
    members, summary = _read_segments(
        run, segments_path or str(run.artifacts / "segments"), users_path
    )
    segments = _collect_nonempty(summary, MAX_SEGMENTS, "segments").sort_by("segment")
    caption_vectors = _load_caption_vectors(run, captions_path)
    banners = _collect_nonempty(caption_vectors, MAX_BANNERS, "captions").sort_by("ad_id")
    ids = {
        "i": pd.Index(segments["segment"].to_pylist()),
        "j": pd.Index(banners["ad_id"].to_pylist()),
    }
    if train_path:
        train_rows = read_table_strictly(run, train_path, PREFERENCES)
    else:
        samples = read_parquet(run.spark, run.artifacts / "samples")
        has_matching_segments = (
            run.artifacts.get_origin("segments") == "samples" and "segment" in samples.columns
        )
        if segments_path or not has_matching_segments:
            samples = samples.drop("segment").join(members, "user_id", "inner")
        else:  # use the segment as of the display, which cannot depend on that display's click
            samples = samples.withColumn("segment", F.col("segment").cast("string"))
            samples = samples.join(summary, "segment", "left_semi")
        click_rates = compute_click_rates(samples, run.config.features.smoothing_displays)
        train_rows = click_rates.join(
            caption_vectors, click_rates.j == caption_vectors.ad_id, "left_semi"
        ).orderBy("i", "j")
        train_rows = train_rows.localCheckpoint()
    has_vectors = "vector" in segments.column_names
    vectors = as_matrix(segments["vector"]) if has_vectors else np.empty((len(segments), 0))
    return Inputs(
        ids,
        Catalogue(segments["size"].to_numpy(), vectors, as_matrix(banners["vector"])),
        _encode_pairs(
            _collect_nonempty(train_rows, MAX_PAIRS, "training pairs"), ids, train_path or "The log"
        ),
        _encode_pairs(_read_test_pairs(run, test_path, ids), ids, test_path or ""),
    )


def _read_segments(run: Run, path: str, users_path: str | None) -> tuple[DataFrame, DataFrame]:
    """Return each user's segment, and each segment's size and, if available, its vector."""
    directory = resolve_path(path)
    directory = directory.parent if directory.name == "users" else directory
    is_segments_output = (directory / "centroids").is_dir()
    if path.lower().endswith(".npy"):
        array = read_array(run.spark, path)
        if len(array.columns) != 2:
            raise UserError(f"{path} must contain one segment per user, not a matrix.")
        members = array.select(
            F.col("user_id").cast("string"), as_text(F.col("c0"), "double").alias("segment")
        )
    else:
        members = read_table_strictly(
            run, str(directory / "users") if is_segments_output else path, MEMBERS
        )
    summary = members.groupBy("segment").agg(F.count("*").alias("size"))
    if users_path:
        vectors = read_user_vectors(run, users_path)
        if missing_user := members.join(vectors, "user_id", "left_anti").head():
            raise UserError(
                f"{users_path} has no vector for user {missing_user.user_id}, who is in {path}."
            )
        dimension = len(vectors.head(1)[0].vector)
        summary = summarise_segments(members.join(vectors, "user_id", "inner"), dimension)
    elif is_segments_output:
        summary = read_parquet(run.spark, directory / "centroids")
    return members, summary.withColumn("segment", F.col("segment").cast("string"))


def _load_caption_vectors(run: Run, path: str | None) -> DataFrame:
    """Return the stored caption vectors at `path`, or else embed the captions in that file."""
    if path is None and not (run.artifacts / "captions").exists():
        raise UserError("The ads have no captions to learn from. Pass --captions FILE.")
    directory = resolve_path(path or run.artifacts / "captions")
    if (directory / "_SUCCESS").exists() and any(
        name.endswith(".parquet") for name in list_child_names(directory)
    ):
        stored = read_parquet(run.spark, directory)
        if "vector" in stored.columns:
            return stored
    return embed_ads(run, read_captions(run, str(path)).withColumn("fits", F.lit(True)))[0]


def _read_test_pairs(run: Run, path: str | None, ids: dict[str, pd.Index]) -> pa.Table:
    if path:
        return _collect_nonempty(
            read_table_strictly(run, path, QUERY_PAIRS), MAX_PAIRS, f"pairs in {path}"
        )
    if len(ids["i"]) * len(ids["j"]) > MAX_PAIRS:
        raise UserError(
            f"There are over {MAX_PAIRS:,} (segment, banner) pairs. Select a subset with --test."
        )
    return pa.table({"i": ids["i"].repeat(len(ids["j"])), "j": np.tile(ids["j"], len(ids["i"]))})


def _collect_nonempty(rows: DataFrame, limit: int, description: str) -> pa.Table:
    if not (table := collect_up_to(rows, limit, description)):
        raise UserError(f"There are no {description}.")
    return table


def _encode_pairs(table: pa.Table, ids: dict[str, pd.Index], source_name: str) -> Pairs:
    indices = {}
    for key, error_text in (
        ("i", "--segments has no user in segment"),
        ("j", "--captions has no banner"),
    ):
        indices[key] = ids[key].get_indexer(table[key].to_numpy())
        if (unknown_rows := np.flatnonzero(indices[key] < 0)).size:
            raise UserError(
                f"{source_name}, data row {unknown_rows[0] + 1}: {error_text} "
                f"{table[key][unknown_rows[0]]}."
            )
    preferences = (
        table["p"].to_numpy() if "p" in table.column_names else np.full(len(table), np.nan)
    )
    return Pairs(indices["i"], indices["j"], preferences)
