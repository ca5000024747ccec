"""ONNX files through the whole product, against onnxruntime on the file itself."""

import numpy as np
import onnx
import pytest

import vaikit
from tests.graph.building import parse, random, run
from tests.graph.deploying import deployed
from tests.graph.random_models import random_model
from tests.shared_data import SHARED, needs_shared
from vaikit.errors import VaikitError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BOARDS = ("ZCU104", "Ultra96", "ZUBoard")


def saved(proto, folder):
    onnx.save(proto, folder / "net.onnx")
    return folder / "net.onnx"


def ops_on(report, device):
    return [[node["op"] for node in part["nodes"]] for part in report["subgraphs"] if part["device"] == device]


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 200))])
def test_a_random_model(tmp_path, seed):
    proto = random_model(seed, 6 + seed % 20)
    sizes = {port.name: [dim.dim_value for dim in port.type.tensor_type.shape.dim[1:]] for port in proto.graph.input}
    feeds = {name: random(3, *shape) for name, shape in sizes.items()}
    options = {"shape": {name: (2, *shape) for name, shape in sizes.items()}} if seed % 5 == 0 else {}
    path = saved(proto, tmp_path)
    report = deployed(path, tmp_path, feeds, run(proto, **feeds), BOARDS[seed % 3], allow_cpu_only=True, **options)
    for part in report["subgraphs"]:
        assert all(bool(node["reasons"]) == (part["device"] == "CPU") for node in part["nodes"])


SEQUENCE = "g (float[N,4,T] audio) => (float[] y) { a = Conv(audio, w) y = Relu(a) }"


def test_an_unknown_length_names_the_shape_that_would_move_it(tmp_path):
    proto = parse(SEQUENCE, w=random(8, 4, 3))
    path, feeds = saved(proto, tmp_path), {"audio": random(2, 4, 9)}
    with pytest.raises(VaikitError, match="--shape audio=1,4,"):
        vaikit.compile(path, "ZCU104", output=tmp_path / "out")
    assert not ops_on(deployed(path, tmp_path, feeds, run(proto, **feeds), allow_cpu_only=True), "DPU")


@pytest.mark.parametrize("length", [9, 20])
def test_several_lengths(tmp_path, length):
    proto, feeds = parse(SEQUENCE, w=random(8, 4, 3)), {"audio": random(2, 4, length)}
    vaikit.compile(saved(proto, tmp_path), "ZCU104", output=tmp_path / "out", shape=[(1, 4, 9), (1, 4, 20)])
    result = vaikit.load(tmp_path / "out", "float").run(feeds)["y"]
    np.testing.assert_allclose(result, run(proto, **feeds)[0], atol=1e-5)


def test_a_batch_that_mixes_is_not_run_in_pieces(tmp_path):
    proto = parse("g (float[N,4] x) => (float[] y) { a = MatMul(x, w) y = Softmax<axis=0>(a) }", w=random(4, 8))
    path, feeds = saved(proto, tmp_path), {"x": random(3, 4)}
    with pytest.raises(VaikitError, match="--shape"):
        vaikit.compile(path, "ZCU104", output=tmp_path / "out").run(feeds)
    assert ops_on(deployed(path, tmp_path, feeds, run(proto, **feeds), shape=(3, 4)), "DPU")


def test_a_bicubic_shrink_of_a_channels_last_image(tmp_path):
    text = """g (float[N,9,9,4] x) => (float[] y) {
        a = MatMul(x, w)
        b = Transpose<perm=[0, 3, 1, 2]>(a)
        c = Resize<mode="cubic">(b, , scales)
        y = Transpose<perm=[0, 2, 3, 1]>(c)
    }"""
    proto, feeds = parse(text, w=random(4, 3), scales=np.float32([1, 1, 0.6, 0.6])), {"x": random(2, 9, 9, 4)}
    assert ops_on(deployed(saved(proto, tmp_path), tmp_path, feeds, run(proto, **feeds)), "DPU")


def test_without_data_the_tokens_are_not_all_padding(tmp_path):
    text = "g (int64[N,4] x) => (float[] y) { mask = Cast<to=1>(x) a = Div(mask, mask) y = MatMul(a, w) }"
    report = vaikit.compile(saved(parse(text, w=random(4, 8)), tmp_path), "ZCU104", output=tmp_path / "out").report
    assert report["accuracy"]["output_sqnr_db"]["y"] > 25


def test_without_data_the_noise_suits_the_models_own_rescaling(tmp_path):
    text = "g (float[N,16] x) => (float[] y) { a = Div(x, half) b = Sub(a, one) y = MatMul(b, w) }"
    proto = parse(text, half=np.float32([127.5]), one=np.float32([1]), w=random(16, 8))
    pixels = np.random.default_rng(0).uniform(0, 255, (4, 16)).astype(np.float32)
    result = vaikit.compile(saved(proto, tmp_path), "ZCU104", output=tmp_path / "out").run(pixels)["y"]
    (expected,) = run(proto, x=pixels)
    np.testing.assert_allclose(result, expected, atol=0.1 * np.abs(expected).max())


def test_half_precision_goes_in_and_comes_out(tmp_path):
    proto = parse("g (float16[N,4] x) => (float16[] y) { y = MatMul(x, w) }", w=random(4, 8).astype(np.float16))
    feeds = {"x": random(3, 4).astype(np.float16)}
    assert ops_on(deployed(saved(proto, tmp_path), tmp_path, feeds, run(proto, **feeds)), "DPU")


def test_a_decoder_projects_its_memory_once_in_the_encoders_call(tmp_path):
    text = """g (float[N,5,8] x, int64 steps) => (float[] y) {
        memory = MatMul(x, w)
        y = Loop(steps, yes, x) <body = b (int64 i, bool c, float[] state) => (bool d, float[] next) {
            d = Identity(c)
            keys = MatMul(memory, k)
            values = MatMul(memory, v)
            turned = Transpose<perm=[0, 2, 1]>(keys)
            scores = MatMul(state, turned)
            weights = Softmax(scores)
            next = MatMul(weights, values)
        }>
    }"""
    weights = {name: random(8, 8, seed=seed) / 3 for seed, name in enumerate("wkv")}
    proto, feeds = parse(text, yes=np.array(True), **weights), {"x": random(2, 5, 8), "steps": np.array(3)}
    (on_dpu,) = ops_on(deployed(saved(proto, tmp_path), tmp_path, feeds, run(proto, **feeds)), "DPU")
    assert on_dpu.count("Conv") == 3


@needs_shared
@pytest.mark.slow
def test_basic_pitch(tmp_path):
    path = SHARED / "models" / "public" / "basic_pitch.onnx"
    proto = onnx.load(path)
    feeds = {proto.graph.input[0].name: random(2, 43844, 1) / 4}
    assert deployed(path, tmp_path, feeds, run(proto, **feeds))["dpu_mac_share"] > 0.9
