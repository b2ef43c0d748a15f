"""Input tables as pandas DataFrames, and the result of ingesting their files."""

import numpy as np
import pandas as pd

from recsys_spark.steps.inputs.log import ingest_log
from tests.support.runs import make_run

LOG = "user_app_behavior"
START = pd.Timestamp("2025-03-03")


def make_displays(count, user_count=50, days=10, seed=0):
    """Return a flag log whose times have microseconds, with a click rate of 0.2."""
    rng = np.random.default_rng(seed)
    offsets = np.sort(rng.integers(days * 86_400 * 10**6, size=count))
    return pd.DataFrame(
        {
            "user_id": np.char.add("u", rng.integers(user_count, size=count).astype(str)),
            "event_time": START + pd.to_timedelta(offsets, "us"),
            "ad_id": np.char.add("a", rng.integers(5, size=count).astype(str)),
            "click": (rng.random(count) < 0.2).astype(int),
        }
    )


def to_events(displays):
    """Return the displays and the clicks of a flag log as events."""
    rows = displays.drop(columns="click")
    return rows.assign(event_type="display"), rows[displays.click == 1].assign(event_type="click")


def write_tables(directory, **tables):
    for name, rows in tables.items():
        pd.DataFrame(rows).to_csv(directory / f"{name}.csv", index=False)


def read_input(directory, *settings):
    return ingest_log(make_run(directory / "out", *settings), str(directory))


def read_events(directory, *settings):
    return read_input(directory, *settings).log.events.to_table().to_pandas()


def to_micros(time, zone="UTC"):
    return pd.Timestamp(time, tz=zone).value // 1000
