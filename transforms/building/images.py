"""Several rules build these small compositions of DPU operators."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, cast

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.matching import operand
from vaikit.ir.nodes import constant_of, dpu_op, known_shape
from vaikit.transforms.driver import Edit

_MAX_IDENTITY_CHANNELS = 4096
_Numbers = TypeVar("_Numbers", bound=tuple[int, ...])


@dataclass(frozen=True)
class WeightLayer:
    """This holds a DPU convolution of any kind, as a value to change and build again."""

    op: ops.Convolution
    image: ir.Value
    weights: np.ndarray
    bias: np.ndarray

    @staticmethod
    def of(node: ir.Node | None) -> "WeightLayer | None":
        op = dpu_op(node)
        return weight_layer(node) if node is not None and isinstance(op, ops.Convolution) else None

    @property
    def is_pointwise(self) -> bool:
        return self.weights.shape[1:3] == (1, 1) and self.op.strides == (1, 1) and not any(self.op.pads)

    def with_op(self, **changes: Any) -> "WeightLayer":
        return replace(self, op=replace(self.op, **changes))

    def build(self, edit: Edit) -> ir.Value:
        return edit.dpu(self.op, self.image, self.weights, self.bias)


def weight_layer(node: ir.Node) -> WeightLayer:
    op, weights, bias = dpu_op(node), constant_of(node.inputs[1]), constant_of(node.inputs[2])
    if not isinstance(op, ops.Convolution) or weights is None or bias is None:
        raise ValueError(f"{node.name} is no DPU convolution")
    return WeightLayer(op, operand(node), weights, bias)


def pair(values: Sequence[int]) -> ops.Pair:
    rows, columns = values
    return (int(rows), int(columns))


def four_pads(values: Sequence[int]) -> ops.Pads:
    return (*pair(values[:2]), *pair(values[2:]))


def with_item(values: _Numbers, index: int, item: int) -> _Numbers:
    """Returns a shape, a pair or pads with one number changed."""
    return cast(_Numbers, (*values[:index], item, *values[index + 1 :]))


def channel_affine(
    edit: Edit, image: ir.Value, scale: Any = 1, shift: Any = 0, activation: ops.Activation = "none"
) -> ir.Value:
    """Builds a scale and a shift for each channel, as a 1x1 depthwise convolution that neighbours can absorb."""
    channels = known_shape(image)[3]
    weights, bias = (np.broadcast_to(np.ravel(values), channels) for values in (scale, shift))
    return edit.dpu(ops.DepthwiseConv(activation=activation), image, weights.reshape(1, 1, 1, -1), bias)


def affine(
    edit: Edit, image: ir.Value, scale: Any = 1, shift: Any = 0, activation: Literal["none", "relu"] = "none"
) -> ir.Value:
    """The scale and the shift are numbers, or images that hold one pixel or all."""
    scale, shift = np.asarray(scale), np.asarray(shift)
    if _varies_by_pixel(shift):
        return edit.dpu(ops.Add(activation), affine(edit, image, scale), shift)
    if _varies_by_pixel(scale):
        return affine(edit, edit.dpu(ops.Mul(), image, scale), 1, shift, activation)
    if (scale == 1).all() and not shift.any():
        return image if activation == "none" else edit.dpu(ops.Identity(activation), image)
    return channel_affine(edit, image, scale, shift, activation)


def _varies_by_pixel(array: np.ndarray) -> bool:
    return array.ndim == 4 and array.size > array.shape[3]


def mix_channels(edit: Edit, image: ir.Value, matrix: np.ndarray, activation: ops.Activation = "none") -> ir.Value:
    """Builds a 1x1 convolution. The matrix has a row for each output channel."""
    return edit.dpu(ops.Conv(activation=activation), image, matrix[:, None, None, :], np.zeros(len(matrix)))


def select_channels(edit: Edit, image: ir.Value, indices: np.ndarray) -> ir.Value:
    return mix_channels(edit, image, indices[:, None] == np.arange(known_shape(image)[3]))


def crop(edit: Edit, image: ir.Value, ranges: dict[int, range]) -> ir.Value:
    """Builds a slice along the given image axes."""
    whole = [range(size) for size in known_shape(image)]
    taken = [ranges.get(axis, whole[axis]) for axis in (1, 2, 3)]
    if taken == whole[1:]:
        return image
    rows, columns, channels = ((part[0], part[-1] + 1, part.step if len(part) > 1 else 1) for part in taken)
    return edit.dpu(ops.Slice(*zip(rows, columns, channels, strict=True)), image)


def pad_or_crop(edit: Edit, image: ir.Value, pads: Sequence[int]) -> ir.Value:
    """Pads with zeros; a negative pad crops."""
    if max(pads) > 0:
        image = edit.dpu(ops.Pad(four_pads([max(pad, 0) for pad in pads])), image)
    shape = known_shape(image)
    ranges = {axis + 1: range(max(-pads[axis], 0), shape[axis + 1] + min(pads[axis + 2], 0)) for axis in (0, 1)}
    return crop(edit, image, ranges)


def concat(edit: Edit, parts: Sequence[ir.Value | np.ndarray], axis: int) -> ir.Value:
    return parts[0] if len(parts) == 1 and isinstance(parts[0], ir.Value) else edit.dpu(ops.Concat(axis), *parts)


def add_all(edit: Edit, terms: Sequence[ir.Value]) -> ir.Value:
    """Adds as a balanced tree, so that the fewest roundings are at the sum's full scale."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return edit.dpu(ops.Add(), add_all(edit, terms[:half]), add_all(edit, terms[half:]))


def activate(edit: Edit, image: ir.Value, activation: ops.Activation) -> ir.Value:
    if activation == "leaky_relu":
        return leaky_relu(edit, image, np.array(ops.LEAKY_SLOPE))
    if activation == "relu6":
        return channel_affine(edit, image, activation=activation)
    return affine(edit, image, activation=activation)


def leaky_relu(edit: Edit, image: ir.Value, slope: np.ndarray) -> ir.Value:
    """Builds x + relu((slope - 1) * x), for any slopes. The convolution engine has its own slope built in."""
    channels = known_shape(image)[3]
    if edit.target.conv_leaky_relu and (slope == ops.LEAKY_SLOPE).all() and channels <= _MAX_IDENTITY_CHANNELS:
        return mix_channels(edit, image, np.eye(channels, dtype=np.float32), "leaky_relu")
    edit.adds_rounding = True
    correction = affine(edit, image, -np.abs(1 - slope), activation="relu")
    signs = np.where(slope > 1, -1, 1) if (slope > 1).any() else 1
    return edit.dpu(ops.Add(), image, affine(edit, correction, signs))
