"""Training tests, parametrized over both LightGBM backends."""

import platform
import re

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from recsys_spark.artifacts.model_files import load_model, save_model
from recsys_spark.columns import DAY
from recsys_spark.config import TrainSettings
from recsys_spark.definitions.features import Feature
from recsys_spark.definitions.targets import DEFAULT_TARGETS
from recsys_spark.errors import UserError
from recsys_spark.training.lightgbm import boosting
from recsys_spark.training.lightgbm.trainer import train_model
from tests.support.logs import to_blocks

FEATURES = [Feature("x", "user"), Feature("colour", "ad", categorical=True), Feature("empty", "ad")]


@pytest.fixture(params=["barrier", pytest.param("synapseml", marks=pytest.mark.extras)])
def backend(request, spark, monkeypatch):
    if request.param == "synapseml":
        if platform.machine() != "x86_64":
            pytest.skip("SynapseML has no build for this processor")
        adapter = request.getfixturevalue("on_spark35")(boosting.fit_with_synapseml)
        monkeypatch.setattr(boosting, "fit_with_synapseml", adapter)
    return request.param


@pytest.fixture(scope="module")
def table():
    rng, row_count = np.random.default_rng(0), 30_000
    x, colour = rng.normal(size=row_count), rng.integers(12, size=row_count)
    is_missing = rng.random(row_count) < 0.15
    signal = np.where(is_missing, 1.5, 0.5 * x) + (colour % 3 == 0)
    split = np.repeat(["train", "val", "test"], [18_000, 6000, 6000])
    return pd.DataFrame(
        {
            "user_id": np.arange(row_count).astype(str),
            "ad_id": "a",
            "event_time": np.arange(row_count),
            "session_event_index": 2,
            "session_elapsed_sec": 7.0,
            "split": split,
            "x": np.where(is_missing, np.nan, x),
            "colour": np.char.add("c", colour.astype(str)),
            "empty": np.nan,
            "truth": expit(signal - 3.3),
            "label_click": (rng.random(row_count) < expit(signal - 3.3)).astype(int),
            "label_order_24h": (rng.random(row_count) < expit(-signal)).astype(int),
            "label_dwell_sec": rng.lognormal(3 + 0.3 * signal, 1),
            **{target.learnable: split != "test" for target in DEFAULT_TARGETS},
        }
    )


def train_on_table(spark, table, partition_count=2, **settings):
    samples = to_blocks(table, partition_count).persist_to_disk()
    return train_model(samples, FEATURES, {}, TrainSettings(**settings))


def keep_click_target(table):
    return table.assign(learn_order=False, learn_dwell=False)


def predict_targets(model, rows):
    return model.predict(model.spec.encoder.encode(pa.Table.from_pandas(rows)))


def assert_clicks_learned(model, table):
    test = table[table.split == "test"]
    p_ctr = predict_targets(model, test)["ctr"]
    oracle_auc = roc_auc_score(test.label_click, test.truth)
    assert roc_auc_score(test.label_click, p_ctr) > oracle_auc - 0.02
    assert p_ctr.mean() == pytest.approx(test.truth.mean(), rel=0.1)


def test_trains_three_calibrated_models_that_round_trip_through_files(
    spark, table, backend, tmp_path
):
    model = train_on_table(spark, table, backend=backend)
    assert_clicks_learned(model, table)
    assert all(5 < head.trees < 300 for head in model.spec.heads.values()), "stopped early"
    assert "cat_threshold" in model.trees["ctr"]
    assert model.spec.default_values == {"session_event_index": 2, "session_elapsed_sec": 7}

    val = table[table.split == "val"]
    predicted = predict_targets(model, val)
    for target in DEFAULT_TARGETS:
        values, norm = predicted[target.name], model.spec.heads[target.name].norm
        assert values.mean() == pytest.approx(val[target.label].mean(), rel=0.005)
        assert (norm.low, norm.high) == pytest.approx(np.percentile(values, [1, 99]), rel=0.01)

    save_model(model, tmp_path)
    assert (predict_targets(load_model(tmp_path), val)["order"] == predicted["order"]).all()
    matrix = model.spec.encoder.encode(pa.Table.from_pandas(val))
    expected_margins = lightgbm.Booster(model_file=tmp_path / "ctr.txt").predict(
        matrix, raw_score=True
    )
    np.testing.assert_allclose(
        model.forests["ctr"].predict_margins(matrix), expected_margins, atol=1e-9
    )
    unseen, missing = (
        predict_targets(model, val.assign(colour=name))["ctr"] for name in ("new", None)
    )
    assert (unseen == missing).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"tasks": 2, "max_validation_rows": 3000},
        {"sample_above_rows": 6000, "balanced_class_weights": True},
    ],
)
def test_model_is_calibrated_when_distributed_or_reweighted(spark, table, backend, settings):
    model = train_on_table(spark, keep_click_target(table), backend=backend, **settings)
    assert_clicks_learned(model, table)
    assert model.spec.heads["ctr"].training_rows == settings.get("sample_above_rows", 18_000)


