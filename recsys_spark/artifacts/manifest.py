"""The manifest: the files that recsys-spark manages, and any move that is in progress.

Manifests are numbered and immutable, because every file system can create one new file atomically.
The manifest with the highest number is current.
"""

import zlib

from pydantic import BaseModel, Field

from recsys_spark.errors import UserError
from recsys_spark.storage import paths
from recsys_spark.storage.formats import read_json
from recsys_spark.storage.paths import StoragePath

FORMAT_VERSION = 1
CHECKSUM_PREFIX_BYTES = 2**20


class Output(BaseModel, validate_by_name=True, serialize_by_alias=True):
    id: str
    fingerprint: str | None = Field(
        default=None, validation_alias="stamp", serialization_alias="stamp"
    )
    files: dict[str, str] = {}  # Signatures, by path relative to the artifact directory.


class Move(BaseModel):
    staging: str
    outputs: dict[str, Output]
    is_cleared: bool = False  # Whether the files that `outputs` replace have been removed.


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    outputs: dict[str, Output] = {}
    moving: Move | None = None

    def get_outputs_under(self, name: str) -> dict[str, Output]:
        return {
            key: output for key, output in self.outputs.items() if f"{key}/".startswith(f"{name}/")
        }

    def get_files(self, name: str) -> dict[str, str]:
        return {
            path: signature
            for output in self.get_outputs_under(name).values()
            for path, signature in output.files.items()
        }


def read_manifest(directory: StoragePath) -> Manifest:
    if not (names := _list_manifest_names(directory)):
        return Manifest()
    manifest = Manifest.model_validate(read_json(directory / names[-1]))
    if manifest.format_version != FORMAT_VERSION:
        raise UserError(
            f"{directory} was written by a later recsys-spark. Upgrade, or use another directory."
        )
    return manifest


def write_manifest(directory: StoragePath, manifest: Manifest) -> None:
    previous_names = _list_manifest_names(directory)
    number = int(previous_names[-1].removesuffix(".json")) + 1 if previous_names else 0
    paths.write_bytes(directory / "draft", manifest.model_dump_json(indent=1).encode())
    paths.move_path(directory / "draft", directory / f"{number:012}.json")
    for name in previous_names[:-2]:  # Keep the last two, which a reader may have just listed.
        paths.remove_path(directory / name)


def compute_signature(path: StoragePath, size: int) -> str:
    """Return a signature that detects a user's overwrite, and is unchanged by a directory copy."""
    # Part file names are already unique.
    if path.name.removeprefix(".").startswith("part-"):
        return str(size)
    return f"{size}:{zlib.crc32(paths.read_first_bytes(path, CHECKSUM_PREFIX_BYTES))}"


def _list_manifest_names(directory: StoragePath) -> list[str]:
    return [
        name for name in paths.list_child_names(directory) if name.removesuffix(".json").isdigit()
    ]
