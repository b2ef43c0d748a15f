"""The promotion gate, which decides whether a new model may replace the published model."""

import logging

import pyarrow as pa

from recsys_spark.arrays.tables import get_event_times_us, look_up, with_columns
from recsys_spark.artifacts.history import load_basis
from recsys_spark.artifacts.model_files import has_model, load_evaluated_model
from recsys_spark.columns import MAX_TIMESTAMP
from recsys_spark.errors import UserError
from recsys_spark.evaluation.gate import PUBLISHED, PUBLISHED_MODEL, compare_with_baselines
from recsys_spark.features.samples import with_basis_features
from recsys_spark.features.values import list_features
from recsys_spark.ingest.log import Log
from recsys_spark.models.protocol import Model
from recsys_spark.models.spec import ModelSpec, require_features
from recsys_spark.spark.block_files import read_blocks
from recsys_spark.spark.blocks import Tables
from recsys_spark.steps.feature_basis import apply_feature_basis
from recsys_spark.steps.results import GateResult
from recsys_spark.steps.run import Run
from recsys_spark.training.sampling import sample_rows

logger = logging.getLogger(__name__)


def evaluate_promotion_gate(run: Run, log: Log, samples: Tables, model: Model) -> GateResult:
    """Return the gate result. Its `objections` list is empty if `model` may be published."""
    settings, failed_checks, notes = run.config.gate, [], []
    rows = sample_rows(
        samples, ["test"], settings.max_rows, samples.empty.column_names, ["user_id"]
    )
    published = None
    if has_model(run.artifacts / "model"):
        try:
            published = load_evaluated_model(run.artifacts / "model")
            if (
                regressions := _find_regressions(model.spec, published.spec)
            ) and _is_continuation_of_published_log(run, log):
                failed_checks += regressions
            rows = _add_published_model_inputs(run, log, rows, published)
        except UserError as error:
            published = None
            notes.append(f"The new model is not compared with the published one. {error}")
    comparisons = compare_with_baselines(rows, model, published, settings.tolerance)
    if published and not any(comparison.baseline == PUBLISHED_MODEL for comparison in comparisons):
        notes.append(
            "The new model is not compared with the published one: no test row is held out from "
            "both models."
        )
    failed_checks += [
        f"its {comparison.target} loss is {comparison.loss:.4f} against "
        f"{comparison.baseline_loss:.4f} for {comparison.baseline}, on {comparison.rows:,} displays"
        for comparison in comparisons
        if comparison.is_clearly_worse
    ]
    for note in notes:
        logger.warning(note)
    return {
        "objections": failed_checks,
        "comparisons": [comparison.model_dump() for comparison in comparisons],
        "notes": notes,
    }


def _find_regressions(new_spec: ModelSpec, old_spec: ModelSpec) -> list[str]:
    """Describe each target or ads table that `old_spec` has and `new_spec` lacks.

    Such a regression typically comes from an export with a missing table.
    """
    regressions = [
        f"it has no {target} model: {reason}"
        for target, reason in new_spec.unavailable.items()
        if target in old_spec.heads
    ]
    if old_spec.had_ads and not new_spec.had_ads:
        regressions.append("the ads table is missing or empty")
    return regressions


def _is_continuation_of_published_log(run: Run, log: Log) -> bool:
    """Return whether `log` is a later export of the log of the published model.

    It must contain a (user_id, ad_id) pair of the stored test predictions, and must not end before
    the last of them.
    """
    directory = run.artifacts / "test_predictions"
    if not directory.exists():
        return False
    keys = ["user_id", "ad_id"]
    test_predictions = read_blocks(run.spark, directory).select([*keys, "event_time"])

    def measure_overlap(block_pair: tuple[pa.Table, pa.Table]) -> tuple[int, bool]:
        rows, events = block_pair
        last_ts = get_event_times_us(rows).max(initial=0)
        return last_ts, look_up(events.select(keys), rows, keys)["ad_id"].null_count < len(rows)

    overlaps = (
        test_predictions.partition_by(["user_id"], log.events.block_count)
        .zip(log.events)
        .map(measure_overlap)
        .collect()
    )
    return max(last_ts for last_ts, _ in overlaps) <= log.metadata.end and any(
        has_overlap for _, has_overlap in overlaps
    )


def _add_published_model_inputs(run: Run, log: Log, rows: Tables, published: Model) -> Tables:
    spec = published.spec
    if differing_settings := spec.find_differing_settings(log.metadata.feature_settings):
        raise UserError(f"The two models have different {differing_settings[0]} settings.")
    if redefined := set(list_features(log, published.features)) - set(list_features(log)):
        raise UserError(f"The two models differ in {min(feature.name for feature in redefined)}.")
    if spec.feature_settings["vectors"] != log.metadata.vectors:
        log = apply_feature_basis(run, log, load_basis(run.artifacts / "model"))
        rows = with_basis_features(rows, log, PUBLISHED)
    shared_features = [
        feature
        for feature in spec.encoder.features
        if PUBLISHED + feature.name not in rows.empty.column_names
    ]
    require_features(shared_features, rows.empty)

    def add_inputs(block: pa.Table) -> pa.Table:
        inputs = {PUBLISHED + feature.name: block[feature.name] for feature in shared_features}
        times = get_event_times_us(block)
        return with_columns(
            block, inputs | {"is_unseen": times >= (spec.unseen_from or MAX_TIMESTAMP)}
        )

    return rows.map(add_inputs)
