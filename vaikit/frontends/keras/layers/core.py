"""Dense layers, embeddings, masking, and the layers that do nothing once training is over."""

import math
import string

import numpy as np
import onnx_ir as ir

from vaikit.frontends.keras.builder import INT64, Builder, dims, rank
from vaikit.frontends.keras.call import Call, UnsupportedError, handles, with_mask
from vaikit.frontends.keras.layers.activations import activate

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


def project(graph: Builder, x: ir.Value, kernel: np.ndarray, bias: np.ndarray | None) -> ir.Value:
    """x @ kernel + bias, along the last axis."""
    weights = graph.constant(kernel, "kernel")
    offsets = [] if bias is None else [graph.constant(bias, "bias")]
    if rank(x) == 2:
        return graph.op("Gemm", x, weights, *offsets)
    y = graph.op("MatMul", x, weights)
    return graph.op("Add", y, *offsets) if offsets else y


@handles("Dense", mask="keep")
def dense(call: Call) -> ir.Value:
    x, units = call.input, call.option("units")
    return activate(call, project(call.graph, x, call.weight(dims(x)[-1], units), call.bias(units)))


@handles("EinsumDense")
def einsum_dense(call: Call) -> ir.Value:
    graph, x = call.graph, call.input
    call.ignore("output_shape")
    given, stored, wanted = _spell_out(call.option("equation"), rank(x))
    kernel = call.weight(*[None] * len(stored))
    summed = [letter for letter in given if letter in stored]
    kept = [letter for letter in given if letter not in stored]
    added = [letter for letter in stored if letter not in given]
    if sorted(kept + added) == sorted(wanted):
        x = graph.transpose(x, [given.index(letter) for letter in kept + summed])
        kernel = kernel.transpose([stored.index(letter) for letter in summed + added])
        leading, new = graph.sizes(x)[: len(kept)], kernel.shape[len(summed) :]
        kernel = kernel.reshape(-1, math.prod(new))
        y = project(graph, x if len(summed) == 1 else graph.reshape(x, [*leading, len(kernel)]), kernel, None)
        y = y if len(new) == 1 else graph.reshape(y, [*leading, *new])
        y = graph.transpose(y, [(kept + added).index(letter) for letter in wanted])
    else:
        y = graph.op("Einsum", x, graph.constant(kernel, "kernel"), equation=f"{given},{stored}->{wanted}")
        sizes = {**dict(zip(given, graph.sizes(x), strict=True)), **dict(zip(stored, kernel.shape, strict=True))}
        graph.with_sizes(y, [sizes[letter] for letter in wanted])
    if bias_axes := call.option("bias_axes", ""):
        first = min(wanted.index(letter) for letter in bias_axes)
        shape = [size if letter in bias_axes else 1 for letter, size in zip(wanted, dims(y), strict=True)]
        y = graph.op("Add", y, graph.constant(call.weight().reshape(shape[first:]), "bias"))  # type: ignore[arg-type]
    return activate(call, y)


def _spell_out(equation: str, input_rank: int) -> tuple[str, str, str]:
    """The input's, the kernel's and the output's letters, with letters in place of "..."."""
    given = equation.partition(",")[0]
    spare = [letter for letter in string.ascii_lowercase if letter not in equation]
    equation = equation.replace("...", "".join(spare[: input_rank - len(given.replace("...", ""))]))
    given, stored, wanted = equation.replace("->", ",").replace(" ", "").split(",")
    return given, stored, wanted


@handles("Embedding", mask="own")
def embedding(call: Call) -> ir.Value:
    graph = call.graph
    table = call.weight(call.option("input_dim"), call.option("output_dim"))
    indices = graph.cast(call.raw_input, INT64)
    y = graph.op("Gather", graph.constant(table, "embeddings"), indices)
    mask = graph.op("Not", graph.op("Equal", indices, 0)) if call.option("mask_zero", False) else None
    return with_mask(graph, y, mask)


@handles("Masking", mask="own")
def masking(call: Call) -> ir.Value:
    graph, x = call.graph, call.input
    differs = graph.op("Where", graph.op("Equal", x, float(call.option("mask_value"))), 0.0, 1.0)
    counted = graph.op("ReduceMax", differs, axes=[-1])
    mask = graph.op("Greater", graph.op("Squeeze", counted, [-1]), 0.0)
    return with_mask(graph, graph.op("Mul", x, counted), mask)


@handles("Identity", "ActivityRegularization", mask="keep")
def identity(call: Call) -> ir.Value:
    call.ignore("l1", "l2")
    return call.raw_input


@handles(*_NOISE, mask="keep")
def noise(call: Call) -> ir.Value:
    call.ignore_all()
    if call.converter.training:
        call.graph.note(
            f"Layer {call.layer.label!r} is called with training=True, so Keras gives random outputs. "
            "vaikit leaves it out, and gives the same output every time.",
            warning=True,
        )
    return call.raw_input


@handles(*(f"Random{name}" for name in _AUGMENTATIONS.split()), "RandAugment", "AugMix", "CutMix", "MixUp")
def augmentation(call: Call) -> ir.Value:
    if isinstance(call.args[0], dict):
        raise UnsupportedError("it takes a dict of images and labels")
    return call.graph.cast(noise(call), ir.DataType.FLOAT)
