"""The fixed-point operators that AMD's compiler writes and vaikit does not, against their definitions in NumPy."""

import numpy as np
import pytest

from tests.vitis.files import compiled_operator, rounded
from tests.vitis.graphs import TARGET, constant
from vaikit import codegen, sim, vitis
from vaikit.errors import ModelError
from vaikit.ir.dpu_graph import Tensor
from vaikit.reference import execute
from vaikit.xmodel.assemble import reassemble

SHAPE = (1, 8, 6, 12)
A, B, C = Tensor("a", SHAPE, 4), Tensor("b", SHAPE, 5), Tensor("c", SHAPE, 3)
GATE = Tensor("gate", (1, 1, 1, 12), 7)
INTEGERS = {
    tensor.name: np.random.default_rng(seed).integers(-128, 128, tensor.shape, np.int8)
    for seed, tensor in enumerate((A, B, C, GATE))
}
INTEGERS["a"][0, 0] = INTEGERS["a"][0, 0, :, :1]  # Ties, for argmax.
a, b, c, gate = (INTEGERS[tensor.name] * 2.0**-tensor.position for tensor in (A, B, C, GATE))
WEIGHTS, BIAS = constant((5, 3, 3, 12), 9, "weights"), constant((5,), 5, "bias")
GROUPED, MULTIPLIED = constant((6, 1, 1, 4), 8, "weights"), constant((2, 1, 1, 12), 7, "weights")
POINTWISE, WINDOW = {"kernel": [1, 1], "stride": [1, 1]}, {"kernel": [3, 3], "stride": [1, 1]}


def real(tensor):
    return tensor.data * 2.0**-tensor.position


def convolved(image):
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (1, 2))
    return np.einsum("nyxchw,ohwc->nyxo", windows, real(WEIGHTS)) + real(BIAS)


def hard_sigmoid(values):
    return rounded(np.maximum(values + 3, 0) * 2731 / 2**14, 7) / 128


def padded(image, rows=(0, 0), columns=(0, 0), channels=(0, 0), **options):
    return np.pad(image, ((0, 0), rows, columns, channels), **options)


def moved_right(image, distance):
    return padded(image, columns=(distance, 0))[:, :, : image.shape[2]]


def blocks(image):
    """Axes: row, column, row in block, column in block, channel."""
    return image.reshape(4, 2, 3, 2, 12).transpose(0, 2, 1, 3, 4)


def case(op_type, inputs, expected, position=4, weights=None, bias=None, **attributes):
    arguments = {"input": inputs} | {name: [each] for name, each in (("weights", weights), ("bias", bias)) if each}
    file = compiled_operator(op_type, arguments, expected.shape, position, **attributes)
    return file, rounded(expected, position)


def conv_case(expected, position=4, **attributes):
    return case("conv2d-fix", [A], expected, position, WEIGHTS, BIAS, **WINDOW | attributes)


