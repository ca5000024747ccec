"""In a decoder's loop, only the layers that repay a call are scaled."""

import numpy as np

import vaikit
from tests.graph.building import parse, random
from tests.transformers.models import sqnr
from vaikit.ir.sessions import plain_session

WIDTH, WORDS = 64, 16384
DECODER = f"""decoder (float[1,3,{WIDTH}] memory) => (float[3,1,1,{WORDS}] scores) {{
    cache, scores = Loop(steps, yes, memory) <body = step (int64 i, bool going, float[1,t,{WIDTH}] past) => (
        bool more, float[1,u,{WIDTH}] grown, float[1,1,{WORDS}] logits) {{
        more = Identity(going)
        row = Gather<axis=1>(memory, i)
        x = Unsqueeze(row, one)
        [projection] q = MatMul(x, small)
        grown = Concat<axis=1>(past, q)
        keys = Transpose<perm=[0,2,1]>(grown)
        products = MatMul(q, keys)
        weights = Softmax(products)
        mixed = MatMul(weights, grown)
        stream = Add(x, mixed)
        normal = LayerNormalization(stream, gain)
        [vocabulary] logits = MatMul(normal, large)
    }}>
}}"""


def test_the_vocabulary_is_scaled_and_the_small_layer_stays(tmp_path):
    gain = np.where(np.arange(WIDTH) == 3, 100, 1).astype(np.float32)
    weights = {"small": random(WIDTH, WIDTH) / 8, "large": random(WIDTH, WORDS) / gain[:, None]}
    proto = parse(DECODER, steps=np.array(3), yes=np.array(True), one=np.array([1]), gain=gain, **weights)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    memory = random(9, 3, WIDTH)
    deployment = vaikit.compile(tmp_path / "model.onnx", "KV260", calib=memory[1:], output=tmp_path / "out")
    scaled = [each["layers"] for each in deployment.report["rewrites"] if each["rule"] == "scale_for_outliers"]
    assert scaled == [["vocabulary"]]
    exact = plain_session(proto).run(None, {"memory": memory[:1]})[0]
    assert sqnr(exact, deployment.run(memory[:1])["scores"]) > 30


def test_scores_that_move_together_keep_their_differences(tmp_path):
    """Every word's weights share one column, which is twenty times what sets them apart."""
    weights = {"small": random(WIDTH, WIDTH) / 8, "large": random(WIDTH, WORDS) + 20 * random(WIDTH, 1)}
    constants = {"steps": np.array(3), "yes": np.array(True), "one": np.array([1]), "gain": np.ones(WIDTH, np.float32)}
    proto = parse(DECODER, **constants, **weights)
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    memory = random(9, 3, WIDTH)
    deployment = vaikit.compile(tmp_path / "model.onnx", "KV260", calib=memory[1:], output=tmp_path / "out")
    exact, found = plain_session(proto).run(None, {"memory": memory[:1]})[0], deployment.run(memory[:1])["scores"]
    differences = exact - exact.mean(-1, keepdims=True)
    assert deployment.report["dpu_subgraphs"] == 1
    assert sqnr(differences, differences + (found - exact)) > 28
