"""Builds the steps of a DpuGraph, with the exact compositions that stand in for operators which vaikit lacks."""

import math
from collections.abc import Sequence

import numpy as np

from vaikit.ir import ops
from vaikit.ir.dpu_graph import Step, Tensor
from vaikit.ir.ops import Shape
from vaikit.xmodel.conventions import checked_shape


class StepBuilder:
    """Steps are named after `layer`, the operator that is being translated."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.layer = ""

    def add(self, op: ops.DpuOp, inputs: Sequence[Tensor], position: int | None = None) -> Tensor:
        """Adds a step, and returns its result. By default it has the position of the first input."""
        name = f"{self.layer}:{len(self.steps)}"
        shape = checked_shape(op.output_shape([tensor.shape for tensor in inputs]))
        output = Tensor(name, shape, inputs[0].position if position is None else position)
        self.steps.append(Step(name, op, tuple(inputs), output, (self.layer,)))
        return output

    def name_result(self, result: Tensor, step_name: str, tensor_name: str) -> Tensor:
        """Names the last step and its result, which nothing may have read yet."""
        last = self.steps[-1]
        named = Tensor(tensor_name, result.shape, result.position)
        self.steps[-1] = Step(step_name, last.op, last.inputs, named, last.layers)
        return named

    def constant(self, values: np.ndarray, position: int) -> Tensor:
        name = f"{self.layer}:{len(self.steps)}:{'bias' if values.ndim == 1 else 'values'}"
        return Tensor(name, values.shape, position, np.ascontiguousarray(values, np.int8))

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        if tensor.data is not None:
            return Tensor(f"{tensor.name}:{len(self.steps)}", shape, tensor.position, tensor.data.reshape(shape))
        if math.prod(shape) != math.prod(tensor.shape):
            raise ValueError(f"{tensor.shape} cannot become {shape}")
        return self.add(ops.Reshape(shape[1:]), [tensor])

    def rescaled(self, tensor: Tensor, position: int) -> Tensor:
        return tensor if tensor.position == position else self.add(ops.Identity(), [tensor], position)

    def linear(self, op: ops.Convolution, image: Tensor, weights: Tensor, position: int) -> Tensor:
        """Adds a convolution with no bias."""
        channels = weights.shape[op.output_axis]
        bias = self.constant(np.zeros(channels), image.position + weights.position)
        return self.add(op, [image, weights, bias], position)

    def relabelled(self, image: Tensor, position: int) -> Tensor:
        """Returns the same integers at another position."""
        if image.position == position:
            return image
        ones = self.constant(np.ones((1, 1, 1, image.shape[3])), position - image.position)
        return self.linear(ops.DepthwiseConv(), image, ones, position)

    def broadcast(self, image: Tensor, shape: Shape) -> Tensor:
        if image.shape == shape:
            return image
        if image.data is not None:
            return self.constant(np.broadcast_to(image.data, shape), image.position)
        rows, columns, channels = (wanted // size for wanted, size in zip(shape[1:], image.shape[1:], strict=True))
        tiled = self.add(ops.Tile((rows, columns, channels)), [image])
        if tiled.shape != shape:
            raise ValueError(f"{image.shape} does not broadcast to {shape}")
        return tiled

    def part(self, image: Tensor, ranges: Sequence[range], position: int | None = None) -> Tensor:
        """Takes ascending ranges of rows, columns and channels."""
        rows, columns, channels = ranges
        if any(indices[-1] >= size for indices, size in zip(ranges, image.shape[1:], strict=True)):
            raise ValueError(f"it reads beyond its input {image.shape}")
        if channels.step > 1 and len(channels) > 1:
            image = self.part(image, [rows, columns, range(image.shape[3])])
            return self.picked_channels(image, channels, position)
        starts, ends = (rows[0], columns[0], channels[0]), (rows[-1] + 1, columns[-1] + 1, channels[-1] + 1)
        return self.add(ops.Slice(starts, ends, (rows.step, columns.step, 1)), [image], position)

    def picked_channels(self, image: Tensor, channels: Sequence[int], position: int | None = None) -> Tensor:
        picker = np.zeros((len(channels), 1, 1, image.shape[3]), np.int8)
        picker[np.arange(len(channels)), 0, 0, channels] = 1
        picked = self.linear(ops.Conv(), image, self.constant(picker, 0), image.position)
        return picked if position is None else self.rescaled(picked, position)
