"""The operators that the DPU runs, each with its attributes, its traits, its output shape and its shift limits.

Tensors are NHWC with static shapes; only Reshape takes or gives another rank. No operator mixes or resizes axis 0,
which counts separate calls of the DPU. Pairs are (rows, columns) and pads are (top, left, bottom, right).

Quantized, an operator computes exactly and then rounds once to its output's position, by floor(x + 0.5) clipped
to int8. The exceptions are stated on AveragePool, Add and HardSigmoid.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, dataclass_transform

from vaikit.ir.shift_limits import EITHER_WAY, FARTHEST, MAX_BIAS_SHIFT, MAX_CUT, OUTPUT, SUMS, ShiftLimit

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
# A pool's shift field holds these exponents.
_POOL_SHIFTS = (-55, 7)


OPS_BY_NAME: dict[str, type["DpuOp"]] = {}


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class DpuOp:
    """An operator has one output, of its first input's shape unless the subclass says otherwise."""

    is_depthwise: ClassVar[bool] = False
    is_transposed: ClassVar[bool] = False
    selects: ClassVar[bool] = False
    """Every output value is one of the only input's values, or zero, so the operator commutes with rounding."""

    def __init_subclass__(cls) -> None:
        """Makes each operator a frozen dataclass, whose fields are its node's attributes, and registers it."""
        OPS_BY_NAME[cls.__name__] = dataclass(frozen=True)(cls)
        OPS_BY_NAME.pop(cls.__bases__[0].__name__, None)  # A class with subclasses is abstract.

    @property
    def fused_activation(self) -> Activation:
        return getattr(self, "activation", "none")

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return inputs[0]

    def macs(self, inputs: Sequence[Shape]) -> int:
        return 0

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        """Returns what the DPU's shifters demand of the positions, for this many inputs."""
        raise NotImplementedError(f"{self} states no shift limits")


class Movement(DpuOp):
    """A movement only moves values, and rescales them where the positions differ."""

    selects = True

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return [ShiftLimit("output - input", (OUTPUT,), (index,), *EITHER_WAY) for index in range(operands)]


def _slid_shape(shape: Shape, kernel: Sequence[int], strides: Pair, pads: Pads, channels: int) -> Shape:
    rows, columns = (
        (shape[1 + axis] + pads[axis] + pads[2 + axis] - kernel[axis]) // strides[axis] + 1 for axis in (0, 1)
    )
    return (shape[0], rows, columns, channels)


class Convolution(DpuOp):
    """The inputs are the image, the weights and a constant bias of one value for each output channel.

    The weights are one operand, which may be a constant or computed.
    """

    strides: Pair = (1, 1)
    pads: Pads = NO_PADS
    activation: Activation = "none"

    @classmethod
    def applies(cls, activation: str) -> bool:
        """Tells whether the operator's engine can fuse an activation. The ALU has no leaky ReLU."""
        return not (cls.is_depthwise and activation == "leaky_relu")

    @property
    def output_axis(self) -> int:
        """This axis of the weights counts the output channels."""
        return 3 if self.is_depthwise else 0

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        limits = [
            ShiftLimit("input + weights - sums", (0, 1), (SUMS,), 0, 0),
            ShiftLimit("input + weights - output", (SUMS,), (OUTPUT,), 0, MAX_CUT),
            ShiftLimit("input + weights - bias", (SUMS,), (2,), -1, MAX_BIAS_SHIFT),
        ]
        if self.activation == "relu6":
            limits.append(ShiftLimit("the output of a ReLU6", (OUTPUT,), (), RELU6_POSITION, FARTHEST))
        return limits


class _ForwardConvolution(Convolution):
    dilations: Pair = (1, 1)

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        image, weights, bias = inputs
        extent = [(weights[1 + axis] - 1) * self.dilations[axis] + 1 for axis in (0, 1)]
        return _slid_shape(image, extent, self.strides, self.pads, bias[0])

    def macs(self, inputs: Sequence[Shape]) -> int:
        return math.prod(self.output_shape(inputs)[:3]) * math.prod(inputs[1])


