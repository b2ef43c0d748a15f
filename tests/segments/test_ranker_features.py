"""Tests of the segment and caption features in the ranker's samples."""

import shutil

import numpy as np
import pandas as pd
import pytest

from recsys_spark.stages.samples import publish_samples
from recsys_spark.stages.segments import segment_users
from recsys_spark.stages.simulate import simulate_logs
from tests.support.runs import make_run

SEGMENT_COLUMNS = [f"segment_{axis}" for axis in range(8)]
CAPTION_COLUMNS = [f"caption_{axis}" for axis in range(16)]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("log")
    simulate_logs(make_run(directory), 200, 40, 8000, days=10, format="parquet", seed=2)
    return directory


def build_samples(data_directory, output_directory):
    publish_samples(make_run(output_directory), str(data_directory))
    return (
        pd.read_parquet(output_directory / "samples")
        .set_index(["request_id", "position"])
        .sort_index()
    )


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.fixture(scope="module")
def samples(spark, data_directory, output_directory):
    return build_samples(data_directory, output_directory)


def test_segment_features_equal_centre_nearest_to_user_vector_of_previous_days(
    data_directory, output_directory, samples
):
    log = pd.read_parquet(data_directory / "user_app_behavior.parquet")
    start = log.event_time[log.event_type == "display"].min()
    log["day"] = (log.event_time - start).dt.days
    content_embeddings = (
        pd.read_parquet(output_directory / "history/ads").set_index("ad_id").filter(like="taste_")
    )
    centres = pd.read_parquet(output_directory / "history/centres")[SEGMENT_COLUMNS].to_numpy()
    samples = samples.assign(day=(samples.event_time.dt.tz_localize(None) - start).dt.days)

    assert samples.query("day < 3")[SEGMENT_COLUMNS].isna().all(axis=None), (
        "the centres were fitted on these days"
    )
    assert samples.segment_2.nunique() > 3
    assert samples[CAPTION_COLUMNS].notna().all(axis=None)
    for row in samples.query("day >= 3").sample(150, random_state=0).itertuples():
        history = log[(log.user_id == row.user_id) & (log.day < row.day) & log.ad_id.notna()]
        actual = np.array([getattr(row, name) for name in SEGMENT_COLUMNS])
        if history.empty:
            assert np.isnan(actual).all()
            continue
        clicked = history.ad_id[history.event_type == "click"]
        rates = np.array([len(history) - len(clicked), len(clicked)]) / (history.day.max() + 1)
        vector = np.r_[
            np.log1p(rates) / 4, content_embeddings.loc[clicked].sum() / (len(clicked) + 1)
        ]
        assert (actual == centres[((centres - vector) ** 2).sum(axis=1).argmin()]).all()


def test_earlier_features_are_unchanged_when_later_clicks_and_ads_change(
    data_directory, samples, tmp_path
):
    cutoff = pd.Timestamp("2025-03-08 12:00")
    shutil.copytree(data_directory, tmp_path / "data")
    log = pd.read_parquet(data_directory / "user_app_behavior.parquet")
    log.loc[(log.event_time >= cutoff) & (log.position == 2), "event_type"] = "click"
    log[log.event_time < "2025-03-11"].to_parquet(tmp_path / "data/user_app_behavior.parquet")
    ads = pd.read_parquet(data_directory / "ads.parquet")
    assert (ads.start_time > cutoff).any()
    ads.loc[ads.start_time > cutoff, ["caption", "design_style"]] = "something else"
    ads.to_parquet(tmp_path / "data/ads.parquet")

    expected = samples[samples.event_time.dt.tz_localize(None) < cutoff][
        SEGMENT_COLUMNS + CAPTION_COLUMNS
    ]
    np.save(tmp_path / "mine.npy", np.eye(3))
    segment_users(make_run(tmp_path / "out"), str(tmp_path / "mine.npy"), "", k=2, assign=False)
    actual = build_samples(tmp_path / "data", tmp_path / "out")
    assert len(pd.read_parquet(tmp_path / "out/segments/users")) == 3, (
        "segments from --users are kept"
    )
    pd.testing.assert_frame_equal(
        actual.loc[expected.index, SEGMENT_COLUMNS + CAPTION_COLUMNS], expected, check_exact=True
    )


def test_segments_from_log_include_every_user(spark, data_directory, tmp_path):
    segment_users(make_run(tmp_path), None, str(data_directory), k=6, assign=False)
    users = pd.read_parquet(tmp_path / "segments/users")
    assert set(users.user_id) == set(
        pd.read_parquet(data_directory / "user_app_behavior.parquet").user_id
    )
    assert np.stack(pd.read_parquet(tmp_path / "segments/centroids").vector).shape == (6, 8)
