import pytest

import vaikit
from tests.frames import models
from tests.ship.conftest import board, cli  # noqa: F401


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return models.write_scenes(tmp_path_factory.mktemp("scenes"), 8)


@pytest.fixture(scope="session")
def build(tmp_path_factory, pictures):
    def compiled(make, **options):
        folder = tmp_path_factory.mktemp("build")
        options = {"calib": pictures, "preprocess": "unit", "letterbox": True, "task": "detect"} | options
        return vaikit.compile(make(folder / "net.onnx"), "ZCU104", output=folder / "out", **options).folder

    return compiled


@pytest.fixture(scope="session")
def detector(build):
    return build(models.yolov5)


@pytest.fixture(scope="session")
def segmenter(build):
    return build(models.segmenter, task="segment")
