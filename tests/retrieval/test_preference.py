import json

import numpy as np
import pandas as pd
import pytest
from chispa import assert_approx_df_equality

from recsys_spark.cli.main import main
from recsys_spark.retrieval.preference.click_rates import compute_click_rates
from recsys_spark.retrieval.preference.item_bias import estimate_item_bias
from recsys_spark.retrieval.preference.pairs import Baseline, Pairs

pytestmark = pytest.mark.usefixtures("spark")

TOPICS, OFFERS = ["coffee beans", "gold rings", "بلیط هواپیما"], ["free delivery", "newsletter"]
SEGMENT_COUNT, BANNER_COUNT = 30, 60


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Write inputs in which offers affect all segments, and each segment prefers one topic.

    Banners 48 and above are not in the training set.
    """
    directory, rng = tmp_path_factory.mktemp("preference"), np.random.default_rng(0)
    user_segments = np.r_[np.arange(SEGMENT_COUNT), rng.integers(SEGMENT_COUNT, size=600)]
    np.save(directory / "segments.npy", 10 * user_segments)  # ids need not be 0, 1, 2
    np.save(
        directory / "users.npy",
        np.eye(3)[user_segments % 3] + rng.normal(0, 0.1, (len(user_segments), 3)),
    )
    lines = [f"{OFFERS[j % 2]} {TOPICS[j % 3]} {j}" for j in range(BANNER_COUNT)]
    (directory / "banners.txt").write_text("\n".join(lines), encoding="utf-8")
    i, j = np.indices((SEGMENT_COUNT, BANNER_COUNT)).reshape(2, -1)
    lift = 0.5 * (j % 2 == 0) + (i % 3 == j % 3) + rng.normal(0, 0.1, len(i))
    pairs = pd.DataFrame({"i": 10 * i, "j": j, "p": np.exp(lift) / np.bincount(user_segments)[i]})
    pairs[pairs.j < 48].to_csv(directory / "train.csv")
    expected = pairs[pairs.j >= 48].sample(400, replace=True, random_state=0)
    expected.to_csv(directory / "truth.csv", index=False)
    expected.assign(p=None).to_csv(directory / "test.csv")
    return directory


def run_preference_command(input_directory, output_directory, *extra_arguments, test="test.csv"):
    files = {
        "train": "train.csv",
        "test": test,
        "captions": "banners.txt",
        "segments": "segments.npy",
    }
    flags = [f"--{flag}={input_directory / name}" for flag, name in files.items()]
    flags += [
        f"--out={output_directory}/p.csv",
        f"--artifact-dir={output_directory}",
        "--set=preference.folds=2",
    ]
    return main(["preference", *flags, *extra_arguments])


def test_predictions_outperform_median_and_preserve_test_row_order(input_directory, tmp_path):
    assert (
        run_preference_command(
            input_directory,
            tmp_path,
            f"--users={input_directory}/users.npy",
            "--set=preference.neural=false",
        )
        == 0
    )
    actual, expected = pd.read_csv(tmp_path / "p.csv"), pd.read_csv(input_directory / "truth.csv")
    assert actual[["i", "j"]].equals(expected[["i", "j"]])
    assert (actual.groupby(["i", "j"]).p.nunique() == 1).all()
    median = expected.i.map(pd.read_csv(input_directory / "train.csv").groupby("i").p.median())
    assert (actual.p - expected.p).abs().mean() < 0.6 * (median - expected.p).abs().mean()

    models = json.loads((tmp_path / "preference.json").read_text())["models"]
    assert models["mix"]["mae"] <= min(errors["mae"] for errors in models.values()) + 1e-12
    assert models["mix"]["r2"] > models["median"]["r2"]


@pytest.mark.extras
def test_neural_model_learns_preferences_without_user_vectors(input_directory, tmp_path):
    assert run_preference_command(input_directory, tmp_path, "--set=preference.neural=true") == 0
    models = json.loads((tmp_path / "preference.json").read_text())["models"]
    assert models["neural"]["mae"] < 0.6 * models["median"]["mae"]


def test_error_names_unknown_banner(input_directory, tmp_path, capsys):
    (tmp_path / "test.csv").write_text("i,j\n0,1\n0,999\n")
    assert run_preference_command(input_directory, tmp_path, test=tmp_path / "test.csv") == 2
    assert "data row 2: --captions has no banner 999" in capsys.readouterr().err
    assert not (tmp_path / "p.csv").exists()


def test_predicted_bias_matches_observed_bias_for_training_banners():
    segment, banner = np.indices((200, 3)).reshape(2, -1)
    pairs = Pairs(segment, banner, np.array([1.0, 2.0, 4.0])[banner])
    observed, predicted = estimate_item_bias(pairs, Baseline(pairs, 200), np.ones((4, 2)))
    assert predicted == pytest.approx([*observed[:3], 0], abs=0.1)


def test_lift_conversion_round_trips_preferences_of_any_sign():
    pairs = Pairs(np.array([0, 0, 0, 1]), np.arange(4), np.array([-1.0, 0.0, 4.0, 2.0]))
    baseline = Baseline(pairs, segment_count=3)
    assert baseline.median.tolist() == [0, 2, 1], "a segment without rows gets the overall median"
    assert baseline.to_preference(pairs, baseline.to_lift(pairs)) == pytest.approx(pairs.p)


def test_uninformative_captions_are_regularised_to_mean():
    rng = np.random.default_rng(0)
    segment, banner = np.indices((20, 150)).reshape(2, -1)
    pairs = Pairs(segment, banner, np.exp(rng.normal(size=150))[banner])
    observed, predicted = estimate_item_bias(pairs, Baseline(pairs, 20), rng.normal(size=(200, 30)))
    assert predicted[150:].std() < 0.2 * observed[:150].std()


def test_click_rates_use_training_rows_only(spark):
    rows = [
        ("u", "a", 1, "train"),
        ("u", "a", 1, "train"),
        ("u", "b", 0, "train"),
        ("u", "b", 0, "train"),
    ]
    samples = spark.createDataFrame(
        [*rows, ("u", "b", 1, "val")], ["user_id", "ad_id", "label_click", "split"]
    )
    actual = compute_click_rates(
        samples.selectExpr("*", "true learn_ctr", "'s' segment"), smoothing=2
    ).orderBy("j")
    # The priors are 3/4 and 1/4, and each has the same weight as the pair's two displays.
    expected = spark.createDataFrame([("s", "a", 0.875), ("s", "b", 0.125)], actual.schema)
    assert_approx_df_equality(actual, expected, 1e-12)
