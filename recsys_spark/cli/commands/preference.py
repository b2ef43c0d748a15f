from typing import Annotated

from cyclopts import Parameter

from recsys_spark.cli.options import (
    DataOptions,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import print_line, show_table
from recsys_spark.steps.results import PreferenceValidation
lazy from recsys_spark.stages import preference as stage


def run_command(
    *,
    out: Annotated[str, Parameter(help="The CSV file for the predictions.")],
    train: Annotated[
        str | None,
        Parameter(help="A table of segment i, banner j and preference p; by default from the log."),
    ] = None,
    test: Annotated[
        str | None, Parameter(help="The pairs of i and j to predict; by default all.")
    ] = None,
    captions: Annotated[
        str | None,
        Parameter(help="A .txt file with a caption per line, or a table of ad_id and caption."),
    ] = None,
    segments: Annotated[
        str | None,
        Parameter(help="A segments/ directory, a .npy file, or a table of user_id and segment."),
    ] = None,
    users: Annotated[
        str | None, Parameter(help="User vectors: a .npy file, or a table of numbers.")
    ] = None,
    options: DataOptions = DataOptions(),
) -> None:
    """Predict each segment's preference for new banners."""
    with open_run(options) as run:
        _show_preference(
            stage.predict_preference(
                run, train, test, captions, segments, users, options.data_dir, out
            )
        )


def _show_preference(validation: PreferenceValidation) -> None:
    show_table(
        f"On held-out banners ({validation['banners']:,} in {validation['folds']} folds)",
        ("model", "MAE x 100", "R2"),
        (
            (name, errors["mae"] * 100, errors["r2"])
            for name, errors in validation["models"].items()
        ),
    )
    print_line(
        "The ensemble is "
        + " + ".join(f"{weight:.0%} {name}" for name, weight in validation["mix"].items())
        + "."
    )
    print_line(f"\nPredictions are in {validation['out']}.")
