"""Writes out the padding of windows where onnxruntime departs from ONNX's specification.

SAME padding is never negative by the specification. onnxruntime lets it be, where a stride exceeds the window, which
shifts a convolution and stops a pool. It also refuses or ignores a dilation beside SAME.
"""

import numpy as np
import onnx_ir as ir

from vaikit.frontends.onnx.source_node import NoStandardForm, SourceNode
from vaikit.ir.builder import integers

# The input that holds each convolution's weights.
_WEIGHTS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
WINDOWS = (*_WEIGHTS, "AveragePool", "LpPool", "MaxPool")


def spell_out_same_padding(call: SourceNode) -> None:
    mode = call.get("auto_pad")
    if mode not in ("SAME_UPPER", "SAME_LOWER"):
        return
    kernel = call.get("kernel_shape") or call.dims(_WEIGHTS[call.op_type])[2:]
    if not all(isinstance(taps, int) for taps in kernel):
        return
    strides, dilations = (integers(call.get(name, [1] * len(kernel))) for name in ("strides", "dilations"))
    extents = (integers(kernel) - 1) * dilations + 1
    is_dilated = (extents > kernel).any()
    if not is_dilated:
        call.take("dilations")
    if not is_dilated and (strides <= extents).all():
        return

    # The windows reach this far past the input's end. For known sizes, the arithmetic is folded at once.
    sizes = call.op("Shape", call.inputs[0], start=2)
    steps = call.op("Div", call.op("Sub", sizes, integers(1)), strides)
    reach = call.op("Add", call.op("Mul", steps, strides), extents)
    total = call.op("Max", call.op("Sub", reach, sizes), integers(0))
    before = call.op("Div", call.op("Add", total, integers(int(mode == "SAME_LOWER"))), integers(2))
    after = call.op("Sub", total, before)
    known = call.builder.facts[call.op("Concat", before, after, axis=0)].constant
    # onnxruntime takes no pads on a pool that are as wide as its taps, whatever the dilation.
    if known is not None and (call.op_type in _WEIGHTS or (known < np.tile(integers(kernel), 2)).all()):
        call.set(auto_pad="NOTSET", pads=known.tolist())
    elif not is_dilated:
        # Without the tail that no window reads, SAME has nothing negative to add.
        axes = integers(range(2, 2 + len(kernel)))
        call.inputs[0] = call.op("Slice", call.inputs[0], np.zeros_like(axes), reach, axes)
    elif call.op_type in ("Conv", "MaxPool") and not any(call.outputs[1:]):
        fill = np.array(0 if call.op_type == "Conv" else -np.inf).astype(call.dtype())
        pads = call.op("Concat", integers([0, 0]), before, integers([0, 0]), after, axis=0)
        call.inputs[0] = call.op("Pad", call.inputs[0], pads, fill)
        call.set(auto_pad="VALID")
    else:
        raise NoStandardForm("has both a dilation and SAME padding")


def pad_before_cropping(call: SourceNode) -> ir.Value | None:
    """A Pad that crops all of an axis away becomes two, so that no tensor in between is empty."""
    pads, dims = call.builder.facts[call.values()[1]].constant, call.builder.facts[call.values()[0]].dims
    if pads is None or dims is None:
        return None
    cropped = -np.minimum(pads, 0).reshape(2, -1).sum(0)
    if not any(isinstance(size, int) and 0 < size <= count for size, count in zip(dims, cropped, strict=True)):
        return None
    if call.get("mode", "constant") != "constant":
        raise NoStandardForm("crops away all of the axis whose values it is to repeat")
    return call.op("Pad", call.op("Pad", call.inputs[0], np.maximum(pads, 0), call.input(2)), np.minimum(pads, 0))


def oversized_window(node: ir.Node, shape: tuple[int, ...]) -> str | None:
    """Describes a pool that has no output by the specification. onnxruntime would give it one."""
    attributes = node.attributes
    if node.op_type not in WINDOWS or attributes.get_string("auto_pad", "") in ("SAME_UPPER", "SAME_LOWER"):
        return None
    weights = node.inputs[_WEIGHTS[node.op_type]] if node.op_type in _WEIGHTS else None
    kernel = attributes.get_ints("kernel_shape") or (weights.shape[2:] if weights and weights.shape else ())
    if len(kernel) != len(shape) - 2 or not all(isinstance(taps, int) for taps in kernel):
        return None
    strides, dilations = (integers(attributes.get_ints(name, [1] * len(kernel))) for name in ("strides", "dilations"))
    extents = (integers(kernel) - 1) * dilations + 1
    padded = shape[2:] + integers(attributes.get_ints("pads", [0, 0] * len(kernel))).reshape(2, -1).sum(0)
    if (extents <= padded + (strides - 1) * attributes.get_int("ceil_mode", 0)).all():
        return None
    return f"its window {extents.tolist()} is larger than the padded input {padded.tolist()}"