def test_calibration_follows_the_newest_day_with_closed_labels(spark, table):
    days = table.index // 3000  # validation has days 6 and 7
    is_lifted = (days == 7) & (np.random.default_rng(1).random(len(table)) < 0.1)
    table = keep_click_target(table).assign(
        event_time=days * 2 * DAY + table.index, label_click=table.label_click | is_lifted
    )
    newest, validation = table[days == 7], table[table.split == "val"]
    predicted = predict_targets(train_on_table(spark, table), newest)["ctr"].mean()
    assert validation.label_click.mean() < 0.8 * newest.label_click.mean()
    assert predicted == pytest.approx(newest.label_click.mean(), rel=0.08)


@pytest.mark.nightly
def test_lambdarank_learns_the_order_within_requests_on_any_partitioning(spark, table):
    requests = (table.index // 10).astype(str)
    table = keep_click_target(table).assign(
        user_id=requests, request_id=requests, ad_id=table.user_id
    )
    models = [
        train_on_table(spark, table, block_count, lambdarank=True, tasks=task_count)
        for block_count, task_count in ((1, 1), (3, 1), (3, 2))
    ]
    assert models[0].trees["lambdarank"] == models[1].trees["lambdarank"]
    test = table[table.split == "test"]
    for model in models[1:]:
        assert "objective=lambdarank" in model.trees["lambdarank"]
        auc = roc_auc_score(test.label_click, predict_targets(model, test)["lambdarank"])
        assert auc > roc_auc_score(test.label_click, test.truth) - 0.03
    single_rows = train_on_table(spark, table.drop(columns="request_id"), lambdarank=True, trees=2)
    assert "only 0 training requests" in single_rows.spec.unavailable["lambdarank"]


def test_model_is_independent_of_unlearnable_rows_and_partitioning(spark, table, backend):
    table = keep_click_target(table).assign(learn_ctr=table.learn_ctr & (table.index % 5 > 0))
    flipped = table.assign(label_click=table.label_click.where(table.learn_ctr, 1))
    first, second = (
        train_on_table(spark, table, 1, backend=backend),
        train_on_table(spark, flipped, 5, backend=backend),
    )
    assert first.trees == second.trees
    assert first.spec.heads == second.spec.heads


def test_untrainable_targets_are_skipped_with_a_reason(spark, table, backend):
    small_table = table[::400].assign(label_click=0, learn_dwell=False, x=1.0, colour="c")
    model = train_on_table(
        spark,
        small_table.assign(learn_order=small_table.split == "train"),
        backend=backend,
        trees=5,
    )
    assert list(model.spec.heads) == ["order"]
    assert "label_click is 0 on every training row" in model.spec.unavailable["ctr"]
    assert "shorter than label_dwell_sec's window" in model.spec.unavailable["dwell"]
    assert "no early stopping" in model.spec.notes[0]


def test_training_fails_when_no_target_is_trainable(spark, table):
    with pytest.raises(UserError, match="No model can be trained"):
        train_on_table(spark, keep_click_target(table[:100]).assign(label_click=1))


def test_categories_ignore_letter_case(spark, table):
    mixed_case = table.assign(
        colour=table.colour.mask(table.index % 2 == 0, table.colour.str.upper())
    )
    model = train_on_table(spark, keep_click_target(mixed_case), trees=5)
    assert len(model.spec.encoder.vocabularies["colour"]) == 12
    assert (predict_targets(model, mixed_case)["ctr"] == predict_targets(model, table)["ctr"]).all()


def test_seed_changes_the_random_thresholds(spark, table):
    first, second = (
        train_on_table(spark, keep_click_target(table), trees=3, feature_share=1, seed=seed).trees[
            "ctr"
        ]
        for seed in (0, 1)
    )
    assert "[extra_trees: 1]" in first
    assert re.findall("^threshold=.*", first, re.M) != re.findall("^threshold=.*", second, re.M)


@pytest.mark.parametrize(
    ("addresses", "expected"),
    [(["127.0.1.1", "127.0.1.1"], "127.0.0.1"), (["192.0.2.7", "127.0.1.1"], "192.0.2.7")],
)
def test_machine_list_has_the_address_of_an_interface(addresses, expected):
    assert boosting.choose_interface_address(addresses, 0) == expected


@pytest.mark.extras
@pytest.mark.skipif(platform.machine() != "x86_64", reason="SynapseML has no other build")
def test_synapseml_model_that_ends_prematurely_is_not_returned(spark, on_spark35):
    rows = spark.range(200).selectExpr(
        "float(id) x", "double(id) label", "1d weight", "false is_validation"
    )

    def fit_model(**parameters):
        return on_spark35(boosting.fit_with_synapseml)(
            rows,
            feature_names=["x"],
            categorical_indices=[],
            parameters={"objective": "regression", "metric": "l2"} | parameters,
            tree_count=30,
            early_stopping_rounds=0,
            task_count=1,
        )

    assert fit_model().count("\nTree=") == 30
    assert fit_model(min_gain_to_split=100_000) is None
