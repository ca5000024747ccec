"""The operators that the DPU runs: their attributes, their meaning and their output shapes.

Tensors are NHWC with static shapes; only Reshape takes or gives another rank. No operator mixes or resizes axis 0,
which counts separate calls of the DPU. Pairs are (rows, columns) and pads are (top, left, bottom, right).

Quantized, an operator computes exactly and then rounds once to its output's position, by floor(x + 0.5) clipped
to int8. The exceptions are stated on AveragePool, Add and HardSigmoid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]
Pair = tuple[int, int]
Pads = tuple[int, int, int, int]
Activation = Literal["none", "relu", "relu6", "leaky_relu"]

LEAKY_SLOPE = 26 / 256
# The DPU's ReLU6 clips at the integer 96, which is 6 at this position. At any finer one, int8 saturates first.
RELU6_POSITION = 4
# What the DPU's hard sigmoid takes for 1/6.
HARD_SIGMOID_SHIFT = 14
HARD_SIGMOID_SLOPE = 2731 / 2**HARD_SIGMOID_SHIFT
# At these output positions, saturation gives it the right upper bound.
HARD_SIGMOID_POSITIONS = (7, 8)
# How far below its coarser operand's position an Add still keeps bits.
ADD_EXTRA_BITS = 2
NO_PADS: Pads = (0, 0, 0, 0)


@dataclass(frozen=True)
class DpuOp:
    """An operator with one output, which has its first input's shape unless the subclass says otherwise."""

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0]

    def macs(self, inputs: Sequence[Shape]) -> int:
        return 0


def _slid_shape(shape: Shape, kernel: Sequence[int], strides: Pair, pads: Pads, channels: int) -> Shape:
    rows, columns = (
        (shape[1 + axis] + pads[axis] + pads[2 + axis] - kernel[axis]) // strides[axis] + 1 for axis in (0, 1)
    )
    return (shape[0], rows, columns, channels)


@dataclass(frozen=True)
class Convolution(DpuOp):
    """Inputs are the image, constant weights and a constant bias of one value for each output channel."""

    strides: Pair = (1, 1)
    pads: Pads = NO_PADS
    activation: Activation = "none"


@dataclass(frozen=True)
class _ForwardConvolution(Convolution):
    dilations: Pair = (1, 1)

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        image, weights, bias = inputs
        extent = [(weights[1 + axis] - 1) * self.dilations[axis] + 1 for axis in (0, 1)]
        return _slid_shape(image, extent, self.strides, self.pads, bias[0])

    def macs(self, inputs: Sequence[Shape]) -> int:
        return math.prod(self.output_shape(inputs)[:3]) * math.prod(inputs[1])


@dataclass(frozen=True)
class Conv(_ForwardConvolution):
    """Weights are OHWI."""


@dataclass(frozen=True)
class DepthwiseConv(_ForwardConvolution):
    """Weights are 1HWC."""


@dataclass(frozen=True)
class _TransposedConvolution(Convolution):
    """Input pixel (y, x) adds tap (i, j) to pixel (y*stride + i, x*stride + j), and `pads` crop that result.

    A negative bottom or right pad adds pixels that hold the bias alone.
    """

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        image, weights, bias = inputs
        rows, columns = (
            (image[1 + axis] - 1) * self.strides[axis] + weights[1 + axis] - self.pads[axis] - self.pads[2 + axis]
            for axis in (0, 1)
        )
        return (image[0], rows, columns, bias[0])

    def macs(self, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[0][:3]) * math.prod(inputs[1])


@dataclass(frozen=True)
class ConvTranspose(_TransposedConvolution):
    """Weights are OHWI."""


@dataclass(frozen=True)
class DepthwiseConvTranspose(_TransposedConvolution):
    """Weights are 1HWC."""


@dataclass(frozen=True)
class Pool(DpuOp):
    kernel: Pair
    strides: Pair = (1, 1)
    pads: Pads = NO_PADS

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return _slid_shape(inputs[0], self.kernel, self.strides, self.pads, inputs[0][3])


@dataclass(frozen=True)
class MaxPool(Pool):
    """Padding never wins."""


_FIXED_AVERAGE_FACTORS = {(3, 3): (7, 6), (5, 5): (10, 8), (6, 6): (7, 8), (7, 7): (21, 10), (14, 14): (21, 12)}


