import json
import os
import subprocess
import sys

from recsys_spark.cli.main import main


def run_cli_process(*arguments, **environment):
    """Run the CLI in a subprocess, and return its `CompletedProcess`."""
    command = [sys.executable, "-m", "recsys_spark", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def run_cli_successfully(*arguments):
    assert main(list(map(str, arguments))) == 0


def run_expecting_usage_error(capsys, *arguments):
    """Assert that the command exits with code 2, and return its stderr."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    return capsys.readouterr().err


def read_json(path):
    return json.loads(path.read_text())
