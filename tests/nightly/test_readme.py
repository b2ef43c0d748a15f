"""The README's commands, installed outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyspark
import pytest

from tests.support.processes import run_process

pytestmark = pytest.mark.nightly

ROOT = Path(__file__).parents[2]


def read_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_readme_commands_succeed_when_installed_from_wheel_or_git_url(tmp_path):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(
        ROOT / "recsys_spark", source / "recsys_spark", ignore=shutil.ignore_patterns("*.pyc")
    )
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for git_arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run_process(*git, *git_arguments)
    run_process(sys.executable, "-m", "venv", venv)
    run_process(venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    environment = {
        "PATH": f"{venv / 'bin'}:{os.environ['PATH']}",
        # The same jars as those of the new environment, at the path that a class archive expects.
        "SPARK_HOME": pyspark.__path__[0],
        "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
    }
    environment |= {
        name: value
        for name, value in os.environ.items()
        if name not in (*environment, "PYTHONPATH", "PYSPARK_PYTHON")
    }

    def run_script(script, directory):
        directory.mkdir(exist_ok=True)
        result = subprocess.run(
            ["bash", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    checkout_script, install_script, custom_log_script, decisions_script = read_code_blocks("sh")
    assert all(
        f"\n{line.split('#')[0].strip()}\n" in (ROOT / ".ci/run").read_text()
        for line in checkout_script.splitlines()
    )
    pip_command, job_script = install_script.split("\n", 1)
    work_directory, installations = tmp_path / "work", []
    for package in (f"git+{source.as_uri()}", next(tmp_path.glob("*.whl"))):
        run_script("pip uninstall --yes recsys-spark", work_directory)
        run_script(pip_command.replace("PATH_TO_THE_CHECKOUT", str(package)), work_directory)
        files = (*venv.glob("lib/*/site-packages/recsys_spark/**/*.*"), venv / "bin/recsys-spark")
        installations.append({file: file.read_bytes() for file in files if file.suffix != ".pyc"})
    # The two installations are identical, so one run of the commands covers both.
    assert installations[0] == installations[1]
    run_script(job_script, work_directory)
    assert "Better than the baselines?" in (work_directory / "artifacts/report.html").read_text()

    log = pd.read_parquet(work_directory / "data/user_app_behavior.parquet").iloc[:, :4]
    log["event_type"] = log.event_type.replace({"display": "view", "click": "tap"})
    (work_directory / "my_logs").mkdir()
    log.to_csv(
        work_directory / "my_logs/events.csv",
        index=False,
        header=read_code_blocks("csv")[0].split()[0].split(","),
    )
    (work_directory / "my.yaml").write_text(read_code_blocks("yaml")[0])
    run_script(custom_log_script + decisions_script, work_directory)
    assert (
        len(pd.read_parquet(work_directory / "mine/rankings/objective=ctr"))
        == 10 * log.user_id.nunique()
    )
    assert 'id="budgets"' in (work_directory / "artifacts/report.html").read_text()
