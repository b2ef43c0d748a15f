"""A further feature and a further target pass through training, storage, evaluation and ranking."""

from dataclasses import replace

import pytest

from recsys_spark.artifacts.model_files import load_model, save_model
from recsys_spark.columns import DISPLAY, MINUTE
from recsys_spark.config import TrainSettings
from recsys_spark.definitions.features import define_history
from recsys_spark.definitions.objectives import DEFAULT_OBJECTIVES, Objective, Term
from recsys_spark.definitions.targets import DEFAULT_TARGETS, Target
from recsys_spark.evaluation.metrics import evaluate_predictions
from recsys_spark.evaluation.predictions import predict_samples
from recsys_spark.features.samples import build_samples
from recsys_spark.features.values import list_features
from recsys_spark.labels.split import find_split
from recsys_spark.ranking.distributed import rank_block
from recsys_spark.steps.ranking.context import create_ranking_context
from recsys_spark.steps.ranking.snapshot import compute_snapshot
from recsys_spark.training.lightgbm.trainer import train_model
from tests.support.logs import T0, make_event, make_random_rows, to_log

FEATURE = define_history("pair_recency", ("user_id", "ad_id"), "display", "seconds_since_last")
TARGET = Target("late_order", "label_order_7d", "p_late_order", binary=True, title="Late orders")
OBJECTIVE = Objective("late", (Term("ctr"), Term("late_order")), is_product=True)


def test_stored_model_is_evaluated_and_ranks_with_its_own_definitions(spark, tmp_path):
    rows, targets = make_random_rows(7), (*DEFAULT_TARGETS, TARGET)
    log = to_log(rows)
    features = list_features(log, [FEATURE])
    samples = build_samples(log, find_split(log, rows.config.split), features, targets)
    samples, settings = samples.persist_to_disk(), TrainSettings(trees=30, early_stopping_rounds=0)
    trained = train_model(samples, features, log.metadata.feature_settings, settings, targets)
    trained.spec.objectives = (*DEFAULT_OBJECTIVES, OBJECTIVE)
    save_model(trained, tmp_path)
    model = load_model(tmp_path)
    assert model.spec == trained.spec
    assert any(f"\n{FEATURE.name}=" in text for text in model.trees.values()), "has a split"

    context = create_ranking_context(
        rows.config, model, log.metadata.model_dump(), None, "late", ""
    )
    predictions = predict_samples(samples, model, context.objectives, "session").persist_to_disk()
    metrics = evaluate_predictions(predictions, context.objectives, "session")
    assert "logloss" in metrics["val"]["late_order"]
    assert "late" in metrics["val"]["ranking"]

    display_values = {"position": 0.0, "context_screen": "x"}
    ads, users = compute_snapshot(log, replace(context, context_features=display_values), 10)
    lists = rank_block(users.to_table(), context.create_ranker(ads), "late", 3).to_pandas()
    lists = lists[lists.user_id == "u1"].sort_values("ad_id")
    # The same displays, appended to the log, have the same predictions.
    minute = (context.ts - T0) / MINUTE
    displays = [make_event(minute, DISPLAY, ad, "u1", **display_values) for ad in "abc"]
    log = to_log(replace(rows, events=rows.events + displays))
    samples = build_samples(log, find_split(log, rows.config.split), features).to_table()
    samples = samples.filter(samples["position"].to_numpy() == 0).sort_by("ad_id")
    user = users.to_table().to_pandas().set_index("user_id").loc["u1"]
    for name in ("session_event_index", "session_elapsed_sec"):
        samples = samples.drop_columns(name).append_column(name, [[user[name]] * 3])
    expected = model.predict_columns(samples)
    assert lists.p_late_order.tolist() == pytest.approx(expected["p_late_order"])
    assert lists.score.tolist() == pytest.approx(expected["p_ctr"] * expected["p_late_order"])
