"""The runtime steps through loops and branches whose bodies call the DPU, as onnxruntime would run them."""

import dataclasses
import json

import numpy as np
import pytest

import vaikit
from tests.graph.building import random
from tests.ship import models
from vaikit.arch import CostModel, HostCosts, resolve_target

# The body reads a value that the DPU made outside, carries one value, stacks three, and may stop the loop early.
DECODER = """net (float[1,16] x, int64 limit, int64 stop, bool flip)
=> (float[1,16] y, float[T,1,16] trail, int64[T] steps, float[T,1,16] chosen) {
    context = MatMul(x, w1)
    y, trail, steps, chosen = Loop(limit, , x) <body = b (int64 i, bool go, float[1,16] state)
    => (bool on, float[1,16] next, float[1,16] seen, int64 step, float[1,16] either) {
        on = Less(i, stop)
        seen = MatMul(state, w2)
        wave = Sin(seen)
        next = Add(wave, context)
        step = Identity(i)
        either = If(flip) <
            else_branch = e () => (float[1,16] same) { same = Cos(seen) },
            then_branch = t () => (float[1,16] turned) { [twist] turned = custom.Twist(seen) }
        >
    }>
}"""


def inputs(limit, stop, flip, seed=0):
    return {"x": random(1, 16, seed=seed), "limit": np.array(limit), "stop": np.array(stop), "flip": np.array(flip)}


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    weights = {"w1": models.weights(16, 16, seed=1) / 2, "w2": models.weights(16, 16, seed=2) / 2}
    model = models.write(folder / "net.onnx", DECODER, **weights)
    (folder / "twist.py").write_text("def twist(x):\n    return x[:, ::-1] / 2\n")
    calib = [inputs(3, 9, seed % 2 == 0, seed) for seed in range(32)]
    # On so slow a CPU, even these small products repay a call.
    target = dataclasses.replace(resolve_target("ZCU104"), costs=CostModel(host=HostCosts(matmul_mac_ns=1e5)))
    return vaikit.compile(
        model, target, calib=calib, bind={"twist": f"{folder}/twist.py:twist"}, output=folder / "out"
    ).folder


def test_the_manifest_nests_the_steps(decoder):
    steps = json.loads((decoder / "manifest.json").read_text())["variants"][0]["steps"]
    (loop,) = (step for step in steps if step["kind"] == "loop")
    assert {step["kind"] for step in loop["bodies"][0]["steps"]} == {"dpu", "cpu", "branch"}


@pytest.mark.parametrize(("limit", "stop", "flip", "count"), [(3, 9, True, 3), (9, 1, False, 2), (0, 9, True, 0)])
def test_every_executor_agrees(decoder, limit, stop, flip, count):
    exact, simulated, reference = (
        vaikit.load(decoder, on).run(inputs(limit, stop, flip)) for on in ("float", "sim", "reference")
    )
    assert (simulated["steps"].tolist(), simulated["trail"].shape) == (list(range(count)), (count, 1, 16))
    for name, expected in exact.items():
        np.testing.assert_array_equal(simulated[name], reference[name], strict=True)
        np.testing.assert_allclose(simulated[name].ravel(), expected.ravel(), atol=0.1, strict=True)


def test_evaluate_sees_the_error_that_the_deployment_has(decoder):
    data, opened = (
        [inputs(3, 9, True, seed) for seed in range(4)],
        [vaikit.load(decoder, on) for on in ("float", "sim")],
    )
    measured = models.sqnr_db(*(np.stack([model.run(sample)["y"] for sample in data]) for model in opened))
    assert opened[1].evaluate(data)["output_sqnr_db"]["y"] == pytest.approx(measured, abs=0.1)


def test_the_loop_calls_the_dpu_through_vart(board, decoder):
    board.install(decoder)
    np.savez(board.home / "in.npz", **inputs(3, 9, True))
    board.run("deployed/run.py", "in.npz", "-o", "out.npz")
    assert len(board.calls) == 1 + 3
    for name, expected in vaikit.load(decoder).run(inputs(3, 9, True)).items():
        np.testing.assert_allclose(np.load(board.home / "out.npz")[name], expected, atol=1e-5)
    table = board.run("deployed/run.py", "in.npz", "--benchmark", "--repeats", 1, "--selftest")
    assert table.count("every byte is right") == 2 and "\n  dpu_" in table
