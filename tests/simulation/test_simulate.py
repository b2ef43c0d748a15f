import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

from recsys_spark.columns import DAY
from recsys_spark.errors import UserError
from recsys_spark.simulation import traffic
from recsys_spark.simulation.world import make_world
from recsys_spark.stages.simulate import simulate_logs
from tests.support.runs import make_run


def simulate_events(output_directory, seed=0, displays=60_001, ads=30):
    simulate_logs(
        make_run(output_directory), 800, ads, displays, days=5, format="parquet", seed=seed
    )
    return pd.read_parquet(output_directory / "user_app_behavior.parquet")


def test_log_is_deterministic_given_seed(tmp_path):
    first, same_seed, other_seed = (
        simulate_events(tmp_path, seed, displays=500) for seed in (1, 1, 2)
    )
    assert first.equals(same_seed)
    assert not first.equals(other_seed)


def test_log_is_consistent_with_ground_truth(tmp_path):
    log = simulate_events(tmp_path)
    displays, clicks = (log[log.event_type == event_type] for event_type in ("display", "click"))
    truth = pd.read_parquet(tmp_path / "truth/displays.parquet")
    assert len(displays) == len(truth) == 60_001
    assert not displays.duplicated(["request_id", "ad_id"]).any()

    truth = truth.merge(clicks[["request_id", "ad_id", "event_time"]], how="left")
    for _, part in truth.groupby(pd.qcut(truth.p_click, 4), observed=True):
        standard_deviation = np.sqrt(part.p_click.sum())
        assert part.event_time.count() == pytest.approx(
            part.p_click.sum(), abs=4 * standard_deviation
        )

    flights = displays.merge(pd.read_parquet(tmp_path / "ads.parquet"))
    assert flights.event_time.between(flights.start_time, flights.end_time).all()
    assert displays.ad_id.value_counts().iloc[0] > 3 * displays.ad_id.value_counts().median()


def test_propensities_match_empirical_ad_frequencies_per_position(tmp_path):
    log = simulate_events(tmp_path)
    propensities = (
        log[(log.position == 2) & (log.event_time < "2025-03-04")].groupby("ad_id").propensity
    )
    assert propensities.first().sum() == pytest.approx(1)
    np.testing.assert_allclose(
        propensities.size() / propensities.size().sum(), propensities.first(), atol=0.02
    )


def test_chunk_size_is_bounded_and_request_ids_are_unique(monkeypatch):
    monkeypatch.setattr(traffic, "CHUNK_DISPLAYS", 1000)
    rng = np.random.default_rng(0)
    chunks = list(traffic.generate_traffic(make_world(50, 10, 2, rng), 9000, rng))
    assert max(len(chunk.truth) for chunk in chunks) <= 1000
    requests = [set(chunk.truth["request_id"].to_pylist()) for chunk in chunks]
    assert len(set().union(*requests)) == 9000 / 4


def test_simulation_supports_one_display_and_one_ad(tmp_path):
    assert (simulate_events(tmp_path, displays=1, ads=1).event_type == "display").sum() == 1


def test_xlsx_format_is_rejected_when_display_count_exceeds_limit(tmp_path):
    with pytest.raises(UserError, match="Use --format parquet"):
        simulate_logs(make_run(tmp_path), 10, 10, 10**7, days=5, format="xlsx", seed=0)


def test_trends_fade_and_repeat_buyers_reorder_one_product(tmp_path):
    rng = np.random.default_rng(0)
    world = make_world(10, 20, 30, rng)
    trending, ads = world.with_trends(1, rng), np.arange(4, 20)
    starts = trending.trend_starts[ads]
    for offset_days, expected_lift in ((-0.01, 0), (0, 2.5), (2, 2.5 / 4)):
        lifted, plain = (
            item.compute_click_probability(0, ads, 1, starts + int(offset_days * DAY))
            for item in (trending, world)
        )
        assert logit(lifted) - logit(plain) == pytest.approx([expected_lift] * 16, abs=1e-9)

    simulate_logs(make_run(tmp_path), 200, 100, 20_000, 10, "parquet", 0, 50)
    flights = pd.read_parquet(tmp_path / "ads.parquet").query("end_time.isna()")
    displays = pd.read_parquet(tmp_path / "user_app_behavior.parquet").merge(flights)
    assert len(displays) > 5000
    assert (
        ((displays.event_time - displays.start_time) / pd.Timedelta(days=1)).between(0, 2.3).all()
    )

    def measure_repeat_fraction(percent):
        simulate_logs(make_run(tmp_path), 200, 100, 20_000, 5, "parquet", 0, 0, percent)
        orders = pd.read_parquet(tmp_path / "user_order.parquet")
        return orders.duplicated(["user_id", "product_id"]).mean()

    assert measure_repeat_fraction(100) > 0.4 > 0.2 > measure_repeat_fraction(0)
