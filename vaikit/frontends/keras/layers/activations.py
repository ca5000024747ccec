"""Converts activation functions, and the layers that apply one."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from vaikit.frontends.keras import traced_fallback
from vaikit.frontends.keras.call import LayerCall, handles
from vaikit.frontends.keras.config import is_keras_module, parse_layer
from vaikit.ir.builder import GraphBuilder, axis_index, dims, rank
from vaikit.ir.composites import gelu, mish, swish

LARGE_NEGATIVE = -1e9


def relu(
    graph: GraphBuilder, x: ir.Value, slope: float = 0.0, top: float | None = None, threshold: float = 0.0
) -> ir.Value:
    if threshold:
        below = graph.op("Mul", graph.op("Sub", x, threshold), slope) if slope else 0.0
        above = x if top is None else graph.op("Clip", x, 0.0, top)
        return graph.op("Where", graph.op("Greater", x, threshold), above, below)
    if slope:
        leaky = graph.op("LeakyRelu", x, alpha=slope)
        return leaky if top is None else graph.op("Clip", leaky, None, top)
    return graph.op("Relu", x) if top is None else graph.op("Clip", x, 0.0, top)


def softmax(graph: GraphBuilder, x: ir.Value, axes: int | Sequence[int] = -1) -> ir.Value:
    chosen = [axis_index(axis, rank(x)) for axis in ([axes] if isinstance(axes, int) else axes)]
    if len(chosen) == 1:
        return graph.op("Softmax", x, axis=chosen[0])
    powers = graph.op("Exp", graph.op("Sub", x, graph.op("ReduceMax", x, axes=chosen)))
    return graph.op("Div", powers, graph.op("ReduceSum", powers, chosen))


def masked_softmax(call: LayerCall, x: ir.Value, mask: ir.Value | None, axes: int | Sequence[int] = -1) -> ir.Value:
    """The two generations differ where everything is masked: Keras 3 gives zeros."""
    graph = call.graph
    if mask is None:
        return softmax(graph, x, axes)
    if call.keras3:
        return graph.op("Where", mask, softmax(graph, graph.op("Where", mask, x, LARGE_NEGATIVE), axes), 0.0)
    return softmax(graph, graph.op("Add", x, graph.op("Where", mask, 0.0, LARGE_NEGATIVE)), axes)


def _operator(op_type: str, **attributes: float) -> Callable[[GraphBuilder, ir.Value], ir.Value]:
    return lambda graph, x: graph.op(op_type, x, **attributes)


def _glu(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    values, gates = graph.multi_op("Split", 2, x, axis=-1)
    return graph.op("Mul", values, graph.op("Sigmoid", gates))


def _squareplus(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    return graph.op("Mul", graph.op("Add", x, graph.op("Sqrt", graph.op("Add", graph.op("Mul", x, x), 4.0))), 0.5)


def _sparse_plus(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    ramp = graph.op("HardSigmoid", x, alpha=0.5, beta=0.5)
    return graph.op("Where", graph.op("Less", x, 1.0), graph.op("Mul", ramp, ramp), x)


FUNCTIONS: dict[str, Callable[[GraphBuilder, ir.Value], ir.Value]] = {
    "linear": lambda graph, x: x,
    "relu": relu,
    "relu6": lambda graph, x: relu(graph, x, top=6.0),
    "leaky_relu": _operator("LeakyRelu", alpha=0.2),
    "elu": _operator("Elu"),
    "celu": _operator("Celu"),
    "selu": _operator("Selu"),
    "gelu": gelu,
    "glu": _glu,
    "silu": swish,
    "swish": swish,
    "mish": mish,
    "sigmoid": _operator("Sigmoid"),
    "log_sigmoid": lambda graph, x: graph.op("Neg", graph.op("Softplus", graph.op("Neg", x))),
    "hard_sigmoid": _operator("HardSigmoid", alpha=1 / 6, beta=0.5),
    "keras2_hard_sigmoid": _operator("HardSigmoid", alpha=0.2, beta=0.5),
    "sparse_sigmoid": _operator("HardSigmoid", alpha=0.5, beta=0.5),
    "hard_silu": _operator("HardSwish"),
    "hard_swish": _operator("HardSwish"),
    "tanh": _operator("Tanh"),
    "hard_tanh": lambda graph, x: graph.op("Clip", x, -1.0, 1.0),
    "tanh_shrink": lambda graph, x: graph.op("Sub", x, graph.op("Tanh", x)),
    "hard_shrink": _operator("Shrink", lambd=0.5, bias=0.0),
    "soft_shrink": _operator("Shrink", lambd=0.5, bias=0.5),
    "softplus": _operator("Softplus"),
    "softsign": _operator("Softsign"),
    "squareplus": _squareplus,
    "sparse_plus": _sparse_plus,
    "exponential": _operator("Exp"),
    "softmax": softmax,
    "softmax_v2": softmax,
    "log_softmax": _operator("LogSoftmax"),
    "log_softmax_v2": _operator("LogSoftmax"),
}


def function_name(call: LayerCall, setting: Any) -> str | None:
    """Returns the key in FUNCTIONS that an `activation` setting means, unless it is the user's own function or a
    layer.
    """
    if isinstance(setting, dict) and setting["class_name"] == "function":
        module = setting.get("module") or "builtins"
        setting = setting["config"] if module == "builtins" or is_keras_module(module) else None
    if not isinstance(setting, str) or setting not in FUNCTIONS or call.converter.user_code.defines(setting):
        return None
    return "keras2_hard_sigmoid" if setting == "hard_sigmoid" and not call.keras3 else setting


def activate(call: LayerCall, x: ir.Value) -> ir.Value:
    """Applies the layer's `activation` setting."""
    setting = call.option("activation", "linear")
    if callable(setting):  # A quantizing wrapper put it there.
        return setting(call, x)
    return apply_activation(call, x, setting)


