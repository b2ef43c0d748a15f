"""A bad declaration is refused from the settings alone."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recsys_spark.config import load_config
from recsys_spark.definitions.validation import validate_declarations
from recsys_spark.errors import UserError


def validate_override(override):
    validate_declarations(load_config(None, [override]))


def declare_feature(name="x", **changes):
    fields = {"keys": "[user_id]", "event": "click", "aggregate": "count"} | changes
    entries = ", ".join(f"{key}: {value}" for key, value in fields.items())
    return f"features.custom.{name}={{{entries}}}"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (declare_feature(keys="[user_id, product_categry]"), "Did you mean 'product_category'?"),
        (declare_feature(keys="[ad_id, product_id, user_id]"), "one column of the ad"),
        (declare_feature(windw="7d"), "Did you mean 'window'?"),
        (declare_feature(window="7"), "such as 30m, 6h or 7d"),
        (declare_feature(window="0d"), "from 1m"),
        (declare_feature(aggregate="mean"), "mean needs a column"),
        (declare_feature(aggregate="mean", column="main_color"), "not numeric"),
        (declare_feature(column="amount"), "count takes no column"),
        (declare_feature(aggregate="decayed_count"), "needs a half_life"),
        (declare_feature(half_life="1h"), "takes no half_life"),
        (declare_feature(aggregate="last", column="amount", keys="[ad_id]"), "needs user_id"),
        (declare_feature(aggregate="rate", event="display"), "per display"),
        (declare_feature(where="amount >"), "not valid SQL"),
        (declare_feature(where="ad_attr_size > 1"), "'ad_attr_size' is no column"),
        (declare_feature(event="Impression"), "write the event as display"),
        (declare_feature(where="lenght(page) > 1"), "lenght, which does not exist"),
        ("rules.eligibility=CAST(ad.until AS DATE) > now()", "not deterministic"),
        ('rules.eligibility=ad."Target Country" = 1', "as target_country"),
        (declare_feature("ad_prior_ctr"), "is in use"),
        (declare_feature("label_x"), "is in use"),
        (declare_feature("My feature"), "lowercase"),
        ("targets.order={event: order, window: 1h, match: user}", "built-in target"),
        ("targets.cart={event: cart, match: ad}", "targets.cart.window"),
        ("objectives.multi=p_ctr", "built-in objective"),
        ("objectives.x=bid", "needs one of the predictions"),
        ("objectives.x=p_ctr * p_cart", "no target predicts 'p_cart'"),
        ("objectives.x=p_ctr * user_prior_ctr", "of the ad"),
        ("objectives.x=p_ctr * norm(bid)", "norm takes a prediction"),
        ("objectives.x=p_ctr ** 2", "cannot use"),
        ("objectives.x=__import__('os').getcwd()", "cannot use"),
        ("objectives.x=" + "-" * 1900 + "p_ctr", "The objective"),
        ("rules.eligibility=status = 'active'", "Write ad.<column>"),
        ("rules.eligibility=ad.id IN (SELECT * FROM 'ids.csv')", "one expression"),
        ("rules.eligibility=true; DROP TABLE ads", "SQL"),
        ("rules.frequency_cap={displays: 3}", "rules.frequency_cap.window"),
        ("rules.diversity={colum: x, column: x, max_per_list: 1}", "Did you mean 'column'?"),
    ],
)
def test_bad_declaration_is_refused_with_its_cause(override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        validate_override(override)


TOKENS = ["p_ctr", "bid", "ad.x", "1", "1e999", "'", "(", ")", ",", "*", "/", "-", "--", ";"]
TOKENS += ["min", "norm", "log", "AND", "FROM t", "UNION SELECT", "\0", "é", "\n", "=", "?"]


@settings(max_examples=300)
@given(st.sampled_from(["objectives.x", "rules.eligibility"]), st.lists(st.sampled_from(TOKENS)))
def test_any_expression_is_accepted_or_raises_user_error(setting, tokens):
    try:
        validate_override(f"{setting}={' '.join(tokens)}")
    except UserError as error:
        assert re.match("Setting|The objective|The condition", str(error))
