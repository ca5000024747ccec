"""Converts arithmetic between layers: TensorFlow functions ("tf."), TensorFlow nodes ("raw.") and keras.ops ("ops.").

These handlers only find an operation's arguments and settle their types. The emitters write the ONNX.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.emitters import UnsupportedError, emit
from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.keras.call import Handler, LayerCall, handles
from vaikit.frontends.keras.layers import activations
from vaikit.frontends.keras.layers.merging import common_type
from vaikit.frontends.keras.network import leaves
from vaikit.ir import composites
from vaikit.ir.builder import BOOL, FLOAT, INT64, axis_index, rank

_FIRST = ("x", "x1", "a", "input", "tensor", "input_tensor", "features", "logits", "value", "values", "t", "images")
_SECOND = ("y", "x2", "b", "bias")
_OPERAND_TYPES = {"RealDiv": FLOAT, "LogicalAnd": BOOL, "LogicalOr": BOOL, "LogicalNot": BOOL}


def operation(names: str) -> Callable[[Handler], Handler]:
    """Registers a handler for one operation under its names in all the dialects, which spaces set apart."""
    return handles(*names.split())


def tensor(call: LayerCall, item: Any) -> ir.Value:
    """A list with tensors in it is stacked, as TensorFlow does."""
    if isinstance(item, list) and leaves(item, ir.Value):
        return emit(call.graph, "Pack", *common_type(call, [tensor(call, part) for part in item]))
    return call.graph.value(item)


def operand(call: LayerCall) -> ir.Value:
    return tensor(call, call.argument(0, *_FIRST))


def axes_of(x: ir.Value, given: Any) -> list[int]:
    """None means every axis."""
    given = setting(given, "axis")
    return list(range(rank(x))) if given is None else [axis_index(axis, rank(x)) for axis in leaves(given)]


def operands(call: LayerCall) -> list[ir.Value]:
    return common_type(call, [operand(call), tensor(call, call.argument(1, *_SECOND))])


def lost_operands(what: str, replacement: str) -> ModelError:
    return ModelError(
        f"Keras 2 saves {what}, and cannot load this file itself. Pass the model to vaikit.compile, "
        f"save it as a SavedModel, or use {replacement}"
    )


def _float_operand(call: LayerCall) -> ir.Value:
    return call.graph.cast(operand(call), FLOAT)


def _binary(op: str, call: LayerCall) -> ir.Value:
    if call.layer.symbol in ("__operators__.eq", "__operators__.ne") and len(call.args) < 2:
        raise lost_operands("== and != without their second operand", "tf.equal or tf.not_equal")
    call.choice("data_format", (None, "NHWC"), None)
    return _emit_in_own_type(call, op, *operands(call))


def _unary(op: str, call: LayerCall) -> ir.Value:
    keeps_type = op in ("Abs", "Neg", "Sign", "Square", "Relu", "Relu6", "Identity", "LogicalNot")
    return _emit_in_own_type(call, op, operand(call) if keeps_type else _float_operand(call))


def _emit_in_own_type(call: LayerCall, op: str, *inputs: ir.Value) -> ir.Value:
    """Keras casts the operands of an operator that works in only one type."""
    dtype = _OPERAND_TYPES.get(op)
    return emit(call.graph, op, *(x if dtype is None else call.graph.cast(x, dtype) for x in inputs))


def _activation(function: str, call: LayerCall) -> ir.Value:
    return activations.FUNCTIONS[function](call.graph, _float_operand(call))


def _reduction(op: str, call: LayerCall) -> ir.Value:
    x = operand(call)
    if op in ("Any", "All"):
        x = call.graph.cast(x, BOOL)
    elif call.keras3 and op == "Mean":
        x = call.graph.cast(x, FLOAT)
    elif call.keras3 and op in ("Sum", "Prod") and x.dtype is not None and x.dtype.itemsize < 4:
        x = call.graph.cast(x, ir.DataType.UINT32 if x.dtype.numpy().kind == "u" else ir.DataType.INT32)
    axes, keep = _reduced_axes(call, x)
    return emit(call.graph, op, x, axes, keep_dims=keep)


def _reduced_axes(call: LayerCall, x: ir.Value) -> tuple[list[int], bool]:
    axes = axes_of(x, call.argument(1, "axis", default=None))
    return axes, call.argument(None, "keepdims", "keep_dims", default=False)


# Each table goes from TensorFlow's operator to the other names that Keras knows it by.
_BINARY = {
    "AddV2": "ops.Add tf.__operators__.add tf.math.add tf.nn.bias_add raw.Add",
    "Sub": "ops.Subtract tf.math.subtract",
    "Mul": "ops.Multiply tf.math.multiply",
    "RealDiv": "ops.Divide ops.TrueDivide tf.math.truediv tf.math.divide tf.realdiv",
    "FloorDiv": "ops.FloorDivide tf.math.floordiv tf.compat.v1.floor_div",
    "Pow": "ops.Power tf.math.pow",
    "SquaredDifference": "tf.math.squared_difference",
    "Equal": "ops.Equal tf.math.equal tf.__operators__.eq",
    "NotEqual": "ops.NotEqual tf.math.not_equal tf.__operators__.ne",
    "GreaterEqual": "ops.GreaterEqual tf.math.greater_equal",
    "LessEqual": "ops.LessEqual tf.math.less_equal",
    "LogicalAnd": "ops.LogicalAnd tf.math.logical_and",
    "LogicalOr": "ops.LogicalOr tf.math.logical_or",
} | {op: f"ops.{op} tf.math.{op.lower()}" for op in ("Maximum", "Minimum", "Greater", "Less")}
_IN_TF_MATH = "Exp Log Sqrt Rsqrt Square Sin Cos Tan Tanh Erf Floor Ceil Sign Reciprocal Sigmoid Softplus"
_UNARY = {
    "Abs": "ops.Absolute ops.Abs tf.math.abs",
    "Neg": "ops.Negative tf.math.negative",
    "LogicalNot": "ops.LogicalNot tf.math.logical_not",
    "Identity": "ops.StopGradient ops.Copy tf.identity tf.stop_gradient raw.StopGradient",
    **{op: f"ops.{op} tf.math.{op.lower()}" for op in _IN_TF_MATH.split()},
    **{op: f"ops.{op} tf.nn.{op.lower()}" for op in ("Relu", "Relu6", "Selu", "Softsign")},
}
_REDUCTIONS = {op: f"ops.{op} tf.math.reduce_{op.lower()}" for op in ("Sum", "Mean", "Prod", "Any", "All")}
_REDUCTIONS |= {"Max": "ops.Max ops.Amax tf.math.reduce_max", "Min": "ops.Min ops.Amin tf.math.reduce_min"}
for _handler, _table in ((_binary, _BINARY), (_unary, _UNARY), (_reduction, _REDUCTIONS)):
    for _op, _names in _table.items():
        operation(f"raw.{_op} {_names}")(functools.partial(_handler, _op))

# TensorFlow has no operator for these.
for _function, _names in {
    "silu": "ops.Silu tf.nn.silu tf.nn.swish",
    "hard_sigmoid": "ops.HardSigmoid",
    "hard_silu": "ops.HardSilu",
    "hard_tanh": "ops.HardTanh",
    "log_sigmoid": "ops.LogSigmoid tf.math.log_sigmoid",
}.items():
    operation(_names)(functools.partial(_activation, _function))


@operation("ops.Var ops.Std tf.math.reduce_variance tf.math.reduce_std")
def variance(call: LayerCall) -> ir.Value:
    graph, x = call.graph, _float_operand(call)
    axes, keep = _reduced_axes(call, x)
    deviation = emit(graph, "SquaredDifference", x, emit(graph, "Mean", x, axes, keep_dims=True))
    y = emit(graph, "Mean", deviation, axes, keep_dims=keep)
    return graph.op("Sqrt", y) if call.layer.kind.lower().endswith("std") else y


@operation("ops.Clip tf.clip_by_value")
def clip(call: LayerCall) -> ir.Value:
    low, high = call.argument(1, "x_min", "clip_value_min"), call.argument(2, "x_max", "clip_value_max")
    x = operand(call)
    dtype = ir.DataType.INT32 if x.dtype == BOOL else x.dtype or FLOAT  # The bounds have no say in it.
    return emit(call.graph, "ClipByValue", *(call.graph.cast(tensor(call, item), dtype) for item in (x, low, high)))


@operation("ops.Where tf.where")
def where(call: LayerCall) -> ir.Value:
    condition = call.graph.cast(tensor(call, call.argument(0, "condition")), BOOL)
    choices = [tensor(call, call.argument(1, "x1", "x")), tensor(call, call.argument(2, "x2", "y"))]
    return emit(call.graph, "SelectV2", condition, *common_type(call, choices))


@operation("ops.Cast tf.cast raw.Cast")
def cast(call: LayerCall) -> ir.Value:
    name = call.kwargs.get("DstT") or call.argument(1, "dtype")
    call.ignore("DstT", "Truncate")
    if "complex" in name:
        raise UnsupportedError("it makes a complex tensor")
    return call.graph.cast(operand(call), FLOAT if "float" in name else ir.DataType.from_numpy(np.dtype(name)))


@operation("ops.LeakyRelu tf.nn.leaky_relu raw.LeakyRelu")
def leaky_relu(call: LayerCall) -> ir.Value:
    slope = setting(call.argument(1, "negative_slope", "alpha", default=0.2), "slope")
    return activations.relu(call.graph, _float_operand(call), float(slope))


operation("ops.ReLU")(activations.relu_layer)
operation("ops.Elu tf.nn.elu raw.Elu")(activations.elu)


@operation("ops.Gelu tf.nn.gelu")
def gelu(call: LayerCall) -> ir.Value:
    return composites.gelu(call.graph, _float_operand(call), call.argument(1, "approximate", default=False))


@operation("ops.Softmax tf.nn.softmax raw.Softmax")
def softmax(call: LayerCall) -> ir.Value:
    x = _float_operand(call)
    axis = call.argument(1, "axis", default=None if call.keras3 else -1)
    return activations.softmax(call.graph, x, axes_of(x, axis))


@operation("ops.LogSoftmax tf.nn.log_softmax tf.math.log_softmax raw.LogSoftmax")
def log_softmax(call: LayerCall) -> ir.Value:
    x = _float_operand(call)
    axes = axes_of(x, call.argument(1, "axis", default=None if call.keras3 else -1))
    if len(axes) != 1:
        raise UnsupportedError("it spans several axes")
    return call.graph.op("LogSoftmax", x, axis=axes[0])


@operation("tf.math.l2_normalize")
def normalize(call: LayerCall) -> ir.Value:
    x = _float_operand(call)
    axes = axes_of(x, call.argument(1, "axis", default=None))
    return composites.l2_normalize(call.graph, x, axes, float(call.keyword("epsilon", 1e-12)))


@operation("ops.Argmax tf.math.argmax")
def argmax(call: LayerCall) -> ir.Value:
    x = operand(call)
    (axis,) = axes_of(x, call.argument(1, "axis"))
    y = emit(call.graph, "ArgMax", x, axis, keep_dims=call.keyword("keepdims", False))
    wide = call.keyword("output_type", "int32" if call.keras3 else "int64") == "int64"
    return call.graph.cast(y, INT64 if wide else ir.DataType.INT32)