@dataclass(frozen=True)
class AveragePool(Pool):
    """Padding counts as zeros. Quantized, the sum is multiplied by `factor` instead of being divided."""

    @property
    def factor(self) -> tuple[int, int]:
        """The (multiplier, shift) whose multiplier / 2**shift stands for 1 / size, as AMD's tools choose it."""
        if self.kernel in _FIXED_AVERAGE_FACTORS:
            return _FIXED_AVERAGE_FACTORS[self.kernel]
        size = math.prod(self.kernel)
        candidates = [(round(2**shift / size), shift) for shift in range(math.ceil(math.log2(128 * size)))]
        fitting = [(multiplier, shift) for multiplier, shift in candidates if multiplier <= 127]
        return min(fitting, key=lambda factor: abs(factor[0] / 2 ** factor[1] - 1 / size))

    @property
    def gain(self) -> float:
        """The DPU's average over the true one."""
        multiplier, shift = self.factor
        return multiplier * math.prod(self.kernel) / 2**shift


@dataclass(frozen=True)
class Add(DpuOp):
    """Two inputs of one shape; the second may be a constant, with 1 on axis 0.

    Quantized, the finer operand is first floored to two bits below the coarser one's position.
    """

    activation: Literal["none", "relu"] = "none"


@dataclass(frozen=True)
class Mul(DpuOp):
    """Two inputs of one shape; the second may be a constant, with 1 on axis 0."""

    activation: Literal["none", "relu"] = "none"


@dataclass(frozen=True)
class ChannelMul(DpuOp):
    """An image times a computed Nx1x1xC gate, as in squeeze-and-excite."""


@dataclass(frozen=True)
class HardSigmoid(DpuOp):
    """clip(x + 3, 0, 6) / 6. Quantized, 1/6 is 2731 / 2**14 and saturation alone gives the upper bound."""


@dataclass(frozen=True)
class Identity(DpuOp):
    """A copy, which can change the position."""

    activation: Literal["none", "relu"] = "none"


@dataclass(frozen=True)
class Reshape(DpuOp):
    """`shape` leaves out axis 0, which stays."""

    shape: Shape

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return (inputs[0][0], *self.shape)


@dataclass(frozen=True)
class Concat(DpuOp):
    """Joins along axis 1, 2 or 3. Inputs after or before a computed one may be constants, with 1 on axis 0."""

    axis: int = 3

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        shape = list(max(inputs, key=lambda candidate: candidate[0]))
        shape[self.axis] = sum(part[self.axis] for part in inputs)
        return tuple(shape)


@dataclass(frozen=True)
class Slice(DpuOp):
    """Rows, columns and channels from `starts` up to `ends`, in bounds. Steps are positive, and 1 for channels."""

    starts: tuple[int, int, int]
    ends: tuple[int, int, int]
    steps: tuple[int, int, int] = (1, 1, 1)

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        sizes = (len(range(*bounds)) for bounds in zip(self.starts, self.ends, self.steps, strict=True))
        return (inputs[0][0], *sizes)


@dataclass(frozen=True)
class Pad(DpuOp):
    pads: Pads
    mode: Literal["zero", "edge", "reflect", "symmetric"] = "zero"

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return _slid_shape(inputs[0], (1, 1), (1, 1), self.pads, inputs[0][3])


@dataclass(frozen=True)
class Tile(DpuOp):
    """Repeats the whole image along rows, columns and channels."""

    repeats: tuple[int, int, int]

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return (inputs[0][0], *(size * count for size, count in zip(inputs[0][1:], self.repeats, strict=True)))


@dataclass(frozen=True)
class Upsample(DpuOp):
    """Repeats each pixel."""

    scales: Pair

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        batch, rows, columns, channels = inputs[0]
        return (batch, rows * self.scales[0], columns * self.scales[1], channels)


@dataclass(frozen=True)
class DepthToSpace(DpuOp):
    """In TensorFlow's order: channels are (block row, block column, channel)."""

    block: int

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        batch, rows, columns, channels = inputs[0]
        return (batch, rows * self.block, columns * self.block, channels // self.block**2)


@dataclass(frozen=True)
class SpaceToDepth(DpuOp):
    """The inverse of DepthToSpace."""

    block: int

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        batch, rows, columns, channels = inputs[0]
        return (batch, rows // self.block, columns // self.block, channels * self.block**2)


@dataclass(frozen=True)
class SwapRowsAndColumns(DpuOp):
    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        batch, rows, columns, channels = inputs[0]
        return (batch, columns, rows, channels)


DEPTHWISE = (DepthwiseConv, DepthwiseConvTranspose)
TRANSPOSED = (ConvTranspose, DepthwiseConvTranspose)

# These only move values, and rescale them where the positions differ.
MOVEMENT_OPS = (Identity, Reshape, Concat, Slice, Pad, Tile, Upsample, DepthToSpace, SpaceToDepth, SwapRowsAndColumns)

OPS_BY_NAME: dict[str, type[DpuOp]] = {
    op.__name__: op
    for op in (
        Conv,
        DepthwiseConv,
        ConvTranspose,
        DepthwiseConvTranspose,
        MaxPool,
        AveragePool,
        Add,
        Mul,
        ChannelMul,
        HardSigmoid,
        *MOVEMENT_OPS,
    )
}
