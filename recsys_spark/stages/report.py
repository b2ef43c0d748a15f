"""Collects the data of the report. The driver receives only counts and size-limited samples."""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.hashing import hash_column, hash_to_uniform
from recsys_spark.arrays.tables import get_existing_columns, look_up, with_columns
from recsys_spark.artifacts import snapshot_files
from recsys_spark.artifacts.layout import HISTORY, SNAPSHOT
from recsys_spark.artifacts.model_files import load_evaluated_model, load_model
from recsys_spark.definitions.descriptions import describe_families
from recsys_spark.definitions.objectives import LAMBDARANK
from recsys_spark.definitions.targets import Target
from recsys_spark.errors import UserError
from recsys_spark.models.lightgbm.model import LightGbmModel
from recsys_spark.progress import log_step
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.ranker import Ranker
from recsys_spark.report import audiences, decision, inputs, lists, quality
from recsys_spark.report.page import render_page
from recsys_spark.spark.aggregation import count_by_key
from recsys_spark.spark.block_files import read_blocks
from recsys_spark.spark.blocks import Tables
from recsys_spark.spark.dataframes import run_concurrently
from recsys_spark.stages.train import is_trained_on_stored_samples
from recsys_spark.steps.ranking.outputs import read_live_metadata
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import read_arrow, read_arrow_directory, read_json
from recsys_spark.storage.paths import StoragePath, list_child_names, write_bytes
from recsys_spark.training.sampling import is_in_splits, sample_rows

OUTPUT_FILE = "report.html"
RESULT_FILES = {
    "profile": "profile.json",
    "metrics": "metrics.json",
    "backtest": "backtest.json",
    "rejected": "set_aside/metrics.json",
    "svm": "svm/metrics.json",
    "retrieval": "retrieval/metrics.json",
    "policy": "policy_eval.json",
    "allocation": "allocation/summary.json",
}
MAX_CURVE_ROWS, MAX_SLICE_ROWS, MAX_DRIFT_ROWS = 300_000, 100_000, 30_000
MAX_GRID_USERS, MAX_GRID_ADS = 100, 500
TOP_SPENDER_COUNT = 5


def write_report(run: Run) -> str:
    paths = {name: run.artifacts / path for name, path in RESULT_FILES.items()}
    sections: dict[str, Any] = {
        name: read_json(path) for name, path in paths.items() if path.exists()
    }
    analysis_paths = (
        run.artifacts / f"experiments/{name}/analysis.json"
        for name in list_child_names(run.artifacts / "experiments")
    )
    sections["experiments"] = [read_json(path) for path in analysis_paths if path.exists()]
    if not any(sections.values()):
        raise UserError(f"{run.artifacts.root} has no results. Run `recsys-spark` first.")
    if "metrics" in sections:
        run.start_spark()
    with log_step("report"), run.artifacts.stage_outputs(OUTPUT_FILE) as staged:
        if "metrics" in sections:
            sections |= _build_model_sections(run, metrics := sections["metrics"])
            sections["previous_model"] = decision.assess_previous_model(
                metrics, sections["target_titles"]
            )
            sections["guardrails"] = decision.assess_guardrails(
                metrics, sections.get("rejected"), sections["experiments"]
            )
        sections["simple_rules"] = decision.assess_backtest(sections.get("backtest"))
        if "svm" in sections:
            sections["svm"]["samples"] = read_json(run.artifacts / "svm/model.json").get(
                "history_id"
            )
        if "allocation" in sections:
            ads = read_arrow(run.artifacts / "allocation/ads.parquet")
            ads = ads.sort_by([("expected_spend", "descending")])
            sections["spenders"] = ads[:TOP_SPENDER_COUNT].to_pylist()
        write_bytes(staged / OUTPUT_FILE, render_page(sections).encode())
    return OUTPUT_FILE


def _build_model_sections(run: Run, metrics: dict[str, Any]) -> dict[str, Any]:
    model = load_model(run.artifacts / "model")
    notes = [*metrics["notes"]]
    notes += [
        f"No {name} objective: {reason}."
        for name, reason in metrics["unavailable_objectives"].items()
    ]
    if (run.artifacts / "set_aside").exists():
        notes.append("A newer model failed the gate. This page describes the published model.")
    tasks = [partial(_build_prediction_sections, run, metrics, model.spec.targets)]
    if is_trained_on_stored_samples(run) and (run.artifacts / "samples").exists():
        samples = read_blocks(run.spark, run.artifacts / "samples")
        tasks += [
            partial(_build_sample_sections, run, samples),
            partial(_build_segment_section, run, samples),
        ]
    else:
        notes.append("Slices, drift and segments need this model's samples. Run `train` again.")
    rankings = {
        name: run.artifacts / f"rankings/objective={name}"
        for name, metadata in read_live_metadata(run).items()
        if metadata["model"] == model.spec.id
    }
    if rankings and (run.artifacts / SNAPSHOT).exists():
        tasks += [
            partial(_build_grid_sections, run, model),
            partial(_build_exposure_section, run, rankings),
        ]
    else:
        notes.append("The trade-off and the exposure need this model's lists. Run `rank`.")
    sections = {
        name: value for result in run_concurrently(*tasks) for name, value in result.items()
    }
    return sections | {
        "model": model.spec.id,
        "notes": notes,
        "target_titles": {LAMBDARANK: "LambdaMART"}
        | {target.name: target.title for target in model.spec.targets},
        "descriptions": describe_families(model.features),
        "importance": inputs.compute_feature_importance(model),
    }


