from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from recsys_spark.columns import FORMATS
from recsys_spark.errors import UserError
from recsys_spark.progress import log_step
from recsys_spark.simulation.traffic import generate_traffic
from recsys_spark.simulation.truth import compute_grid_mean, get_hidden_traits
from recsys_spark.simulation.world import make_world
from recsys_spark.simulation.writers import open_table_writer, write_table
from recsys_spark.steps.run import Run
from recsys_spark.storage.formats import write_json

TABLE_NAMES = ("user_app_behavior", "user_order", "ads", "product")
# A worksheet is limited to 1,048,576 rows, and the log has about 1.4 events per display.
MAX_SPREADSHEET_DISPLAYS = 600_000


def simulate_logs(
    run: Run,
    user_count: int,
    ad_count: int,
    display_count: int,
    days: int,
    format: str,
    seed: int,
    trending_percent: int = 0,
    repeat_buyer_percent: int = 0,
) -> list[str]:
    if format == "xlsx" and max(display_count, ad_count) > MAX_SPREADSHEET_DISPLAYS:
        raise UserError(
            f"--format xlsx is limited to {MAX_SPREADSHEET_DISPLAYS:,} displays. "
            "Use --format parquet."
        )
    rng = np.random.default_rng(seed)
    # Staging the names of all formats deletes the tables of an earlier simulation. Files that
    # recsys-spark did not write are not deleted.
    outputs = [f"{table}.{suffix}" for table in TABLE_NAMES for suffix in FORMATS]
    with log_step("simulate"), run.artifacts.stage_outputs(*outputs, "truth") as staged:
        assert isinstance(staged, Path)
        world = make_world(user_count, ad_count, days, rng)
        if trending_percent:
            world = world.with_trends(trending_percent / 100, rng)
        if repeat_buyer_percent:
            world = world.with_staples(repeat_buyer_percent / 100, rng)
        behavior_path, orders_path, ads_path, products_path = (
            staged / f"{table}.{format}" for table in TABLE_NAMES
        )
        write_table(ads_path, world.ads.table)
        write_table(products_path, world.products)
        with ExitStack() as stack:
            writers: dict[Any, Any] = {}
            for chunk in generate_traffic(world, display_count, rng):
                truth_path = staged / "truth/displays.parquet"
                for path, table in {
                    behavior_path: chunk.behavior,
                    orders_path: chunk.orders,
                    truth_path: chunk.truth,
                }.items():
                    if path not in writers:
                        writers[path] = stack.enter_context(open_table_writer(path, table.schema))
                    writers[path](table)
        for name, table in get_hidden_traits(world).items():
            write_table(staged / f"truth/{name}.parquet", table)
        summary: dict[str, Any] = {
            "users": user_count,
            "ads": ad_count,
            "displays": display_count,
            "days": days,
            "seed": seed,
        }
        summary |= compute_grid_mean(world)
        write_json(staged / "truth/summary.json", summary)
    return [*(f"{table}.{format}" for table in TABLE_NAMES), "truth"]
