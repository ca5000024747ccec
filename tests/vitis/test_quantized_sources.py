"""A quantized source compiles with no data into one DPU subgraph, and gives what the file gives."""

import contextlib
import warnings

import numpy as np
import onnx
import pytest

import vaikit
from tests.graph.building import parse, random, run
from tests.odd_graphs.checking import sqnr_db
from vaikit.frontends import read_model


class Source:
    """Writes a model in ONNX's text form. Each method returns the name of its result."""

    def __init__(self, shape, opset=17):
        self.shape, self.opset, self.lines, self.constants = shape, opset, [], {}
        self.random = np.random.default_rng(0)

    def op(self, op_type, *operands):
        names = []
        for operand in operands:
            if not isinstance(operand, str):
                self.constants[f"c{len(self.constants)}"] = np.asarray(operand)
            names.append(operand if isinstance(operand, str) else f"c{len(self.constants) - 1}")
        self.lines.append(f"t{len(self.lines)} = {op_type}({', '.join(names)})")
        return f"t{len(self.lines) - 1}"

    def fix(self, x, position):
        grid = np.float32(2.0**-position), np.int8(0)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)

    def weights(self, position, *shape):
        return (self.random.integers(-60, 60, shape) * 2.0**-position).astype(np.float32)

    def save(self, result, path):
        text = f"g (float{list(self.shape)} x) => (float[] y) {{ {' '.join(self.lines)} y = Identity({result}) }}"
        proto = parse(text, self.opset, **self.constants)
        onnx.save(proto, path)
        return proto


def deployed(path, folder, x, inexact=False, **options):
    """Returns the int8 result. Any warning is an error, but for the one that an `inexact` narrow rounding must give."""
    expected = pytest.warns(match="fewer than 8 bits") if inexact else contextlib.nullcontext()
    with warnings.catch_warnings(action="error"), expected:
        deployment = vaikit.compile(path, "ZCU104", output=folder / "out", placement="dpu", **options)
    parts = deployment.report["subgraphs"]
    assert [part["device"] for part in parts].count("DPU") == 1
    assert {node["op"] for part in parts if part["device"] == "CPU" for node in part["nodes"]} <= {
        "Transpose",
        "Reshape",
    }
    return vaikit.load(deployment.folder, "reference").run(x)["y"]


def pixels(shape):
    """Returns samples in 0..255, far from the noise that stands in for missing data, and on the input's grid."""
    spans, floors = np.float32([[255, 255, 120, 30, 0, 0], [0, 0, 130, 60, 250, 10]]).reshape(2, -1, 1, 1, 1)
    return (spans * np.random.default_rng(1).random((6, *shape[1:]), np.float32) + floors) // 2 * 2


def conv(s, x, channels=4, position=8):
    return s.op("Conv", x, s.weights(position, 4, channels, 1, 1))


# Each case has the number of steps by which the result may differ: 2 where two roundings of full size add up.
SPLIT = {
    "large_average": ((1, 2, 122, 122), lambda s, x: s.op("GlobalAveragePool", x), 1),
    "long_average": ((1, 2, 1, 1031), lambda s, x: s.op("GlobalAveragePool", x), 1),
    "large_maximum": ((1, 2, 300, 40), lambda s, x: s.op("GlobalMaxPool", x), 0),
    "average_at_borders": ((1, 4, 6, 6), lambda s, x: s.op("AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>", x), 2),
    "bilinear": ((1, 4, 5, 5), lambda s, x: s.op('Resize<mode="linear">', x, "", np.float32([1, 1, 2, 2])), 1),
    "difference": ((1, 4, 4, 4), lambda s, x: s.op("Sub", x, s.fix(conv(s, x), -1)), 1),
    "leaky_after_rounding": ((1, 4, 4, 4), lambda s, x: s.op("LeakyRelu<alpha=0.2>", s.fix(conv(s, x), -1)), 1),
    "leaky_after_sums": ((1, 4, 4, 4), lambda s, x: s.op("LeakyRelu<alpha=0.2>", conv(s, x, position=5)), 1),
    "prelu": ((1, 4, 4, 4), lambda s, x: s.op("PRelu", conv(s, x, position=6), random(4, 1, 1) / 3), 1),
    "clip": ((1, 4, 4, 4), lambda s, x: s.op("Clip", conv(s, x), np.float32(-5), np.float32(70)), 1),
    "idle_clip": ((1, 4, 4, 4), lambda s, x: s.op("Clip", conv(s, x), np.float32(-1e9), np.float32(1e9)), 1),
    "hard_swish": ((1, 4, 4, 4), lambda s, x: s.op("HardSwish", conv(s, x)), 1),
    "wide_kernel": ((1, 2, 20, 20), lambda s, x: s.op("Conv", x, s.weights(11, 4, 2, 19, 19)), 2),
    "many_channels": ((1, 4400, 3, 3), lambda s, x: s.op("Conv", x, s.weights(13, 2, 4400, 3, 3)), 2),
}


