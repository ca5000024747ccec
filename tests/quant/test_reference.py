"""The reference executor against plain loops in integer and rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from vaikit.errors import DataError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.reference import execute

TWO = Fraction(2)


def integers(random, *shape):
    return random.integers(-128, 128, shape).astype(np.int8)


def run(op, operands, position, constants=()):
    """`operands` and `constants` are (array, position) pairs."""
    inputs = tuple(Tensor(f"x{i}", (1, *array.shape[1:]), at) for i, (array, at) in enumerate(operands))
    tensors = inputs + tuple(Tensor(f"c{i}", array.shape, at, array) for i, (array, at) in enumerate(constants))
    output = Tensor("y", op.output_shape([tensor.shape for tensor in tensors]), position)
    graph = DpuGraph("g", inputs, (output,), (Step("s", op, tensors, output),))
    result = execute(graph, {f"x{i}": array for i, (array, _) in enumerate(operands)})["y"]
    assert result.dtype == np.int8 and result.shape[1:] == output.shape[1:]
    return result


def real(array, position):
    return array.astype(object) * TWO**-position


def rounded(values, position, activation="none"):
    function = {
        "none": lambda x: x,
        "relu": lambda x: max(x, 0),
        "relu6": lambda x: min(max(x, 0), 6),
        "leaky_relu": lambda x: max(x, x * Fraction(26, 256)),
    }[activation]
    return np.vectorize(lambda x: min(127, max(-128, math.floor(function(x) * TWO**position + Fraction(1, 2)))))(values)


def looped_sums(op, image, weights, shape):
    sums = np.zeros((len(image), *shape[1:]), np.int64)
    transposed = "Transpose" in type(op).__name__
    dilations = getattr(op, "dilations", (1, 1))
    near, far = (image, sums) if transposed else (sums, image)
    for y, x, i, j in np.ndindex(*near.shape[1:3], *weights.shape[1:3]):
        row = y * op.strides[0] + i * dilations[0] - op.pads[0]
        column = x * op.strides[1] + j * dilations[1] - op.pads[1]
        if 0 <= row < far.shape[1] and 0 <= column < far.shape[2]:
            source, target = ((y, x), (row, column)) if transposed else ((row, column), (y, x))
            pixel, tap = image[:, *source].astype(np.int64), weights[:, i, j].astype(np.int64)
            sums[:, *target] += pixel * tap if "Depthwise" in type(op).__name__ else pixel @ tap.T
    return sums


@pytest.mark.parametrize("kind", [ops.Conv, ops.DepthwiseConv, ops.ConvTranspose, ops.DepthwiseConvTranspose])
@pytest.mark.parametrize("activation", ["none", "relu", "relu6", "leaky_relu"])
def test_convolutions(kind, activation):
    random = np.random.default_rng(len(kind.__name__) + len(activation))
    for _ in range(4):
        kernel = random.integers(1, 4, 2).tolist()
        pads = [int(random.integers(0, kernel[side % 2])) for side in range(4)]
        extra = {"dilations": tuple(random.integers(1, 3, 2).tolist())}
        if "Transpose" in kind.__name__:
            extra, pads[2] = {}, pads[2] - 1
        op = kind(tuple(random.integers(1, 4, 2).tolist()), tuple(pads), activation, **extra)
        depthwise = "Depthwise" in kind.__name__
        image, weights = integers(random, 2, 5, 6, 3), integers(random, 1 if depthwise else 2, *kernel, 3)
        bias, out, bias_at = (
            integers(random, 3 if depthwise else 2),
            int(random.integers(3, 6)),
            int(random.integers(4, 14)),
        )
        result = run(op, [(image, 5)], out, [(weights, 7), (bias, bias_at)])
        exact = real(looped_sums(op, image, weights, result.shape), 12) + real(bias, bias_at)
        np.testing.assert_array_equal(result, rounded(exact, out, activation))


def test_sums_beyond_float32_are_exact():
    random = np.random.default_rng(0)
    half = random.integers(120, 128, (1, 1, 1, 16000)).astype(np.int8)
    image = np.concatenate([half, half, [[[[1]]]]], 3).astype(np.int8)
    large = random.integers(120, 128, (8, 1, 1, 16000)).astype(np.int8)
    last = integers(random, 8, 1, 1, 1)
    weights = np.concatenate([large, -large, last], 3)
    result = run(ops.Conv(), [(image, 0)], 0, [(weights, 0), (np.zeros(8, np.int8), 0)])
    np.testing.assert_array_equal(result.ravel(), last.ravel())


@pytest.mark.parametrize(("first", "second", "out"), [(3, 3, 2), (2, 3, 3), (7, 2, 4), (0, 15, 1), (4, 5, 7)])
def test_element_wise(first, second, out):
    random = np.random.default_rng(first)
    a, b = integers(random, 2, 3, 4, 5), integers(random, 1, 3, 4, 5)
    grid = TWO ** (min(first, second) + 2)
    floored = [np.vectorize(math.floor, otypes=[object])(x * grid) / grid for x in (real(a, first), real(b, second))]
    np.testing.assert_array_equal(
        run(ops.Add("relu"), [(a, first)], out, [(b, second)]), rounded(sum(floored), out, "relu")
    )
    product = real(a, first) * real(b, second)
    np.testing.assert_array_equal(run(ops.Mul(), [(a, first)], out, [(b, second)]), rounded(product, out))
    gate = integers(random, 2, 1, 1, 5)
    gated = real(a, first) * real(gate, second)
    np.testing.assert_array_equal(run(ops.ChannelMul(), [(a, first), (gate, second)], out), rounded(gated, out))
    lifted = (real(a, first) + 3) * Fraction(2731, 2**14)
    np.testing.assert_array_equal(run(ops.HardSigmoid(), [(a, first)], 7), rounded(lifted, 7, "relu"))
    joined = np.concatenate([real(a, first), real(b, second).repeat(2, 0)], 2)
    np.testing.assert_array_equal(run(ops.Concat(2), [(a, first)], out, [(b, second)]), rounded(joined, out))


def test_pools():
    image = integers(np.random.default_rng(0), 2, 6, 7, 3)
    largest = run(ops.MaxPool((3, 2), (2, 1), (1, 0, 1, 1)), [(image, 4)], 3)
    average = run(ops.AveragePool((3, 3), (2, 2), (1, 1, 1, 1)), [(image, 4)], 5)
    for y, x in np.ndindex(3, 7):
        window = image[:, max(2 * y - 1, 0) : 2 * y + 2, x : x + 2]
        np.testing.assert_array_equal(largest[:, y, x], rounded(real(window.max((1, 2)), 4), 3))
    for y, x in np.ndindex(3, 4):
        window = image[:, max(2 * y - 1, 0) : 2 * y + 2, max(2 * x - 1, 0) : 2 * x + 2]
        np.testing.assert_array_equal(average[:, y, x], rounded(real(window.sum((1, 2)), 4) * Fraction(7, 64), 5))


def test_blocks_are_in_tensorflow_order():
    deep = np.arange(8, dtype=np.int8).reshape(1, 1, 2, 4)
    wide = run(ops.DepthToSpace(2), [(deep, 0)], 0)
    np.testing.assert_array_equal(wide[0, :, :, 0], [[0, 1, 4, 5], [2, 3, 6, 7]])
    np.testing.assert_array_equal(run(ops.SpaceToDepth(2), [(wide, 0)], 0), deep)


def test_float_input_is_refused():
    with pytest.raises(DataError, match="must be int8"):
        run(ops.Identity(), [(np.zeros((1, 1, 1, 1), np.float32), 0)], 0)
