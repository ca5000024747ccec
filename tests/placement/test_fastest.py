"""--placement chooses by the estimate of the whole run, within the user's limits."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import vaikit
from tests.lower.building import B4096, Net
from tests.placement.deploying import causes, inspected, nodes_on, saved
from tests.shared_data import SHARED
from vaikit.arch import resolve_target
from vaikit.errors import ModelError
from vaikit.ir.sessions import plain_session

pytestmark = pytest.mark.filterwarnings("ignore:Calibrated on SYNTHETIC")


def backbone(net, channels=32):
    x = net.Relu(net.conv(net.input(1, 8, 48, 48), channels, 3, name="stem"))
    return net.Relu(net.conv(x, channels, 3, 1, strides=[4, 4], name="body"))


@pytest.fixture
def with_small_head(tmp_path):
    """A softmax keeps the tiny last layer apart from the others."""
    net = Net()
    features = net.Softmax(net.Flatten(net.GlobalAveragePool(backbone(net, 48))))
    return saved(tmp_path, net.model(net.MatMul(features, net.weights(48, 4), name="head")))


@pytest.fixture
def toy(tmp_path):
    net = Net()
    return saved(tmp_path, net.model(net.dense(net.Softmax(net.dense(net.input(1, 8), 64)), 2)))


def test_a_layer_that_would_not_repay_its_call_stays_on_the_cpu(with_small_head):
    fastest, dpu = inspected(with_small_head), inspected(with_small_head, placement="dpu")
    assert (fastest.placement.dpu_subgraphs, dpu.placement.dpu_subgraphs) == (1, 2)
    assert causes(fastest)["head"] == "Faster on the CPU"
    assert fastest.estimate.total_ms < dpu.estimate.total_ms < dpu.estimate.cpu_only_ms
    (change,) = dpu.estimate.changes
    assert change.flags == ("--placement", "fastest")
    assert change.saves_ms == pytest.approx(dpu.estimate.total_ms - fastest.estimate.total_ms)


def test_the_choice_follows_the_targets_costs(with_small_head):
    slow_cpu = replace(B4096, costs=replace(B4096.costs, host=replace(B4096.costs.host, weight_ns=1e4)))
    assert inspected(with_small_head, slow_cpu).placement.dpu_subgraphs == 2


def test_a_board_with_two_cores_has_a_slower_cpu(with_small_head):
    two, four = (inspected(with_small_head, resolve_target(board)).estimate for board in ("ZUBoard", "KV260"))
    assert 1.3 < two.cpu_only_ms / four.cpu_only_ms < 2


def resize_before_network(folder, channels):
    net = Net()
    x = net.Resize(net.input(1, channels, 400, 400), None, None, [1, channels, 320, 320], mode="linear", name="resize")
    return saved(
        folder, net.model(net.conv(net.Relu(net.conv(x, 5 * channels, 3, strides=[2, 2])), 32, 3, strides=[2, 2]))
    )


def test_an_operator_that_is_slow_on_the_dpu_is_cut_from_its_network(tmp_path):
    quick_cpu = replace(B4096, costs=replace(B4096.costs, host=replace(B4096.costs.host, interpolation_ns=3)))
    report = inspected(resize_before_network(tmp_path, 16), quick_cpu)
    assert causes(report)["resize"] == "Faster on the CPU"
    assert [node.op for node in nodes_on(report, "DPU")] == ["Conv", "Conv"]


def test_a_fractional_resize_of_a_picture_is_cheap(tmp_path):
    deployment = vaikit.compile(resize_before_network(tmp_path, 3), "ZCU104", output=tmp_path / "out")
    partition = json.loads((deployment.folder / "partition.json").read_text())
    assert partition["estimated_dpu_cycles"] < 400_000
    estimate = partition["estimate"]
    assert estimate["dpu_ms"] == pytest.approx(partition["estimated_dpu_ms"])
    assert estimate["total_ms"] == pytest.approx(estimate["dpu_ms"] + estimate["calls_ms"] + estimate["cpu_ms"])
    assert estimate["total_ms"] < estimate["cpu_only_ms"]


def test_a_toy_is_built_as_for_the_dpu_with_a_note(toy):
    fastest = inspected(toy)
    assert fastest.subgraphs == inspected(toy, placement="dpu").subgraphs
    assert fastest.placement.dpu_subgraphs == 2
    assert any("faster on the board's CPU alone" in note.text for note in fastest.notes)
    assert fastest.estimate.changes[0].flags == ("--placement", "cpu")


def test_the_baseline_gives_the_float_result_with_no_dpu(with_small_head, tmp_path):
    deployment = vaikit.compile(with_small_head, "ZCU104", output=tmp_path / "out", placement="cpu")
    assert not list(deployment.folder.glob("*.xmodel"))
    estimate = json.loads((deployment.folder / "partition.json").read_text())["estimate"]
    assert estimate["total_ms"] == pytest.approx(estimate["cpu_only_ms"])
    x = Net().array(1, 8, 48, 48)
    (result,), (expected,) = (
        deployment.run(x).values(),
        plain_session(onnx.load(with_small_head)).run(None, {"x0": x}),
    )
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_least_share_keeps_a_layer_on_the_dpu(with_small_head):
    assert inspected(with_small_head, min_dpu_share=1).placement.dpu_subgraphs == 2
    assert inspected(with_small_head, min_dpu_share=0.99).placement.dpu_subgraphs == 1


def test_a_limit_on_subgraphs_keeps_the_one_that_gains_most(tmp_path):
    net = Net()
    path = saved(tmp_path, net.model(net.conv(net.Softmax(backbone(net, 64)), 128, 3, name="second")))
    assert inspected(path).placement.dpu_subgraphs == 2
    limited = inspected(path, max_dpu_subgraphs=1)
    assert {"stem", "body"} <= {layer for node in nodes_on(limited, "DPU") for layer in node.layers}
    assert causes(limited)["second"] == "Beyond the limit on DPU subgraphs"
    with pytest.raises(ModelError, match="more than --max-dpu-subgraphs 1"):
        vaikit.compile(path, "ZCU104", output=tmp_path / "out", max_dpu_subgraphs=1, min_dpu_share=0.99)


def test_a_toy_keeps_to_the_limit_on_subgraphs(toy):
    assert inspected(toy, max_dpu_subgraphs=1).placement.dpu_subgraphs == 1


def test_a_mask_from_the_cpu_joins_the_subgraphs_around_it(tmp_path):
    net = Net()
    x = net.input(1, 8, 48, 48)
    mask = net.Cast(net.Greater(net.input(1, 1, 48, 48), 0), to=1)
    path = saved(tmp_path, net.model(net.conv(net.Mul(net.conv(x, 32, 3, pads=[1] * 4), mask), 8, 3)))
    fastest, dpu = inspected(path), inspected(path, placement="dpu")
    assert (fastest.placement.dpu_subgraphs, dpu.placement.dpu_subgraphs) == (1, 2)
    assert fastest.estimate.total_ms < dpu.estimate.total_ms
    data = {"x0": net.array(8, 8, 48, 48), "x1": net.array(8, 1, 48, 48)}
    deployment = vaikit.compile(path, "ZCU104", output=tmp_path / "out", calib=data)
    assert (
        min(json.loads((deployment.folder / "partition.json").read_text())["accuracy"]["output_sqnr_db"].values()) > 28
    )


@pytest.mark.slow
def test_fastest_is_never_estimated_slower_on_a_shared_model():
    paths = [*SHARED.glob("models/public/*"), *SHARED.glob("models/cases/*"), *SHARED.glob("faults/*")]
    if not paths:
        pytest.skip("The shared models are absent.")
    compared = 0
    for path in sorted(path for path in paths if path.suffix not in (".npz", ".json", ".md")):
        try:
            dpu = inspected(path, placement="dpu")
        except ModelError:  # It needs flags of its own, or is no model.
            continue
        assert inspected(path).estimate.total_ms <= dpu.estimate.total_ms, path
        compared += 1
    assert compared > 50