class Conv(_ForwardConvolution):
    """Weights are OHWI."""


class DepthwiseConv(_ForwardConvolution):
    """Weights are 1HWC."""

    is_depthwise = True


class _TransposedConvolution(Convolution):
    """Input pixel (y, x) adds tap (i, j) to pixel (y*stride + i, x*stride + j), and `pads` crop that result.

    A negative bottom or right pad adds pixels that hold the bias alone.
    """

    is_transposed = True

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        image, weights, bias = inputs
        rows, columns = (
            (image[1 + axis] - 1) * self.strides[axis] + weights[1 + axis] - self.pads[axis] - self.pads[2 + axis]
            for axis in (0, 1)
        )
        return (image[0], rows, columns, bias[0])

    def macs(self, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[0][:3]) * math.prod(inputs[1])


class ConvTranspose(_TransposedConvolution):
    """Weights are OHWI."""


class DepthwiseConvTranspose(_TransposedConvolution):
    """Weights are 1HWC."""

    is_depthwise = True


class Pool(DpuOp):
    kernel: Pair
    strides: Pair = (1, 1)
    pads: Pads = NO_PADS

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return _slid_shape(inputs[0], self.kernel, self.strides, self.pads, inputs[0][3])


class MaxPool(Pool):
    """Padding never wins."""

    selects = True

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return [ShiftLimit("output - input", (OUTPUT,), (0,), *_POOL_SHIFTS)]


_FIXED_AVERAGE_FACTORS = {(3, 3): (7, 6), (5, 5): (10, 8), (6, 6): (7, 8), (7, 7): (21, 10), (14, 14): (21, 12)}


class AveragePool(Pool):
    """Padding counts as zeros. Quantized, the sum is multiplied by `factor` instead of being divided."""

    @property
    def factor(self) -> tuple[int, int]:
        """The pair (multiplier, shift) stands for 1 / size as multiplier / 2**shift. AMD's tools choose the same."""
        if self.kernel in _FIXED_AVERAGE_FACTORS:
            return _FIXED_AVERAGE_FACTORS[self.kernel]
        size = math.prod(self.kernel)
        candidates = [(round(2**shift / size), shift) for shift in range(math.ceil(math.log2(128 * size)))]
        fitting = [(multiplier, shift) for multiplier, shift in candidates if multiplier <= 127]
        return min(fitting, key=lambda factor: abs(factor[0] / 2 ** factor[1] - 1 / size))

    @property
    def gain(self) -> float:
        """The DPU's average is this many times the true one."""
        multiplier, shift = self.factor
        return multiplier * math.prod(self.kernel) / 2**shift

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        low, high = (self.factor[1] + end for end in _POOL_SHIFTS)
        return [ShiftLimit("output - input", (OUTPUT,), (0,), low, high)]


class Add(DpuOp):
    """It takes two inputs of one shape. The second may be a constant, with 1 on axis 0.

    Quantized, the finer operand is first floored to two bits below the coarser one's position.
    """

    activation: Literal["none", "relu"] = "none"

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return [
            ShiftLimit("first input - second input", (0,), (1,), *EITHER_WAY),
            *(ShiftLimit("output - input", (OUTPUT,), (index,), *EITHER_WAY, if_coarsest=index) for index in (0, 1)),
        ]


class Mul(DpuOp):
    """It takes two inputs of one shape. The second may be a constant, with 1 on axis 0."""

    activation: Literal["none", "relu"] = "none"

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return [ShiftLimit("output - both inputs", (OUTPUT,), (0, 1), *EITHER_WAY)]


class ChannelMul(DpuOp):
    """An image is multiplied by a computed Nx1x1xC gate, as in squeeze-and-excite."""

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return [ShiftLimit("both inputs - output", (0, 1), (OUTPUT,), 0, MAX_CUT)]