before_gate = rounded(convolved(a), 3) / 8
CASES = {
    "negative pads": conv_case(convolved(a[:, 1:, :-1]), pad=[0, -1, -1, 0]),
    "unused pads": conv_case(convolved(padded(a, (1, 1), (1, 1)))[:, ::2, ::2], pad=[1, 1, 1, 1], stride=[2, 2]),
    "relu6 clips at 96": conv_case(np.clip(convolved(a), 0, 12), 3, nonlinear="RELU6"),
    "prelu of 26/256": conv_case(
        np.maximum(convolved(a), convolved(a) * 26 / 256), nonlinear="PRELU", prelu_in=26, prelu_shift=8
    ),
    "fused hard sigmoid": conv_case(
        hard_sigmoid(before_gate), 7, nonlinear="HSIGMOID", hsigmoid_in=3, shift_hsigmoid=10
    ),
    "fused hard swish": conv_case(
        before_gate * hard_sigmoid(before_gate), nonlinear="HSWISH", hsigmoid_in=3, shift_hsigmoid=10, shift_hswish=6
    ),
    "groups": case(
        "conv2d-fix",
        [A],
        np.einsum("nyxgc,goc->nyxgo", a.reshape(1, 8, 6, 3, 4), real(GROUPED).reshape(3, 2, 4)).reshape(1, 8, 6, 6),
        weights=GROUPED,
        group=3,
        **POINTWISE,
    ),
    "depth multiplier": case(
        "depthwise-conv2d-fix",
        [A],
        (a[..., None] * real(MULTIPLIED)[:, 0, 0].T).reshape(1, 8, 6, 24),
        weights=MULTIPLIED,
        **POINTWISE,
    ),
    "pool that overhangs": case(
        "pool-fix",
        [A],
        np.max([padded(a, (0, 1), constant_values=-8)[:, row : row + 7 : 2] for row in range(3)], 0),
        type="MAX",
        kernel=[1, 3],
        stride=[1, 2],
    ),
    "maximum of rows": case("reduction_max-fix", [A], a.max(1), axis=[1], keep_dims=False),
    "maximum of channels": case("reduction_max-fix", [A], a.max(3, keepdims=True), 3, axis=[-1], keep_dims=True),
    "maximum of both": case("reduction_max-fix", [A], a.max((2, 3)), axis=[2, 3], keep_dims=False),
    "argmax": case("argmax-fix", [A], a.argmax(3)[..., None], 0, axis=-1),
    "sum of three": case("eltwise-fix", [A, B, C], np.maximum(a + b + c, 0), 2, nonlinear="RELU"),
    "sum with a broadcast": case("eltwise-fix", [B, GATE], b + gate, type="ADD"),
    "relu alone": case("eltwise-fix", [A], np.maximum(a, 0), 5, type="RELU"),
    "gate first": case("depthwise-fix", [GATE, A], a * gate, type="MUL"),
    "constant gate": case("depthwise-fix", [A, Tensor("k", GATE.shape, 7, INTEGERS["gate"])], a * gate),
    "hard swish": case("hard-swish-fix", [A], a * hard_sigmoid(a)),
    "correlation 1-D": case(
        "correlation1d_elemwise-fix", [A, B], np.stack([a * moved_right(b, d) for d in range(3)], 3), 2, pad_size=2
    ),
    "correlation 2-D": case(
        "correlation2d_elemwise-fix",
        [A, B],
        np.stack([a * padded(b, (1, 1), (1, 1))[:, y : y + 8, x : x + 6] for y in range(3) for x in range(3)], 3),
        2,
        pad_size=1,
    ),
    "cost volume": case(
        "cost_volume-fix",
        [A, B],
        np.stack([np.concatenate([a * (np.arange(6) >= d)[:, None], moved_right(2 * b, d)], 3) for d in range(3)], 3),
        maxdisp=12,
    ),
    "reshape that rescales": case("reshape-fix", [A], a.reshape(1, 48, 12), 3),
    "slice of channels": case(
        "strided_slice-fix", [A], a[:, 1:, -4:, 1::3], begin=[0, 1, -4, 1], end=[1, 99, 6, 12], strides=[1, 1, 1, 3]
    ),
    "pad of channels": case(
        "pad-fix", [A], padded(a, (1, 0), (0, 2), (3, 1)), paddings=[0, 0, 1, 0, 0, 2, 3, 1], mode="CONSTANT"
    ),
    "downsample": case("downsample-fix", [A], a[:, :6:3, ::2], scale=[2.0, 3.0], mode="BILINEAR"),
    "pixel shuffle": case(
        "pixel-shuffle-fix",
        [A],
        a.reshape(8, 6, 3, 2, 2).transpose(0, 3, 1, 4, 2).reshape(1, 16, 12, 3),
        scale=2,
        upscale=True,
    ),
    "pixel unshuffle": case(
        "pixel-shuffle-fix", [A], blocks(a).transpose(0, 1, 4, 2, 3).reshape(1, 4, 3, 48), scale=2, upscale=False
    ),
    "reorg": case(
        "reorg-fix", [A], blocks(a[:, [0, 2, 1, 3, 4, 6, 5, 7]]).reshape(1, 4, 3, 48), scale=2, reverse=False
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_new_code_computes_the_operator(name):
    file, expected = CASES[name]
    (graph,) = vitis.dpu_graphs(file)
    ports = {tensor.name: INTEGERS[tensor.name.partition("(")[0]] for tensor in graph.inputs}
    (result,) = execute(graph, ports).values()
    np.testing.assert_array_equal(result, expected, strict=True)
    rebuilt = reassemble(file, [(graph, codegen.generate(graph, TARGET))], TARGET)
    (result,) = sim.simulate(rebuilt, ports).values()
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (case("tanh-fix", [A], a)[0], "no DPU code for this operator"),
        (case("eltwise-fix", [A, B], a, type="DIV")[0], "of type DIV"),
        (conv_case(convolved(a), nonlinear="LEAKYRELU", LEAKYRELU_alpha=0.25)[0], "slope 0.25"),
        (conv_case(convolved(a), stride=[0, 1])[0], r"its stride is \[0, 1\]"),
        (case("upsample-fix", [A], a, mode="NEAREST", scale=[2.0, 2.0])[0], "declares the shape"),
        (case("upsample-fix", [A], a, mode="NEAREST", scale=[1.5, 1.0])[0], "not whole"),
        (case("downsample-fix", [A], a, scale=[2.0, 2.0])[0], "malformed"),
        (case("concat-fix", [A, B], a)[0], "malformed"),
    ],
)
def test_a_form_that_cannot_be_rebuilt_is_refused_by_name(file, cause):
    with pytest.raises(ModelError, match=f"operator 'operator'.*{cause}"):
        vitis.dpu_graphs(file)
