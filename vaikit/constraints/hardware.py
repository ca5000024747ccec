"""These are the limits of the DPU's engines. Rewrites split an operator that exceeds them."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.checks import ConstraintSet
from vaikit.ir import ops
from vaikit.ir.nodes import dpu_op, known_shape

MAX_CONV_KERNEL = 16
MAX_CONV_STRIDE = 8
MAX_CHANNEL_GROUPS = 256
MAX_ALU_WINDOW = 256
MAX_ALU_PAD = 15
MAX_BANK_LAPS = 4

CONV_ENGINE = (ops.Conv, ops.ConvTranspose)
DEPTHWISE = (ops.DepthwiseConv, ops.DepthwiseConvTranspose)
ALU_ENGINE = (*DEPTHWISE, ops.MaxPool, ops.AveragePool)

HARDWARE = ConstraintSet()


@dataclass(frozen=True)
class Window:
    """A window tells how a convolution or a pool reads its input."""

    image: ops.Shape
    kernel: ops.Pair
    strides: ops.Pair
    dilations: ops.Pair
    pads: ops.Pads
    transposed: bool = False

    @property
    def extent(self) -> ops.Pair:
        return ((self.kernel[0] - 1) * self.dilations[0] + 1, (self.kernel[1] - 1) * self.dilations[1] + 1)

    @property
    def taps(self) -> ops.Pair:
        """One instruction applies this kernel: for a transposed convolution, that of one output phase."""
        if not self.transposed:
            return self.kernel
        return (math.ceil(self.kernel[0] / self.strides[0]), math.ceil(self.kernel[1] / self.strides[1]))

    @property
    def steps(self) -> ops.Pair:
        """One instruction moves this far over the input for each output pixel."""
        return (1, 1) if self.transposed else self.strides

    @property
    def is_global(self) -> bool:
        return not self.transposed and self.kernel == self.image[1:3] and not any(self.pads)


def window_of(node: ir.Node) -> Window:
    op = dpu_op(node)
    image = known_shape(node.inputs[0])
    if isinstance(op, ops.Pool):
        return Window(image, op.kernel, op.strides, (1, 1), op.pads)
    if not isinstance(op, ops.Convolution):
        raise ValueError(f"{node.name} has no window")
    _, rows, columns, _ = known_shape(node.inputs[1])
    dilations = op.dilations if isinstance(op, ops.Conv | ops.DepthwiseConv) else (1, 1)
    return Window(image, (rows, columns), op.strides, dilations, op.pads, op.is_transposed)


def fits_conv_engine(taps: int, channels: int, lanes: int, target: Target) -> bool:
    """Tells whether a kernel would meet `conv_channels` and `conv_weight_bank` on a DPU with this channel_parallel."""
    groups = math.ceil(channels / lanes)
    return groups <= MAX_CHANNEL_GROUPS and groups * taps <= target.bank_depth


def _pair(pair: ops.Pair) -> str:
    return f"{pair[0]}x{pair[1]}"


def _over(name: str, pair: ops.Pair, limit: int) -> str | None:
    return f"The {name} is {_pair(pair)}." if max(pair) > limit else None


@HARDWARE.add(*CONV_ENGINE, cause="Kernel too large", remedy="Stack smaller kernels.")
def conv_kernel(node: ir.Node, target: Target) -> str | None:
    """A kernel has at most 16 taps a side; for a transposed convolution, in each output phase."""
    return _over("kernel", window_of(node).taps, MAX_CONV_KERNEL)


@HARDWARE.add(ops.Conv, cause="Stride too large", remedy="Downsample in two steps.")
def conv_stride(node: ir.Node, target: Target) -> str | None:
    """A stride is at most 8."""
    return _over("stride", window_of(node).steps, MAX_CONV_STRIDE)


@HARDWARE.add(*CONV_ENGINE, cause="Too many input channels", remedy="Narrow the layer before, or use a larger DPU.")
def conv_channels(node: ir.Node, target: Target) -> str | None:
    """The input has at most 256 x channel_parallel channels."""
    channels, limit = window_of(node).image[3], MAX_CHANNEL_GROUPS * target.channel_parallel
    return f"It has {channels}, and a {target.size} takes {limit}." if channels > limit else None


@HARDWARE.add(*CONV_ENGINE, cause="Weights overfill a bank", remedy="Pool before this layer, or use a larger DPU.")
def conv_weight_bank(node: ir.Node, target: Target) -> str | None:
    """The weights of one output channel fit a bank: taps x ceil(input channels / channel_parallel) <= 2048."""
    window = window_of(node)
    lines = math.prod(window.taps) * math.ceil(window.image[3] / target.channel_parallel)
    return f"They take {lines} lines on a {target.size}." if lines > target.bank_depth else None


@HARDWARE.add(ops.Conv, ops.DepthwiseConv, cause="Dilation with a stride", remedy="Dilate or stride, not both.")
def dilation_without_stride(node: ir.Node, target: Target) -> str | None:
    """A dilated convolution has strides of 1."""
    window = window_of(node)
    if window.dilations == (1, 1) or window.strides == (1, 1):
        return None
    return f"The dilation is {_pair(window.dilations)} and the stride {_pair(window.strides)}."


@HARDWARE.add(*CONV_ENGINE, *ALU_ENGINE, cause="Padding too wide", remedy="Pad in a layer of its own.")
def pads_within_kernel(node: ir.Node, target: Target) -> str | None:
    """Each pad is smaller than the kernel's extent."""
    window = window_of(node)
    if all(pad < extent for pad, extent in zip(window.pads, window.extent * 2, strict=True)):
        return None
    return f"The pads are {window.pads} for an extent of {_pair(window.extent)}."


