import numpy as np
import pytest
from scipy.special import expit, logit

from recsys_spark.models.spec import Calibration, Norm
from recsys_spark.training.calibration import correct_drift, fit_mean_factor, fit_platt

MARGINS = np.linspace(-4, 1, 50)
ROW_COUNTS = np.full(50, 1e5)


def test_platt_recovers_true_slope_and_intercept():
    actual = fit_platt(MARGINS, ROW_COUNTS, ROW_COUNTS * expit(0.6 * MARGINS - 2), correction=0)
    assert (actual.slope, actual.intercept) == pytest.approx((0.6, -2), abs=1e-3)


@pytest.mark.parametrize("rate", [expit(-MARGINS), np.zeros(50), np.ones(50)])
def test_platt_is_strictly_increasing_when_labels_are_inverted_or_constant(rate):
    assert (
        np.diff(fit_platt(MARGINS, ROW_COUNTS, ROW_COUNTS * rate, correction=0)(MARGINS)) > 0
    ).all()


def test_platt_applies_only_sampling_correction_when_validation_is_empty():
    actual = fit_platt(MARGINS, 0 * ROW_COUNTS, 0 * ROW_COUNTS, correction=np.log(0.1))
    np.testing.assert_allclose(actual(MARGINS), expit(MARGINS + np.log(0.1)))


def test_dwell_factor_matches_mean_dwell():
    margins, row_counts = np.log1p([10.0, 40.0]), np.array([2.0, 1.0])
    assert fit_mean_factor(margins, row_counts, mean=60)(margins) == pytest.approx([30, 120])


def test_norm_is_unclipped_and_zero_when_range_is_empty():
    assert Norm(low=2, high=4)(np.array([1.0, 3.0, 6.0])).tolist() == [-0.5, 0.5, 2]
    assert Norm(low=2, high=2)(np.array([1.0, 6.0])).tolist() == [0, 0]


@pytest.mark.parametrize("is_binary", [True, False])
def test_level_follows_many_new_labels_but_not_a_few(is_binary):
    calibration = Calibration(binary=is_binary, slope=1, is_sum=not is_binary)
    margin = logit(0.1) if is_binary else np.log(0.1)

    def predict_after(repeat_count):
        labels = np.tile([1.0, 0, 0, 0, 0], repeat_count)
        return correct_drift(calibration, np.full(len(labels), margin), labels)(margin)

    assert predict_after(0) == pytest.approx(0.1)
    assert 0.1 < predict_after(2) < 0.102
    assert predict_after(100_000) == pytest.approx(0.2, rel=0.01)
