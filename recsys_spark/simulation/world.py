"""The ground truth of a simulation: latent user and ad traits, and the resulting probabilities."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit

from recsys_spark.arrays.tables import with_columns
from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY, HOUR
from recsys_spark.simulation import caption_templates

START = 1_740_960_000_000_000  # Monday 2025-03-03, 00:00 UTC
CREATIVE_TYPES = {"banner": -0.15, "carousel": 0.0, "video": 0.2}
COLORS = {"red": 0.1, "blue": 0.0, "green": 0.0, "black": -0.1, "yellow": 0.05}
STYLES = ("minimal", "photo", "illustration", "bold")
BASE_LOGIT, FAVOURITE_TOPIC_LIFT, SLOT_PENALTY, EVENING_LIFT = -3.1, 1.2, 0.15, 0.15
LATE_START_FRACTION, EARLY_END_FRACTION = 0.25, 0.08
TREND_LIFT, TREND_HALF_LIFE, STAPLE_LIFT = 2.5, 24 * HOUR, 1.0
TREND_LIFETIME = 2 * DAY
PERMANENT_AD_COUNT = 4  # these are always live, so that every slate is full


@dataclass(frozen=True)
class Users:
    ids: pa.Array
    activity: Array
    click_bias: Array
    topic: Array
    style: Array
    buying: Array
    dwell_scale: Array


@dataclass(frozen=True)
class Ads:
    ids: pa.Array
    exposure: Array
    appeal: Array
    topic: Array
    style: Array
    conversion: Array
    log_dwell_effect: Array
    product: Array
    first_day: Array
    last_day: Array
    table: pa.Table

    def get_live_indices(self, day: int) -> Array:
        return np.flatnonzero((self.first_day <= day) & (day <= self.last_day))


@dataclass(frozen=True)
class World:
    days: int
    users: Users
    ads: Ads
    products: pa.Table
    trend_starts: Array | None = None  # per ad; after the end for an ad that never trends
    staples: Array | None = None  # per user, the product that they buy repeatedly, or -1

    @property
    def end(self) -> int:
        return START + self.days * DAY

    def compute_click_probability(self, user: Array, ad: Array, position: Any, ts: Any) -> Array:
        logit = BASE_LOGIT + self.users.click_bias[user] + self.ads.appeal[ad]
        logit += FAVOURITE_TOPIC_LIFT * (self.users.topic[user] == self.ads.topic[ad])
        logit += 0.3 * (self.users.style[user] == self.ads.style[ad])
        logit += EVENING_LIFT * np.cos(2 * np.pi * ((ts - 20 * HOUR) % DAY) / DAY)
        logit += self._compute_trend_lift(ad, ts)
        logit += self._compute_staple_lift(user, ad)
        return np.asarray(expit(logit - SLOT_PENALTY * (position - 1)))

    def compute_order_probability(self, user: Array, ad: Array) -> Array:
        """Return the probability that a click leads to an order of the advertised product."""
        logit = -1.8 + self.users.buying[user] + self.ads.conversion[ad]
        return np.asarray(expit(logit + self._compute_staple_lift(user, ad)))

    def compute_exposure(self, ts: int) -> Array:
        """Return the weight with which the app shows each ad, which is 0 if it does not."""
        ads, day = self.ads, (ts - START) // DAY
        is_shown = (ads.first_day <= day) & (day <= ads.last_day)
        if self.trend_starts is not None:
            ages = ts - self.trend_starts
            is_shown &= (self.trend_starts > self.end) | ((ages >= 0) & (ages < TREND_LIFETIME))
        return np.asarray(
            is_shown * ads.exposure * np.exp(self._compute_trend_lift(slice(None), ts))
        )

    def _compute_trend_lift(self, ad: Array | slice, ts: Any) -> Any:
        if self.trend_starts is None:
            return 0
        age = ts - self.trend_starts[ad]
        return (age >= 0) * TREND_LIFT * np.exp2(-np.maximum(age, 0) / TREND_HALF_LIFE)

    def _compute_staple_lift(self, user: Array, ad: Array) -> Any:
        if self.staples is None:
            return 0
        return STAPLE_LIFT * (self.staples[user] == self.ads.product[ad])

    def with_trends(self, ad_fraction: float, rng: np.random.Generator) -> World:
        """Let ads start at a random time with much more appeal and exposure, which then fade.

        The app stops showing them after `TREND_LIFETIME`, although they have no `end_time`.
        """
        starts = rng.integers(START, self.end, len(self.ads.ids))
        is_trending = rng.random(len(starts)) < ad_fraction
        is_trending[:PERMANENT_AD_COUNT], table = False, self.ads.table
        flights = {
            "start_time": pc.if_else(is_trending, to_timestamps(starts), table["start_time"]),
            "end_time": pc.if_else(is_trending, None, table["end_time"]),
        }
        ads = replace(
            self.ads,
            first_day=np.where(is_trending, (starts - START) // DAY, self.ads.first_day),
            last_day=np.where(is_trending, self.days, self.ads.last_day),
            table=with_columns(table, flights),
        )
        return replace(self, ads=ads, trend_starts=np.where(is_trending, starts, self.end + DAY))

    def with_staples(self, user_fraction: float, rng: np.random.Generator) -> World:
        """Let users prefer one advertised product, and buy it again and again."""
        products = rng.choice(self.ads.product, len(self.users.ids))
        has_staple = rng.random(len(products)) < user_fraction
        return replace(self, staples=np.where(has_staple, products, -1))


def make_world(user_count: int, ad_count: int, days: int, rng: np.random.Generator) -> World:
    topic_count = len(caption_templates.TOPICS)
    users = Users(
        ids=generate_ids("u", np.arange(user_count)),
        activity=rng.lognormal(0, 0.8, user_count),
        click_bias=rng.normal(0, 0.5, user_count),
        topic=rng.integers(topic_count, size=user_count),
        style=rng.integers(len(STYLES), size=user_count),
        buying=rng.normal(0, 0.6, user_count),
        dwell_scale=rng.lognormal(0, 0.5, user_count),
    )
    product_count = max(topic_count, ad_count // 2)
    product_topic, price = (
        np.arange(product_count) % topic_count,
        rng.lognormal(3.2, 0.8, product_count).round(2),
    )
    products = pa.table(
        {
            "product_id": generate_ids("p", np.arange(product_count)),
            "category": [caption_templates.TOPICS[topic].category for topic in product_topic],
            "price": price,
        }
    )
    return World(days, users, _make_ads(ad_count, days, products, product_topic, rng), products)


def _make_ads(
    ad_count: int, days: int, products: pa.Table, product_topic: Array, rng: np.random.Generator
) -> Ads:
    product = rng.integers(len(products), size=ad_count)
    creative, color, style, template = (
        rng.integers(len(choices), size=ad_count)
        for choices in (CREATIVE_TYPES, COLORS, STYLES, caption_templates.TEMPLATES)
    )
    flight_quantile = np.where(np.arange(ad_count) < PERMANENT_AD_COUNT, 0.5, rng.random(ad_count))
    first_day = np.where(
        flight_quantile < LATE_START_FRACTION, rng.integers(1, days + 1, ad_count), 0
    )
    last_day = np.where(
        flight_quantile > 1 - EARLY_END_FRACTION, rng.integers(days, size=ad_count), days + 30
    )
    appeal = (
        np.array(list(CREATIVE_TYPES.values()))[creative]
        + np.array(list(COLORS.values()))[color]
        + np.array([choice.lift for choice in caption_templates.TEMPLATES])[template]
        + rng.normal(0, 0.25, ad_count)
    )
    ids, topic = generate_ids("a", np.arange(ad_count)), product_topic[product]
    table = pa.table(
        {
            "ad_id": ids,
            "creative_type": np.array(list(CREATIVE_TYPES))[creative],
            "main_color": np.array(list(COLORS))[color],
            "design_style": np.array(STYLES)[style],
            "caption": [
                caption_templates.generate_caption(*choice, rng)
                for choice in zip(topic, template.tolist(), strict=True)
            ],
            "product_id": products["product_id"].take(product),
            "start_time": to_timestamps(START + first_day * DAY),
            # Sessions of an ad's last day can run past midnight.
            "end_time": to_timestamps(START + (last_day + 1) * DAY + 2 * HOUR),
            "bid": rng.lognormal(-0.7, 0.4, ad_count).round(2),
            "budget": rng.lognormal(5, 0.7, ad_count).round(),
        }
    )
    return Ads(
        ids=ids,
        exposure=1 / (1 + rng.permutation(ad_count)),
        appeal=appeal,
        topic=topic,
        style=style,
        conversion=rng.normal(0, 0.7, ad_count) - 0.5 * (np.log(products["price"])[product] - 3.2),
        log_dwell_effect=rng.normal(0, 0.5, ad_count) + 0.4 * creative,
        product=product,
        first_day=first_day,
        last_day=last_day,
        table=table,
    )


def generate_ids(prefix: str, indices: Array) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pa.array(indices + 1).cast(pa.string()), "")


def to_timestamps(timestamps_us: Array) -> pa.Array:
    return pa.array(timestamps_us // 1000, pa.timestamp("ms"))
