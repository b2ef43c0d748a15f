from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix, log_loss, precision_recall_curve, roc_auc_score

from recsys_spark.columns import CLICK, DISPLAY
from recsys_spark.config import SvmSettings
from recsys_spark.definitions.default_features import define_context_totals
from recsys_spark.features.samples import with_history_features
from recsys_spark.features.values import list_features
from recsys_spark.models.svm.kernels import RandomFeatures
from recsys_spark.models.svm.terms import Term
from recsys_spark.training.svm.screening import screen_terms
from tests.support.commands import read_json, run_cli_successfully
from tests.support.logs import Rows, make_event, to_log, to_samples

SMALL_SEARCH_SETTING = (
    "svm={class_weights: [3], regularisations: [0.01], degrees: [2], folds: 2, rounds: 15}"
)


def run_svm_on_single_file(directory, get_click_probability, *settings):
    """Run `svm` on a generated single-file log, and return its metrics and predictions.

    Most sessions have one display. The ad attributes are empty on click rows.
    """
    rng, row_count = np.random.default_rng(1), 12_000
    displays = pd.DataFrame(
        {
            "session_id": rng.integers(3 * row_count, size=row_count),
            "timestamp": 1_700_000_000 + 40 * np.arange(row_count),
            "event_type": "IMPRESSION",
            "story_id": rng.integers(12, size=row_count),
            "ad_id": rng.integers(8, size=row_count),
        }
    )
    displays = displays.assign(
        advertiser=displays.ad_id % 4, ad_size=np.where(displays.ad_id % 2, "L", "S")
    )
    clicks = displays[rng.random(row_count) < get_click_probability(displays)].drop(
        columns=["advertiser", "ad_size"]
    )
    clicks = clicks.assign(event_type="CLICK", timestamp=clicks.timestamp + 5)
    views = displays[:500][["session_id", "timestamp"]].assign(event_type="view")
    pd.concat([displays, clicks, views]).to_csv(directory / "events.csv", index=False)
    flags = (
        "--conf",
        Path(__file__).parents[2] / "conf/single_file.yaml",
        "--data-dir",
        directory,
        "--artifact-dir",
        directory,
    )
    for setting in (SMALL_SEARCH_SETTING, "features.segments_and_captions=false", *settings):
        flags += ("--set", setting)
    run_cli_successfully("svm", *flags)
    return read_json(directory / "svm/metrics.json"), pd.read_parquet(directory / "svm/predictions")


@pytest.mark.nightly
def test_auc_is_one_half_when_clicks_are_random(spark, tmp_path):
    metrics, _ = run_svm_on_single_file(tmp_path, lambda displays: 0.3, "svm.kernels=[linear]")
    assert metrics["test"]["roc_auc"] == pytest.approx(0.5, abs=0.045)  # three standard errors


@pytest.mark.nightly
def test_kernel_learns_interaction_and_rank_reproduces_predictions(spark, tmp_path):
    def get_click_probability(displays):
        by_story_and_size = np.array([[0.2, 0.7], [0.4, 0.1]])
        return by_story_and_size[displays.story_id // 6, displays.ad_id % 2]

    metrics, predicted = run_svm_on_single_file(
        tmp_path, get_click_probability, "svm.random_features=512"
    )
    assert metrics["chosen"]["kernel"] != "linear"
    val, test = (predicted[predicted.split == split].dropna() for split in ("val", "test"))
    actual = metrics["test"]
    assert 0.68 < actual["roc_auc"] == pytest.approx(roc_auc_score(test.label_click, test.p_ctr))
    assert actual["logloss"] == pytest.approx(log_loss(test.label_click, test.p_ctr))
    confusion = confusion_matrix(test.label_click, test.p_ctr >= metrics["threshold"])
    assert list(actual["confusion"].values()) == confusion.ravel()[::-1].tolist()
    precision, recall, _ = precision_recall_curve(val.label_click, val.p_ctr)
    assert metrics["val"]["f1"] == pytest.approx(
        max(2 * precision * recall / (precision + recall + 1e-12)), abs=0.01
    )

    samples = pd.read_parquet(tmp_path / "samples").query("learn_ctr and split == 'train'")
    screening_results = {row["feature"]: row for row in metrics["features"]}
    expected = samples.label_click.corr(samples.ad_attr_ad_size == "L")
    assert screening_results["ad_attr_ad_size: l"]["correlation"] == pytest.approx(expected)
    assert any(name.startswith("all_context_story_id_prior_clicks") for name in screening_results)

    display = pd.read_parquet(tmp_path / "samples").merge(test).iloc[-1]
    flags = ("--artifact-dir", tmp_path, "--timestamp", display.event_time, "--objective", "ctr")
    run_cli_successfully(
        "rank",
        *flags,
        "--set",
        f"rank={{click_model: svm, context: {{story_id: {display.context_story_id}}}}}",
    )
    lists = pd.read_parquet(tmp_path / "rankings/objective=ctr").set_index(["user_id", "ad_id"])
    assert lists.p_ctr[display.user_id, display.ad_id] == pytest.approx(display.p_ctr, abs=1e-8)


def test_context_counts_exclude_current_and_future_events(spark):
    day = 24 * 60
    events = [
        make_event(0, DISPLAY, "a", "u", context_story="s"),
        make_event(0, DISPLAY, "a", "v", context_story="s"),
        make_event(5, CLICK, "a", "u"),
        make_event(5, DISPLAY, "a", "w", context_story="s"),
        make_event(day, DISPLAY, "a", "w", context_story="t"),
        make_event(day + 1, DISPLAY, "b", "x", context_story="s"),
        make_event(day + 2, DISPLAY, "b", "x"),
    ]
    log = to_log(rows := Rows(events))
    samples = with_history_features(
        to_samples(log, rows.config), log, define_context_totals(list_features(log))
    ).to_dataframe()
    samples = samples.orderBy("event_time", "user_id")
    counts = samples.select(samples.colRegex("`all_context_story_prior_.*`")).collect()
    assert list(map(tuple, counts)) == [(0, 0), (0, 0), (2, 0), (0, 0), (3, 1), (0, 0)]


@pytest.mark.parametrize("kind", [("linear", None), ("polynomial", 3), ("rbf", None)])
def test_factor_product_equals_weighted_random_features(kind):
    rng = np.random.default_rng(0)
    users, ads = rng.normal(size=(4, 5)), rng.normal(size=(3, 5))
    features = RandomFeatures.sample_features(*kind, 7, users, seed=0)
    weights = rng.normal(size=len(features.offsets))
    left, right = features.compute_factors(users, ads, weights)
    expected = features.expand_terms((users[:, None] + ads).reshape(-1, 5))[:, 5:] @ weights
    np.testing.assert_allclose((left @ right.T).ravel(), expected, atol=1e-12)


def test_screening_reports_reason_for_each_dropped_term():
    terms = [Term(name=name, column=0, kind="range") for name in ("twin", "noise", "strong")]
    matrix = np.array(
        [[1, 0, -0.99, 0.2], [0, 1, 0, 0.01], [-0.99, 0, 1, -0.3], [0.2, 0.01, -0.3, 1]]
    )
    kept, screening_results = screen_terms(terms, matrix, 10_000, SvmSettings())
    assert [term.name for term in kept] == ["strong"]
    assert [row["dropped"] for row in screening_results] == [
        None,
        "redundant with strong",
        "near zero",
    ]
