"""Detects an attribute computed from the log's outcomes, such as a user's `total_orders`.

An attribute that was known in advance can predict an entity's outcome rate, but not the sampling
noise in its outcomes. The split-half reliability of the outcomes measures that noise, and bounds
the correlation that such an attribute can reach. An attribute that significantly exceeds the bound
was computed from the outcomes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.groups import find_run_starts
from recsys_spark.arrays.hashing import hash_column, hash_to_uniform
from recsys_spark.arrays.tables import (
    decode_text_columns,
    factorize_column,
    get_existing_columns,
    is_repeat,
    look_up,
    sum_by,
    with_columns,
)
from recsys_spark.arrays.versions import has_versions
from recsys_spark.columns import MAX_TIMESTAMP
from recsys_spark.errors import UserError
from recsys_spark.features.facts import get_ad_events
from recsys_spark.ingest.log import Log, LogBlock
from recsys_spark.spark.aggregation import sum_by_key

MAX_ENTITIES, MIN_ENTITIES = 50_000, 20  # the sample is collected on the driver
MAX_CATEGORIES = 50
MIN_BOUND = 0.5  # applies when outcomes are too sparse to estimate the bound
MIN_MARGIN, STANDARD_ERRORS = 0.15, 4  # on Fisher's z scale
HALVES = ("a", "b")
EVENT_KINDS = ("display", "click", "order", "event")
LAST_TIME_COLUMNS = [f"negated_last_{kind}_{half}" for kind in EVENT_KINDS for half in HALVES]


@dataclass(frozen=True)
class Entity:
    key: str
    attribute_prefix: str
    table_name: str


USER = Entity("user_id", "user_attr_", "users")
AD = Entity("ad_id", "ad_attr_", "ads")
PRODUCT = Entity("product_id", "product_attr_", "product")


def check_attribute_leakage(log: Log) -> None:
    for entity in (USER, AD, PRODUCT):
        if (rows := _sample_entities(log, entity)) is None:
            continue
        for name, statistic, correlation, bound in find_leaking_attributes(
            rows, entity.attribute_prefix
        ):
            raise UserError(
                f"The column '{name}' of {entity.table_name} restates the {statistic} in this log "
                f"(rank correlation {correlation:.2f}, where an attribute known beforehand reaches "
                f"{bound:.2f}), so it was probably computed afterwards.\nRemove it from the "
                "features, or if it was known before the log began, set max_single_feature_fit=1."
            )


def find_leaking_attributes(
    rows: pd.DataFrame, prefix: str
) -> Iterator[tuple[str, str, float, float]]:
    """Yield (attribute name, statistic name, correlation, bound) for each leaking attribute."""
    for statistic, (full_values, first_half, second_half) in _compute_statistics(rows).items():
        full_values = full_values.dropna()
        if len(full_values) < MIN_ENTITIES or full_values.nunique() < 2:
            continue
        reliability = max(_correlate_ranks(first_half, second_half), 0)
        # The Spearman-Brown formula gives the full-sample reliability from the split-half one.
        bound = max((2 * reliability / (1 + reliability)) ** 0.5, MIN_BOUND)
        margin = max(MIN_MARGIN, STANDARD_ERRORS / len(full_values) ** 0.5)
        limit = np.tanh(np.arctanh(min(bound, 1 - 1e-6)) + margin)
        for name in rows.filter(regex=f"^{prefix}"):
            if (
                correlation := _measure_association(rows.loc[full_values.index, name], full_values)
            ) > limit:
                yield name.removeprefix(prefix), statistic, correlation, bound


def _compute_statistics(rows: pd.DataFrame) -> dict[str, list[pd.Series]]:
    """Return each statistic of the whole log, and of its two halves."""

    def get_counts(kind: str) -> list[pd.Series]:
        first, second = (rows[f"{kind}_{half}"].fillna(0) for half in HALVES)
        return [first + second, first, second]

    def get_last_times(kind: str) -> list[pd.Series]:
        times = [
            -rows[f"negated_last_{kind}_{half}"].replace(MAX_TIMESTAMP, np.nan) for half in HALVES
        ]
        return [np.fmax(*times), *times]

    return {
        "number of orders": get_counts("order"),
        "number of clicks": get_counts("click"),
        "click rate": [
            clicks / displays.replace(0, np.nan)
            for clicks, displays in zip(get_counts("click"), get_counts("display"), strict=True)
        ],
        **{f"time of the last {kind}": get_last_times(kind) for kind in EVENT_KINDS[1:]},
    }


def _measure_association(values: pd.Series, statistic: pd.Series) -> float:
    if pd.api.types.is_numeric_dtype(values):  # a missing value can mean "never"
        candidates = (values.rank(na_option=option) for option in ("top", "bottom"))
        return max(abs(_correlate_ranks(ranks, statistic)) for ranks in candidates)
    values, ranks = values.fillna("").str.lower(), statistic.rank()
    if (level_count := values.nunique()) > min(MAX_CATEGORIES, len(values) / 10):
        return 0
    residuals = ranks - ranks.groupby(values).transform("mean")
    unexplained_fraction = (residuals**2).sum() / (len(values) - level_count) / ranks.var()
    return float(max(1 - unexplained_fraction, 0) ** 0.5)


def _correlate_ranks(left: pd.Series, right: pd.Series) -> float:
    pairs = pd.concat([left, right], axis=1).dropna()
    if len(pairs) < MIN_ENTITIES or pairs.nunique().min() < 2:
        return 0
    return float(pairs.corr("spearman").iloc[0, 1])


def _sample_entities(log: Log, entity: Entity) -> pd.DataFrame | None:
    """Return attributes and outcome totals of sampled entities, or None without attributes."""
    key, users = entity.key, log.users if entity is USER else None
    table = (users.empty if users else None) if entity is USER else log.ads
    names = [] if table is None else table.column_names
    if not (names := [name for name in names if name.startswith(entity.attribute_prefix)]):
        return None

    def sample_attributes(rows: pa.Table, limit: int = MAX_ENTITIES) -> pa.Table:
        """Return the first version with any attribute, and the `ts` from which outcomes count."""
        if not has_versions(rows):
            rows = with_columns(rows, {"ts": np.zeros(len(rows), np.int64)})
        else:
            rows = rows.filter(np.any([rows[name].is_valid() for name in names], axis=0)).sort_by(
                "ts"
            )
        rows = decode_text_columns(rows.select([key, "ts", *names])).filter(
            pc.field(key).is_valid()
        )
        rows = rows.filter(~is_repeat(rows, [key]))
        return rows.take(np.argsort(hash_column(rows[key]))[:limit])

    if users:
        attributes = users.map(
            partial(sample_attributes, limit=-(-MAX_ENTITIES // users.block_count))
        ).to_table()
    else:
        attributes = sample_attributes(table)
    totals = sum_by_key(
        log.map(partial(_count_outcomes, key=key, entities=attributes.select([key, "ts"]))),
        [key],
        LAST_TIME_COLUMNS,
    )
    rows = attributes.to_pandas()
    # A user or ad that is absent from the log had no exposure, so it is dropped.
    return rows.merge(
        totals.toArrow().to_pandas(), on=key, how="left" if entity is PRODUCT else "inner"
    )


def _count_outcomes(log: LogBlock, key: str, entities: pa.Table) -> pa.Table:
    events = get_ad_events(log)
    if log.has_column("order"):
        orders = log.displays.filter(log.displays["order"].to_numpy() == 1)
    elif log.orders is not None and key == "user_id":
        order_lines = log.orders
        orders = order_lines.filter(
            find_run_starts(factorize_column(order_lines[key])[1], order_lines["ts"].to_numpy())
        )
    else:
        orders = log.events[:0] if log.orders is None else log.orders
    tables = {
        "display": events.filter(pc.field("display_count") == 1),
        "click": events.filter(pc.field("is_click")),
        "order": orders,
        "event": log.events,
    }
    parts = [pa.table({key: pa.array([], pa.string())})]
    for kind, rows in tables.items():
        if not get_existing_columns(rows, key):
            rows = pa.table({key: pa.array([], pa.string()), "ts": pa.array([], pa.int64())})
        # An attribute may be computed from outcomes before the log, or before its version.
        start_times = look_up(entities, rows, [key])["ts"].fill_null(MAX_TIMESTAMP).to_numpy()
        rows = rows.filter(rows["ts"].to_numpy() >= np.maximum(start_times, log.metadata.start))
        is_first_half = (
            hash_to_uniform(rows, get_existing_columns(rows, "user_id", key, "ts")) < 0.5
        )
        columns = {key: decode_text_columns(rows.select([key]))[key]}
        for half, mask in zip(HALVES, (is_first_half, ~is_first_half), strict=True):
            columns[f"{kind}_{half}"] = mask.astype(np.int64)
            columns[f"negated_last_{kind}_{half}"] = np.where(
                mask, -rows["ts"].to_numpy(), MAX_TIMESTAMP
            )
        parts.append(sum_by(pa.table(columns), [key], LAST_TIME_COLUMNS))
    return pa.concat_tables(parts, promote_options="default")
