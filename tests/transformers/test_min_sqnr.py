"""--min-sqnr buys accuracy in any model, by widening before it moves anything dear."""

import numpy as np
import pytest

import vaikit
from tests.graph.building import parse, random
from tests.transformers.models import sqnr
from vaikit.errors import VaikitError
from vaikit.ir.sessions import plain_session

ONE_LAYER = "y = Conv<pads=[1,1,1,1]>(x, w1, bias)"
TWO_LAYERS = "a = Conv<pads=[1,1,1,1]>(x, w1, bias) b = Relu(a) y = Conv(b, w2)"


def compiled(tmp_path, body, **flags):
    """Returns the deployment, and its SQNR on other data than it was calibrated on."""
    constants = {"w1": random(64, 64, 3, 3) / 24, "w2": random(64, 64, 1, 1, seed=1) / 8, "bias": random(64) / 2}
    proto = parse(f"g (float[1,64,16,16] x) => (float[1,64,16,16] y) {{ {body} }}", **constants)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    # Uniform inputs have no rare peak that calibration could miss.
    data = np.random.default_rng(0).uniform(-1, 1, (9, 64, 16, 16)).astype(np.float32)
    deployment = vaikit.compile(
        tmp_path / "model.onnx", "KV260", output=tmp_path / "out", **{"calib": data[1:]} | flags
    )
    return deployment, sqnr(plain_session(proto).run(None, {"x": data[:1]})[0], deployment.run(data[:1])["y"])


def verdict(deployment):
    (text,) = [note["text"] for note in deployment.report["notes"] if note["text"].startswith("--min-sqnr")]
    return text


def test_what_is_met_anyway_changes_nothing(tmp_path):
    deployment, _ = compiled(tmp_path, TWO_LAYERS, min_sqnr=20)
    assert "was met with no change" in verdict(deployment)
    assert deployment.report["dpu_mac_share"] == 1


def test_widening_passes_what_int8_can_give(tmp_path):
    deployment, found = compiled(tmp_path, ONE_LAYER, min_sqnr=44)
    assert found > 43
    assert "widened 1 layer." in verdict(deployment) and " ms" in verdict(deployment)
    assert deployment.report["dpu_mac_share"] == 1


def test_the_cheap_layer_moves_to_the_cpu(tmp_path):
    # No wide result can pass through the ReLU.
    body = "a = Conv<pads=[1,1,1,1]>(x, w1, bias) b = LpNormalization<axis=1>(a) c = Conv(b, w2) y = Relu(c)"
    deployment, found = compiled(tmp_path, body, min_sqnr=44, placement="dpu")
    assert found > 43
    nodes = [node for part in deployment.report["subgraphs"] for node in part["nodes"]]
    assert [node["macs"] for node in nodes if node["macs"] and "Kept in float for accuracy" in node["causes"]] == [
        16 * 16 * 64 * 64
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"min_sqnr": 90}, "cannot be reached with the DPU"),
        ({"min_sqnr": 30, "calib": None}, "Give them with --calib"),
        ({"min_sqnr": float("nan")}, "must be a number of dB"),
    ],
)
def test_refusals_leave_nothing_behind(flags, message, tmp_path):
    with pytest.raises(VaikitError, match=message):
        compiled(tmp_path, ONE_LAYER, **flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv(x, w2) b = Relu(a) y = Conv<pads=[1,1,1,1]>(b, w1, bias)",
        "a = Conv<pads=[1,1,1,1]>(x, w1, bias) y = Conv(a, w2)",
    ],
)
def test_what_a_move_puts_beside_the_cpu_is_widened(body, tmp_path):
    deployment, found = compiled(tmp_path, body, min_sqnr=42, placement="dpu")
    assert found > 41
    assert "widened 1 layer and moved 1 layer" in verdict(deployment)
    assert deployment.report["dpu_mac_share"] >= 0.9
