import pytest

from tests.support.clusters import FLAGS, start_standalone_cluster
from tests.support.commands import run_cli_successfully


@pytest.fixture(autouse=True)
def use_c1_compiler_only(monkeypatch):
    """Disable the C2 compiler, which in several JVMs at once would leave no core for the job."""
    monkeypatch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1", prepend=" ")


@pytest.fixture
def cluster(tmp_path_factory):
    with start_standalone_cluster(tmp_path_factory.mktemp("cluster")) as running_cluster:
        yield running_cluster


@pytest.fixture(scope="session")
def local_artifacts(spark, tmp_path_factory):
    artifact_directory = tmp_path_factory.mktemp("local")
    run_cli_successfully(*FLAGS, "--artifact-dir", artifact_directory)
    return artifact_directory