class BatchMatMul(DpuOp):
    """Two computed inputs, NxHxMxK and NxHxLxK, give NxHxMxL: in each head, every row of one times every row of the
    other. The second input goes to the weight banks.
    """

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return (*inputs[0][:3], inputs[1][2])

    def macs(self, inputs: Sequence[Shape]) -> int:
        return math.prod(inputs[0]) * inputs[1][2]

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return [ShiftLimit("both inputs - output", (0, 1), (OUTPUT,), 0, MAX_CUT)]


class HardSigmoid(DpuOp):
    """It computes clip(x + 3, 0, 6) / 6. Quantized, 1/6 is 2731 / 2**14 and saturation alone gives the upper bound."""

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return [
            ShiftLimit("the input of a hard sigmoid", (0,), (), 0, 15),
            ShiftLimit("the output of a hard sigmoid", (OUTPUT,), (), HARD_SIGMOID_POSITIONS[0], FARTHEST),
            ShiftLimit("input - output", (0,), (OUTPUT,), -HARD_SIGMOID_SHIFT, 31 - HARD_SIGMOID_SHIFT),
        ]


class Pointwise(DpuOp):
    """It applies a function to each value. Quantized, it is a circuit of other operators: see `circuits`."""

    formula: str
    """The function is written as `formulas` describes."""
    is_gated: bool = False
    """The function is a smoothed ReLU, x times a gate. Its circuit can carry a scale for each channel."""

    @property
    def passes(self) -> int:
        """Its circuit is expected to write the tensor this many times. The data decides in the end."""
        return 4 if self.is_gated else 8

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return []


class Identity(Movement):
    """It copies its input, and can change the position."""

    activation: Literal["none", "relu"] = "none"


class Reshape(Movement):
    """`shape` leaves out axis 0, which stays."""

    shape: Shape

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return (inputs[0][0], *self.shape)

    def shift_limits(self, operands: int) -> list[ShiftLimit]:
        return [ShiftLimit("output - input", (OUTPUT,), (0,), 0, 0)]


class Concat(Movement):
    """It joins its inputs along axis 1, 2 or 3. All but one may be constants, with 1 on axis 0."""

    selects = False

    axis: int = 3

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        shape = list(max(inputs, key=lambda candidate: candidate[0]))
        shape[self.axis] = sum(part[self.axis] for part in inputs)
        return tuple(shape)


class Slice(Movement):
    """It takes rows, columns and channels from `starts` up to `ends`. Steps are positive, and 1 for channels."""

    starts: tuple[int, int, int]
    ends: tuple[int, int, int]
    steps: tuple[int, int, int] = (1, 1, 1)

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        sizes = (len(range(*bounds)) for bounds in zip(self.starts, self.ends, self.steps, strict=True))
        return (inputs[0][0], *sizes)


class Pad(Movement):
    pads: Pads
    mode: Literal["zero", "edge", "reflect", "symmetric"] = "zero"

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return _slid_shape(inputs[0], (1, 1), (1, 1), self.pads, inputs[0][3])


class Tile(Movement):
    """It repeats the whole image along rows, columns and channels."""

    repeats: tuple[int, int, int]

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        return (inputs[0][0], *(size * count for size, count in zip(inputs[0][1:], self.repeats, strict=True)))


class Upsample(Movement):
    """It repeats each pixel."""

    scales: Pair

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        batch, rows, columns, channels = inputs[0]
        return (batch, rows * self.scales[0], columns * self.scales[1], channels)


class DepthToSpace(Movement):
    """The channels are in TensorFlow's order: block row, block column, channel."""

    block: int

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        batch, rows, columns, channels = inputs[0]
        return (batch, rows * self.block, columns * self.block, channels // self.block**2)


class SpaceToDepth(Movement):
    """It is the inverse of DepthToSpace."""

    block: int

    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        batch, rows, columns, channels = inputs[0]
        return (batch, rows // self.block, columns // self.block, channels * self.block**2)


class SwapRowsAndColumns(Movement):
    def output_shape(self, inputs: Sequence[Shape]) -> Shape:
        batch, rows, columns, channels = inputs[0]
        return (batch, columns, rows, channels)
