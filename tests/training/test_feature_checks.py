"""Checks for configured features that leak outcomes, or that ranking cannot reproduce."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest

from recsys_spark.config import Config, load_config
from recsys_spark.errors import UserError
from recsys_spark.steps.feature_checks import check_configured_features
from tests.support.logs import to_samples
from tests.support.tables import LOG, START, make_displays, read_input, write_tables

pytestmark = pytest.mark.usefixtures("spark")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("log"), np.random.default_rng(0)
    displays = make_displays(8000, user_count=1000)
    displays["ad_id"] = np.char.add("a", (rng.zipf(1.3, 8000) % 100).astype(str))
    users = pd.DataFrame({"true_rate": rng.gamma(1, 1.5, 1000)})
    users.index = np.char.add("u", users.index.astype(str).to_numpy(str))
    buyers = users.index.repeat(rng.poisson(users.true_rate))
    days = pd.Series(rng.uniform(0, 10, len(buyers)), buyers)
    orders = {"order_id": range(len(days)), "user_id": buyers}
    orders["order_time"] = START + pd.to_timedelta(days.to_numpy(), "D")
    users["total_orders"] = days.groupby(level=0).size().reindex(users.index, fill_value=0)
    users["days_since_last_order"] = (12 - days.groupby(level=0).max()).round()
    users["earlier_orders"] = rng.poisson(users.true_rate / 2)
    earlier_buyers = users.index.repeat(users.earlier_orders)
    earlier_orders = {
        "order_id": range(10**6, 10**6 + len(earlier_buyers)),
        "user_id": earlier_buyers,
    }
    earlier_orders["order_time"] = START - pd.Timedelta(hours=1, seconds=1) * np.arange(
        1, len(earlier_buyers) + 1
    )
    users["lifetime_orders"] = users.earlier_orders + users.total_orders
    users["is_buyer"] = np.where(users.total_orders > 0, "yes", "no")
    users["tier"] = pd.qcut(users.true_rate, 4, labels=[*"abcd"])
    ads = displays.groupby("ad_id").click.agg(planned_displays="size", total_clicks="sum")
    write_tables(
        directory,
        user_app_behavior=displays,
        user_order=pd.concat(map(pd.DataFrame, (orders, earlier_orders))),
        users=users.reset_index(names="user_id"),
        ads=ads.reset_index(),
    )
    return directory


def check_features(directory, *settings):
    check_configured_features(read_input(directory, *settings).log, load_config(None, settings))


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("users.numeric", "total_orders"),
        ("users.numeric", "lifetime_orders"),
        ("users.numeric", "days_since_last_order"),
        ("users.categorical", "is_buyer"),
        ("ads.numeric", "total_clicks"),
    ],
)
def test_check_fails_when_attribute_is_computed_from_log(directory, setting, name):
    with pytest.raises(UserError, match=f"'{name}' of .* restates"):
        check_features(directory, f"tables.{setting}=[{name}]")


@pytest.mark.parametrize(("days", "is_leak"), [(0, True), (12, False)])
def test_version_leaks_only_if_it_is_dated_before_its_outcomes(directory, tmp_path, days, is_leak):
    users = pd.read_csv(directory / "users.csv")
    users["valid_from"] = START + pd.Timedelta(days=days) + pd.to_timedelta(users.index + 1, "s")
    write_tables(tmp_path, users=users)
    settings = (
        f"tables.users.path={tmp_path}/users.csv",
        "tables.users.numeric=[total_orders]",
    )
    with (
        pytest.raises(UserError, match="'total_orders' of users restates")
        if is_leak
        else nullcontext()
    ):
        check_features(directory, *settings)


def test_check_passes_when_attributes_are_known_in_advance(directory):
    settings = ("tables.users={numeric: [true_rate, earlier_orders], categorical: [tier]}",)
    check_features(directory, *settings, "tables.ads.numeric=[planned_displays]")


def test_check_fails_when_context_differs_within_request(tmp_path):
    requests = make_displays(100).assign(request_id=range(100), screen=np.arange(100) % 3)
    log = pd.concat(
        [
            requests.assign(position=position, ad_id=f"a{position}", slot_size=position * 10)
            for position in (1, 2)
        ]
    )
    write_tables(tmp_path, user_app_behavior=log.assign(affinity=np.arange(200) % 7))
    check_features(tmp_path, f"tables.{LOG}.numeric=[screen, slot_size]")
    check_features(tmp_path, f"tables.{LOG}.numeric=[affinity]", "rank.context.affinity=1")
    with pytest.raises(UserError, match=r"'affinity' of .* differs among the ads of one request"):
        check_features(tmp_path, f"tables.{LOG}.numeric=[affinity]")


def test_context_history_ignores_letter_case(tmp_path):
    log = make_displays(4, user_count=1).assign(screen=["Home", "home", "cart", "HOME"])
    write_tables(tmp_path, user_app_behavior=log)
    log = read_input(tmp_path, f"tables.{LOG}.categorical=[screen]").log
    rows = to_samples(log, Config()).to_table().sort_by("event_time")
    assert rows["user_context_screen_prior_displays"].to_pylist() == [0, 1, 0, 2]
