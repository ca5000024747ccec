"""This rule changes the float model's results, so it applies only when the user asks."""

import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.nodes import static_shape
from vaikit.transforms.driver import Edit, rule

_LEAKY_SLOPE_TOLERANCE = 0.002


@rule("LeakyRelu", exact=False)
def approximate_leaky_slope(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A leaky slope of 0.1 becomes the convolution engine's own 26/256, which costs no cycles."""
    gap = abs(node.attributes.get_float("alpha", 0.01) - ops.LEAKY_SLOPE)
    if not edit.target.conv_leaky_relu or not 0 < gap <= _LEAKY_SLOPE_TOLERANCE or not static_shape(node.outputs[0]):
        return None
    return edit.standard("LeakyRelu", node.inputs, node.outputs[0].shape, alpha=ops.LEAKY_SLOPE)


RULES = (approximate_leaky_slope,)
