from importlib.util import find_spec
from typing import cast

from recsys_spark.artifacts.directory import Artifacts
from recsys_spark.errors import UserError, require_extra
from recsys_spark.progress import log_step
from recsys_spark.retrieval.preference.selection import Models, predict_preferences
from recsys_spark.stages.samples import ensure_samples
from recsys_spark.steps.inputs.preference import read_inputs
from recsys_spark.steps.results import PreferenceValidation
from recsys_spark.steps.run import Run
from recsys_spark.steps.training import add_training_jars
from recsys_spark.storage.formats import write_json, write_spreadsheet_safe_csv
from recsys_spark.storage.paths import resolve_path


def predict_preference(
    run: Run,
    train_path: str | None,
    test_path: str | None,
    captions_path: str | None,
    segments_path: str | None,
    users_path: str | None,
    data_dir: str,
    output_uri: str,
) -> PreferenceValidation:
    """Write the predicted preferences to `output_uri`, and return the validation metrics.

    Without `train_path`, train on the log. Without `test_path`, predict all (segment, banner)
    pairs.
    """
    use_neural = _should_use_neural_model(run)
    if train_path and not (captions_path and segments_path):
        raise UserError("--train needs --captions and --segments as well.")
    run.start_spark()
    output_path = resolve_path(output_uri)
    output_artifacts = (
        run.artifacts if output_path.parent == run.artifacts.root else Artifacts(output_path.parent)
    )
    with output_artifacts.stage_outputs(output_path.name) as staged:
        if not train_path:
            ensure_samples(run, data_dir)
        with log_step("read and embed"):
            inputs = read_inputs(
                run, train_path, test_path, captions_path, segments_path, users_path
            )
        with log_step("validate and predict"):
            add_training_jars(run)
            models = Models(inputs.catalogue, run.config, use_neural)
            predictions, validation = predict_preferences(
                models, inputs.train_pairs, inputs.test_pairs
            )
        columns = (
            inputs.ids["i"][inputs.test_pairs.segment],
            inputs.ids["j"][inputs.test_pairs.banner],
            predictions.tolist(),
        )
        write_spreadsheet_safe_csv(
            staged / output_path.name, ("i", "j", "p"), zip(*columns, strict=True)
        )
    with run.artifacts.stage_outputs("preference.json") as staged:
        write_json(staged / "preference.json", validation)
    return cast(PreferenceValidation, validation | {"out": output_uri})


def _should_use_neural_model(run: Run) -> bool:
    if run.config.preference.neural:
        require_extra("neural", "torch")
    return run.config.preference.neural is not False and find_spec("torch") is not None
