"""Each opset's way of writing an operator gives what onnxruntime computes from the file itself."""

import numpy as np
import onnx
import pytest

from tests.graph.building import integers, op_types, parse, random, read, run
from vaikit.errors import ModelError
from vaikit.ir.export import to_standard_onnx
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import static_shape
from vaikit.transforms.simplify import simplify

IMAGE = random(2, 4, 5, 6)
CONSTANTS = {
    "channels": random(4),
    "positive": np.abs(random(4)) + 1,
    "width": random(6),
    "filters": random(3, 4, 1, 1),
    "empty": np.float32([]),
    "twice": np.float32([1, 1, 2, 2]),
    "half": np.float32([1, 1, 0.6, 0.6]),
    "mixed": np.float32([1, 1, 0.6, 2]),
    "sizes": integers(2, 4, 3, 9),
    "spatial": integers(2, -1),
    "three_nine": integers(3, 9),
    "pads": integers(1, 2, 3, 0),
    "block": integers(2, 2),
    "image": integers(6, 7),
    "columns": integers(2, 4, 30),
    "pairs": integers(2, 4, 15, 2),
    "uneven": integers(2, 4),
    "three": np.array(3),
    "one": np.array(1),
    "step": np.array(0.05, np.float32),
    "zero16": np.array(3, np.int16),
}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="nearest", scales=[1.0, 1.0, 2.0, 3.0]>(x)'),
        (9, 'y = Upsample<mode="linear">(x, twice)'),
        (9, "y = Slice<starts=[1, 0], ends=[3, -1], axes=[1, 3]>(x)"),
        (9, "y = Clip<min=0.0, max=0.5>(x)"),
        (9, "y = Clip<max=0.5>(x)"),
        (9, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 0, 1], value=1.5>(x)"),
        (9, "y, places = TopK<k=2>(x)"),
        (9, "y, mask = Dropout<ratio=0.3>(x)"),
        (8, "y = BatchNormalization<spatial=1>(x, channels, channels, channels, positive)"),
        (9, "y = ImageScaler<scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]>(x)"),
        (10, "y = Resize(x, half)"),
        (10, "y = Resize(x, mixed)"),
        (11, "y = Resize(x, empty, empty, sizes)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis=3>(x)"),
        (11, "a, y = Split<axis=1, split=[1, 3]>(x)"),
        (11, "a = Unsqueeze<axes=[1, -1]>(x) b = Squeeze<axes=[1]>(a) y = ReduceSum<axes=[2]>(b)"),
        (11, "s = SplitToSequence<axis=2, keepdims=0>(x) y = SequenceAt(s, one)"),
        (11, "s = SplitToSequence<axis=3>(x, uneven) y = SequenceAt(s, one)"),
        (11, "s = SplitToSequence<axis=2>(x, three) y = SequenceAt(s, one)"),
        (11, "a = Neg(x) s = SequenceConstruct(x, a) y = ConcatFromSequence<axis=-1, new_axis=1>(s)"),
        (18, "y = ReduceMean<keepdims=0>(x, spatial)"),
        (18, "y = ReduceMax<noop_with_empty_axes=1>(x)"),
        (18, "a, b, y = Split<axis=2, num_outputs=3>(x)"),
        (18, 'y = Pad<mode="reflect">(x, pads, , spatial)'),
        (18, 'y = Resize<mode="linear", axes=[2, 3]>(x, , , three_nine)'),
        (18, 'y = Resize<mode="linear", antialias=1>(x, , half)'),
        (18, "y = Mish(x)"),
        (18, "y = CenterCropPad<axes=[2, 3]>(x, three_nine)"),
        (18, "a = Reshape(x, columns) y = Col2Im(a, image, block)"),
        (19, 'y = Pad<mode="wrap">(x, pads, , spatial)'),
        (19, "y = AveragePool<kernel_shape=[2, 2], dilations=[1, 1]>(x)"),
        (20, 'y = Gelu<approximate="tanh">(x)'),
        (20, "a = Reshape(x, pairs) y = DFT(a, , one)"),
        (20, "a = Greater(x, step) b = ReduceMin(a, spatial) y = Cast<to=1>(b)"),
        (21, "y = GroupNormalization<num_groups=2>(x, channels, positive)"),
        (21, "a = QuantizeLinear(x, step, zero16) y = DequantizeLinear(a, step, zero16)"),
        (21, "a = QuantizeLinear<output_dtype=3>(x, step) y = DequantizeLinear(a, step)"),
        (23, "y = RMSNormalization(x, width)"),
        (23, "y = Attention<is_causal=1>(x, x, x)"),
        (17, "y = com.microsoft.BiasGelu(x, width)"),
        (17, "y = com.microsoft.FastGelu(x)"),
        (17, "y = com.microsoft.QuickGelu(x)"),
        (17, 'y = com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.2]>(x, filters)'),
    ],
)
def test_an_operator_becomes_opset_17(tmp_path, opset, body):
    used = {name: array for name, array in CONSTANTS.items() if name in body}
    proto = parse(f"g (float[2,4,5,6] x) => (float[] y) {{ {body} }}", opset, **used)
    (expected,) = run(proto, x=IMAGE)
    model = read(proto, tmp_path)
    simplify(model)
    assert all(node.domain == "" for node in model.graph)
    assert static_shape(model.graph.outputs[0]) == expected.shape
    onnx.checker.check_model(to_standard_onnx(model))
    np.testing.assert_allclose(run(model, x=IMAGE)[0], expected, atol=1e-5)


