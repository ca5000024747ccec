"""Fits a quantized graph to another DPU, only in ways that change no byte.

The rewrites in `transforms.limits` may add a rounding, and work on float weights, so only the exact ways of
restating weights that lie beneath them serve here.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.hardware import HARDWARE
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.ir.nodes import dpu_node
from vaikit.records import Rewrite
from vaikit.transforms.building.weights import depthwise_as_dense
from vaikit.transforms.limits.refolding import same_shape_refoldings


def retarget(graph: DpuGraph, target: Target) -> tuple[DpuGraph, list[Rewrite]]:
    """Leaves a step as it is if no exact rule can mend it."""
    steps: list[Step] = []
    rewrites = []
    for step in graph.steps:
        if isinstance(step.op, ops.DepthwiseConv) and not step.op.applies(step.op.activation):
            step = _on_conv_engine(step, step.op)
            description = "A depthwise convolution with leaky ReLU became a convolution with diagonal weights."
            rewrites.append(Rewrite("diagonal_convolution", description, step.layers))
        foldings = _refolded(step, step.op) if isinstance(step.op, ops.Conv) and not _fits(step, target) else ()
        refolded = next((pair for pair in foldings if _fits(pair[1], target)), None)
        if refolded:
            description = f"A convolution's input was reshaped so that its weights fit the banks of a {target.size}."
            rewrites.append(Rewrite("refold_channels", description, step.layers))
        steps += refolded or [step]
    return replace(graph, steps=tuple(steps)), rewrites


def _on_conv_engine(step: Step, op: ops.DepthwiseConv) -> Step:
    image, weights, bias = step.inputs
    assert weights.data is not None
    diagonal = depthwise_as_dense(weights.data)
    inputs = (image, replace(weights, shape=diagonal.shape, data=diagonal), bias)
    return replace(step, op=ops.Conv(**asdict(op)), inputs=inputs)


def _fits(step: Step, target: Target) -> bool:
    node = dpu_node(step.op, [ir.Value(shape=ir.Shape(tensor.shape)) for tensor in step.inputs])
    return not HARDWARE.violations(node, target)


def _refolded(step: Step, op: ops.Conv) -> Iterator[tuple[Step, Step]]:
    """Yields pairs of a Reshape and a convolution that together do the step's work."""
    image, weights, bias = step.inputs
    if weights.data is None:
        return
    for wider, image_shape, kernel in same_shape_refoldings(op, image.shape[1:], weights.shape[1:]):
        folded = Tensor(f"{step.name}:folded", (1, *image_shape), image.position)
        values = weights.data.reshape(-1, *kernel)
        reshape = Step(folded.name, ops.Reshape(image_shape), (image,), folded, step.layers)
        yield reshape, replace(step, op=wider, inputs=(folded, replace(weights, shape=values.shape, data=values), bias))
