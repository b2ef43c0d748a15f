"""The entry point of the `recsys-spark` command and of the spark-submit jobs."""

import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError, UnusedCliTokensError

from recsys_spark import __version__
from recsys_spark.cli.commands import (
    allocate,
    backtest,
    blend,
    captions,
    experiment,
    policy_eval,
    preference,
    profile,
    rank,
    recommend,
    report,
    retrieve,
    run_all,
    samples,
    segments,
    simulate,
    svm,
    train,
)
from recsys_spark.cli.failures import describe_failure
from recsys_spark.credentials import extract_uri_credentials, redact_secrets
from recsys_spark.errors import UserError, suggest_name
from recsys_spark.progress import ConsoleHandler, create_console, use_log_handler

COMMANDS: dict[str, Callable[..., None]] = {
    "run-all": run_all.run_command,
    "profile": profile.run_command,
    "samples": samples.run_command,
    "train": train.run_command,
    "rank": rank.run_command,
    "recommend": recommend.run_command,
    "backtest": backtest.run_command,
    "report": report.run_command,
    "segments": segments.run_command,
    "captions": captions.run_command,
    "preference": preference.run_command,
    "retrieve": retrieve.run_command,
    "blend": blend.run_command,
    "svm": svm.run_command,
    "policy-eval": policy_eval.run_command,
    "allocate": allocate.run_command,
    "experiment": experiment.run_command,
    "simulate": simulate.run_command,
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with use_log_handler(ConsoleHandler(create_console())):
            _dispatch_command(list(arguments))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if "--verbose" in arguments:
            print(redact_secrets(traceback.format_exc()), file=sys.stderr)
        message, status = describe_failure(error)
        print(f"error: {redact_secrets(message)}", file=sys.stderr)
        return status
    return 0


def run_job(script: str) -> NoReturn:
    """Run the command with the name of `script`, a file in jobs/."""
    script_path = Path(script).resolve()
    # jobs/profile.py would shadow the standard library's `profile`, which PySpark imports.
    sys.path[:] = [
        directory for directory in sys.path if Path(directory).resolve() != script_path.parent
    ]
    sys.exit(main([script_path.stem.replace("_", "-"), *sys.argv[1:]]))


def create_app() -> App:
    app = App(
        name="recsys-spark",
        help="Turns an app's logs into ranked ads for every user.",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
    )
    for index, (name, command) in enumerate(COMMANDS.items()):
        app.command(command, name=name, sort_key=index)
    return app


def _dispatch_command(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "--"
    if name.startswith("-") and name not in ("-h", "--help", "--version"):
        arguments = [name := "run-all", *arguments]
    elif not name.startswith("-") and name not in COMMANDS:
        raise UserError(f"Unknown command '{name}'. {suggest_name(name, COMMANDS)}")
    try:
        command, bound, _ = create_app().parse_args(
            arguments, exit_on_error=False, print_error=False
        )
    except CycloptsError as error:
        raise UserError(_describe_usage_error(error, name)) from None

    bound.apply_defaults()
    if options := bound.arguments.get("options"):
        s3_options: dict[str, str | bool] = {}
        paths = {key: value for key, value in vars(options).items() if isinstance(value, str)}
        paths, bound.arguments = extract_uri_credentials([paths, bound.arguments], s3_options)
        uses_s3 = any("s3a://" in argument for argument in arguments)
        bound.arguments["options"] = replace(
            options, **paths, s3_options=s3_options if uses_s3 else None
        )
    command(*bound.args, **bound.kwargs)


def _describe_usage_error(error: CycloptsError, command: str) -> str:
    """Format `error` without echoing an unexpected value, which could be a password."""
    if isinstance(error, UnknownOptionError):
        flag = (error.token.keyword or error.token.value).split("=")[0]
        flags = [
            name
            for argument in error.argument_collection
            if argument.show
            for name in argument.names
        ]
        return f"`{command}` takes no {flag}. {suggest_name(flag, flags)}"
    if isinstance(error, UnusedCliTokensError):
        return f"`{command}` got a value without a flag."
    return f"{' '.join(str(error).split())} See `recsys-spark {command} --help`."
