"""These rules lower 1-D and 2-D convolutions, grouped and transposed ones too."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.matching import operand, parameter
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import four_pads, pair
from vaikit.transforms.building.nhwc import NhwcMapping, window_mapping
from vaikit.transforms.building.weights import block_diagonal, spread_taps
from vaikit.transforms.driver import Edit, rule


@dataclass(frozen=True)
class WindowAxis:
    """A window slides in this way along one axis, which is padded `before` and `after`, and gives `count` results."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_idle(self) -> bool:
        return (self.taps, self.stride, self.before, self.after) == (1, 1, 0, 0)


@dataclass(frozen=True)
class Sliding:
    """This states the window of an ONNX convolution or pool for the rows and columns of its NHWC mapping."""

    nhwc: NhwcMapping
    kernel: ops.Pair
    strides: ops.Pair
    dilations: ops.Pair
    pads: ops.Pads

    @staticmethod
    def of(node: ir.Node, kernel: Sequence[int]) -> "Sliding":
        axes = window_axes(node, kernel)
        nhwc = window_mapping(len(axes) + 2, one_row=known_shape(node.inputs[0])[2] == axes[0].count == kernel[0] == 1)

        def lay(values: Iterable[int], default: int) -> ops.Pair:
            return pair(nhwc.spread(dict(enumerate(values, 2)), default)[1:3])

        strides = lay((axis.stride for axis in axes), 1)
        dilations = lay((axis.dilation if axis.taps > 1 else 1 for axis in axes), 1)
        pads = four_pads(lay((axis.before for axis in axes), 0) + lay((axis.after for axis in axes), 0))
        return Sliding(nhwc, lay(kernel, 1), strides, dilations, pads)


def window_axes(node: ir.Node, kernel: Sequence[int]) -> list[WindowAxis]:
    """Reads the window of a convolution or a pool, with its padding made explicit however the node states it."""
    rank, attributes = len(kernel), node.attributes
    strides, dilations = (attributes.get_ints(name, (1,) * rank) for name in ("strides", "dilations"))
    pads, extras = (attributes.get_ints(name, (0,) * 2 * rank) for name in ("pads", "output_padding"))
    auto_pad, is_transposed = attributes.get_string("auto_pad", "NOTSET"), node.op_type == "ConvTranspose"
    axes = []
    for index, taps in enumerate(kernel):
        size, count = known_shape(node.inputs[0])[2 + index], known_shape(node.outputs[0])[2 + index]
        stride, dilation, before, after = strides[index], dilations[index], pads[index], pads[rank + index]
        # The windows reach this far beyond the image, which for a transposed convolution is its result.
        windows, image = (size, count) if is_transposed else (count, size)
        overhang = (windows - 1) * stride + (taps - 1) * dilation + 1 - image
        if auto_pad in ("SAME_UPPER", "SAME_LOWER") or "output_shape" in attributes:
            total = max(overhang + extras[index], 0)
            before = (total + (auto_pad != "SAME_UPPER")) // 2
            after = total - before
        axes.append(WindowAxis(taps, stride, dilation, before, overhang - before if is_transposed else after, count))
    return axes


def _convolve(
    node: ir.Node, edit: Edit, nhwc: NhwcMapping, weights: np.ndarray, kinds: Sequence[ops.DpuOp]
) -> ir.Value:
    """Builds the first of `kinds`, or the second, depthwise one if each output reads only its own channel."""
    groups, bias = node.attributes.get_int("group", 1), parameter(node, 2)
    bias = np.zeros(len(weights)) if bias is None else bias
    image = nhwc.enter(edit, operand(node))
    if groups > 1 and groups == len(weights) == known_shape(image)[3]:
        result = edit.dpu(kinds[1], image, weights.transpose(3, 1, 2, 0), bias)
    else:
        result = edit.dpu(kinds[0], image, block_diagonal(weights, groups), bias)
    return nhwc.leave(edit, result, known_shape(node.outputs[0]))


@rule("Conv")
def convolution(node: ir.Node, edit: Edit) -> ir.Value:
    """A 1-D or 2-D convolution, with any groups or depth multiplier, becomes a Conv or a DepthwiseConv."""
    weights = np.asarray(parameter(node, 1))
    window = Sliding.of(node, weights.shape[2:])
    kinds = [kind(window.strides, window.pads, "none", window.dilations) for kind in (ops.Conv, ops.DepthwiseConv)]
    return _convolve(node, edit, window.nhwc, window.nhwc.lay(weights), kinds)


@rule("ConvTranspose")
def transposed_convolution(node: ir.Node, edit: Edit) -> ir.Value:
    """A transposed convolution, with any groups, dilation and output padding, becomes the DPU's own."""
    stored = np.asarray(parameter(node, 1))
    groups, kernel = node.attributes.get_int("group", 1), stored.shape[2:]
    by_group = stored.reshape(groups, -1, stored.shape[1], math.prod(kernel)).swapaxes(1, 2)
    window = Sliding.of(node, kernel)
    weights = window.nhwc.lay(by_group.reshape(groups * stored.shape[1], -1, *kernel))
    kinds = [kind(window.strides, window.pads) for kind in (ops.ConvTranspose, ops.DepthwiseConvTranspose)]
    return _convolve(node, edit, window.nhwc, spread_taps(weights, window.dilations), kinds)


RULES = (convolution, transposed_convolution)
