import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics as sk

from recsys_spark.config import ScoreSettings
from recsys_spark.definitions.objectives import OBJECTIVE_NAMES
from recsys_spark.evaluation.metric_values import flatten_metrics
from recsys_spark.evaluation.metrics import evaluate_predictions
from recsys_spark.ranking.objectives import Objectives
from tests.support.logs import to_blocks
from tests.support.models import make_model

OBJECTIVE_SET = Objectives(
    make_model(dict.fromkeys(["ctr", "order", "dwell"], "")).spec, ScoreSettings()
)


@pytest.fixture(scope="module")
def table():
    """Predictions with rounded scores, which produce ties.

    The `val` split has no clicks, and its order label is constant within each group.
    """
    rng, row_count = np.random.default_rng(0), 1500
    group = rng.integers(220, size=row_count) ** 2 // 220
    is_val = group % 3 == 0
    p_ctr = rng.uniform(0.01, 0.6, row_count).round(2)
    columns = {
        "split": np.where(is_val, "val", "test"),
        "user_id": (group // 2).astype(str),
        "group_id": group.astype(str),
        "p_ctr": p_ctr,
        "p_order": rng.uniform(1e-6, 0.9, row_count),
        "pred_dwell_sec": rng.exponential(30, row_count),
        "label_click": np.where(is_val, 0, rng.random(row_count) < p_ctr),
        "label_order_24h": np.where(is_val, group % 2, rng.random(row_count) < 0.2),
        "label_order_7d": np.where(is_val, 1, np.nan),
        "label_dwell_sec": rng.exponential(30, row_count),
        **{
            f"group_score_{name}": (p_ctr + rng.random(row_count)).round(1)
            for name in OBJECTIVE_NAMES
        },
    }
    table = pd.DataFrame(columns)
    for label in ("label_click", "label_order_24h", "label_dwell_sec"):
        table[label] = table[label].mask(rng.random(row_count) < 0.02)
    return table


@pytest.fixture(scope="module")
def metrics(spark, table):
    return evaluate_predictions(to_blocks(table, 3).persist_to_disk(), OBJECTIVE_SET, "session")


@pytest.mark.parametrize(
    ("target", "label", "column"),
    [("ctr", "label_click", "p_ctr"), ("order", "label_order_24h", "p_order")],
)
def test_binary_metrics_match_scikit_learn(table, metrics, target, label, column):
    rows = table[table.split == "test"].dropna(subset=label).assign(constant=0.3)
    users = [
        group_rows for _, group_rows in rows.groupby("user_id") if group_rows[label].nunique() == 2
    ]
    actual = metrics["test"][target]
    for actual_metrics, score in ((actual, column), (actual["baseline"], "constant")):
        expected = {
            "roc_auc": sk.roc_auc_score(rows[label], rows[score]),
            "pr_auc": sk.average_precision_score(rows[label], rows[score]),
            "logloss": sk.log_loss(rows[label], rows[score]),
            "positive_rate": rows[label].mean(),
            "predicted_over_observed": rows[score].mean() / rows[label].mean(),
            "user_gauc": np.average(
                [sk.roc_auc_score(group_rows[label], group_rows[score]) for group_rows in users],
                weights=[len(group_rows) for group_rows in users],
            ),
        }
        assert {name: actual_metrics[name] for name in expected} == pytest.approx(
            expected, abs=1e-12
        )


def test_dwell_metrics_match_scikit_learn(table, metrics):
    rows = table[table.split == "test"].dropna(subset="label_dwell_sec").assign(constant=0.3)
    actual = metrics["test"]["dwell"]
    for actual_metrics, score in ((actual, "pred_dwell_sec"), (actual["baseline"], "constant")):
        pair = (rows.label_dwell_sec, rows[score])
        assert actual_metrics["rmse"] == pytest.approx(sk.root_mean_squared_error(*pair))
        assert actual_metrics["mae"] == pytest.approx(sk.mean_absolute_error(*pair))


@pytest.mark.parametrize("objective", ["ctr", "multi", "random"])
def test_ranking_metrics_match_scikit_learn(table, metrics, objective):
    rows = table[table.split == "test"].assign(group_score_random=0.0)
    rows["utility"] = (
        0.4 * (rows.label_click + rows.label_order_24h) + 0.2 * (rows.label_dwell_sec - 0.1) / 8.9
    )
    groups = [group_rows for _, group_rows in rows.groupby("group_id") if len(group_rows) > 1]
    score, ranking = f"group_score_{objective}", metrics["test"]["ranking"]
    actual = ranking["ctr"]["random"] if objective == "random" else ranking[objective]
    assert ranking["ctr"]["groups"] == len(groups)

    def get_labelled_groups(label):
        return [group_rows for group_rows in groups if group_rows[label].notna().all()]

    for outcome, label in (("click", "label_click"), ("order", "label_order_24h")):
        for k in (5, 10):
            ndcg = [
                sk.ndcg_score([group_rows[label]], [group_rows[score]], k=k)
                for group_rows in get_labelled_groups(label)
                if group_rows[label].any()
            ]
            assert actual[f"ndcg@{k}_{outcome}"] == pytest.approx(np.mean(ndcg))
    for name, label in {
        "top1_click_rate": "label_click",
        "top1_order_rate_24h": "label_order_24h",
        "top1_avg_dwell_sec": "label_dwell_sec",
        "top1_multi_utility": "utility",
    }.items():
        top1_means = [
            group_rows[label][group_rows[score] == group_rows[score].max()].mean()
            for group_rows in get_labelled_groups(label)
        ]
        assert actual[name] == pytest.approx(np.mean(top1_means))


def test_undefined_metrics_are_null_with_a_reason(metrics):
    json.dumps(metrics, allow_nan=False)
    reasons = {name: reason for name, value, reason in flatten_metrics(metrics) if value is None}
    assert reasons["val.ctr.roc_auc"] == "every label in this split is 0"
    assert reasons["val.ranking.ctr.ndcg@5_click"] == "no group has a positive click"
    assert "label_order_7d" in reasons["test.order.positive_rate_7d"]


def test_metric_equals_random_when_outcome_is_constant_within_groups(metrics):
    actual = metrics["val"]["ranking"]["order"]
    assert actual["top1_order_rate_24h"] == actual["random"]["top1_order_rate_24h"] > 0
    assert any("order outcome never varies" in note for note in actual["notes"])