def apply_activation(call: LayerCall, x: ir.Value, setting: Any) -> ir.Value:
    name = function_name(call, setting)
    if name is not None:
        return FUNCTIONS[name](call.graph, x)
    if isinstance(setting, str) or setting["class_name"] in ("function", "__lambda__"):
        return traced_fallback.trace_activation(call, x, setting)
    layer = parse_layer(setting, call.layer.generation)
    layer.label, layer.weights = call.layer.label, call.remaining_weights()
    return call.converter.apply(layer, [x], {})


@handles("Activation", mask="keep")
def activation(call: LayerCall) -> ir.Value:
    y = activate(call, call.input)
    keeps_type = function_name(call, call.option("activation", "linear")) in ("linear", "relu", "relu6")
    return call.in_input_type(y) if keeps_type else y


@handles("ReLU", mask="keep")
def relu_layer(call: LayerCall) -> ir.Value:
    top = call.option("max_value", None)
    slope, threshold = float(call.option("negative_slope", 0)), float(call.option("threshold", 0))
    y = relu(call.graph, call.input, slope, None if top is None else float(top), threshold)
    return y if slope else call.in_input_type(y)


@handles("LeakyReLU", mask="keep")
def leaky_relu(call: LayerCall) -> ir.Value:
    return relu(call.graph, call.input, float(call.argument(None, "negative_slope", "alpha")))


@handles("ThresholdedReLU", mask="keep")
def thresholded_relu(call: LayerCall) -> ir.Value:
    return call.graph.op("ThresholdedRelu", call.input, alpha=float(call.option("theta")))


@handles("ELU", mask="keep")
def elu(call: LayerCall) -> ir.Value:
    return call.graph.op("Elu", call.input, alpha=float(call.option("alpha", 1)))


@handles("PReLU", mask="keep")
def prelu(call: LayerCall) -> ir.Value:
    x = call.input
    shared = call.option("shared_axes", [])
    slopes = call.weight(*(1 if axis in shared else size for axis, size in enumerate(dims(x)) if axis))
    return call.graph.op("PRelu", x, call.graph.constant(slopes, "alpha"))


@handles("Softmax", "Vitis>VitisSoftmax", mask="keep")
def softmax_layer(call: LayerCall) -> ir.Value:
    call.choice("robust_masking", (False,), False)
    return masked_softmax(call, call.input, call.mask, call.option("axis", -1))


@handles("Vitis>VitisSigmoid", "VitisSigmoid")
def vitis_sigmoid(call: LayerCall) -> ir.Value:
    """AMD's quantizer puts this hard sigmoid in place of a sigmoid."""
    return FUNCTIONS["hard_sigmoid"](call.graph, call.input)
