"""Converts Dense layers, embeddings, masking, and the layers that do nothing once training is over."""

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.keras.call import LayerCall, handles, with_mask
from vaikit.frontends.keras.layers.activations import activate
from vaikit.ir.builder import INT64, GraphBuilder, dims, rank

_NOISE = (
    "Dropout",
    "SpatialDropout1D",
    "SpatialDropout2D",
    "SpatialDropout3D",
    "AlphaDropout",
    "GaussianDropout",
    "GaussianNoise",
)
_AUGMENTATIONS = (
    "Brightness ColorDegeneration ColorJitter Contrast ElasticTransform Erasing Flip GaussianBlur Grayscale Height "
    "Hue Invert Perspective Posterization Rotation Saturation Sharpness Shear Translation Width Zoom"
)


def project(graph: GraphBuilder, x: ir.Value, kernel: np.ndarray, bias: np.ndarray | None) -> ir.Value:
    """Computes x @ kernel + bias, along the last axis."""
    weights = graph.constant(kernel, "kernel")
    offsets = [] if bias is None else [graph.constant(bias, "bias")]
    if rank(x) == 2:
        return graph.op("Gemm", x, weights, *offsets)
    y = graph.op("MatMul", x, weights)
    return graph.op("Add", y, *offsets) if offsets else y


@handles("Dense", mask="keep")
def dense(call: LayerCall) -> ir.Value:
    x, units = call.input, call.option("units")
    return activate(call, project(call.graph, x, call.weight(dims(x)[-1], units), call.bias(units)))


@handles("Embedding", mask="own")
def embedding(call: LayerCall) -> ir.Value:
    graph = call.graph
    table = call.weight(call.option("input_dim"), call.option("output_dim"))
    indices = graph.cast(call.raw_input, INT64)
    y = graph.op("Gather", graph.constant(table, "embeddings"), indices)
    mask = graph.op("Not", graph.op("Equal", indices, 0)) if call.option("mask_zero", False) else None
    return with_mask(graph, y, mask)


@handles("Masking", mask="own")
def masking(call: LayerCall) -> ir.Value:
    graph, x = call.graph, call.input
    differs = graph.op("Where", graph.op("Equal", x, float(call.option("mask_value"))), 0.0, 1.0)
    counted = graph.op("ReduceMax", differs, axes=[-1])
    mask = graph.op("Greater", graph.op("Squeeze", counted, [-1]), 0.0)
    return with_mask(graph, call.in_input_type(graph.op("Mul", x, counted)), mask)


@handles("Identity", "ActivityRegularization", mask="keep")
def identity(call: LayerCall) -> ir.Value:
    call.ignore("l1", "l2")
    return call.raw_input


@handles(*_NOISE, mask="keep")
def noise(call: LayerCall) -> ir.Value:
    call.ignore_all()
    if call.converter.training:
        call.converter.note(
            f"Layer {call.layer.label!r} is called with training=True, so Keras gives random outputs. "
            "vaikit leaves it out, and gives the same output every time.",
            warning=True,
        )
    return call.raw_input


@handles(*(f"Random{name}" for name in _AUGMENTATIONS.split()), "RandAugment", "AugMix", "CutMix", "MixUp")
def augmentation(call: LayerCall) -> ir.Value:
    if isinstance(call.args[0], dict):
        raise UnsupportedError("it takes a dict of images and labels")
    return call.graph.cast(noise(call), ir.DataType.FLOAT)
