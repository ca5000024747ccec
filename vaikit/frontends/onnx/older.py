"""Converts operators that were written differently before opset 17."""

import numpy as np
import onnx_ir as ir

from vaikit.frontends.onnx.source_node import NoStandardForm, Operand, SourceNode, converts
from vaikit.ir.builder import integers

# These attributes have become inputs, in this order. For the other operators it was `axes`.
_MOVED = {"Reshape": ["shape"], "Slice": ["starts", "ends", "axes"], "Split": ["split"], "TopK": ["k"]}


@converts("Reshape", before=5)
@converts("Slice", "TopK", before=10)
@converts("ReduceSum", "Split", "Squeeze", "Unsqueeze", before=13)
def _move_to_inputs(call: SourceNode) -> None:
    for value in map(call.take, _MOVED.get(call.op_type, ["axes"])):
        call.inputs.append(None if value is None else integers(value).ravel())


@converts("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less", before=7)
def _aligned_at_axis(call: SourceNode) -> None:
    """Before NumPy's broadcasting, `axis` said where the second operand's axes begin."""
    axis = call.take("axis")
    if axis is not None and call.get("broadcast"):
        _append_axes(call, len(call.dims(0)) - axis % len(call.dims(0)) - len(call.dims(1)))


def _append_axes(call: SourceNode, count: int) -> None:
    if count > 0:
        call.inputs[1] = call.op("Unsqueeze", call.inputs[1], integers(range(-count, 0)))


@converts("PRelu", before=7)
def _prelu(call: SourceNode) -> None:
    if len(call.dims(1)) == 1:  # One slope for each channel.
        _append_axes(call, len(call.dims(0)) - 2)


@converts("BatchNormalization", before=14)
def _batch_normalization(call: SourceNode) -> ir.Value | None:
    if any(call.outputs[1:]) and not call.get("is_test"):
        raise NoStandardForm("is in training mode")
    del call.outputs[1:]
    if call.take("spatial", 1) or len(call.dims(1)) == 1:
        return None
    x, scale, bias, mean, variance = call.inputs
    deviation = call.op("Sqrt", call.op("Add", variance, np.array(call.get("epsilon", 1e-5), call.dtype())))
    return call.op("Add", call.op("Mul", call.op("Sub", x, mean), call.op("Div", scale, deviation)), bias)


@converts("Clip", before=11)
def _clip(call: SourceNode) -> None:
    bounds = [call.take("min"), call.take("max")]
    call.inputs += [None if bound is None else np.array(bound, call.dtype()) for bound in bounds]


@converts("Pad", before=11)
def _pad(call: SourceNode) -> None:
    pads, value = call.take("pads", call.take("paddings")), call.take("value")
    call.inputs += [integers(pads), np.array(value, call.dtype()) if value else None]


@converts("Softmax", "LogSoftmax", "Hardmax", before=13)
def _softmax(call: SourceNode) -> ir.Value | None:
    """It used to work on all axes from `axis` on, taken together."""
    axis, dims, x = call.get("axis", 1), call.fact(0).dims, call.inputs[0]
    if axis == -1 or (dims is not None and all(size == 1 for size in dims[axis:][1:])):
        call.set(axis=axis)
        return None
    return call.op("Reshape", call.op(call.op_type, call.op("Flatten", x, axis=axis), axis=1), call.op("Shape", x))


@converts("Resize", before=11)
@converts("Upsample", before=18)
def _upsample(call: SourceNode) -> ir.Value:
    """Converts Upsample, and Resize as it first was."""
    if "height_scale" in call.attributes:
        call.set(scales=[1.0, 1.0, call.get("height_scale"), call.get("width_scale")])
    scales = np.array(call.get("scales"), np.float32) if "scales" in call.attributes else call.inputs[1]
    known = call.fact(1).constant
    mode = "nearest" if call.get("mode", "nearest").lower() == "nearest" else "linear"

    def resize(x: Operand, factors: Operand, rounding: str) -> ir.Value:
        settings = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return call.op("Resize", x, None, factors, **settings)

    # onnxruntime rounds places up along an axis that shrinks, and down along one that grows.
    shrinks = known is not None and known.min() < 1
    if known is not None and mode == "nearest" and known.min() < 1 < known.max():
        return resize(resize(call.inputs[0], np.minimum(known, 1), "ceil"), np.maximum(known, 1), "floor")
    return resize(call.inputs[0], scales, "ceil" if shrinks else "floor")


@converts("Resize", since=11, before=13)
def _resize(call: SourceNode) -> None:
    """An empty tensor stood for an input that is left out."""
    call.inputs = [None if call.fact(index).size == 0 and index else each for index, each in enumerate(call.inputs)]


@converts("Scatter", before=18)
def _scatter(call: SourceNode) -> None:
    call.op_type = "ScatterElements"


@converts("RoiAlign", before=16)
def _roi_align(call: SourceNode) -> None:
    call.set(coordinate_transformation_mode="output_half_pixel")


@converts("Concat", before=4)
def _concat(call: SourceNode) -> None:
    call.set(axis=call.get("axis", 1))


@converts("Scan", before=9)
def _scan(call: SourceNode) -> None:
    raise NoStandardForm("has the batched form of opset 8")


@converts("ImageScaler", before=18)
def _image_scaler(call: SourceNode) -> ir.Value:
    scaled = call.op("Mul", call.inputs[0], np.array(call.get("scale", 1), call.dtype()))
    return call.op("Add", scaled, np.array(call.get("bias", [0]), call.dtype()).reshape(-1, 1, 1))