def _build_prediction_sections(
    run: Run, metrics: dict[str, Any], targets: Sequence[Target]
) -> dict[str, Any]:
    column_names = [
        "user_id",
        *(name for target in targets for name in (target.label, target.prediction)),
    ]
    predictions = read_blocks(run.spark, run.artifacts / "test_predictions")
    rows = sample_rows(predictions, ["test"], MAX_CURVE_ROWS, column_names).to_table().to_pandas()
    return {
        "baselines": quality.assess_baselines(metrics, targets),
        "probabilities": quality.assess_calibration(metrics, rows, targets),
        "curves": quality.build_curves(rows, targets),
        "sampled": len(rows),
    }


def _build_sample_sections(run: Run, samples: Tables) -> dict[str, Any]:
    model = load_evaluated_model(run.artifacts / "model")
    counts = count_by_key(samples.select(["split"]), "split").toArrow().to_pydict()
    split_sizes = {"train": 0, "test": 0} | dict(zip(*counts.values(), strict=True))
    if not split_sizes["test"]:
        return {}

    def sample_block(rows: pa.Table) -> tuple[pa.Table, pa.Table]:
        is_train, uniform = (
            is_in_splits(rows, ["train"]),
            hash_to_uniform(rows, ["user_id", "ad_id", "event_time"]),
        )
        test = rows.filter(
            is_in_splits(rows, ["test"]) & (uniform < MAX_SLICE_ROWS / split_sizes["test"])
        )
        new_columns = {
            target.prediction: np.full(len(test), np.nan) for target in model.spec.targets
        }
        new_columns |= model.predict_columns(test)
        train_user_ids = rows["user_id"].filter(is_train).unique().cast(pa.string())
        new_columns["is_new_user"] = pc.invert(pc.is_in(test["user_id"], train_user_ids))
        train = rows.filter(is_train & (uniform < MAX_DRIFT_ROWS / split_sizes["train"]))
        return train, with_columns(test, new_columns)

    sampled = samples.map(sample_block).persist_to_disk()
    train, test = (sampled.map(itemgetter(index)).to_table() for index in (0, 1))
    sampled.unpersist()
    train_ads = samples.select(["split", "ad_id"]).map(
        lambda rows: rows.filter(is_in_splits(rows, ["train"]))
    )
    test_ad_ids = test["ad_id"].unique()
    train_ads = train_ads.map(lambda ads: ads.filter(pc.is_in(ads["ad_id"], test_ad_ids)))
    is_new = look_up(count_by_key(train_ads, "ad_id").toArrow(), test, ["ad_id"])["ad_id"].is_null()
    rows = with_columns(test, {"is_new_ad": is_new}).to_pandas()
    return {
        "slices": quality.compute_slice_metrics(rows, model.spec.targets),
        "drift": inputs.compute_drift(train.to_pandas(), rows, model.features),
    }


def _build_segment_section(run: Run, samples: Tables) -> dict[str, Any]:
    if not get_existing_columns(samples.empty, "segment"):
        return {}
    directory, captions = run.artifacts / HISTORY / "ads", {}
    if directory.exists() and get_existing_columns(
        ads := read_arrow_directory(directory), "caption"
    ):
        captions = dict(zip(ads["ad_id"].to_pylist(), ads["caption"].to_pylist(), strict=True))
    return {"segments": audiences.find_top_ads_by_segment(samples, captions)}


def _build_grid_sections(run: Run, model: LightGbmModel) -> dict[str, Any]:
    def sample_by_hash(rows: pa.Table, key: str, limit: int) -> pa.Table:
        return rows.take(np.argsort(hash_column(rows[key]))[:limit])

    objectives = Objectives(model.spec, run.config.scores)
    ads = snapshot_files.read_ads(run.artifacts / SNAPSHOT)
    if run.config.rank.exclude_stopped_ads and get_existing_columns(ads, "is_stopped"):
        ads = ads.filter(~pc.field("is_stopped")) or ads
    ads = sample_by_hash(ads, "ad_id", MAX_GRID_ADS)
    users = read_blocks(run.spark, run.artifacts / SNAPSHOT / "users")
    sample_users = partial(sample_by_hash, key="user_id", limit=MAX_GRID_USERS)
    sampled_users = sample_users(users.map(sample_users).to_table())
    if not objectives.available:
        return {}
    grid = lists.predict_grid(ranker := Ranker(model, objectives, ads), sampled_users)
    return {
        "grid": {"users": len(sampled_users), "ads": len(ads)},
        "expected": lists.compute_expected_outcomes(grid, objectives, ranker.ads),
        "trade_offs": lists.compute_trade_offs(grid, objectives),
    }


def _build_exposure_section(run: Run, rankings: dict[str, StoragePath]) -> dict[str, Any]:
    def count_rows_per_ad(path: StoragePath) -> Any:
        ads = count_by_key(read_blocks(run.spark, path).select(["ad_id"]), "ad_id")
        return ads.select("count").toArrow()["count"].to_numpy()

    paths = {"the test log": run.artifacts / "test_predictions"} | {
        f"{name} lists": path for name, path in rankings.items()
    }
    counts_by_source = {
        name: counts for name, path in paths.items() if len(counts := count_rows_per_ad(path))
    }
    live_ad_count = len(snapshot_files.read_ads(run.artifacts / SNAPSHOT))
    return {"exposure": lists.compute_exposure(counts_by_source, live_ad_count)}
