"""The files of a sentence transformer: downloaded, shipped to executors, or exported to ONNX."""

import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyspark import SparkFiles
from pyspark.sql import SparkSession

from recsys_spark.config import CaptionSettings
from recsys_spark.errors import UserError
from recsys_spark.spark.jars import get_cache_directory
from recsys_spark.spark.shipping import shares_driver_files, ship_directory
from recsys_spark.storage.formats import read_json, write_json

VOCABULARY_FILE = "sentencepiece.bpe.model"
DEFAULT_MODEL_REVISION = "e8f8c211226b894fcb81acc59f3b34ba3efd5f42"


def resolve_model(settings: CaptionSettings) -> tuple[Path, str | None]:
    """Return the model's directory, and its commit hash if it comes from Hugging Face."""
    directory, revision = Path(settings.model).expanduser().resolve(), None
    if not directory.is_dir():
        is_default = settings.model == CaptionSettings().model
        directory = _download_model(
            settings.model, settings.revision or (DEFAULT_MODEL_REVISION if is_default else None)
        )
        revision = directory.name
    if not any(directory.rglob("*.safetensors")):
        raise UserError(f"captions.model '{settings.model}' must have its weights as safetensors.")
    return directory, revision


def ship_model(spark: SparkSession, directory: Path) -> Callable[[], str]:
    """Return a function that gives the model's directory in a task. Executors download nothing."""
    if shares_driver_files(spark):
        return lambda: str(directory)
    ship_directory(spark, directory, name := _compute_fingerprint(directory))
    return lambda: SparkFiles.get(name)


def export_onnx(source: Path, name: str) -> tuple[Path, int]:
    """Return the cached ONNX export for Spark NLP, and the dimension of its vectors."""
    directory = get_cache_directory() / "models" / _compute_fingerprint(source)
    if not directory.exists():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            _write_onnx_export(source, export_directory := Path(temporary_directory, "model"), name)
            if not directory.exists():
                export_directory.rename(directory)
    return directory, read_json(directory / "source.json")["width"]


def _compute_fingerprint(directory: Path) -> str:
    """Include modification times, because a local model can be trained further in place."""
    files = [(file, file.stat().st_mtime_ns) for file in sorted(directory.rglob("*"))]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def _download_model(name: str, revision: str | None) -> Path:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # huggingface_hub reads this on import.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    patterns = ["*.json", "*.safetensors", "*.model", "vocab.txt", "merges.txt"]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except Exception as error:  # huggingface_hub's errors have no common base class.
        raise UserError(
            f"captions.model '{name}' is not a directory, and Hugging Face did not serve its "
            f"revision {revision or 'main'} ({type(error).__name__}). Check captions.model and "
            "captions.revision, or give a directory with the model."
        ) from error


def _write_onnx_export(source: Path, target: Path, name: str) -> None:
    pooling_path = source / "1_Pooling/config.json"
    uses_mean_pooling = not pooling_path.exists() or (
        (pooling_config := read_json(pooling_path)).get("pooling_mode_mean_tokens")
        or pooling_config.get("pooling_mode") == "mean"
    )
    has_dense_layers = any(source.glob("*_Dense"))
    if not (source / VOCABULARY_FILE).exists() or not uses_mean_pooling or has_dense_layers:
        raise UserError(
            f"For Spark NLP, captions.model '{name}' must be an encoder with XLM-RoBERTa's "
            f"{VOCABULARY_FILE} and plain mean pooling, as the default model is."
        )
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    encoder = transformers.AutoModel.from_pretrained(source, attn_implementation="eager").eval()

    class TwoInputEncoder(torch.nn.Module):  # Spark NLP passes no `token_type_ids`.
        def __init__(self) -> None:
            super().__init__()
            self.encoder = encoder

        def forward(self, ids: Any, mask: Any) -> Any:
            return self.encoder(input_ids=ids, attention_mask=mask, token_type_ids=ids * 0)[0]

    (target / "assets").mkdir(parents=True)
    shutil.copy(source / VOCABULARY_FILE, target / "assets")
    names = ["input_ids", "attention_mask", "last_hidden_state"]
    # Include padding, because otherwise the trace could omit the attention mask.
    padding_mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            TwoInputEncoder().eval(),
            (padding_mask + 4, padding_mask),
            str(target / "model.onnx"),
            input_names=names[:2],
            output_names=names[2:],
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            opset_version=17,
            dynamo=False,
        )
    write_json(target / "source.json", {"model": name, "width": encoder.config.hidden_size})