@HARDWARE.add(*ALU_ENGINE, cause="Padding too wide", remedy="Pad in a layer of its own.")
def alu_pads(node: ir.Node, target: Target) -> str | None:
    """The top and left pads are at most 15."""
    window = window_of(node)
    if window.transposed:
        return _over("kernel of one phase", window.taps, MAX_ALU_PAD + 1)
    return _over("top and left padding", window.pads[:2], MAX_ALU_PAD)


@HARDWARE.add(*ALU_ENGINE, cause="Window too large", remedy="Stack smaller windows.")
def alu_kernel(node: ir.Node, target: Target) -> str | None:
    """A window is at most 256 a side."""
    return _over("window", window_of(node).taps, MAX_ALU_WINDOW)


@HARDWARE.add(*ALU_ENGINE, cause="Stride too large", remedy="Downsample in two steps.")
def alu_stride(node: ir.Node, target: Target) -> str | None:
    """A stride is at most 256."""
    return _over("stride", window_of(node).steps, MAX_ALU_WINDOW)


@HARDWARE.add(*DEPTHWISE, cause="Weights overfill a bank", remedy="Stack smaller kernels.")
def depthwise_weight_bank(node: ir.Node, target: Target) -> str | None:
    """A kernel has at most 2048 taps."""
    taps = math.prod(window_of(node).taps)
    return f"It has {taps}." if taps > target.bank_depth else None


@HARDWARE.add(*ALU_ENGINE, cause="Window overfills the banks", remedy="Stack smaller windows, or use a larger DPU.")
def alu_window_in_banks(node: ir.Node, target: Target) -> str | None:
    """A window fits the image banks: it spans at most 4 x pixel_parallel row strides, in 2048 lines of each bank."""
    window = window_of(node)
    (rows, columns), stride = window.taps, window.steps[0]
    if window.is_global:
        if math.ceil(rows / target.pixel_parallel) * columns <= target.bank_depth // 2:
            return None
        stride = 1
    laps = math.ceil(math.ceil(rows / stride) / target.pixel_parallel)
    if laps <= MAX_BANK_LAPS and min(rows, stride) * laps * columns <= target.bank_depth:
        return None
    return f"The window is {_pair(window.taps)} with a row stride of {stride}, on a {target.size}."


@HARDWARE.add(*CONV_ENGINE, *DEPTHWISE, cause="No leaky ReLU", remedy="Use ReLU, or a DPU built with leaky ReLU.")
def leaky_relu_engine(node: ir.Node, target: Target) -> str | None:
    """Only the convolution engine applies leaky ReLU, of slope 26/256, and only if the fingerprint has it."""
    op = dpu_op(node)
    if not isinstance(op, ops.Convolution) or op.activation != "leaky_relu":
        return None
    if not op.applies(op.activation):
        return "This convolution is depthwise."
    return None if target.conv_leaky_relu else f"{target.fingerprint_hex} does not."
