from pathlib import Path

import pytest

from recsys_spark.config import load_config
from recsys_spark.errors import UserError
from scripts.generate_settings_page import PAGE, render_page


def test_set_overrides_file_and_file_overrides_defaults(tmp_path):
    conf = tmp_path / "conf.yaml"
    conf.write_text("train: {trees: 10, leaves: 7}\nspark: {spark.executor.cores: 4}\n")
    overrides = [
        "train.trees=5",
        "events.click=[tap, open]",
        "rank.context.tab=007",
        "spark.a.b=1g",
    ]
    config = load_config(conf, overrides)
    assert (config.train.trees, config.train.leaves, config.train.seed) == (5, 7, 0)
    assert config.events.click == ["tap", "open"]
    assert config.rank.context == {"tab": "007"}
    assert config.spark == {"spark.executor.cores": "4", "spark.a.b": "1g"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.tres=5", "Unknown setting 'train.tres'. Did you mean 'trees'?"),
        ("tables.ad.path=x", "Did you mean 'ads'?"),
        ("train.trees=many", "Setting train.trees: Input should be a valid integer"),
        ("split.train=0.9", "must add up to 1"),
        ("timezone=Mars/Olympus", "IANA time zone"),
        ("trees", "--set takes key=value"),
    ],
)
def test_invalid_setting_error_includes_hint(override, message):
    with pytest.raises(UserError) as error:
        load_config(None, [override])
    assert message in str(error.value)


def test_shipped_conf_files_set_their_values():
    configs = {
        path.stem: load_config(path) for path in Path(__file__).parents[2].glob("conf/*.yaml")
    }
    assert configs["kuairand"].tables.user_app_behavior.columns["click"] == "is_click"
    assert configs["single_file"].tables.ads.path == "events.csv"
    assert configs["cluster"].spark["spark.executor.memoryOverhead"] == "4g"
    assert configs["local"].spark["spark.master"] == "local[*]"


def test_settings_page_is_up_to_date():
    assert PAGE.read_text() == render_page(), "run `make docs`"


def test_spark_options_may_be_nested_or_lack_their_prefix(tmp_path):
    (conf := tmp_path / "conf.yaml").write_text(
        "spark: {jars: [a.jar, b.jar], sql: {shuffle.partitions: 4}, spark.ui.enabled: true}"
    )
    assert load_config(conf, ["spark.sql.shuffle.partitions=8"]).spark == {
        "spark.jars": "a.jar,b.jar",
        "spark.sql.shuffle.partitions": "8",
        "spark.ui.enabled": True,
    }
