import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import vaikit
from tests.ship import models
from tests.ship.vart_board import HAS_VART, Board
from vaikit.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in the test's own folder, and demands its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert "unexpectedly" not in result.output
        return result

    return run


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    models.classifier(folder / "net.onnx")
    models.mixed(folder / "mixed.onnx")
    np.save(folder / "images.npy", models.images(32))
    np.savez(folder / "pairs.npz", **models.mixed_inputs(32))
    return folder


@pytest.fixture(scope="session")
def classifier(files):
    """A deployment folder that tests only read."""
    arguments = {"calib": files / "images.npy", "preprocess": "unit", "output": files / "classifier"}
    return vaikit.compile(files / "net.onnx", "ZCU104", **arguments).folder


@pytest.fixture(scope="session")
def mixed(files):
    return vaikit.compile(files / "mixed.onnx", "ZCU104", calib=files / "pairs.npz", output=files / "mixed").folder


@pytest.fixture
def board(tmp_path):
    if not HAS_VART:
        pytest.skip("Debian's libvart-dev, libxir-dev and pybind11-dev are not installed")
    return Board(tmp_path)


@pytest.fixture
def copy(classifier, tmp_path):
    """A deployment folder that a test may change."""
    return shutil.copytree(classifier, tmp_path / "copy")
