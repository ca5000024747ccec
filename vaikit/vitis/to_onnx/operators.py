"""Translates XIR's operators to standard ONNX. A fixed-point one is its float kind, followed by its activation."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit import xmodel
from vaikit.ir.composites import gelu, l2_normalize, mish, swish
from vaikit.ir.ops import LEAKY_SLOPE
from vaikit.vitis.to_onnx.call import OnnxCall
from vaikit.vitis.to_onnx.images import IMAGE_TRANSLATORS
from vaikit.xmodel import conventions
from vaikit.xmodel.conventions import UnsupportedFormError

Translator = Callable[[OnnxCall], ir.Value]

_ALIASES = {"silu": "swish", "hardsigmoid": "hard-sigmoid", "hardswish": "hard-swish"}
# PyTorch operators that XIR holds as custom ones, and whose meaning needs no argument.
_PLAIN_TORCH_OPERATORS = ("abs", "exp", "hardsigmoid", "hardswish", "mish", "neg", "sigmoid", "silu", "sqrt", "tanh")
_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "min": "Min", "max": "Max"}
_REDUCTIONS = {"mean": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin", "product": "ReduceProd"}


def translator_of(op: xmodel.Op) -> Translator | None:
    """Returns None for an operator whose meaning vaikit does not know."""
    kind = op.type.removesuffix("-fix")
    if (torch_name := kind.removeprefix("aten::").rstrip("_")) in _PLAIN_TORCH_OPERATORS:
        kind = _ALIASES.get(torch_name, torch_name)
    return _TRANSLATORS.get(kind)


def with_activation(call: OnnxCall, value: ir.Value) -> ir.Value:
    match call.op.get("nonlinear") or "NONE":
        case "NONE":
            return value
        case "RELU":
            return call.emit("Relu", value)
        case "RELU6":
            return call.emit("Clip", value, 0.0, 6.0)
        case "LEAKYRELU":
            return call.emit("LeakyRelu", value, alpha=call.op.get("LEAKYRELU_alpha", LEAKY_SLOPE))
    raise UnsupportedFormError(f"it has the activation {call.op.get('nonlinear')}")


def _unary(op_type: str, *operands: float, **attributes: Any) -> Translator:
    return lambda call: call.emit(op_type, call.source, *operands, **attributes)


def _with_alpha(op_type: str) -> Translator:
    return lambda call: call.emit(op_type, call.source, alpha=float(call.op.get("alpha", 1.0)))


def _hard_sigmoid(call: OnnxCall) -> ir.Value:
    gate = call.emit("HardSigmoid", call.source, alpha=1 / 6, beta=0.5)
    return call.emit("Mul", gate, conventions.HARD_SIGMOID_GAIN) if call.op.type.endswith("-fix") else gate


def _arithmetic(call: OnnxCall) -> ir.Value:
    kind = call.op.get("type", {"eltwise-fix": "add", "depthwise-fix": "mul"}.get(call.op.type, call.op.type)).lower()
    if kind not in _ARITHMETIC:
        raise UnsupportedFormError(f"it is of type {kind.upper()}")
    return functools.reduce(functools.partial(call.emit, _ARITHMETIC[kind]), call.inputs)


def _reduction(call: OnnxCall) -> ir.Value:
    kind, axes = call.op.type.removesuffix("-fix").removeprefix("reduction_"), call.op.get("axis")
    keepdims = int(call.op.get("keep_dims"))
    if kind == "sum":
        return call.emit("ReduceSum", call.source, axes, keepdims=keepdims)
    return call.emit(_REDUCTIONS[kind], call.source, axes=axes, keepdims=keepdims)


def _index_of_extreme(call: OnnxCall) -> ir.Value:
    """A fixed-point result holds the index as its integer, whatever its position."""
    op_type = "ArgMax" if call.op.type.startswith("argmax") else "ArgMin"
    index = call.emit("Cast", call.emit(op_type, call.source, axis=call.op.get("axis")), to=int(ir.DataType.FLOAT))
    position = call.op.output.get("fix_point", 0)
    return call.emit("Mul", index, 2.0**-position) if position else index


def _adaptive_average(call: OnnxCall) -> ir.Value:
    """XIR holds PyTorch's adaptive average as a custom operator, with its channels first."""
    sizes = list(zip(call.source_shape[2:], call.shape[2:], strict=True))
    if any(before % after for before, after in sizes):
        raise UnsupportedFormError("its windows overlap")
    window = [before // after for before, after in sizes]
    return call.emit("AveragePool", call.source, kernel_shape=window, strides=window)


def _l2_normalize(call: OnnxCall) -> ir.Value:
    axes = call.op.get("axis") or list(range(len(call.shape)))
    return l2_normalize(call.builder, call.source, axes, call.op.get("epsilon", 1e-12))


def _along(call: OnnxCall, values: np.ndarray) -> np.ndarray:
    """Returns one value for each index of the operator's axis, shaped to broadcast."""
    rank = len(call.shape)
    return values.reshape(-1, *[1] * (rank - 1 - call.op.get("axis", -1) % rank)).astype(np.float32)


def _with_bias(call: OnnxCall, value: ir.Value) -> ir.Value:
    return call.emit("Add", value, call.arguments["bias"][0]) if call.arguments.get("bias") else value


def _scale(call: OnnxCall) -> ir.Value:
    scaled, bias = call.emit("Mul", call.source, _along(call, call.required_weights("scale"))), call.weights("bias")
    return scaled if bias is None else call.emit("Add", scaled, _along(call, bias))


def _batch_norm(call: OnnxCall) -> ir.Value:
    gamma, beta, mean, variance = map(call.required_weights, ("gamma", "beta", "moving_mean", "moving_var"))
    gain = gamma / np.sqrt(variance + call.op.get("epsilon"))
    return call.emit("Add", call.emit("Mul", call.source, _along(call, gain)), _along(call, beta - mean * gain))


def _layer_norm(call: OnnxCall) -> ir.Value:
    weights = (call.required_weights("weights"), call.weights("bias"))
    axis, epsilon = call.op.get("axis", -1), call.op.get("epsilon", 1e-5)
    return call.emit("LayerNormalization", call.source, *weights, axis=axis, epsilon=epsilon)


def _matmul(call: OnnxCall) -> ir.Value:
    operands = [*call.inputs, *call.arguments.get("weights", ())]
    for index, flag in enumerate(("transpose_a", "transpose_b")):
        if call.op.get(flag):
            *leading, rows, columns = range(len(operands[index].shape or ()))
            operands[index] = call.emit("Transpose", operands[index], perm=[*leading, columns, rows])
    return _with_bias(call, call.emit("MatMul", *operands))


def _inner_product(call: OnnxCall) -> ir.Value:
    weights = call.required_weights("weights")
    matrix = weights.reshape(len(weights), -1).T
    rows = call.builder.reshape(call.source, (*call.source_shape[: call.op.get("axis")], len(matrix)))
    return _with_bias(call, call.emit("MatMul", rows, matrix))


def _stack(call: OnnxCall) -> ir.Value:
    axis = call.op.get("axis")
    return call.emit("Concat", *(call.emit("Unsqueeze", value, [axis]) for value in call.inputs), axis=axis)


def _slice(call: OnnxCall) -> ir.Value:
    ranges = conventions.slice_ranges(call.op, call.source_shape)
    cut = {axis: kept for axis, kept in enumerate(ranges) if kept != range(call.source_shape[axis])}
    if not cut:
        return call.source
    starts, steps = [kept.start for kept in cut.values()], [kept.step for kept in cut.values()]
    ends = [kept.stop if kept.stop >= 0 else -call.source_shape[axis] - 1 for axis, kept in cut.items()]
    return call.emit("Slice", call.source, starts, ends, list(cut), steps)


def _pad(call: OnnxCall) -> ir.Value:
    paddings, mode = call.op.get("paddings"), call.op.get("mode")
    widths = [*paddings[0::2], *paddings[1::2]]
    if mode == "CONSTANT":
        values = set(call.op.get("constant_values") or [0])
        if len(values) > 1 or (values != {0} and call.op.type != "pad"):
            raise UnsupportedFormError(f"it pads with the values {sorted(values)}")
        return call.emit("Pad", call.source, widths, float(values.pop()))
    if mode == "REFLECT" or max(paddings) <= 1:
        return call.emit("Pad", call.source, widths, mode={"REFLECT": "reflect", "SYMMETRIC": "edge"}[mode])
    padded = call.source
    for axis, size in enumerate(call.source_shape):
        if any(sides := paddings[2 * axis : 2 * axis + 2]):
            padded = call.emit("Gather", padded, np.pad(np.arange(size, dtype=np.int64), sides, "symmetric"), axis=axis)
    return padded


_TRANSLATORS: dict[str, Translator] = {
    **IMAGE_TRANSLATORS,
    **{name.lower(): _unary(name) for name in ("Relu", "Selu", "Sigmoid", "Tanh", "Exp", "Neg", "Abs", "Sqrt")},
    **dict.fromkeys((*_ARITHMETIC, "eltwise", "depthwise"), _arithmetic),
    **{f"reduction_{kind}": _reduction for kind in (*_REDUCTIONS, "sum")},
    # The reader gives every result the shape that the file declares.
    **dict.fromkeys(("identity", "reshape", "squeeze", "flatten", "fix", "float2fix"), lambda call: call.source),
    "reciprocal": _unary("Reciprocal"),
    "relu6": _unary("Clip", 0.0, 6.0),
    "hard-swish": _unary("HardSwish"),
    "hard-sigmoid": _hard_sigmoid,
    "leaky-relu": _with_alpha("LeakyRelu"),
    "elu": _with_alpha("Elu"),
    "celu": _with_alpha("Celu"),
    "prelu": lambda call: call.emit("PRelu", call.source, call.required_weights("weight")),
    "clamp": lambda call: call.emit("Clip", call.source, *map(float, map(call.op.get, ("min", "max")))),
    "swish": lambda call: swish(call.builder, call.source, call.op.get("beta", 1)),
    "gelu": lambda call: gelu(call.builder, call.source),
    "mish": lambda call: mish(call.builder, call.source),
    "softmax": lambda call: call.emit("Softmax", call.source, axis=call.op.get("axis")),
    **dict.fromkeys(("argmax", "argmin"), _index_of_extreme),
    "aten::adaptive_avg_pool1d": _adaptive_average,
    "hard-tanh": _unary("Clip", -1.0, 1.0),
    "pow": lambda call: call.emit("Pow", call.source, *call.arguments["exponent"]),
    "expand": lambda call: call.emit("Expand", call.source, call.shape),
    "shape": lambda call: call.builder.initializer(np.array(call.source_shape, np.float32), call.op.name),
    "l2_normalize": _l2_normalize,
    "scale": _scale,
    "batchnorm": _batch_norm,
    "layernorm": _layer_norm,
    "matmul": _matmul,
    "inner-product": _inner_product,
    "transpose": lambda call: call.emit("Transpose", call.source, perm=call.op.get("order")),
    "concat": lambda call: call.emit("Concat", *call.inputs, axis=call.op.get("axis")),
    "stack": _stack,
    "strided_slice": _slice,
    "pad": _pad,
}
