"""Each DPU operator, written as standard ONNX operators in float."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from vaikit.ir import ops
from vaikit.ir.dpu_graph import Step, Tensor

# A tensor's name, or a constant.
Operand = str | np.ndarray


class Emit(Protocol):
    """Appends one standard node, and gives the name of its output."""

    def __call__(self, op_type: str, *inputs: Operand | None, **attributes: Any) -> str: ...


def expand(op: ops.DpuOp, inputs: Sequence[Operand], shapes: Sequence[ops.Shape], emit: Emit) -> str:
    """The result is always the output of the last node emitted."""
    image = inputs[0]
    match op:
        case ops.Convolution():
            return _activated(_convolution(op, inputs, shapes, emit), op.activation, emit)
        case ops.Pool():
            window = {"kernel_shape": op.kernel, "strides": op.strides, "pads": op.pads}
            if isinstance(op, ops.MaxPool):
                return _channels_first("MaxPool", emit, image, **window)
            return _channels_first("AveragePool", emit, image, count_include_pad=1, **window)
        case ops.Add() | ops.Mul():
            return _activated(emit(type(op).__name__, *inputs), op.activation, emit)
        case ops.BatchMatMul():
            return emit("MatMul", image, emit("Transpose", inputs[1], perm=(0, 1, 3, 2)))
        case ops.ChannelMul():
            return emit("Mul", *inputs)
        case ops.HardSigmoid():
            return emit("HardSigmoid", image, alpha=1 / 6, beta=0.5)
        case ops.Pointwise():
            return emit_formula(op.formula, image, emit)
        case ops.Identity():
            return emit("Relu" if op.activation == "relu" else "Identity", image)
        case ops.Reshape():
            return emit("Reshape", image, _integers(-1, *op.shape))
        case ops.Concat():
            calls = max(shape[0] for shape in shapes)
            parts = [
                part if shape[0] == calls else emit("Expand", part, _integers(calls, *shape[1:]))
                for part, shape in zip(inputs, shapes, strict=True)
            ]
            return emit("Concat", *parts, axis=op.axis)
        case ops.Slice():
            return emit("Slice", image, *(_integers(*part) for part in (op.starts, op.ends, (1, 2, 3), op.steps)))
        case ops.Pad():
            return _pad(op, image, shapes[0], emit)
        case ops.Tile():
            return emit("Tile", image, _integers(1, *op.repeats))
        case ops.Upsample():
            scales = np.array([1, *op.scales, 1], np.float32)
            return emit(
                "Resize", image, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
            )
        case ops.DepthToSpace() | ops.SpaceToDepth():
            return _channels_first(type(op).__name__, emit, image, blocksize=op.block)
        case ops.SwapRowsAndColumns():
            return emit("Transpose", image, perm=(0, 2, 1, 3))
    raise NotImplementedError(f"{op} has no expansion")


def expand_quantized(
    op: ops.DpuOp, inputs: Sequence[Operand], shapes: Sequence[ops.Shape], positions: Sequence[int], emit: Emit
) -> str:
    """As `expand`, with the DPU's departures from exact arithmetic. The result is not rounded yet."""
    if isinstance(op, ops.AveragePool):
        multiplier, shift = op.factor
        size = op.kernel[0] * op.kernel[1]
        # Rounding the sum undoes the error of the float division.
        scale = 2.0 ** positions[0]
        total = emit("Round", emit("Mul", expand(op, inputs, shapes, emit), _float(size * scale)))
        return emit("Mul", total, _float(multiplier / 2**shift / scale))
    if isinstance(op, ops.HardSigmoid):
        return emit("Mul", emit("Relu", emit("Add", inputs[0], _float(3))), _float(ops.HARD_SIGMOID_SLOPE))
    if isinstance(op, ops.Add):
        kept = min(positions) + ops.ADD_EXTRA_BITS
        inputs = [
            emit("Mul", emit("Floor", emit("Mul", operand, _float(2.0**kept))), _float(2.0**-kept))
            if position > kept
            else operand
            for operand, position in zip(inputs, positions, strict=True)
        ]
    return expand(op, inputs, shapes, emit)


