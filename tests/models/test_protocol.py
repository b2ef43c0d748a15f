"""The contract that every implementation of the model protocol fulfils."""

import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from recsys_spark.artifacts.model_files import load_model, load_svm, save_model, save_svm
from recsys_spark.config import ScoreSettings
from recsys_spark.definitions.targets import DEFAULT_TARGETS
from recsys_spark.models.combined import CombinedModel
from recsys_spark.models.svm.kernels import RandomFeatures
from recsys_spark.models.svm.model import Hyperplane, SvmModel
from recsys_spark.models.svm.terms import build_term_matrix, propose_terms
from recsys_spark.ranking.objectives import Objectives
from recsys_spark.ranking.ranker import Ranker
from tests.support.models import (
    make_model,
    make_random_booster,
    make_random_grid,
    make_random_matrix,
    to_feature_values,
)

USER_COUNT, AD_COUNT = 6, 9


def build_lightgbm():
    rng = np.random.default_rng(0)
    return make_model(
        {target.name: make_random_booster(rng).model_to_string() for target in DEFAULT_TARGETS}
    )


def build_svm():
    rng, spec = np.random.default_rng(1), make_model({"ctr": ""}).spec
    matrix = make_random_matrix(rng, 500)
    sides = [feature.side for feature in spec.encoder.features]
    terms = [term for term in propose_terms(spec.encoder, matrix) if sides[term.column] != "pair"]
    features = RandomFeatures.sample_features(
        "rbf", None, 8, build_term_matrix(terms, matrix), seed=0
    )
    weights = rng.normal(0, 0.1, len(terms) + len(features.offsets)).tolist()
    plane = Hyperplane(terms=terms, features=features, weights=weights, intercept=0.2)
    return SvmModel(spec=spec, plane=plane, threshold=0.5)


def build_combined():
    return CombinedModel([build_lightgbm().without_targets(["ctr"]), build_svm()])


@pytest.fixture(scope="module", params=[build_lightgbm, build_svm, build_combined])
def model(request):
    return request.param()


@pytest.fixture(scope="module")
def grid():
    """The users and ads of a snapshot, and a sample row for each pair of them."""
    users, ads, matrix = make_random_grid(np.random.default_rng(2), USER_COUNT, AD_COUNT)
    rows = [
        to_feature_values(row[:2], "user")
        | to_feature_values(row[2:4], "ad")
        | to_feature_values(row[4:], "pair")
        for row in matrix.reshape(-1, 6)
    ]
    return users, ads, pa.Table.from_pylist(rows)


def assert_same_predictions(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-8)


def test_predicts_a_column_for_each_head(model, grid):
    predictions = model.predict_columns(grid[2])
    assert predictions.keys() == {
        target.prediction for target in DEFAULT_TARGETS if target.name in model.spec.heads
    }
    assert ((predictions["p_ctr"] > 0) & (predictions["p_ctr"] < 1)).all()
    assert predictions["p_ctr"].std() > 0


def test_scorer_margins_match_row_predictions_and_upper_bounds_hold(model, grid):
    users, ads, rows = grid
    scorer = pickle.loads(pickle.dumps(model.build_scorer(ads)))
    margins = scorer.score_users(users)
    pairs = np.indices((USER_COUNT, AD_COUNT)).reshape(2, -1)
    exact = {name: target.compute_exact(*pairs) for name, target in margins.items()}
    assert_same_predictions(model.spec.calibrate_margins(exact), model.predict_columns(rows))
    for name, target in margins.items():
        excess = target.compute_upper_bounds().ravel() - exact[name]
        assert 0 <= excess.min() <= excess.max() <= target.max_error


def test_empty_input_gives_empty_predictions(model, grid):
    assert {len(values) for values in model.predict_columns(grid[2][:0]).values()} == {0}


def test_unknown_user_gets_a_full_list(model, grid):
    users, ads, _ = grid
    unknown_user = pa.RecordBatch.from_pylist([{"user_id": "new"}], users.schema)
    ranker = Ranker(model, Objectives(model.spec, ScoreSettings()), ads)
    scores = next(ranker.rank(unknown_user, "ctr", 4))["score"].to_numpy()
    assert len(scores) == 4
    assert np.isfinite(scores).all()


def test_unseen_category_is_treated_as_missing(model, grid):
    rows = grid[2].drop_columns("ad_kind")
    unseen, missing = (
        model.predict_columns(
            rows.append_column("ad_kind", pa.array([value] * len(rows), "string"))
        )
        for value in ("never seen", None)
    )
    assert_same_predictions(unseen, missing)


@pytest.mark.parametrize(
    ("build", "save", "load"),
    [(build_lightgbm, save_model, load_model), (build_svm, save_svm, load_svm)],
)
def test_predictions_are_unchanged_after_save_and_load(grid, tmp_path, build, save, load):
    save(model := build(), tmp_path)
    assert_same_predictions(load(tmp_path).predict_columns(grid[2]), model.predict_columns(grid[2]))


def test_inference_imports_no_spark():
    script = """
import sys
import recsys_spark.artifacts.model_files, recsys_spark.models.combined, recsys_spark.ranking.ranker
sys.exit("pyspark" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
