"""Baseline (c): the labels and features in DuckDB, on one machine."""

from pathlib import Path

import duckdb
from measuring import StepTimer, print_report
from sql_features import SAMPLES, build_view_statements


def main(data_directory: Path, output_directory: Path) -> None:
    timer = StepTimer()
    database = duckdb.connect(config={"temp_directory": str(output_directory / "spill")})
    with timer("features"):
        for statement in build_view_statements(data_directory, "'{}'", "epoch_ms({})"):
            database.execute(statement)
        database.sql(SAMPLES).write_parquet(str(output_directory / "samples.parquet"))
    print_report(timer)
