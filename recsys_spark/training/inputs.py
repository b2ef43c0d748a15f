"""Fits category vocabularies and default feature values on the training rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    count_by,
    decode_text_columns,
    get_existing_columns,
    select_most_frequent,
    sum_by,
    to_float_array,
    with_lowercase,
)
from recsys_spark.definitions.default_features import SESSION_FEATURES
from recsys_spark.definitions.features import Feature, Source
from recsys_spark.labels.sessions import get_session_key
from recsys_spark.models.spec import Encoder
from recsys_spark.spark.blocks import Tables
from recsys_spark.training.sampling import sample_rows

MAX_SUMMARY_ROWS = 1_000_000  # enough for a median and for the learnable categories


def fit_encoder_and_defaults(
    samples: Tables, splits: Sequence[str], features: Sequence[Feature], max_categories: int
) -> tuple[Encoder, dict[str, str | float | None]]:
    """Return the encoder, and the default feature values for a future display."""
    context = [feature.name for feature in features if feature.source == Source.CONTEXT]
    categorical = [feature.name for feature in features if feature.categorical]
    counted_names, session_key = sorted({*categorical, *context}), get_session_key(samples.empty)
    session_start_names = [*SESSION_FEATURES, *get_existing_columns(samples.empty, "position")]
    sampled = sample_rows(
        samples,
        splits,
        MAX_SUMMARY_ROWS,
        [*counted_names, *session_key, *session_start_names],
        session_key,
    )

    def summarise_block(rows: pa.Table) -> list[pa.Table]:
        session_starts = sum_by(
            rows.select([*session_key, *session_start_names]), session_key, session_start_names
        ).select(session_start_names)
        return [session_starts, *(_count_values(rows, name) for name in counted_names)]

    start_values, *counts = map(
        pa.concat_tables, zip(*sampled.map(summarise_block).collect(), strict=True)
    )
    most_frequent = {
        name: select_most_frequent(sum_by(value_counts, [name]), name, max_categories)[
            name
        ].to_pylist()
        for name, value_counts in zip(counted_names, counts, strict=True)
    }
    default_values = {name: _compute_median(start_values[name]) for name in SESSION_FEATURES}
    default_values |= {
        name: pc.min(start_values[name]).as_py()
        for name in get_existing_columns(start_values, "position")
    }
    default_values |= {name: next(iter(most_frequent[name]), None) for name in context}
    vocabularies = {name: most_frequent[name] for name in categorical}
    return Encoder(features=list(features), vocabularies=vocabularies), default_values


def _count_values(rows: pa.Table, name: str) -> pa.Table:
    return with_lowercase(decode_text_columns(count_by(rows, name).drop_null()), [name])


def _compute_median(values: pa.Array) -> Any:
    return float(np.quantile(to_float_array(values), 0.5, method="lower")) if len(values) else None
