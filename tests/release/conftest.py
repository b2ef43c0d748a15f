import tarfile
from pathlib import Path

import pytest
import yaml

RELEASE = Path(__file__).with_name("7fbb007")


@pytest.fixture
def release(tmp_path):
    """The input, artifact directories and expected outputs that make_fixture.sh wrote."""
    with tarfile.open(RELEASE.with_suffix(".tar.xz")) as archive:
        archive.extractall(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def documented():
    return yaml.safe_load(RELEASE.with_suffix(".yaml").read_text())
