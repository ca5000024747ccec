"""Arithmetic between layers: TensorFlow functions ("tf."), TensorFlow nodes ("raw.") and keras.ops ("ops.")."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.keras.builder import BOOL, FLOAT, INT64, axis_index, rank
from vaikit.frontends.keras.call import Handler, LayerCall, UnsupportedError, handles
from vaikit.frontends.keras.layers import activations
from vaikit.frontends.keras.layers.merging import common_type
from vaikit.frontends.keras.layers.normalization import l2_normalize
from vaikit.frontends.keras.network import Dialect, leaves
from vaikit.frontends.keras.raw_nodes import raw_arguments
from vaikit.ir.nodes import constant_of

_FIRST = ("x", "x1", "a", "input", "tensor", "input_tensor", "features", "logits", "value", "values", "t", "images")
_SECOND = ("y", "x2", "b", "bias")
_TYPE_ATTRIBUTES = ("T", "N", "Tidx", "Tshape", "Tperm", "Tdim", "Tpaddings", "Tmultiples", "Index", "SrcT", "Tlen")


def operation(names: str) -> Callable[[Handler], Handler]:
    """Registers a handler for several operations, whose arguments it gets by position or by name."""

    def register(handler: Handler) -> Handler:
        def with_arguments(call: LayerCall) -> Any:
            call.ignore("function")
            if call.layer.dialect is Dialect.TF_NODE:
                call.ignore("node_def", "constants", *_TYPE_ATTRIBUTES)
                call.args, call.kwargs = raw_arguments(call)
            return handler(call)

        handles(*names.split())(with_arguments)
        return handler

    return register


def tensor(call: LayerCall, item: Any) -> ir.Value:
    """A list with tensors in it is stacked, as TensorFlow does."""
    if isinstance(item, list) and any(isinstance(leaf, ir.Value) for leaf in leaves(item)):
        parts = common_type(call.graph, [tensor(call, part) for part in item])
        return call.graph.op("Concat", *(call.graph.op("Unsqueeze", part, [0]) for part in parts), axis=0)
    return call.graph.value(item)


def operand(call: LayerCall) -> ir.Value:
    return tensor(call, call.argument(0, *_FIRST))


def literal(item: Any) -> Any:
    """An argument that must be known now, as plain numbers."""
    if isinstance(item, list):
        return [literal(part) for part in item]
    if isinstance(item, ir.Value):
        item = constant_of(item)
        if item is None:
            raise UnsupportedError("one of its arguments is computed, where vaikit needs a constant")
    return item.tolist() if isinstance(item, np.ndarray) else item


def axes_of(call: LayerCall, x: ir.Value, given: Any) -> list[int]:
    """None means every axis. Work along axis 0 may join samples."""
    given = literal(given)
    axes = list(range(rank(x))) if given is None else [axis_index(axis, rank(x)) for axis in leaves(given)]
    call.graph.may_mix_samples |= 0 in axes and x.dtype == FLOAT and x.const_value is None
    return axes


def operands(call: LayerCall) -> list[ir.Value]:
    return common_type(call.graph, [operand(call), tensor(call, call.argument(1, *_SECOND))])


def _float_operand(call: LayerCall) -> ir.Value:
    return call.graph.cast(operand(call), FLOAT)


def _register_binary(op_type: str, names: str) -> None:
    @operation(names)
    def binary(call: LayerCall) -> ir.Value:
        call.choice("data_format", (None, "NHWC"), None)
        return call.graph.op(op_type, *operands(call))


def _register_unary(op_type: str, names: str) -> None:
    keeps_type = op_type in ("Abs", "Neg", "Sign", "Identity", "Not")
    operation(names)(lambda call: call.graph.op(op_type, operand(call) if keeps_type else _float_operand(call)))


def _register_activation(function: str, names: str) -> None:
    operation(names)(lambda call: activations.FUNCTIONS[function](call.graph, _float_operand(call)))


def _register_reduction(op_type: str, names: str) -> None:
    @operation(names)
    def reduction(call: LayerCall) -> ir.Value:
        x = operand(call)
        axes, keep = _reduced_axes(call, x)
        if x.dtype == BOOL and op_type in ("ReduceMax", "ReduceMin"):
            return call.graph.cast(call.graph.op(op_type, call.graph.cast(x, FLOAT), axes=axes, keepdims=keep), BOOL)
        if call.keras3 and x.dtype != FLOAT and op_type in ("ReduceMean", "ReduceSum"):
            x = call.graph.cast(x, FLOAT if op_type == "ReduceMean" else ir.DataType.INT32)
        if op_type == "ReduceSum":
            return call.graph.op(op_type, x, axes, keepdims=keep)
        return call.graph.op(op_type, x, axes=axes, keepdims=keep)


def _reduced_axes(call: LayerCall, x: ir.Value) -> tuple[list[int], int]:
    axes = axes_of(call, x, call.argument(1, "axis", default=None))
    if not axes:
        raise UnsupportedError("it reduces no axis")
    return axes, int(call.argument(None, "keepdims", "keep_dims", default=False))


for _op_type, _names in {
    "Add": "ops.Add tf.__operators__.add tf.math.add tf.nn.bias_add raw.AddV2 raw.Add",
    "Sub": "ops.Subtract tf.math.subtract raw.Sub",
    "Mul": "ops.Multiply tf.math.multiply raw.Mul",
    "Pow": "ops.Power tf.math.pow raw.Pow",
    "Max": "ops.Maximum tf.math.maximum raw.Maximum",
    "Min": "ops.Minimum tf.math.minimum raw.Minimum",
    "Equal": "ops.Equal tf.math.equal tf.__operators__.eq",
    "Greater": "ops.Greater tf.math.greater raw.Greater",
    "GreaterOrEqual": "ops.GreaterEqual tf.math.greater_equal raw.GreaterEqual",
    "Less": "ops.Less tf.math.less raw.Less",
    "LessOrEqual": "ops.LessEqual tf.math.less_equal raw.LessEqual",
    "And": "ops.LogicalAnd tf.math.logical_and raw.LogicalAnd",
    "Or": "ops.LogicalOr tf.math.logical_or raw.LogicalOr",
}.items():
    _register_binary(_op_type, _names)

for _op_type in ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tan", "Erf", "Floor", "Ceil", "Sign", "Reciprocal"):
    _register_unary(_op_type, f"ops.{_op_type} raw.{_op_type} tf.math.{_op_type.lower()}")

for _op_type, _names in {
    "Abs": "ops.Absolute ops.Abs tf.math.abs raw.Abs",
    "Neg": "ops.Negative tf.math.negative raw.Neg",
    "Not": "ops.LogicalNot tf.math.logical_not raw.LogicalNot",
    "Identity": "ops.StopGradient ops.Copy tf.identity tf.stop_gradient raw.Identity raw.StopGradient",
}.items():
    _register_unary(_op_type, _names)

for _function, _names in {
    "relu": "ops.Relu tf.nn.relu raw.Relu",
    "relu6": "ops.Relu6 tf.nn.relu6 raw.Relu6",
    "sigmoid": "ops.Sigmoid tf.math.sigmoid raw.Sigmoid",
    "tanh": "ops.Tanh tf.math.tanh raw.Tanh",
    "silu": "ops.Silu tf.nn.silu tf.nn.swish",
    "selu": "ops.Selu tf.nn.selu raw.Selu",
    "softplus": "ops.Softplus tf.math.softplus raw.Softplus",
    "softsign": "ops.Softsign tf.nn.softsign raw.Softsign",
    "hard_sigmoid": "ops.HardSigmoid",
    "hard_silu": "ops.HardSilu",
    "hard_tanh": "ops.HardTanh",
    "log_sigmoid": "ops.LogSigmoid tf.math.log_sigmoid",
}.items():
    _register_activation(_function, _names)

for _op_type, _names in {
    "ReduceSum": "ops.Sum tf.math.reduce_sum raw.Sum",
    "ReduceMean": "ops.Mean tf.math.reduce_mean raw.Mean",
    "ReduceMax": "ops.Max ops.Amax ops.Any tf.math.reduce_max tf.math.reduce_any raw.Max raw.Any",
    "ReduceMin": "ops.Min ops.Amin ops.All tf.math.reduce_min tf.math.reduce_all raw.Min raw.All",
    "ReduceProd": "ops.Prod tf.math.reduce_prod raw.Prod",
}.items():
    _register_reduction(_op_type, _names)


@operation("ops.Divide ops.TrueDivide tf.math.truediv tf.math.divide tf.realdiv raw.RealDiv")
def divide(call: LayerCall) -> ir.Value:
    return call.graph.op("Div", *(call.graph.cast(x, FLOAT) for x in operands(call)))


@operation("ops.FloorDivide tf.math.floordiv tf.compat.v1.floor_div raw.FloorDiv")
def floor_divide(call: LayerCall) -> ir.Value:
    graph, (x, y) = call.graph, operands(call)
    if x.dtype == FLOAT:
        return graph.op("Floor", graph.op("Div", x, y))
    return graph.op("Div", graph.op("Sub", x, graph.op("Mod", x, y)), y)


@operation("ops.NotEqual tf.math.not_equal tf.__operators__.ne")
def not_equal(call: LayerCall) -> ir.Value:
    return call.graph.op("Not", call.graph.op("Equal", *operands(call)))


@operation("ops.Square tf.math.square raw.Square")
def square(call: LayerCall) -> ir.Value:
    x = operand(call)
    return call.graph.op("Mul", x, x)


@operation("tf.math.squared_difference raw.SquaredDifference")
def squared_difference(call: LayerCall) -> ir.Value:
    difference = call.graph.op("Sub", *operands(call))
    return call.graph.op("Mul", difference, difference)


@operation("ops.Rsqrt tf.math.rsqrt raw.Rsqrt")
def rsqrt(call: LayerCall) -> ir.Value:
    return call.graph.op("Reciprocal", call.graph.op("Sqrt", _float_operand(call)))


@operation("ops.Var ops.Std tf.math.reduce_variance tf.math.reduce_std")
def variance(call: LayerCall) -> ir.Value:
    graph, x = call.graph, _float_operand(call)
    axes, keep = _reduced_axes(call, x)
    deviation = graph.op("Sub", x, graph.op("ReduceMean", x, axes=axes))
    y = graph.op("ReduceMean", graph.op("Mul", deviation, deviation), axes=axes, keepdims=keep)
    return graph.op("Sqrt", y) if call.layer.kind.lower().endswith("std") else y


@operation("ops.Clip tf.clip_by_value")
def clip(call: LayerCall) -> ir.Value:
    low, high = call.argument(1, "x_min", "clip_value_min"), call.argument(2, "x_max", "clip_value_max")
    x, low, high = common_type(call.graph, [operand(call), tensor(call, low), tensor(call, high)])
    if rank(low) == rank(high) == 0:
        return call.graph.op("Clip", x, low, high)
    return call.graph.op("Max", call.graph.op("Min", x, high), low)


@operation("ops.Where tf.where")
def where(call: LayerCall) -> ir.Value:
    condition = call.graph.cast(tensor(call, call.argument(0, "condition")), BOOL)
    choices = [tensor(call, call.argument(1, "x1", "x")), tensor(call, call.argument(2, "x2", "y"))]
    return call.graph.op("Where", condition, *common_type(call.graph, choices))


@operation("ops.Cast tf.cast raw.Cast")
def cast(call: LayerCall) -> ir.Value:
    name = call.kwargs.get("DstT") or call.argument(1, "dtype")
    call.ignore("DstT", "Truncate")
    if "complex" in name:
        raise UnsupportedError("it makes a complex tensor")
    return call.graph.cast(operand(call), FLOAT if "float" in name else ir.DataType.from_numpy(np.dtype(name)))


@operation("ops.LeakyRelu tf.nn.leaky_relu raw.LeakyRelu")
def leaky_relu(call: LayerCall) -> ir.Value:
    slope = literal(call.argument(1, "negative_slope", "alpha", default=0.2))
    return activations.relu(call.graph, _float_operand(call), float(slope))


@operation("ops.ReLU")
def relu(call: LayerCall) -> ir.Value:
    return activations.relu_layer(call)


@operation("ops.Elu tf.nn.elu raw.Elu")
def elu(call: LayerCall) -> ir.Value:
    return call.graph.op("Elu", _float_operand(call), alpha=float(call.option("alpha", 1)))


@operation("ops.Gelu tf.nn.gelu")
def gelu(call: LayerCall) -> ir.Value:
    return activations.gelu(call.graph, _float_operand(call), call.argument(1, "approximate", default=False))


@operation("ops.Softmax tf.nn.softmax raw.Softmax")
def softmax(call: LayerCall) -> ir.Value:
    x = _float_operand(call)
    axis = call.argument(1, "axis", default=None if call.keras3 else -1)
    return activations.softmax(call.graph, x, axes_of(call, x, axis))


@operation("ops.LogSoftmax tf.nn.log_softmax tf.math.log_softmax raw.LogSoftmax")
def log_softmax(call: LayerCall) -> ir.Value:
    x = _float_operand(call)
    axes = axes_of(call, x, call.argument(1, "axis", default=None if call.keras3 else -1))
    if len(axes) != 1:
        raise UnsupportedError("it spans several axes")
    return call.graph.op("LogSoftmax", x, axis=axes[0])


@operation("tf.math.l2_normalize")
def normalize(call: LayerCall) -> ir.Value:
    x = _float_operand(call)
    axes = axes_of(call, x, call.argument(1, "axis", default=None))
    return l2_normalize(call.graph, x, axes, float(call.keyword("epsilon", 1e-12)))


@operation("ops.Argmax tf.math.argmax")
def argmax(call: LayerCall) -> ir.Value:
    x = operand(call)
    (axis,) = axes_of(call, x, call.argument(1, "axis"))
    y = call.graph.op("ArgMax", x, axis=axis, keepdims=int(call.keyword("keepdims", False)))
    wide = call.keyword("output_type", "int32" if call.keras3 else "int64") == "int64"
    return call.graph.cast(y, INT64 if wide else ir.DataType.INT32)
