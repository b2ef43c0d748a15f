"""The replacement of a model that is no better than a constant."""

import pytest

from recsys_spark.config import load_config
from recsys_spark.stages.train import finalize_models
from recsys_spark.steps.run import Context
from tests.support.models import make_model


def finalize_with_dwell_errors(validation_rmse, test_rmse):
    """The constant has an RMSE of 1 in both periods."""
    order = {"logloss": 0.1, "roc_auc": 0.7, "baseline": {"logloss": 0.2}}
    metrics = {
        split: {"order": order, "dwell": {"rmse": rmse, "baseline": {"rmse": 1}}}
        for split, rmse in (("val", validation_rmse), ("test", test_rmse))
    }
    model = make_model(dict.fromkeys(("ctr", "order", "dwell"), ""))
    model.spec.unseen_from = 5
    context = Context(load_config(None, []))
    return finalize_models(context, None, model, metrics | {"notes": []}, refit=False)


def has_constant_dwell(model):
    return model.spec.heads["dwell"].calibration.slope == 0


def test_test_metrics_change_only_the_published_model():
    published, evaluated = finalize_with_dwell_errors(0.9, 1.1)
    assert (has_constant_dwell(published), published.spec.unseen_from) == (True, None)
    assert (has_constant_dwell(evaluated), evaluated.spec.unseen_from) == (False, 5)


@pytest.mark.parametrize(("validation_rmse", "expected"), [(0.9, False), (1.1, True)])
def test_evaluated_model_is_published_when_validation_decides(validation_rmse, expected):
    published, evaluated = finalize_with_dwell_errors(validation_rmse, 0.9)
    assert (has_constant_dwell(published), published.spec.unseen_from) == (expected, 5)
    assert evaluated is None
