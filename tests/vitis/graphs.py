"""Small DPU graphs that between them use every operator, and what the tests do with them."""

import math
import shutil
import subprocess

import numpy as np
import pytest

from vaikit.arch import resolve_target
from vaikit.ir import ops
from vaikit.ir.dpu_graph import INPUT_REGION, OUTPUT_REGION, Address, DpuGraph, MachineCode, Step, Tensor
from vaikit.isa import Instruction, encode
from vaikit.reference import execute

TARGET = resolve_target("ZCU104")
IMAGE = (1, 6, 8, 12)

needs_xir = pytest.mark.skipif(not shutil.which("xir"), reason="Debian's libxir-utils is not installed")


def constant(shape, position, name="constant"):
    return Tensor(name, shape, position, np.random.default_rng(len(shape)).integers(-128, 128, shape, np.int8))


def one_step(name, op, *others, position=4):
    """A graph of one operator, applied to an image at position 4 and to `others`."""
    inputs = (Tensor("image", IMAGE, 4), *others)
    output = Tensor("result", op.output_shape([tensor.shape for tensor in inputs]), position)
    computed = tuple(tensor for tensor in inputs if tensor.data is None)
    return DpuGraph(name, computed, (output,), (Step(name, op, inputs, output, (name,)),))


def _convolution(name, op, weights):
    channels = weights[0] if weights[0] > 1 else weights[3]
    return one_step(name, op, constant(weights, 9, "weights"), constant((channels,), 6, "bias"))


EVERY_OPERATOR = [
    _convolution("conv", ops.Conv((2, 1), (1, 0, 2, 1), "relu"), (5, 3, 2, 12)),
    _convolution("dilated", ops.Conv((1, 1), (2, 0, 1, 1), "leaky_relu", (2, 3)), (5, 2, 3, 12)),
    _convolution("depthwise", ops.DepthwiseConv((1, 2), (0, 1, 1, 2), "relu6"), (1, 2, 3, 12)),
    _convolution("transposed", ops.ConvTranspose((2, 3), (1, 0, -1, 2), "relu"), (5, 3, 4, 12)),
    _convolution("depthwise_transposed", ops.DepthwiseConvTranspose((2, 2), (1, 1, 0, 1)), (1, 3, 4, 12)),
    one_step("max_pool", ops.MaxPool((3, 2), (2, 1), (1, 0, 1, 1))),
    one_step("average_pool", ops.AveragePool((3, 3), (1, 2), (1, 0, 0, 1)), position=5),
    one_step("add", ops.Add("relu"), Tensor("other", IMAGE, 7), position=3),
    one_step("add_constant", ops.Add(), constant(IMAGE, 5), position=3),
    one_step("mul", ops.Mul(), Tensor("other", IMAGE, 7)),
    one_step("channel_mul", ops.ChannelMul(), Tensor("gate", (1, 1, 1, 12), 7)),
    one_step("batch_mat_mul", ops.BatchMatMul(), Tensor("keys", (1, 6, 5, 12), 7)),
    one_step("hard_sigmoid", ops.HardSigmoid(), position=7),
    one_step("identity", ops.Identity("relu"), position=5),
    one_step("reshape", ops.Reshape((48, 12))),
    one_step("concat", ops.Concat(2), Tensor("other", (1, 6, 3, 12), 5), constant((1, 6, 1, 12), 4)),
    one_step("slice", ops.Slice((1, 0, 2), (6, 7, 9), (2, 3, 1)), position=3),
    one_step("pad_zero", ops.Pad((1, 2, 3, 0))),
    one_step("pad_edge", ops.Pad((7, 1, 0, 2), "edge"), position=3),
    one_step("pad_reflect", ops.Pad((1, 2, 3, 0), "reflect")),
    one_step("pad_symmetric", ops.Pad((1, 2, 3, 0), "symmetric")),
    one_step("tile", ops.Tile((2, 1, 3)), position=3),
    one_step("upsample", ops.Upsample((2, 3))),
    one_step("depth_to_space", ops.DepthToSpace(2)),
    one_step("space_to_depth", ops.SpaceToDepth(2)),
    one_step("swap", ops.SwapRowsAndColumns()),
]


def placeholder_code(graph):
    """Addresses for a graph's inputs and outputs, with code that is never run."""
    addresses, sizes = {}, {}
    for region, tensors in ((INPUT_REGION, graph.inputs), (OUTPUT_REGION, graph.outputs)):
        for tensor in tensors:
            addresses[tensor.name] = Address(region, sizes.get(region, 0))
            sizes[region] = sizes.get(region, 0) + math.prod(tensor.shape)
    return MachineCode(encode([Instruction("END", {})]), b"", sizes, addresses, ())


def random_inputs(graph, amplitude=128):
    random = np.random.default_rng(0)
    return {tensor.name: random.integers(-amplitude, amplitude, tensor.shape, np.int8) for tensor in graph.inputs}


def assert_same_bytes(graph, other, names=None):
    """`names` gives the other graph's name for each input and output."""
    names = names or {tensor.name: tensor.name for tensor in (*graph.inputs, *graph.outputs)}
    inputs = random_inputs(graph)
    results = execute(other, {names[name]: values for name, values in inputs.items()})
    for name, expected in execute(graph, inputs).items():
        np.testing.assert_array_equal(results[names[name]], expected, strict=True)


def xir(*arguments):
    """The output of AMD's reader, which must neither fail nor warn."""
    done = subprocess.run(["xir", *map(str, arguments)], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
