"""Converts operators that were written differently before opset 17."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from vaikit.frontends.onnx.source_node import Converter, NoStandardForm, SourceNode
from vaikit.ir.builder import integers


def _moved_to_inputs(*names: str) -> Callable[[SourceNode], None]:
    def convert(call: SourceNode) -> None:
        for name in names:
            value = call.take(name)
            call.inputs.append(None if value is None else integers(value).ravel())

    return convert


def _aligned_at_axis(call: SourceNode) -> None:
    """Before NumPy's broadcasting, `axis` said where the second operand's axes begin."""
    axis = call.take("axis")
    if axis is not None and call.get("broadcast"):
        _append_axes(call, len(call.dims(0)) - axis % len(call.dims(0)) - len(call.dims(1)))


def _append_axes(call: SourceNode, count: int) -> None:
    if count > 0:
        call.inputs[1] = call.op("Unsqueeze", call.inputs[1], integers(range(-count, 0)))


def _prelu(call: SourceNode) -> None:
    if len(call.dims(1)) == 1:  # One slope for each channel.
        _append_axes(call, len(call.dims(0)) - 2)


def _batch_normalization(call: SourceNode) -> ir.Value | None:
    if any(call.outputs[1:]) and not call.get("is_test"):
        raise NoStandardForm("is in training mode")
    del call.outputs[1:]
    if call.take("spatial", 1) or len(call.dims(1)) == 1:
        return None
    x, scale, bias, mean, variance = call.inputs
    deviation = call.op("Sqrt", call.op("Add", variance, np.array(call.get("epsilon", 1e-5), call.dtype())))
    return call.op("Add", call.op("Mul", call.op("Sub", x, mean), call.op("Div", scale, deviation)), bias)


def _clip(call: SourceNode) -> None:
    bounds = [call.take("min"), call.take("max")]
    call.inputs += [None if bound is None else np.array(bound, call.dtype()) for bound in bounds]


def _pad(call: SourceNode) -> None:
    pads, value = call.take("pads", call.take("paddings")), call.take("value")
    call.inputs += [integers(pads), np.array(value, call.dtype()) if value else None]


def _dropout(call: SourceNode) -> None:
    call.take("ratio")


def _softmax(call: SourceNode) -> ir.Value | None:
    """It used to work on all axes from `axis` on, taken together."""
    axis, dims, x = call.get("axis", 1), call.fact(0).dims, call.inputs[0]
    if axis == -1 or (dims is not None and all(size == 1 for size in dims[axis:][1:])):
        call.set(axis=axis)
        return None
    return call.op("Reshape", call.op(call.op_type, call.op("Flatten", x, axis=axis), axis=1), call.op("Shape", x))


def _upsample(call: SourceNode) -> ir.Value:
    """Converts Upsample, and Resize as it first was."""
    if "height_scale" in call.attributes:
        call.set(scales=[1.0, 1.0, call.get("height_scale"), call.get("width_scale")])
    scales = np.array(call.get("scales"), np.float32) if "scales" in call.attributes else call.inputs[1]
    known = call.fact(1).constant
    shrinks = known is not None and known.min() < 1
    return call.op(
        "Resize",
        call.inputs[0],
        None,
        scales,
        mode="nearest" if call.get("mode", "nearest").lower() == "nearest" else "linear",
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil" if shrinks else "floor",
    )


def _resize(call: SourceNode) -> ir.Value | None:
    if call.opset < 11:
        return _upsample(call)
    # An empty tensor stood for an input that is left out.
    call.inputs = [None if call.fact(index).size == 0 and index else each for index, each in enumerate(call.inputs)]
    return None


def _scatter(call: SourceNode) -> None:
    call.op_type = "ScatterElements"


def _roi_align(call: SourceNode) -> None:
    call.set(coordinate_transformation_mode="output_half_pixel")


def _concat(call: SourceNode) -> None:
    call.set(axis=call.get("axis", 1))


def _scan(call: SourceNode) -> None:
    raise NoStandardForm("has the batched form of opset 8")


def _image_scaler(call: SourceNode) -> ir.Value:
    scaled = call.op("Mul", call.inputs[0], np.array(call.get("scale", 1), call.dtype()))
    return call.op("Add", scaled, np.array(call.get("bias", [0]), call.dtype()).reshape(-1, 1, 1))


_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")

# For each operator, the first opset that needs no conversion.
CONVERTERS: dict[str, tuple[int, Converter]] = {
    **dict.fromkeys(_BINARY, (7, _aligned_at_axis)),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _softmax)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), (13, _moved_to_inputs("axes"))),
    "BatchNormalization": (14, _batch_normalization),
    "Clip": (11, _clip),
    "Concat": (4, _concat),
    "Dropout": (12, _dropout),
    "ImageScaler": (18, _image_scaler),
    "PRelu": (7, _prelu),
    "Pad": (11, _pad),
    "Reshape": (5, _moved_to_inputs("shape")),
    "Resize": (13, _resize),
    "RoiAlign": (16, _roi_align),
    "Scan": (9, _scan),
    "Scatter": (18, _scatter),
    "Slice": (10, _moved_to_inputs("starts", "ends", "axes")),
    "Split": (13, _moved_to_inputs("split")),
    "TopK": (10, _moved_to_inputs("k")),
    "Upsample": (18, _upsample),
}
