import numpy as np
import pandas as pd
import pytest

from recsys_spark.config import ScoreSettings
from recsys_spark.definitions.targets import LABEL_NAMES
from recsys_spark.evaluation.predictions import predict_samples
from recsys_spark.ranking.objectives import Objectives
from tests.support.logs import to_blocks
from tests.support.models import make_model, make_random_booster


def test_group_score_depends_only_on_the_ad_within_a_group(spark):
    booster = make_random_booster(np.random.default_rng(0), trees=60)
    model = make_model({"ctr": booster.model_to_string()})
    names = ["event_time", "request_id", "ad_id", "user_number", "ad_number", "pair_count"]
    rows = [
        (1, "r1", "a", 1.5, 1.0, 0.0),
        (2, "r1", "b", -1.5, -1.0, 0.0),
        (3, "r1", "a", -1.0, 2.0, 3.0),
        (4, "r2", "b", 1.5, -1.0, 0.0),
    ]
    table = pd.DataFrame(rows, columns=names).assign(
        user_id="u",
        split="test",
        user_kind="k1",
        ad_kind="k2",
        pair_rate=2.0,
        **dict.fromkeys(LABEL_NAMES, 0),
    )
    objectives = Objectives(model.spec, ScoreSettings())
    actual = predict_samples(to_blocks(table), model, objectives, "request").to_table().to_pandas()
    actual = actual.sort_values("event_time")

    p_ctr = actual.p_ctr.tolist()
    assert len(set(p_ctr)) == 4
    assert actual.group_score_ctr.tolist() == pytest.approx(
        [p_ctr[0], p_ctr[3], p_ctr[0], p_ctr[3]]
    )
    assert actual.group_id.nunique() == 2
    assert actual.p_order.isna().all()
    assert actual.score_order.isna().all()
