"""A transformer's CPU steps make fewer passes than their graph has, for the same numbers."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import vaikit
from tests.graph.building import parse, random
from tests.transformers.models import Transformer, in_float, sqnr, tokens
from vaikit.deployment.crossings import cross_in_int8
from vaikit.deployment.fusions import fuse_conversions
from vaikit.runtime import Fixed, quantize
from vaikit.runtime.sessions import open_session
from vaikit.runtime.softmax import REMAINDER_BITS, SOFTMAX_OPERATORS

SHAPE = (2, 64, 64)


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        ("a = Mul(x, rows) b = Neg(a) y = Mul(b, others)", ["DequantizeLinear", "Neg", "QuantizeLinear"]),
        ("a = Clip(x, low, high) y = Div(a, rows)", ["DequantizeLinear", "QuantizeLinear"]),
        ("a = Clip(x, low, three) y = Mul(a, three)", ["DequantizeLinear", "Clip", "QuantizeLinear"]),
        ("a = Mul(x, columns) y = Mul(a, low)", ["DequantizeLinear", "Mul", "Mul", "QuantizeLinear"]),
        ("a = Mul(x, rows) y = Add(a, x)", ["DequantizeLinear", "Mul", "Add", "QuantizeLinear"]),
        (
            "a = Mul(x, three) b = Neg(x) y = Concat<axis=2>(a, b)",
            ["DequantizeLinear", "Neg", "QuantizeLinear", "QuantizeLinear", "Concat"],
        ),
    ],
)
def test_fused_conversions_give_the_same_bytes(body, passes):
    constants = {"rows": random(2, 64, 1), "others": random(2, 64, 1, seed=1), "columns": random(64)}
    constants |= {"low": np.float32(-8), "high": np.float32(127 / 16), "three": np.float32(np.pi)}
    model = parse(f"g (float[2,64,64] x) => (float[2,64,C] y) {{ {body} }}", **constants)
    cross_in_int8(model.graph, {"x": 4}, {"y": 3}, scaled=["y"])
    fused = onnx.shape_inference.infer_shapes(fuse_conversions(model))
    feeds = {"x:int8": np.random.default_rng(0).integers(-128, 128, SHAPE, np.int8)}
    expected, found = (open_session(each.SerializeToString()).run(None, feeds)[0] for each in (model, fused))
    assert np.abs(found.astype(int) - expected).max() <= 1
    assert (found != expected).mean() < 1e-3
    types = {value.name: value.type.tensor_type for value in (*fused.graph.value_info, *fused.graph.output)}
    large = [node for node in fused.graph.node if np.prod([d.dim_value for d in types[node.output[0]].shape.dim]) > 999]
    assert [node.op_type for node in large if node.op_type != "Reshape"] == passes


@pytest.mark.parametrize(("queries", "keys"), [(3, 1), (5, 258), (2, 259), (300, 1000)])
def test_the_softmax_sums_its_weights_and_those_that_round_to_zero(queries, keys):
    scores = np.random.default_rng(0).integers(-128, 128, (1, 2, queries, keys), np.int8)
    scores[:, :, 0] = -5  # This row has the greatest sum that there can be.
    exact = 127 * np.exp(-np.array([[0.02], [0.1]]) * np.arange(256))
    rounded = quantize(exact, 0)
    tables = ([row.tobytes().hex() for row in each] for each in (rounded, quantize(exact - rounded, REMAINDER_BITS)))
    weights, total = SOFTMAX_OPERATORS["SoftmaxTables"](Fixed(scores, 0), *tables)
    places = np.arange(2)[:, None, None], scores.max(3, keepdims=True).astype(int) - scores
    np.testing.assert_array_equal(weights.integers, rounded[places], strict=True)
    expected = np.where(rounded, rounded, exact)[places].sum(3, keepdims=True)
    np.testing.assert_allclose(total, expected, rtol=0, atol=keys / 2**REMAINDER_BITS / 2)


def test_queries_and_keys_stay_int8_between_two_calls(tmp_path):
    path, unseen = Transformer(length=128).save(tmp_path / "model.onnx", blocks=1), tokens(1, 1, length=128)
    folder, flags = tmp_path / "out", {"placement": "dpu", "attention": "dpu"}
    deployment = vaikit.compile(path, "KV260", calib=tokens(8, 0, length=128), output=folder, **flags)
    assert sqnr(in_float(path, unseen), deployment.run(unseen)["y"]) > 30
    steps = json.loads((folder / "manifest.json").read_bytes())["variants"][0]["steps"]
    assert (len(steps[2]["int8_inputs"]), len(steps[2]["int8_outputs"])) == (3, 3)
    operators = [node.op_type for node in onnx.load(folder / steps[2]["file"]).graph.node]
    assert (operators.count("DequantizeLinear"), operators.count("QuantizeLinear")) == (1, 1)
    assert sum(step.get("fast_gelu", False) for step in steps) == 1


def test_sessions_share_one_arena(monkeypatch):
    model, made = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }").SerializeToString(), []
    open_session(model, share_memory=True)
    monkeypatch.setattr(onnxruntime, "create_and_register_allocator", lambda *arguments: made.append(arguments))
    assert open_session(model, share_memory=True).run(None, {"x": np.ones(2, np.float32)})[0].tolist() == [-1, -1]
    assert not made
