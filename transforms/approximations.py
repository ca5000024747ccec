"""Hard forms of smooth activations. They change the model's results, so they apply only when the user asks."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from vaikit.constraints.checks import operand
from vaikit.ir import ops
from vaikit.ir.nodes import static_shape
from vaikit.transforms.driver import Edit, Rewriter, rule
from vaikit.transforms.patterns.pointwise import POINTWISE, Curve

_LEAKY_SLOPE_TOLERANCE = 0.002

# Fitted for a small error near zero, where most values lie, and a small largest error.
_SIGMOID_SLOPE = 0.1925
_GELU_STRETCH = 1.8
_MISH_GATE = (0.215, 0.58)


def approximate(rewriter: Rewriter, curves: Iterable[Curve]) -> None:
    """Replaces the curves that the partitioner has chosen by their hard forms."""
    for curve in curves:
        # Rewriting may replace the root, but not the first node's link to it.
        first, last = curve.chain.nodes[0], curve.chain.nodes[-1]
        rewriter.tables.curves[last] = (curve.name, first, first.inputs.index(curve.chain.root))
    rewriter.apply(RULES)


def _input_of(edit: Edit, curve: str) -> ir.Value | None:
    """Returns the curve's input, if the node is the last of such a curve that was chosen."""
    name, first, index = edit.tables.curves.get(edit.node, (None, edit.node, 0))
    return operand(first, index) if name == curve else None


def _hard_sigmoid(edit: Edit, value: ir.Value, slope: float, offset: float = 0.5) -> ir.Value:
    return edit.standard("HardSigmoid", [value], value.shape, alpha=slope, beta=offset)


def _times(edit: Edit, value: ir.Value, factor: float) -> ir.Value:
    return edit.standard("Mul", [value, edit.constant(np.array(factor))], value.shape)


@rule(*POINTWISE, exact=False)
def approximate_sigmoid(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Sigmoid becomes clip(0.1925 x + 0.5, 0, 1), at most 0.07 off."""
    value = _input_of(edit, "sigmoid")
    return None if value is None else _hard_sigmoid(edit, value, _SIGMOID_SLOPE)


@rule(*POINTWISE, exact=False)
def approximate_tanh(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Tanh becomes clip(0.77 x, -1, 1), at most 0.14 off."""
    if (value := _input_of(edit, "tanh")) is None:
        return None
    doubled = _times(edit, _hard_sigmoid(edit, value, 2 * _SIGMOID_SLOPE), 2)
    return edit.standard("Sub", [doubled, edit.constant(np.array(1))], value.shape)


@rule(*POINTWISE, exact=False)
def approximate_swish(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Swish becomes hard swish, at most 0.15 off."""
    value = _input_of(edit, "swish")
    return None if value is None else edit.standard("HardSwish", [value], value.shape)


@rule(*POINTWISE, exact=False)
def approximate_gelu(node: ir.Node, edit: Edit) -> ir.Value | None:
    """GELU becomes hard_swish(1.8 x) / 1.8, at most 0.09 off. The layers around it absorb both factors."""
    if (value := _input_of(edit, "GELU")) is None:
        return None
    return _times(
        edit, edit.standard("HardSwish", [_times(edit, value, _GELU_STRETCH)], value.shape), 1 / _GELU_STRETCH
    )


@rule(*POINTWISE, exact=False)
def approximate_mish(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Mish becomes x clip(0.215 x + 0.58, 0, 1), at most 0.18 off."""
    value = _input_of(edit, "Mish")
    return (
        None if value is None else edit.standard("Mul", [value, _hard_sigmoid(edit, value, *_MISH_GATE)], value.shape)
    )


@rule("LeakyRelu", exact=False)
def approximate_leaky_slope(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A leaky slope of 0.1 becomes the convolution engine's own 26/256, which costs no cycles."""
    gap = abs(node.attributes.get_float("alpha", 0.01) - ops.LEAKY_SLOPE)
    if not edit.target.conv_leaky_relu or not 0 < gap <= _LEAKY_SLOPE_TOLERANCE or not static_shape(node.outputs[0]):
        return None
    return edit.standard("LeakyRelu", node.inputs, node.outputs[0].shape, alpha=ops.LEAKY_SLOPE)


RULES = (
    approximate_sigmoid,
    approximate_tanh,
    approximate_swish,
    approximate_gelu,
    approximate_mish,
    approximate_leaky_slope,
)
