"""These rules lower 1-D and 2-D convolutions, grouped and transposed ones too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.constraints.checks import operand
from vaikit.constraints.sampling import parameter
from vaikit.ir import ops
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import four_pads, pair
from vaikit.transforms.building.nhwc import NhwcMapping, window_mapping
from vaikit.transforms.building.weights import block_diagonal, spread_taps
from vaikit.transforms.driver import Edit, rule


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
        before, after = known_shape(node.inputs[0])[2:], known_shape(node.outputs[0])[2:]
        ones = (1,) * len(kernel)
        strides, dilations = node.attributes.get_ints("strides", ones), node.attributes.get_ints("dilations", ones)
        dilations = [dilation if taps > 1 else 1 for dilation, taps in zip(dilations, kernel, strict=True)]
        extents = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
        begins, ends = window_pads(node, extents, strides)
        nhwc = window_mapping(len(kernel) + 2, one_row=before[0] == after[0] == kernel[0] == 1)

        def lay(values: Sequence[int], default: int) -> ops.Pair:
            return pair(nhwc.spread(dict(enumerate(values, 2)), default)[1:3])

        pads = four_pads(lay(begins, 0) + lay(ends, 0))
        return Sliding(nhwc, lay(kernel, 1), lay(strides, 1), lay(dilations, 1), pads)


def window_pads(node: ir.Node, extents: Sequence[int], strides: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    count = len(extents)
    before, after = known_shape(node.inputs[0])[2:], known_shape(node.outputs[0])[2:]
    auto_pad = node.attributes.get_string("auto_pad", "NOTSET")
    transposed = node.op_type == "ConvTranspose"
    extra = node.attributes.get_ints("output_padding", (0,) * count)
    if transposed:
        before, after = after, before
    totals = [(after[axis] - 1) * strides[axis] + extents[axis] - before[axis] for axis in range(count)]
    if auto_pad in ("SAME_UPPER", "SAME_LOWER") or "output_shape" in node.attributes:
        whole = [max(total + more, 0) for total, more in zip(totals, extra, strict=True)]
        pads = [(total + (auto_pad != "SAME_UPPER")) // 2 for total in whole]
        pads += [total - begin for total, begin in zip(whole, pads, strict=True)]
    else:
        pads = list(node.attributes.get_ints("pads", (0,) * 2 * count))
    if transposed:
        return pads[:count], [total - begin for total, begin in zip(totals, pads[:count], strict=True)]
    return pads[:count], pads[count:]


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
