"""How the input tables are read."""

from typing import Literal

from recsys_spark.config.section import Section


class TableSettings(Section):
    path: str | None = None
    """The file, directory, pattern or URI of the table, relative to `--data-dir`. By default it is
    found by the table's name."""
    table: str | None = None
    """A table in Spark's catalog to read in place of files."""
    header: bool | None = None
    """Whether a text file or sheet has a header row. By default its first rows decide."""
    columns: dict[str, str | None] = {}
    """Maps each standard column name to yours, or to `null` for an optional column that the table
    lacks."""
    categorical: list[str] = []
    """Further columns to use as categorical features."""
    numeric: list[str] = []
    """Further columns to use as numeric features."""
    time_format: str | None = None
    """How times are written: `day_first`, `month_first`, `epoch_s`, `epoch_ms`, `epoch_us`,
    `excel_serial` or a Spark datetime pattern. By default it is detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator. By default it is detected."""
    null_values: list[str] = []
    """Further values that mean none, such as a placeholder user id."""


class InputSettings(Section):
    user_app_behavior: TableSettings = TableSettings()
    user_order: TableSettings = TableSettings()
    ads: TableSettings = TableSettings()
    product: TableSettings = TableSettings()
    users: TableSettings = TableSettings()
    pair_features: TableSettings = TableSettings()
    interactions: TableSettings = TableSettings()
    policy_log: TableSettings = TableSettings()


class EventSettings(Section):
    display: list[str] = ["display", "impression"]
    """The values of `event_type` that mean a display."""
    click: list[str] = ["click"]
    """The values of `event_type` that mean a click."""
    dwell_unit: Literal["s", "ms"] = "s"
    """The unit of the log's `dwell` column."""
