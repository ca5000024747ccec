"""Fits a quantized graph to another DPU, only in ways that change no byte."""

import dataclasses
import math

import numpy as np

from vaikit.arch import Target
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS, MAX_CONV_KERNEL, MAX_CONV_STRIDE
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.ir.ops import Shape
from vaikit.records import Rewrite


def retarget(graph: DpuGraph, target: Target) -> tuple[DpuGraph, list[Rewrite]]:
    """A step that no exact rule can mend is left as it is."""
    steps: list[Step] = []
    rewrites = []
    for step in graph.steps:
        if isinstance(step.op, ops.DepthwiseConv) and step.op.activation == "leaky_relu":
            step = _on_conv_engine(step, step.op)
            description = "A depthwise convolution with leaky ReLU became a convolution with diagonal weights."
            rewrites.append(Rewrite("diagonal_convolution", description, step.layers))
        if isinstance(step.op, ops.Conv) and (refolded := _refolded(step, step.op, target)):
            steps += refolded
            description = f"A convolution's input was reshaped so that its weights fit the banks of a {target.size}."
            rewrites.append(Rewrite("refold_channels", description, step.layers))
        else:
            steps.append(step)
    return dataclasses.replace(graph, steps=tuple(steps)), rewrites


def _on_conv_engine(step: Step, op: ops.DepthwiseConv) -> Step:
    image, weights, bias = step.inputs
    assert weights.data is not None
    diagonal = weights.data * np.eye(image.shape[3], dtype=np.int8)[:, None, None]
    inputs = (image, dataclasses.replace(weights, shape=diagonal.shape, data=diagonal), bias)
    return dataclasses.replace(step, op=ops.Conv(**dataclasses.asdict(op)), inputs=inputs)


def _fits(kernel: Shape, target: Target) -> bool:
    rows, columns, channels = kernel
    groups = math.ceil(channels / target.channel_parallel)
    narrow = max(rows, columns) <= MAX_CONV_KERNEL and groups <= MAX_CHANNEL_GROUPS
    return narrow and rows * columns * groups <= target.bank_depth


def _refolded(step: Step, op: ops.Conv, target: Target) -> list[Step]:
    """The same sums, over an input whose channels are partly laid along its columns."""
    image, weights, _ = step.inputs
    kernel = weights.shape[1:]
    if _fits(kernel, target) or op.dilations != (1, 1):
        return []
    if kernel == image.shape[1:] and not any(op.pads):
        count, sides = math.prod(kernel), range(1, MAX_CONV_KERNEL + 1)
        shapes = [(h, w, count // (h * w)) for h in sides for w in sides if count % (h * w) == 0]
        fitting = next((shape for shape in shapes if _fits(shape, target)), None)
        return _reshaped(step, ops.Conv(activation=op.activation), fitting, fitting) if fitting else []
    rows, columns, channels = kernel
    for folds in range(2, MAX_CONV_STRIDE // op.strides[1] + 1):
        folded = (rows, columns * folds, channels // folds)
        if channels % folds == 0 and _fits(folded, target):
            top, left, bottom, right = op.pads
            strides, pads = (op.strides[0], op.strides[1] * folds), (top, left * folds, bottom, right * folds)
            wide = (image.shape[1], image.shape[2] * folds, channels // folds)
            return _reshaped(step, ops.Conv(strides, pads, op.activation), wide, folded)
    return []


def _reshaped(step: Step, op: ops.Conv, image_shape: Shape, kernel: Shape) -> list[Step]:
    image, weights, bias = step.inputs
    assert weights.data is not None
    folded = Tensor(f"{step.name}:folded", (1, *image_shape), image.position)
    values = weights.data.reshape(-1, *kernel)
    inputs = (folded, dataclasses.replace(weights, shape=values.shape, data=values), bias)
    reshape = Step(folded.name, ops.Reshape(image_shape), (image,), folded, step.layers)
    return [reshape, dataclasses.replace(step, op=op, inputs=inputs)]
