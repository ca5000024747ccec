"""A bound that the data never reaches costs no accuracy, and one that it does reach is kept."""

import json

import numpy as np
import pytest

import vaikit
from tests.lower.building import Net
from tests.placement.deploying import saved

DATA = np.random.default_rng(1).standard_normal((48, 3, 8, 8), np.float32)


def built(folder, middle, gain=0.01):
    """Returns the SQNR on data that the calibration has not seen, and the rules that fired."""
    net = Net()
    x = middle(net, net.Conv(net.input(1, 3, 8, 8), gain * net.array(4, 3, 1, 1)))
    path = saved(folder, net.model(net.Conv(x, net.array(4, 4, 1, 1))))
    deployment = vaikit.compile(path, "ZCU104", output=folder / "out", calib=DATA[:32])
    (result,), (expected,) = (
        each.run(DATA[32:]).values() for each in (deployment, vaikit.load(folder / "out", "float"))
    )
    fired = {each["rule"] for each in json.loads((folder / "out/partition.json").read_text())["rewrites"]}
    return 10 * np.log10(np.square(expected).sum() / np.square(result - expected).sum()), fired


@pytest.mark.parametrize(
    ("with_bound", "without"),
    [
        (lambda n, x: n.Clip(x, -1, 1), lambda n, x: x),
        (lambda n, x: n.Clip(x, 0, 1e9), lambda n, x: n.Relu(x)),
        (lambda n, x: n.Min(n.Max(x, -2), 3), lambda n, x: x),
        (lambda n, x: n.Max(x, -5), lambda n, x: x),
    ],
    ids=["both", "far above a ReLU", "as two nodes", "one side"],
)
def test_an_idle_bound_is_as_none(tmp_path, with_bound, without):
    sqnr, fired = built(tmp_path, with_bound)
    assert "drop_idle_bound" in fired
    assert sqnr > built(tmp_path, without)[0] - 0.5


def test_a_bound_that_is_reached_stays(tmp_path):
    sqnr, fired = built(tmp_path, lambda n, x: n.Clip(x, -1, 1), gain=1)
    assert "drop_idle_bound" not in fired
    assert sqnr > 25
