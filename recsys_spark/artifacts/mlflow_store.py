"""The SQLite store of MLflow in an artifact directory. It records absolute paths."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

DATABASE = "mlflow.db"
LOCATION_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
}


def is_store_initialized(directory: Path) -> bool:
    """The last step of MLflow's set-up creates the default experiment."""
    if not (directory / DATABASE).exists():
        return False
    with closing(sqlite3.connect(directory / DATABASE)) as database:
        has_table = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'experiments'")
        return bool(
            has_table.fetchone() and database.execute("SELECT 1 FROM experiments").fetchone()
        )


def relocate_store(directory: Path) -> None:
    """Point the store at its own `artifacts/` after its directory was copied or moved."""
    if not is_store_initialized(directory):
        return
    current = (directory / "artifacts").as_uri()
    with closing(sqlite3.connect(directory / DATABASE)) as database, database:
        previous_locations = database.execute(
            "SELECT DISTINCT artifact_location FROM experiments "
            "WHERE artifact_location LIKE 'file:%/mlflow/artifacts' AND artifact_location != ?",
            [current],
        ).fetchall()
        for (previous,) in previous_locations:
            for table, column in LOCATION_COLUMNS.items():
                database.execute(
                    f"UPDATE {table} SET {column} = :current || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"current": current, "old": previous},
                )


def try_relocate_store(directory: Path) -> None:
    """Relocate unless the store is read-only or damaged, which `train` reports when it records."""
    with suppress(sqlite3.Error):
        relocate_store(directory)