def expand_steps(steps: Sequence[Step], inputs: Mapping[Tensor, Operand], emit: Emit) -> str:
    """Emits the steps that one quantized node stands for, each with its rounding."""
    values = dict(inputs)
    for step in steps:
        operands = [values[tensor] if tensor.data is None else tensor.reals for tensor in step.inputs]
        shapes, positions = zip(*((tensor.shape, tensor.position) for tensor in step.inputs), strict=True)
        exact = expand_quantized(step.op, operands, shapes, positions, emit)
        result = values[step.output] = round_to_position(exact, step.output.position, emit)
    return result


def emit_formula(formula: str, value: Any, emit: Callable[..., Any]) -> Any:
    """Emits the operators of a text that `formulas` describes, and returns the last result."""
    values = [value]
    for op_type, operands, attributes in json.loads(formula):
        inputs = (values[x] if isinstance(x, int) else None if x is None else _float(x) for x in operands)
        values.append(emit(op_type, *inputs, **attributes))
    return values[-1]


def round_to_position(operand: Operand, position: int, emit: Emit) -> str:
    """Halves go up, as on the DPU; QuantizeLinear would round them to even."""
    integers = emit("Floor", emit("Add", emit("Mul", operand, _float(2.0**position)), _float(0.5)))
    return emit("Mul", emit("Clip", integers, _float(-128), _float(127)), _float(2.0**-position))


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _float(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def _channels_first(op_type: str, emit: Emit, image: Operand, *others: Operand, **attributes: Any) -> str:
    result = emit(op_type, emit("Transpose", image, perm=(0, 3, 1, 2)), *others, **attributes)
    return emit("Transpose", result, perm=(0, 2, 3, 1))


def _activated(name: str, activation: str, emit: Emit) -> str:
    if activation == "relu":
        return emit("Relu", name)
    if activation == "relu6":
        return emit("Clip", name, _float(0), _float(6))
    if activation == "leaky_relu":
        return emit("LeakyRelu", name, alpha=ops.LEAKY_SLOPE)
    return name


def _convolution(op: ops.Convolution, inputs: Sequence[Operand], shapes: Sequence[ops.Shape], emit: Emit) -> str:
    image, weights, bias = inputs
    depthwise = op.is_depthwise
    order = (0, 3, 1, 2) if isinstance(op, ops.Conv) else (3, 0, 1, 2)
    weights = emit("Transpose", weights, perm=order) if isinstance(weights, str) else weights.transpose(order)
    common = {"strides": op.strides, "group": shapes[2][0] if depthwise else 1, "kernel_shape": shapes[1][1:3]}
    if isinstance(op, ops.Conv | ops.DepthwiseConv):
        return _channels_first("Conv", emit, image, weights, bias, pads=op.pads, dilations=op.dilations, **common)
    if min(op.pads) >= 0:
        return _channels_first("ConvTranspose", emit, image, weights, bias, pads=op.pads, **common)
    full = _channels_first("ConvTranspose", emit, image, weights, **common)
    top, left, bottom, right = op.pads
    return emit("Add", emit("Pad", full, _integers(0, -top, -left, 0, 0, -bottom, -right, 0)), bias)


def _pad(op: ops.Pad, image: Operand, shape: ops.Shape, emit: Emit) -> str:
    top, left, bottom, right = op.pads
    if op.mode == "zero":
        return emit("Pad", image, _integers(0, top, left, 0, 0, bottom, right, 0))
    # ONNX's Pad has no symmetric mode.
    rows = np.pad(np.arange(shape[1], dtype=np.int64), (top, bottom), op.mode)
    columns = np.pad(np.arange(shape[2], dtype=np.int64), (left, right), op.mode)
    return emit("Gather", emit("Gather", image, rows, axis=1), columns, axis=2)