def test_broadcasting_from_before_opset_7(tmp_path):
    text = "g (float[2,4,5,6] x) => (float[] y) { a = Mul<broadcast=1, axis=1>(x, c) y = PRelu(a, c) }"
    factors = random(4)[:, None, None]
    scaled = IMAGE * factors
    model = read(parse(text, 6, c=random(4)), tmp_path)
    np.testing.assert_allclose(run(model, x=IMAGE)[0], np.where(scaled > 0, scaled, scaled * factors))


def test_an_stft_of_rank_2_as_pytorch_writes_it(tmp_path):
    text = "g (float[1,64] x) => (float[] y) { y = STFT<onesided=1>(x, hop, window) }"
    model = read(parse(text, hop=np.array(16), window=np.ones(32, np.float32)), tmp_path)
    signal = random(1, 64)
    assert static_shape(model.graph.outputs[0]) == (1, 3, 17, 2)
    np.testing.assert_allclose(run(model, x=signal)[0][0, 1, :, 0], np.fft.rfft(signal[0, 16:48]).real, atol=1e-4)


def test_loop_bodies_are_converted_too(tmp_path):
    text = """g (float[2,4,5,6] x) => (float[] y) {
        y = Loop(three, yes, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
            d = Identity(c) soft = Softmax<axis=2>(v) sum = ReduceSum<axes=[1]>(x) w = Add(soft, sum)
        }>
    }"""
    proto = parse(text, 11, three=np.array(3), yes=np.array(True))
    np.testing.assert_allclose(run(read(proto, tmp_path), x=IMAGE)[0], run(proto, x=IMAGE)[0], atol=1e-5)


def test_functions_are_inlined_as_the_layer_that_calls_them(tmp_path):
    functions = """<domain: "custom", opset_import: ["": 17]>
    Leaky <slope: float = 0.5> (a) => (b) { t = LeakyRelu<alpha: float = @slope>(a) b = Neg(t) }"""
    text = "g (float[2] x) => (float[] y) { [first] a = custom.Leaky(x) [second] y = custom.Leaky<slope=0.25>(a) }"
    model = read(parse(text, functions=functions), tmp_path)
    assert [layers_of(node) for node in model.graph] == [("first",)] * 2 + [("second",)] * 2
    assert run(model, x=np.float32([8, -8]))[0].tolist() == [2, -4]


def test_pytorch_modules_are_layers(tmp_path):
    proto = parse("g (float[2] x) => (float[] y) { [node_relu] y = Relu(x) }")
    proto.graph.node[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'stem', 'stem.act', 'relu']")
    assert layers_of(read(proto, tmp_path).graph[0]) == ("node_relu", "stem.act")


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_widths_compute_in_float32(tmp_path, name, dtype):
    proto = parse(f"g ({name}[1,4,5,6] x) => ({name}[] y) {{ y = Conv(x, w) }}", w=random(3, 4, 1, 1).astype(dtype))
    model = read(proto, tmp_path)
    interface = interface_of(model)
    assert {port.dtype for port in (*interface.inputs, *interface.outputs)} == {np.dtype(dtype).name}
    expected = np.einsum("nchw,oc->nohw", IMAGE[:1], random(3, 4).astype(dtype).astype(np.float32))
    np.testing.assert_allclose(run(model, x=IMAGE[:1])[0], expected, atol=1e-5, strict=True)


UNKNOWN = """g (float[N,4] x) => (float[] y) {
    [first] a = custom.Double(x)
    [middle] b = Relu(a)
    [second] c = custom.Double(b)
    [unused] d = custom.Other(c)
    i = Cast<to=6>(c)
    [bits] j = BitwiseNot(i)
    y = Cast<to=1>(j)
}"""


def test_every_node_that_nothing_can_run_is_named(tmp_path):
    with pytest.raises(ModelError, match="--bind") as refusal:
        read(parse(UNKNOWN, 18), tmp_path)
    assert "custom::Double is an unknown operator: 'first', 'second'" in str(refusal.value)
    assert "BitwiseNot came with opset 18 and has no equal in opset 17: 'bits'" in str(refusal.value)
    assert "unused" not in str(refusal.value)


def test_an_operator_is_bound_by_its_name(tmp_path):
    (tmp_path / "code.py").write_text("def double(x):\n    return 2 * x\n")
    model = read(parse(UNKNOWN, 18), tmp_path, bindings={"Double": f"{tmp_path}/code.py:double"}, outputs=("second",))
    assert op_types(model.graph) == ["Python", "Relu", "Python"]
    assert static_shape(model.graph.outputs[0]) == (1, 4)
    assert not interface_of(model).independent_samples  # Nothing is known of what the function does.
    with pytest.raises(ModelError, match="Did you mean 'first'"):
        read(parse(UNKNOWN, 18), tmp_path, bindings={"frist": "gather_tree"})


def test_an_operator_may_be_bound_beside_all_of_its_nodes(tmp_path):
    (tmp_path / "code.py").write_text("def double(x):\n    return 2 * x\ndef negate(x):\n    return -x\n")
    bindings = {"only": f"{tmp_path}/code.py:negate", "Relu": f"{tmp_path}/code.py:double"}
    model = read(parse("g (float[1,4] x) => (float[] y) { [only] y = Relu(x) }"), tmp_path, bindings=bindings)
    assert [node.attributes.get_string("function") for node in model.graph] == ["negate"]


def test_onnxruntime_operators_stay_with_a_warning(tmp_path):
    text = """g (float[N,3,4] x) => (float[] y) {
        a = com.microsoft.SkipLayerNormalization(x, x, scale) y = MatMul(a, w)
    }"""
    notes = []
    model = read(parse(text, scale=random(4), w=random(4, 2)), tmp_path, notes)
    assert static_shape(model.graph.outputs[0]) == (1, 3, 2)
    assert [note.level for note in notes if "SkipLayerNormalization" in note.text] == ["warning"]
