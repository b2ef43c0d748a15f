import pytest
from hypothesis import settings

from recsys_spark.spark.session import start_spark
from tests.support.connect import start_connect_server
from tests.support.spark35 import start_adapter_server

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--connect", action="store_true", help="run over Spark Connect")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With `--dist loadgroup`, tests that share a slow fixture run in one process."""
    for item in items:
        shares_job = {"baseline_run", "connect_run"} & set(getattr(item, "fixturenames", ()))
        item.add_marker(pytest.mark.xdist_group("job" if shares_job else item.path.stem))


@pytest.fixture(scope="session")
def maven_repository(tmp_path_factory):
    return tmp_path_factory.mktemp("maven")


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory, maven_repository):
    if request.config.getoption("--connect"):
        with start_connect_server(tmp_path_factory.mktemp("connect")) as url:
            options = {"spark.sql.shuffle.partitions": "2", "spark.sql.session.timeZone": "UTC"}
            yield (session := start_spark(None, options | {"spark.remote": url}, None))
            session.stop()  # without its server, the client would retry this at exit
        return
    # Spark resolves libraries from this local repository alone, so no test reaches the network.
    ivy_settings = tmp_path_factory.mktemp("ivy") / "settings.xml"
    ivy_settings.write_text(
        '<ivysettings><settings defaultResolver="local"/><resolvers><ibiblio name="local" '
        f'm2compatible="true" root="{maven_repository.as_uri()}"/></resolvers></ivysettings>'
    )
    options = {
        "spark.jars.ivy": str(ivy_settings.parent),
        "spark.jars.ivySettings": str(ivy_settings),
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    log_path = tmp_path_factory.mktemp("spark") / "spark.log"
    yield start_spark("local[2]", options, log_path, use_c1_compiler_only=True)


@pytest.fixture(scope="module")
def on_spark35(tmp_path_factory):
    with start_adapter_server(tmp_path_factory.mktemp("spark35")) as wrap_adapter:
        yield wrap_adapter