@pytest.mark.parametrize("case", SPLIT)
def test_what_a_rewrite_adds_takes_its_position_from_the_file(tmp_path, case):
    shape, layer, steps = SPLIT[case]
    source, x = Source(shape), pixels(shape)
    proto = source.save(source.fix(layer(source, source.fix("x", -1)), -1), tmp_path / "net.onnx")
    expected = np.concatenate([run(proto, x=sample[None])[0] for sample in x])
    assert expected.std() > 8
    assert np.abs(deployed(tmp_path / "net.onnx", tmp_path, x) - expected).max() <= 2 * steps


def dead_layer(s, x, weights, dead, back, result=6):
    hidden = s.fix(s.op("Relu", s.op("Conv", x, s.weights(weights, 4, 4, 1, 1), s.weights(weights, 4))), dead)
    return s.fix(s.op("Conv", hidden, s.weights(back, 4, 4, 1, 1), s.weights(8, 4)), result)


EXTREME = {
    "dead": lambda s, x: s.op("Add", x, dead_layer(s, x, 45, 51, -27)),
    "tiny_but_alive": lambda s, x: dead_layer(s, x, 75, 72, -60, 5),
    "added_to_a_live_tensor": lambda s, x: s.op("Add", x, s.fix(conv(s, x, position=45), 43)),
    "joined_to_a_live_tensor": lambda s, x: s.op("Concat<axis=1>", x, s.fix(conv(s, x, position=45), 43)),
    "finer_than_its_sums": lambda s, x: s.op("Conv", x, np.float32([127, -127, 1, 0]).reshape(1, 4, 1, 1)),
}


@pytest.mark.parametrize("case", EXTREME)
def test_extreme_positions(tmp_path, case):
    source, x = Source((1, 4, 4, 4)), np.rint(random(1, 4, 4, 4) * 16) / 64
    x[:, 1] = x[:, 0]
    position = 8 if case == "finer_than_its_sums" else 6
    proto = source.save(source.fix(EXTREME[case](source, source.fix("x", 6)), position), tmp_path / "net.onnx")
    found, expected = deployed(tmp_path / "net.onnx", tmp_path, x), run(proto, x=x)[0]
    assert expected.std() > 0.1
    assert np.abs(found - expected).max() <= 2.0**-position * (2 if case == "tiny_but_alive" else 1)

    rebuilt = vaikit.compile(tmp_path / "out" / "net.xmodel", "DPUCZDX8G_ISA1_B1024", output=tmp_path / "again")
    assert "every byte that the old machine code gives" in str(rebuilt.report["notes"])


def clipped_pair(s, x, step, bits, signed):
    """This is Brevitas's QCDQ."""
    kind = np.int8 if signed else np.uint8
    ends = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    grid = step, np.zeros_like(step, kind)
    return s.op("DequantizeLinear", s.op("Clip", s.op("QuantizeLinear", x, *grid), *map(kind, ends)), *grid)


def typed_pair(s, x, step, bits, signed):
    zero = np.zeros(
        (), onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, f"{'U' * (1 - signed)}INT{bits}"))
    )
    return s.op("DequantizeLinear", s.op("QuantizeLinear", x, step, zero), step, zero)


def qonnx(s, x, step, bits, signed):
    return s.op(f"qonnx.custom_op.general.Quant<signed={signed}, narrow=0>", x, step, np.float32(0), np.float32(bits))


def in_numpy(x, step, bits, signed):
    if (bits, signed) == (1, 1):
        return np.where(x >= 0, step, -step)
    return np.rint(x / step).clip(-signed * 2 ** (bits - 1), 2 ** (bits - signed) - 1) * step


