"""The labels and features as plain windows, in SQL that both Spark and DuckDB run.

It reads the views `log`, `orders` and `ads`, whose times are milliseconds.
"""

HOUR, DAY, WINDOW = 3_600_000, 86_400_000, 1_800_000


def _format_clicks(name: str) -> str:
    displays, clicks = (f"coalesce({name}_{total}, 0)" for total in ("displays", "clicks"))
    return f"""{displays} {name}_prior_displays, {clicks} {name}_prior_clicks,
        ({clicks} + 10 * prior) / ({displays} + 10) {name}_prior_ctr"""


def _format_prior_window(keys: str) -> str:
    return f"(PARTITION BY {keys} ORDER BY ts RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"


def _format_hours(hour_count: int) -> str:
    return f"(PARTITION BY ad_id ORDER BY hr RANGE BETWEEN {hour_count} PRECEDING AND 1 PRECEDING)"


SAMPLES = f"""
WITH sessions AS (
    SELECT *, rank() OVER (PARTITION BY user_id, session_id ORDER BY ts) - 1 session_event_index,
        (ts - min(ts) OVER s) / 1000 session_elapsed_sec, max(ts) OVER s session_end
    FROM (SELECT DISTINCT * FROM log) WINDOW s AS (PARTITION BY user_id, session_id)
), facts AS (
    SELECT user_id, ad_id, ts, position, session_event_index, session_elapsed_sec, session_end,
        CAST(event_type = 'display' AS int) shown, CAST(event_type = 'click' AS int) clicked,
        CAST(NULL AS double) dwell, NULL ordered_at, NULL opens, NULL quantity
    FROM sessions WHERE ad_id IS NOT NULL
    UNION ALL
    SELECT user_id, ad_id, session_end + {WINDOW}, NULL, NULL, NULL, NULL, 0, 0,
        (session_end - ts) / 1000, NULL, NULL, NULL
    FROM sessions WHERE event_type = 'display'
    UNION ALL
    SELECT user_id, NULL, ts, NULL, NULL, NULL, NULL, 0, 0, NULL, ts,
        CAST(row_number() OVER (PARTITION BY user_id, order_id ORDER BY ts) = 1 AS int), quantity
    FROM orders
), timeline AS (
    SELECT *, CAST(floor(ts / {HOUR}) AS bigint) hr FROM facts
), hourly AS (
    SELECT ad_id, hr, sum(shown) shown, sum(clicked) clicked FROM timeline GROUP BY ad_id, hr
), recent AS (
    SELECT ad_id, hr,
        sum(shown) OVER {_format_hours(1)} displays_1,
        sum(clicked) OVER {_format_hours(1)} clicks_1,
        sum(shown) OVER {_format_hours(24)} displays_24,
        sum(clicked) OVER {_format_hours(24)} clicks_24
    FROM hourly
), priors AS (
    SELECT hr, (coalesce(sum(sum(clicked)) OVER w, 0) + 1)
        / (coalesce(sum(sum(shown)) OVER w, 0) + 20) prior
    FROM hourly GROUP BY hr
    WINDOW w AS (ORDER BY hr ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
), totals AS (
    SELECT *,
        lead(CASE WHEN clicked = 1 THEN ts END) OVER (
            PARTITION BY user_id, ad_id, shown + clicked ORDER BY ts, clicked) clicked_at,
        min(ordered_at) OVER (PARTITION BY user_id ORDER BY ts DESC) next_order,
        sum(shown) OVER p pair_displays, sum(clicked) OVER p pair_clicks,
        sum(shown) OVER u user_displays, sum(clicked) OVER u user_clicks,
        avg(dwell) OVER u user_mean_dwell_sec, avg(ln(1 + dwell)) OVER u user_mean_log_dwell,
        coalesce(sum(opens) OVER u, 0) prior_orders, sum(quantity) OVER u items,
        max(ordered_at) OVER u last_order,
        sum(shown) OVER a ad_displays, sum(clicked) OVER a ad_clicks,
        avg(dwell) OVER a ad_mean_dwell_sec, avg(ln(1 + dwell)) OVER a ad_mean_log_dwell,
        coalesce(sum(shown) OVER h, 0) displays_0, coalesce(sum(clicked) OVER h, 0) clicks_0
    FROM timeline
    WINDOW p AS {_format_prior_window("user_id, ad_id")}, u AS {_format_prior_window("user_id")},
        a AS {_format_prior_window("ad_id")}, h AS {_format_prior_window("ad_id, hr")}
), displays AS (
    SELECT *,
        displays_0 + coalesce(displays_1, 0) ad_1h_displays,
        clicks_0 + coalesce(clicks_1, 0) ad_1h_clicks,
        displays_0 + coalesce(displays_24, 0) ad_24h_displays,
        clicks_0 + coalesce(clicks_24, 0) ad_24h_clicks,
        (ts - began) / {DAY} + 1 age, (CAST(floor(ts / {DAY}) AS int) + 3) % 7 week_day
    FROM totals JOIN recent USING (ad_id, hr) JOIN priors USING (hr) LEFT JOIN ads USING (ad_id)
    CROSS JOIN (SELECT min(ts) began, max(ts) ended FROM log)
    WHERE shown = 1
)
SELECT user_id, ad_id, ts,
    CASE WHEN ts + {WINDOW} <= ended
        THEN coalesce(CAST(clicked_at <= ts + {WINDOW} AS int), 0) END label_click,
    CASE WHEN ts + {DAY} <= ended
        THEN coalesce(CAST(next_order <= ts + {DAY} AS int), 0) END label_order_24h,
    CASE WHEN ts + {7 * DAY} <= ended
        THEN coalesce(CAST(next_order <= ts + {7 * DAY} AS int), 0) END label_order_7d,
    CASE WHEN session_end + {WINDOW} <= ended THEN (session_end - ts) / 1000 END label_dwell_sec,
    position, session_event_index, session_elapsed_sec,
    hr % 24 day_hour, (hr + 12) % 24 hours_since_noon, week_day, CAST(week_day > 4 AS int) weekend,
    {_format_clicks("user")}, user_mean_dwell_sec, user_mean_log_dwell,
    coalesce(user_displays, 0) / age user_displays_per_day, prior_orders / age user_orders_per_day,
    prior_orders, items / prior_orders avg_items_per_order,
    (ts - last_order) / 1000 sec_since_last_order,
    {_format_clicks("ad")}, {_format_clicks("ad_1h")}, {_format_clicks("ad_24h")},
    ad_mean_dwell_sec, ad_mean_log_dwell,
    (ts - start_time) / 1000 ad_age_sec, creative_type, main_color, design_style, category, price,
    {_format_clicks("pair")}
FROM displays
"""


def build_view_statements(
    data_directory: object, scan_template: str, millis_template: str
) -> list[str]:
    """Return CREATE VIEW statements. Each template is engine-specific SQL with one `{}`."""

    def format_scan(name: str) -> str:
        return scan_template.format(f"{data_directory}/{name}.parquet")

    queries = {
        "log": f"""SELECT user_id, ad_id, session_id, request_id, position, propensity, event_type,
            {millis_template.format("event_time")} ts FROM {format_scan("user_app_behavior")}""",
        "orders": f"""SELECT DISTINCT user_id, order_id, product_id, quantity,
            {millis_template.format("order_time")} ts FROM {format_scan("user_order")}""",
        "ads": f"""SELECT ad_id, creative_type, main_color, design_style, category, price,
            {millis_template.format("start_time")} start_time
            FROM {format_scan("ads")} LEFT JOIN {format_scan("product")} USING (product_id)""",
    }
    return [f"CREATE TEMPORARY VIEW {name} AS {query}" for name, query in queries.items()]
