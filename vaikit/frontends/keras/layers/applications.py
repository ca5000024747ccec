"""Converts the custom layers of keras.applications and of the `efficientnet` package.

An .h5 file does not say whose class a layer is, so each handler demands the very settings of the original.
"""

import onnx_ir as ir

from vaikit.frontends.keras.call import LayerCall, handles
from vaikit.frontends.keras.layers.core import noise


@handles("LayerScale")
def layer_scale(call: LayerCall) -> ir.Value:
    """ConvNeXt scales each branch with this layer."""
    call.option("init_values")
    return call.graph.op("Mul", call.input, call.graph.constant(call.weight(call.option("projection_dim")), "gamma"))


@handles("StochasticDepth")
def stochastic_depth(call: LayerCall) -> ir.Value:
    """ConvNeXt drops a branch with this layer, but only in training."""
    call.option("drop_path_rate")
    return call.input


@handles("CustomScaleLayer")
def scaled_sum(call: LayerCall) -> ir.Value:
    """InceptionResNetV2 joins its branches with this layer."""
    shortcut, branch = call.argument(0, "inputs")
    return call.graph.op("Add", shortcut, call.graph.op("Mul", branch, float(call.option("scale"))))


@handles("FixedDropout", mask="own")
def fixed_dropout(call: LayerCall) -> ir.Value:
    call.option("rate")
    return noise(call)
