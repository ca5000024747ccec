import tarfile
from pathlib import Path

import pytest

from tests.ship.conftest import cli

__all__ = ["cli"]


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The files that the first release wrote, which tests only read. `record.py` made the archive."""
    folder = tmp_path_factory.mktemp("format_1")
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder
