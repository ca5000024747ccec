"""--attention dpu moves both products, with a table for the softmax between them."""

import json

import numpy as np
import pytest

import vaikit
from tests.graph.building import parse, random
from tests.transformers.models import sqnr
from vaikit.errors import VaikitError
from vaikit.ir.sessions import plain_session

KEYS = 300


def attention(path, scores="scores = Identity(products)", keys=KEYS, width=16, **constants):
    rows = f"float[1,2,{keys},{width}]"
    proto = parse(
        f"""g ({rows} q, float[1,2,{width},{keys}] k, {rows} v) => ({rows} y) {{
            products = MatMul(q, k)
            {scores}
            weights = Softmax(scores)
            y = MatMul(weights, v)
        }}""",
        **constants,
    )
    path.write_bytes(proto.SerializeToString())
    return proto


def operands(count, seed):
    """The first queries attend to every key alike, and the last to one or two."""
    sharpness = np.linspace(0.01, 0.8, KEYS, dtype=np.float32)[:, None]
    q, k, v = (random(count, 2, KEYS, 16, seed=seed + index) for index in range(3))
    return {"q": q * sharpness, "k": np.ascontiguousarray(k.mT) + 5, "v": v + 1}


def test_sharp_and_flat_rows_are_both_accurate(tmp_path):
    proto, unseen = attention(tmp_path / "model.onnx"), operands(1, seed=10)
    flags = {"attention": "dpu", "placement": "dpu", "output": tmp_path / "out"}
    deployment = vaikit.compile(tmp_path / "model.onnx", "KV260", calib=operands(8, seed=0), **flags)
    exact, found = plain_session(proto).run(None, unseen)[0], deployment.run(unseen)["y"]
    for rows in (slice(30), slice(-30, None)):
        assert sqnr(exact[:, :, rows], found[:, :, rows]) > 27
    assert deployment.report["dpu_mac_share"] == 1
    steps = json.loads((tmp_path / "out/manifest.json").read_bytes())["variants"][0]["steps"]
    assert [node["op"] for node in steps[2]["numpy"]] == ["SoftmaxTables", "Item", "Item"]
    assert [check["passed"] for check in deployment.report["checks"] if check["title"] == "Proven forms"] == [None]


def test_scores_that_are_scaled_by_key_stay_on_the_cpu(tmp_path):
    attention(tmp_path / "model.onnx", "scores = Mul(products, gains)", gains=random(KEYS))
    report = vaikit.inspect(tmp_path / "model.onnx", "KV260", attention="dpu", placement="dpu")
    assert report["dpu_subgraphs"] == 0
    assert [note["level"] for note in report["notes"] if "--attention dpu" in note["text"]] == ["warning"]


def test_the_report_says_what_the_flag_would_gain(tmp_path):
    attention(tmp_path / "model.onnx", keys=1000, width=64)
    path = tmp_path / "model.onnx"
    now, then = (vaikit.inspect(path, "KV260", attention=each)["estimate"] for each in ("cpu", "dpu"))
    (change,) = [each for each in now["changes"] if "--attention" in each["flags"]]
    assert change["saves_ms"] == pytest.approx(now["total_ms"] - then["total_ms"])


def test_amds_compiler_is_refused(tmp_path):
    with pytest.raises(VaikitError, match="Leave out --backend or --attention"):
        vaikit.compile(tmp_path / "model.onnx", "KV260", attention="dpu", backend="vitis")
