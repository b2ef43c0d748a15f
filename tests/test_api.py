import re
from pathlib import Path

import pandas as pd
import pytest
from chispa import assert_df_equality

from recsys_spark.api import Logs, Trained, UserError
from tests.support.commands import run_cli_successfully


@pytest.mark.nightly
def test_documented_api_example_matches_cli_output(spark, tmp_path, monkeypatch):
    markdown = (Path(__file__).parents[1] / "docs/python.md").read_text()
    monkeypatch.chdir(tmp_path)
    run_cli_successfully(
        "simulate", "--out", "logs", "--users", 300, "--ads", 20, "--displays", 15_000
    )
    spark.conf.set("spark.sql.legacy.timeParserPolicy", "LEGACY")
    expected_conf, namespace = spark.sql("SET").collect(), {}
    try:
        exec(
            re.search(r"```python\n(.*?)```", markdown, re.DOTALL)[1].replace(
                '"logs/', f'"{tmp_path}/logs/'
            ),
            namespace,
        )
        assert spark.sql("SET").collect() == expected_conf
        actual = (
            namespace["lists"]
            .toArrow()
            .to_pandas()
            .sort_values(["user_id", "rank"], ignore_index=True)
        )
    finally:
        spark.conf.set("spark.sql.legacy.timeParserPolicy", "CORRECTED")
    assert [path.name for path in tmp_path.iterdir()] == ["logs"]

    settings = ("--set", "train.trees=100", "--set", "mlflow.enabled=false")
    run_cli_successfully("--data-dir", "logs", "--objective", "ctr", "--top-k", 5, *settings)
    expected = pd.read_parquet("artifacts/rankings/objective=ctr")
    pd.testing.assert_frame_equal(
        actual, expected.sort_values(["user_id", "rank"], ignore_index=True)
    )

    logs, trained = namespace["logs"], namespace["trained"]
    trained.save("model")
    predictions = [
        logs.predict(model).select("p_ctr") for model in (trained, Trained.load("model"))
    ]
    assert_df_equality(*predictions, ignore_row_order=True)


def test_dataframes_are_validated_like_files(spark):
    rows = [("u", f"2025-03-10 10:0{minute}", "show", "a") for minute in range(9)]
    events = spark.createDataFrame(
        [*rows, ("u", "soon", "show", "a")], ["UID", "event_time", "event_type", "ad_id"]
    )
    settings = {"events": {"display": ["show"]}, "features": {"segments_and_captions": False}}
    settings["tables"] = {"user_app_behavior": {"columns": {"user_id": "UID"}}}
    with pytest.raises(UserError, match="1 of 10 rows are unusable"):
        Logs(events, settings=settings, quiet=True)
    with pytest.raises(UserError, match="Did you mean 'timezone'"):
        Logs(events, settings={"time_zone": "UTC"})
    logs = Logs(events, settings=settings | {"max_rejected_share": 0.2}, quiet=True)
    assert logs.rejected["user_app_behavior"].first().event_time == "soon"
    assert sorted(row.user_prior_displays for row in logs.samples.collect()) == list(range(9))
