"""Fits the feature basis (segments and caption vectors), and applies it to another log."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from recsys_spark.arrays.hashing import hash_column
from recsys_spark.arrays.tables import get_columns, look_up, with_columns
from recsys_spark.arrays.types import Array
from recsys_spark.arrays.versions import has_versions, select_versions
from recsys_spark.columns import DAY, DISPLAY
from recsys_spark.ingest.log import Log
from recsys_spark.labels.split import Split
from recsys_spark.progress import log_step
from recsys_spark.segments.basis import AdBasis, Basis
from recsys_spark.segments.behaviour import (
    CONTENT_COLUMNS,
    build_ad_content,
    compute_segment_facts,
    compute_user_vectors,
    hash_attributes,
)
from recsys_spark.segments.clustering import Centres, fit_centres
from recsys_spark.spark.aggregation import sum_by_key
from recsys_spark.spark.dataframes import create_dataframe
from recsys_spark.spark.options import size_shuffles
from recsys_spark.spark.vectors import MAX_FITTED_ROWS, Projection, fit_projection, with_components
from recsys_spark.steps.caption_vectors import embed_ads
from recsys_spark.steps.run import Context

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdVectors:
    log: Log  # `log.ads` has the columns `caption_<n>` and `taste_<n>` if they could be fitted
    captions: DataFrame | None
    basis: AdBasis


@dataclass(frozen=True)
class FittedBasis:
    log: Log  # with segments and caption vectors
    basis: Basis
    captions: DataFrame | None
    centres: Centres


def fit_ad_vectors(run: Context, log: Log, until_ts: int) -> AdVectors:
    """Compute vectors for all ads, with a basis fitted on the ads displayed before `until_ts`."""
    ad_ids = log.ad_profiles["ad_id"].combine_chunks()

    def select_displayed_ad_ids(events: pa.Table) -> pa.Table:
        is_earlier_display = (pc.field("kind") == DISPLAY) & (pc.field("ts") < until_ts)
        block_ad_ids = (
            events.select(["ad_id", "kind", "ts"]).filter(is_earlier_display)["ad_id"].unique()
        )
        return pa.table({"ad_id": block_ad_ids.filter(pc.is_in(block_ad_ids, ad_ids))})

    displayed_ads = sum_by_key(log.events.map(select_displayed_ad_ids), ["ad_id"]).toArrow()
    displayed_ad_ids = displayed_ads["ad_id"].combine_chunks()
    fit_mask = np.asarray(pc.is_in(ad_ids, displayed_ad_ids))
    if has_versions(log.ad_profiles):
        fit_mask = fit_mask & (log.ad_profiles["ts"].to_numpy() < until_ts)
    return _compute_ad_vectors(run, log, fit_mask, AdBasis.from_settings(run.config.captions))


def fit_basis(run: Context, log: Log, split: Split) -> FittedBasis:
    """Fit the segments and caption vectors on the first `segments.opening_days` days of `log`.

    Displays in that period get no segment. The period has a fixed length, so that later events
    cannot shift its end and thereby change earlier features.
    """
    configured_end_ts = log.metadata.first_display + run.config.segments.opening_days * DAY
    fit_end_ts = min(configured_end_ts, training_end_ts := split.get_training_end(log))
    with log_step("caption vectors"):
        ad_vectors = fit_ad_vectors(run, log, fit_end_ts)
    with log_step("segments"):
        user_vectors = compute_user_vectors(ad_vectors.log, fit_end_ts).localCheckpoint()
        centres = fit_centres(user_vectors, run.config.segments)
        basis = Basis(ads=ad_vectors.basis, centres=centres.points.tolist(), known_from=fit_end_ts)
        log = with_segments(ad_vectors.log, basis)
    if fit_end_ts == training_end_ts:
        logger.warning(
            "The ranker cannot use segments: training ends within segments.opening_days."
        )
    if ad_vectors.captions and not ad_vectors.basis.captions:
        logger.warning(
            "The ranker cannot use captions: no ad with a caption was displayed within "
            "segments.opening_days."
        )
    return FittedBasis(log, basis, ad_vectors.captions, centres)


def apply_feature_basis(run: Context, log: Log, basis: Basis) -> Log:
    """Return `log` with segments and caption vectors from `basis`, fitted on another log."""
    if log.metadata.vectors == basis.digest:
        return log
    if log.ads is not None:
        vector_columns = [
            name for name in log.ads.column_names if name.startswith(("caption_", "taste_"))
        ]
        log = replace(log, ads=log.ads.drop_columns(vector_columns))
    empty_fit_mask = np.zeros(len(log.ad_profiles), bool)
    return with_segments(_compute_ad_vectors(run, log, empty_fit_mask, basis.ads).log, basis)


def with_segments(log: Log, basis: Basis) -> Log:
    centres = Centres(np.array(basis.centres))
    centre_columns = {
        f"segment_{index}": coordinates.astype(np.float32)
        for index, coordinates in enumerate(centres.points.T)
    }
    segments = compute_segment_facts(log, centres, basis.known_from).persist_to_disk()
    log = replace(
        log,
        segments=segments,
        centres=pa.table({"segment": np.arange(len(centres.points)), **centre_columns}),
        metadata=log.metadata.model_copy(update={"vectors": basis.digest}),
    ).colocate_tables()
    if log.segments and log.segments is not segments:
        log.segments.count_rows()  # fills the colocated cache, which replaces that of `segments`
        segments.unpersist()
    return log


def _compute_ad_vectors(run: Context, log: Log, fit_mask: Any, basis: AdBasis) -> AdVectors:
    """Add vectors to the ads, fitting missing parts of `basis` on the ads in `fit_mask`, if any."""
    if log.ads is None:
        return AdVectors(log, None, basis)
    basis, profiles, captions, components = basis.model_copy(), log.ad_profiles, None, {}
    if has_versions(profiles):  # each version has its own vectors
        version_ids = pc.binary_join_element_wise(
            profiles["ad_id"], profiles["ts"].cast("string"), "@"
        )
        profiles = with_columns(profiles, {"ad_id": version_ids})
    size_shuffles(run.spark, len(profiles))
    ads = create_dataframe(run.spark, with_columns(profiles, {"fits": fit_mask}))
    if "caption" in log.ads.column_names:
        captions, basis = embed_ads(run, ads, basis)
        nonempty_captions, component_count = (
            captions.where("NOT is_empty"),
            basis.settings.components,
        )
        basis.captions = basis.captions or fit_projection(
            nonempty_captions, "ad_id", component_count
        )
        if basis.captions:
            names = [f"caption_{axis}" for axis in range(component_count)]
            projected_captions = with_components(
                nonempty_captions, "ad_id", names, basis.captions
            ).toArrow()
            components = get_columns(look_up(projected_captions, profiles, ["ad_id"]).select(names))
    hashed_attributes = look_up(hash_attributes(ads).toArrow(), profiles, ["ad_id"])
    build_content = partial(build_ad_content, with_columns(hashed_attributes, components))
    if not basis.content and len(fit_indices := _sample_fit_indices(profiles, fit_mask)):
        basis.content = Projection.fit(build_content(fit_indices), len(CONTENT_COLUMNS))
    if basis.content and (components or not basis.captions):
        index_chunks = np.array_split(
            np.arange(len(profiles)), len(profiles) // MAX_FITTED_ROWS + 1
        )
        content_embeddings = np.vstack(
            [basis.content(build_content(indices)) for indices in index_chunks]
        ).astype(np.float32)
        components |= dict(zip(CONTENT_COLUMNS, content_embeddings.T.copy(), strict=True))
    if captions and has_versions(profiles):
        ids = with_columns(log.ads.select(["ad_id", "ts"]), {"version_id": profiles["ad_id"]})
        current_ids = create_dataframe(
            run.spark, select_versions(ids, "ad_id", log.metadata.end + 1)
        )
        captions = captions.withColumnRenamed("ad_id", "version_id").join(current_ids, "version_id")
    return AdVectors(replace(log, ads=with_columns(log.ad_profiles, components)), captions, basis)


def _sample_fit_indices(ads: pa.Table, fit_mask: Any) -> Array:
    indices = np.flatnonzero(fit_mask)
    return indices[np.argsort(hash_column(ads["ad_id"].take(indices)))][:MAX_FITTED_ROWS]
