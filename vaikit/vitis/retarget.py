"""Fits a quantized graph to another DPU, only in ways that change no byte.

The rewrites in `transforms.limits` may add a rounding, and work on float weights, so they cannot serve here.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.hardware import HARDWARE, MAX_CONV_KERNEL, MAX_CONV_STRIDE
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.ir.nodes import dpu_node
from vaikit.ir.ops import Shape
from vaikit.records import Rewrite


def retarget(graph: DpuGraph, target: Target) -> tuple[DpuGraph, list[Rewrite]]:
    """Leaves a step as it is if no exact rule can mend it."""
    steps: list[Step] = []
    rewrites = []
    for step in graph.steps:
        if isinstance(step.op, ops.DepthwiseConv) and not step.op.applies(step.op.activation):
            step = _on_conv_engine(step, step.op)
            description = "A depthwise convolution with leaky ReLU became a convolution with diagonal weights."
            rewrites.append(Rewrite("diagonal_convolution", description, step.layers))
        foldings = _foldings(step, step.op) if isinstance(step.op, ops.Conv) and not _fits(step, target) else ()
        refolded = next((pair for pair in foldings if _fits(pair[1], target)), None)
        if refolded:
            description = f"A convolution's input was reshaped so that its weights fit the banks of a {target.size}."
            rewrites.append(Rewrite("refold_channels", description, step.layers))
        steps += refolded or [step]
    return replace(graph, steps=tuple(steps)), rewrites


def _on_conv_engine(step: Step, op: ops.DepthwiseConv) -> Step:
    image, weights, bias = step.inputs
    assert weights.data is not None
    diagonal = weights.data * np.eye(image.shape[3], dtype=np.int8)[:, None, None]
    inputs = (image, replace(weights, shape=diagonal.shape, data=diagonal), bias)
    return replace(step, op=ops.Conv(**asdict(op)), inputs=inputs)


def _fits(step: Step, target: Target) -> bool:
    node = dpu_node(step.op, [ir.Value(shape=ir.Shape(tensor.shape)) for tensor in step.inputs])
    return not HARDWARE.violations(node, target)


def _foldings(step: Step, op: ops.Conv) -> Iterator[tuple[Step, Step]]:
    """Yields ways to take the same sums over an input whose channels are partly laid along its columns."""
    image, weights, _ = step.inputs
    rows, columns, channels = kernel = weights.shape[1:]
    if op.dilations != (1, 1) or weights.data is None:
        return
    if kernel == image.shape[1:] and not any(op.pads):
        count, sides = math.prod(kernel), range(1, MAX_CONV_KERNEL + 1)
        for shape in [(h, w, count // (h * w)) for h in sides for w in sides if count % (h * w) == 0]:
            yield _reshaped(step, ops.Conv(activation=op.activation), shape, shape)
        return
    for folds in range(2, MAX_CONV_STRIDE // op.strides[1] + 1):
        if channels % folds == 0:
            top, left, bottom, right = op.pads
            strides, pads = (op.strides[0], op.strides[1] * folds), (top, left * folds, bottom, right * folds)
            wide = (image.shape[1], image.shape[2] * folds, channels // folds)
            yield _reshaped(step, ops.Conv(strides, pads, op.activation), wide, (rows, columns * folds, wide[2]))


def _reshaped(step: Step, op: ops.Conv, image_shape: Shape, kernel: Shape) -> tuple[Step, Step]:
    image, weights, bias = step.inputs
    assert weights.data is not None
    folded = Tensor(f"{step.name}:folded", (1, *image_shape), image.position)
    values = weights.data.reshape(-1, *kernel)
    reshape = Step(folded.name, ops.Reshape(image_shape), (image,), folded, step.layers)
    return reshape, replace(step, op=op, inputs=(folded, replace(weights, shape=values.shape, data=values), bias))
