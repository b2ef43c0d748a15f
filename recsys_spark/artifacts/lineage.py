"""build.json: the lineage of a stored history."""

import uuid

from pydantic import BaseModel, Field

from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.artifacts.layout import HISTORY, NEXT_HISTORY
from recsys_spark.storage.formats import read_json, write_json
from recsys_spark.storage.paths import StoragePath


class HistoryLineage(BaseModel):
    """`input` and `test_start` describe the samples built with the history, if there are any."""

    input: str | None = None
    test_start: int | None = None
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)


def save_lineage(lineage: HistoryLineage, history_directory: StoragePath) -> None:
    write_json(history_directory / "build.json", lineage.model_dump())


def load_lineage(history_directory: StoragePath) -> HistoryLineage:
    """Return the stored lineage, or if there is none, one with a new random `id`."""
    path = history_directory / "build.json"
    return HistoryLineage.model_validate(read_json(path)) if path.exists() else HistoryLineage()


def find_sample_history(artifacts: Artifacts) -> StoragePath:
    return artifacts / (
        NEXT_HISTORY if (artifacts / NEXT_HISTORY / "build.json").exists() else HISTORY
    )