@pytest.mark.parametrize(
    ("form", "step", "bits", "signed", "least_db"),
    [
        (qonnx, 2**-5, 8, 1, 99),
        (qonnx, 2**-6, 8, 0, 30),
        (qonnx, 2**-2, 3, 1, 99),
        (qonnx, 0.3, 2, 0, 20),
        (qonnx, 0.5, 1, 1, 99),
        (qonnx, 0.013, 8, 1, 25),
        (qonnx, 0.007, 8, 0, 25),
        (clipped_pair, 2**-3, 4, 0, 99),
        (clipped_pair, [[[0.11]], [[0.2]], [[0.07]], [[0.15]]], 5, 1, 20),
        (typed_pair, 2**-3, 4, 1, 99),
        (typed_pair, 2**-12, 16, 1, 30),
    ],
)
def test_any_bit_width_is_one_subgraph(tmp_path, form, step, bits, signed, least_db):
    source, x = Source((1, 4, 8, 8), opset=21), np.rint(random(16, 4, 8, 8) * 32).clip(-128, 127) / 32
    # The bias keeps the sums off the halves, which ONNX rounds to even and the DPU rounds up.
    first, bias, second = (
        source.weights(7, 4, 4, 1, 1) * 2,
        np.full(4, 2**-13, np.float32),
        source.weights(7, 4, 4, 1, 1),
    )
    steps = np.float32(step)
    hidden = form(source, source.op("Conv", source.fix("x", 5), first, bias), steps.squeeze(), bits, signed)
    source.save(source.fix(source.op("Conv", hidden, second, bias), 5), tmp_path / "net.onnx")
    hidden = in_numpy(np.einsum("nihw,oi->nohw", x, first[..., 0, 0]) + 2**-13, steps, bits, signed)
    expected = in_numpy(np.einsum("nihw,oi->nohw", hidden, second[..., 0, 0]) + 2**-13, 2**-5, 8, 1)

    assert sqnr_db(expected[:1], run(read_model(tmp_path / "net.onnx")[0], x=x[:1])[0]) > 50
    # With data, weights that are not on a grid are fitted, which must not undo the file's clipping.
    for calib in (x, None)[: 1 + (bits <= 8)]:
        found = deployed(tmp_path / "net.onnx", tmp_path, x, inexact=bits < 8 and least_db < 99, calib=calib)
        assert sqnr_db(expected, found) > least_db


@pytest.mark.parametrize("version", [1, 2])
def test_brevitas_truncates_an_average(tmp_path, version):
    source, x = Source((1, 4, 2, 2)), np.random.default_rng(0).integers(0, 16, (8, 4, 2, 2)).astype(np.float32) / 4
    quarter, zero, four, six = np.float32([0.25, 0, 4, 6])
    total = source.op("Mul", source.op("GlobalAveragePool", qonnx(source, "x", quarter, 4, 0)), four)
    widths = (six, four) if version == 1 else (six, np.float32(1), four)
    cut = source.op("qonnx.custom_op.general.Trunc<signed=0>", total, quarter, zero, *widths)
    weights = source.weights(7, 4, 4, 1, 1)
    source.save(source.fix(source.op("Conv", cut, weights), 3), tmp_path / "net.onnx")
    whole = np.floor(x.sum((2, 3))) * (quarter if version == 1 else 1)
    expected = in_numpy(whole @ weights[..., 0, 0].T, 2**-3, 8, 1)
    found = deployed(tmp_path / "net.onnx", tmp_path, x, inexact=True)
    np.testing.assert_allclose(found[..., 0, 0], expected, atol=2**-3)


@pytest.mark.parametrize("signed", [0, 1])
def test_a_narrow_rounding_sends_its_many_halves_to_even(tmp_path, signed):
    source, x = Source((1, 4, 8, 8)), np.rint(random(1, 4, 8, 8) * 8) / 2
    mixed = source.op("Conv", qonnx(source, "x", np.float32(0.5), 5, 1), np.rint(random(4, 4, 1, 1) * 2) / 4)
    source.save(qonnx(source, mixed, np.float32(1), 4, signed), tmp_path / "net.onnx")
    (expected,) = run(read_model(tmp_path / "net.onnx")[0], x=x)
    assert len(np.unique(expected)) > 6
    np.testing.assert_array_equal(deployed(tmp_path / "net.onnx", tmp_path, x), expected)
