from recsys_spark.cli.options import (
    DataOptions,
)
from recsys_spark.cli.runs import open_run
from recsys_spark.cli.terminal import print_line, show_files
from recsys_spark.steps.results import Profile
lazy from recsys_spark.stages import profile as stage


def run_command(
    *,
    options: DataOptions = DataOptions(),
) -> None:
    """Describe the input tables."""
    with open_run(options, is_short_job=True) as run:
        show_profile(stage.profile_input(run, options.data_dir))
    show_files(run.artifacts, "profile.json")


def show_profile(profile: Profile) -> None:
    print_line(
        f"\n{profile['displays']:,} displays and {profile['clicks']:,} clicks of "
        f"{profile['ads']:,} ads by {profile['users']:,} users, over "
        f"{profile['span']['days']:.1f} days."
    )
    if (unknown_ads := profile["unknown_ads"]) and unknown_ads["ads"]:
        print_line(
            f"{unknown_ads['ads']:,} displayed ads are not in the ads table, so they are never "
            "ranked."
        )
