"""Full-size networks: one DPU subgraph each, their framework's results in float, and the simulator's bytes."""

import numpy as np
import onnx
import pytest

import vaikit
from tests import zoo
from tests.lower.deploying import check_float, check_one_subgraph, simulate, sqnr_db
from tests.resnet18 import resnet18
from vaikit.ir.sessions import plain_session

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Only . calibration samples")]


def deploy(name, folder, **arguments):
    images = zoo.images(name, 4)
    shape = (1, *images.shape[1:])
    return vaikit.compile(zoo.application(name), "ZCU104", output=folder / name, calib=images, shape=shape, **arguments)


@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name != "EfficientNetB0"])
def test_keras_network(name, tmp_path):
    deployment = deploy(name, tmp_path)
    inputs, expected = zoo.expected(name)
    check_one_subgraph(deployment)
    check_float(deployment, inputs, expected)
    assert np.isfinite(simulate(deployment, inputs[:1])).all()


def test_efficientnet_is_one_subgraph_by_default(tmp_path):
    deployment = deploy("EfficientNetB0", tmp_path)
    check_one_subgraph(deployment)
    check_float(deployment, *zoo.expected("EfficientNetB0"))


def test_efficientnet_is_one_subgraph_when_approximated(tmp_path):
    deployment = deploy("EfficientNetB0", tmp_path, approximate=True)
    check_one_subgraph(deployment)
    assert np.isfinite(simulate(deployment, zoo.expected("EfficientNetB0")[0][:1])).all()


def test_channels_first_resnet18(tmp_path):
    images = 2 * zoo.images("ResNet50", 5).transpose(0, 3, 1, 2)
    deployment = vaikit.compile(resnet18(), "ZCU104", output=tmp_path / "out", calib=images[1:])
    (expected,) = plain_session(onnx.load(resnet18())).run(None, {"image": images[:1]})
    check_one_subgraph(deployment, edges=["Transpose"])
    check_float(deployment, images[:1], expected)
    assert sqnr_db(expected, simulate(deployment, images[:1])) > 15
