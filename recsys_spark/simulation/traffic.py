"""Generates sessions of slates, with their clicks and orders, in chunks of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from recsys_spark.arrays.types import Array
from recsys_spark.columns import DAY, HOUR, MINUTE, SECOND
from recsys_spark.simulation.world import START, World, generate_ids, to_timestamps

SLATE_SIZE = 4
CHUNK_DISPLAYS = 400_000
EVENT_TYPES = pa.array(["app_open", "display", "click", "page_view", "app_close"])
OPEN, DISPLAY, CLICK, PAGE_VIEW, CLOSE = range(5)
HOURLY_TRAFFIC = 1.3 + np.cos(2 * np.pi * (np.arange(24) - 19) / 24)
LATE_CLICK_RATE, ORGANIC_ORDER_RATE, REPEAT_ORDER_RATE = 0.02, 0.03, 0.3


@dataclass(frozen=True)
class Chunk:
    behavior: pa.Table
    orders: pa.Table
    truth: pa.Table


@dataclass(frozen=True)
class Slates:
    """One entry per display. Sessions and requests are numbered from 0 within the chunk."""

    session_user: Array
    session_start: Array
    session: Array
    request: Array
    ts: Array
    position: Array
    ad: Array
    propensity: Array


def generate_traffic(world: World, display_count: int, rng: np.random.Generator) -> Iterator[Chunk]:
    slate_size = min(SLATE_SIZE, len(world.ads.ids))
    chunks_per_day = -(-display_count // (world.days * CHUNK_DISPLAYS))
    if world.trend_starts is not None:  # the exposure is constant within a chunk
        chunks_per_day = max(chunks_per_day, 24)
    boundaries = (
        np.linspace(0, display_count // slate_size, world.days * chunks_per_day + 1).astype(int)
        * slate_size
    )
    boundaries[-1] = display_count
    for index, (start, stop) in enumerate(pairwise(boundaries)):
        if stop > start:
            day, chunk_in_day = divmod(index, chunks_per_day)
            traffic_range = (chunk_in_day / chunks_per_day, (chunk_in_day + 1) / chunks_per_day)
            yield _generate_outcomes(
                world,
                _generate_slates(world, day, traffic_range, stop - start, slate_size, rng),
                start,
                rng,
            )


def _generate_slates(
    world: World,
    day: int,
    traffic_range: tuple[float, float],
    display_count: int,
    slate_size: int,
    rng: np.random.Generator,
) -> Slates:
    request_count = -(-display_count // slate_size)
    is_session_start = np.r_[True, rng.random(request_count - 1) < 0.5]
    session = np.cumsum(is_session_start) - 1
    users = _sample_indices(world.users.activity, int(session[-1]) + 1, rng)
    traffic_cdf = np.r_[0, np.cumsum(HOURLY_TRAFFIC)] / HOURLY_TRAFFIC.sum()
    hours = np.interp(rng.uniform(*traffic_range, len(users)), traffic_cdf, np.arange(25))
    delays = _sample_delays_us(
        np.where(is_session_start, 3, 40) * world.users.dwell_scale[users[session]], rng
    )
    elapsed = np.cumsum(delays)
    elapsed -= (elapsed - delays)[is_session_start][session]
    durations = elapsed[np.r_[is_session_start[1:], True]]
    start = np.minimum(
        START + day * DAY + (hours * HOUR).astype(int), world.end - durations - SECOND
    )

    # The ads are split into disjoint partitions. Each slot of a slate samples from a different one,
    # with a random rotation per request. So a slate has no duplicate ad, and the propensity of an
    # ad in a slot is known exactly.
    request, slot = np.divmod(np.arange(display_count), slate_size)
    partition = (slot + rng.integers(slate_size, size=request_count)[request]) % slate_size
    first_hour = np.interp(traffic_range[0], traffic_cdf, np.arange(25))
    exposure = world.compute_exposure(START + day * DAY + int(first_hour * HOUR))
    live_ads = np.flatnonzero(exposure)
    live_ads = live_ads[np.argsort(-exposure[live_ads])]
    ad, propensity = np.empty(display_count, int), np.empty(display_count)
    for index in range(slate_size):
        weights, in_partition = exposure[live_ads[index::slate_size]], partition == index
        sampled = _sample_indices(weights, int(in_partition.sum()), rng)
        ad[in_partition], propensity[in_partition] = (
            live_ads[index::slate_size][sampled],
            weights[sampled] / weights.sum() / slate_size,
        )
    ts = (start[session] + elapsed)[request]
    return Slates(users, start, session[request], request, ts, slot + 1, ad, propensity)


def _generate_outcomes(
    world: World, slates: Slates, first_id: int, rng: np.random.Generator
) -> Chunk:
    """Generate events and orders. `first_id`, the count of earlier displays, keeps ids unique."""
    user = slates.session_user[slates.session]
    p_click = world.compute_click_probability(user, slates.ad, slates.position, slates.ts)
    p_order = world.compute_order_probability(user, slates.ad)
    clicked = np.flatnonzero(rng.random(len(user)) < p_click)
    is_late = rng.random(len(clicked)) < LATE_CLICK_RATE
    delay = np.minimum(_sample_delays_us(np.where(is_late, 600, 8), rng), 25 * MINUTE)
    click_ts = slates.ts[clicked] + delay
    mean_dwell_seconds = (
        60
        * np.exp(world.ads.log_dwell_effect[slates.ad[clicked]])
        * world.users.dwell_scale[user[clicked]]
    )
    view_ts = click_ts + np.minimum(_sample_delays_us(mean_dwell_seconds, rng), 25 * MINUTE)
    last_event_ts = slates.session_start.copy()
    np.maximum.at(
        last_event_ts, np.r_[slates.session, slates.session[clicked]], np.r_[slates.ts, view_ts]
    )
    close_ts = last_event_ts + _sample_delays_us(
        20 * world.users.dwell_scale[slates.session_user], rng
    )

    sessions, all_displays, no_display = (
        np.arange(len(last_event_ts)),
        np.arange(len(user)),
        np.full(len(last_event_ts), -1),
    )
    parts = [
        (OPEN, slates.session_start, sessions, no_display),
        (DISPLAY, slates.ts, slates.session, all_displays),
        (CLICK, click_ts, slates.session[clicked], clicked),
        (PAGE_VIEW, view_ts, slates.session[clicked], np.full(len(clicked), -1)),
        (CLOSE, close_ts, sessions, no_display),
    ]
    event_type = np.concatenate([np.full(len(part[1]), part[0]) for part in parts])
    ts, session, display = (np.concatenate([part[index] for part in parts]) for index in (1, 2, 3))
    order = np.argsort(ts, kind="stable")[: (ts < world.end).sum()]
    display_indices = pa.array(display[order], mask=display[order] < 0)
    display_only_indices = pa.array(display[order], mask=event_type[order] != DISPLAY)
    keys = {
        "request_id": generate_ids("r", first_id + slates.request),
        "position": pa.array(slates.position),
        "ad_id": world.ads.ids.take(slates.ad),
    }
    behavior = {
        "user_id": world.users.ids.take(slates.session_user[session[order]]),
        "event_time": to_timestamps(ts[order]),
        "event_type": EVENT_TYPES.take(event_type[order]),
        "ad_id": keys["ad_id"].take(display_indices),
        "session_id": generate_ids("s", first_id + sessions).take(session[order]),
        "request_id": keys["request_id"].take(display_indices),
        "position": keys["position"].take(display_only_indices),
        "propensity": pa.array(slates.propensity).take(display_only_indices),
    }
    is_converted = rng.random(len(clicked)) < p_order[clicked]
    has_organic_order = rng.random(len(last_event_ts)) < ORGANIC_ORDER_RATE * np.exp(
        world.users.buying[slates.session_user]
    )
    # Each part has the user, the time and the product of orders.
    order_parts = [
        (
            user[converted := clicked[is_converted]],
            click_ts[is_converted],
            world.ads.product[slates.ad[converted]],
        ),
        (
            slates.session_user[has_organic_order],
            close_ts[has_organic_order],
            rng.integers(len(world.products), size=has_organic_order.sum()),
        ),
    ]
    if world.staples is not None:
        staples = world.staples[slates.session_user]
        is_repeat = (
            (staples >= 0) & ~has_organic_order & (rng.random(len(staples)) < REPEAT_ORDER_RATE)
        )
        order_parts.append(
            (slates.session_user[is_repeat], close_ts[is_repeat], staples[is_repeat])
        )
    order_users, order_times, products = map(np.concatenate, zip(*order_parts, strict=True))
    orders = _generate_orders(world, order_users, order_times, products, 2 * first_id, rng)
    truth = {
        "user_id": world.users.ids.take(user),
        **keys,
        "p_click": p_click,
        "p_order_after_click": p_order,
    }
    return Chunk(pa.table(behavior), orders, pa.table(truth))


def _generate_orders(
    world: World,
    user: Array,
    trigger_ts: Array,
    product: Array,
    first_id: int,
    rng: np.random.Generator,
) -> pa.Table:
    ts = trigger_ts + _sample_delays_us(np.full(len(user), 2 * 3600), rng)
    in_range = np.flatnonzero(ts < world.end)
    with_second_line = in_range[rng.random(len(in_range)) < 0.3]
    order = np.r_[in_range, with_second_line]
    second_product = (
        product[with_second_line] + rng.integers(1, len(world.products), len(with_second_line))
    ) % len(world.products)
    products = world.products.take(np.r_[product[in_range], second_product])
    quantity = rng.geometric(0.7, len(order))
    lines = {
        "order_id": generate_ids("o", first_id + order),
        "user_id": world.users.ids.take(user[order]),
        "order_time": to_timestamps(ts[order]),
        "product_id": products["product_id"],
        "quantity": quantity,
        "amount": (products["price"].to_numpy() * quantity).round(2),
    }
    return pa.table(lines).sort_by("order_time")


def _sample_indices(weights: Array, count: int, rng: np.random.Generator) -> Array:
    return rng.choice(len(weights), count, p=weights / weights.sum())


def _sample_delays_us(mean: Array, rng: np.random.Generator) -> Array:
    """Return 1 second plus an exponential delay with `mean` seconds, in microseconds."""
    return ((1 + rng.exponential(mean)) * SECOND).astype(int)
