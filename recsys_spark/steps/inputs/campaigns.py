"""Reads the live ads with their bids, and computes each ad's spend allowance for this run."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_spark.arrays.tables import (
    get_columns,
    get_existing_columns,
    is_repeat,
    to_float_array,
    with_columns,
)
from recsys_spark.arrays.versions import select_versions
from recsys_spark.columns import HOUR, MAX_TIMESTAMP, MAX_VALID_TS, MONEY_COLUMNS
from recsys_spark.decisions.allocation.delivery import count_clicks_in_flight
from recsys_spark.decisions.allocation.pacing import compute_allowances, estimate_spend
from recsys_spark.errors import UserError
from recsys_spark.features.snapshot import select_live_ads
from recsys_spark.ingest.log import Log, collect_ads
from recsys_spark.ingest.parsing.values import parse_number, without_blanks
from recsys_spark.ingest.schema import CAMPAIGNS, require_mapping
from recsys_spark.steps.inputs.input_files import parse_blocks, read_raw_table
from recsys_spark.steps.run import Run

FLIGHT_COLUMNS = ("start_time", "end_time")


def read_campaigns(run: Run, path: str | None, log: Log | None, now_ts: int | None) -> pa.Table:
    if path:
        ads = _read_campaign_file(run, path, now_ts)
    elif log and log.ads:
        unmapped_headers = log.metadata.unmapped_money_headers
        require_mapping(
            {
                name: unmapped_headers[name]
                for name in unmapped_headers
                if run.config.tables.ads.columns.get(name, True)
            },
            "The ads table that `train` or `rank --data-dir` last read",
        )
        ads = with_columns(log.ads, {"category": log.ad_profiles["product_category"]})
        ads = select_versions(ads, "ad_id", now_ts or MAX_TIMESTAMP)
    else:
        raise UserError("allocate needs the ads with their bids and budgets. Pass --ads FILE.")
    source_name = path or "The ads table"
    columns = (
        {"category": pa.nulls(len(ads), pa.string())}
        | dict.fromkeys(FLIGHT_COLUMNS, pa.nulls(len(ads), pa.int64()))
        | get_columns(ads)
    )
    columns["end_time"] = pc.if_else(
        pc.greater(columns["end_time"], MAX_VALID_TS), None, columns["end_time"]
    )
    money_columns = {
        name: _parse_money_column(ads, name, run.config.tables.ads.decimal, source_name)
        for name in MONEY_COLUMNS
    }
    ads = pa.table(
        {name: columns[name] for name in ("ad_id", "category", *FLIGHT_COLUMNS)} | money_columns
    )
    if now_ts is None and any(ads[name].null_count < len(ads) for name in FLIGHT_COLUMNS):
        raise UserError(
            f"{source_name} has start_time or end_time values, so pacing needs the current time. "
            "Pass --timestamp."
        )
    ads = select_live_ads(ads, now_ts := now_ts or 0)
    _require_bids(run, ads, source_name)

    lacks_spent = pc.field("budget").is_valid() & pc.field("spent").is_null()
    clicks, click_coverage = np.full(len(ads), np.nan), (0, 0)
    if log and ads.filter(lacks_spent):
        clicks, click_coverage = (
            count_clicks_in_flight(log, ads, now_ts),
            log.metadata.click_coverage,
        )
    has_no_start = pc.field("start_time").is_null() & pc.field("end_time").is_valid()
    if unknown_spend_ads := ads.filter(np.isnan(clicks)).filter(lacks_spent & has_no_start):
        raise UserError(
            f"{source_name}: ad '{unknown_spend_ads['ad_id'][0]}' has an end_time, but its spend "
            "so far cannot be estimated. Set its spent or start_time column."
        )
    ads = with_columns(ads, {"spent": estimate_spend(ads, now_ts, clicks, click_coverage)})
    period_us = round(run.config.allocate.period_hours * HOUR)
    return with_columns(
        ads.drop_columns(list(FLIGHT_COLUMNS)),
        {"allowance": compute_allowances(ads, now_ts, period_us)},
    )


def _read_campaign_file(run: Run, path: str, now_ts: int | None) -> pa.Table:
    """Read the campaigns at `path` with the column mapping of `tables.ads`."""
    ads_settings, field_names = run.config.tables.ads, {field.name for field in CAMPAIGNS.fields}
    columns = {name: header for name, header in ads_settings.columns.items() if name in field_names}
    settings = ads_settings.model_copy(
        update={"columns": columns, "categorical": [], "numeric": []}
    )
    source, raw = read_raw_table(run, path, CAMPAIGNS, settings=settings)
    ads = collect_ads(parse_blocks(run, source, raw, CAMPAIGNS, settings, count=1))
    if "valid_from" in ads.column_names:
        start_times = ads["valid_from"].fill_null(-MAX_TIMESTAMP)
        ads = with_columns(ads.drop_columns("valid_from"), {"ts": start_times})
    if duplicates := ads.filter(is_repeat(ads, get_existing_columns(ads, "ad_id", "ts"))):
        raise UserError(f"{path} has ad '{duplicates['ad_id'][0]}' on several rows. Keep one.")
    return select_versions(ads, "ad_id", now_ts or MAX_TIMESTAMP)


def _parse_money_column(
    ads: pa.Table, name: str, decimal: str | None, source_name: str
) -> pa.Array:
    if not get_existing_columns(ads, name):
        return pa.nulls(len(ads), pa.float64())
    values = ads[name].combine_chunks()
    # #N/A is a failed spreadsheet lookup. It must not become null, which means an unlimited budget.
    values = pc.if_else(
        pc.equal(values, "#N/A"), values, without_blanks(values, keep_null_markers=False)
    )
    amounts = parse_number(values, decimal)
    is_invalid = np.asarray(values.is_valid()) & ~(to_float_array(amounts) >= 0)
    for index in np.flatnonzero(is_invalid)[:1]:
        raise UserError(
            f"{source_name}: the {name} of ad '{ads['ad_id'][index]}' is '{values[index]}', which "
            "is not an unambiguous number of 0 or more. The value may be empty. For a value such "
            "as 1,500 set tables.ads.decimal."
        )
    return amounts


def _require_bids(run: Run, ads: pa.Table, source_name: str) -> None:
    settings = run.config.allocate
    if not ads:
        raise UserError(
            f"{source_name} has no live ad. Check --timestamp, start_time and end_time."
        )
    if ads_without_bid := ads.filter(
        pc.field("bid").is_null()
        & (pc.field("budget").is_valid() | pc.field("daily_budget").is_valid())
    ):
        raise UserError(
            f"{source_name}: ad '{ads_without_bid['ad_id'][0]}' has a budget but no bid."
        )
    if "revenue" in (settings.maximise, *settings.floors) and ads["bid"].null_count == len(ads):
        raise UserError(f"{source_name} has no bids, which the revenue KPI needs.")
    if settings.category_cap and ads["category"].null_count == len(ads):
        raise UserError(f"{source_name} has no category, which allocate.category_cap needs.")
