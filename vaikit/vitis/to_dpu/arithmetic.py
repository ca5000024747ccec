"""Reads convolutions, pools, and the operators that combine values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vaikit import xmodel
from vaikit.ir import ops
from vaikit.ir.dpu_graph import Tensor
from vaikit.ir.ops import Pads
from vaikit.transforms.building.weights import block_diagonal, depthwise_as_dense
from vaikit.vitis.to_dpu.call import DpuCall, Reader
from vaikit.vitis.to_dpu.movement import displaced, stereo_pair
from vaikit.xmodel import conventions
from vaikit.xmodel.conventions import UnsupportedFormError, pair

_LARGEST = 127


def _activation(op: xmodel.Op, allowed: Sequence[str] = tuple(conventions.ACTIVATIONS)) -> Any:
    name = op.get("nonlinear") or "NONE"
    slope = op.get("LEAKYRELU_alpha", ops.LEAKY_SLOPE)
    if name == "PRELU":
        name, slope = "LEAKYRELU", op.get("prelu_in") / 2 ** op.get("prelu_shift")
    if name not in allowed:
        raise UnsupportedFormError(f"it has the activation {name}")
    if name == "LEAKYRELU" and slope != ops.LEAKY_SLOPE:
        raise UnsupportedFormError(f"its leaky ReLU has the slope {slope}, not 26/256")
    return conventions.ACTIVATIONS[name]


def _windowed(call: DpuCall, extent: Sequence[int]) -> tuple[Tensor, Pads]:
    """Returns the image and pads that give the declared size.

    AMD's pads may be negative, or larger than the last window.
    """
    image, declared, strides = call.image(), conventions.pads(call.op), pair(call.op, "stride")
    kept, before, after = [], [], []
    for axis in (0, 1):
        size = image.shape[1 + axis]
        stop = (call.shape[1 + axis] - 1) * strides[axis] + extent[axis] - declared[axis]
        kept.append(range(max(-declared[axis], 0), stop if stop + strides[axis] <= size else size))
        before.append(max(declared[axis], 0))
        after.append(max(stop - size, 0))
    pads = (before[0], before[1], after[0], after[1])
    conventions.checked_shape(ops.Pad(pads).output_shape([image.shape]))
    if tuple(map(len, kept)) != image.shape[1:3]:
        image = call.steps.part(image, [*kept, range(image.shape[3])])
    return image, pads


def _convolution(call: DpuCall) -> Tensor:
    op = call.op
    kind: Any = conventions.CONVOLUTIONS[op.type.removesuffix("-fix")]
    (weights,) = call.arguments["weights"]
    strides, dilations = pair(op, "stride"), pair(op, "dilation")
    if weights.data is None or any(bias.data is None for bias in call.arguments.get("bias", ())):
        raise UnsupportedFormError("its weights are computed")
    depthwise, channels = kind.is_depthwise, call.source.shape[3]
    groups = channels // weights.shape[3]
    # The DPU's operators have neither a depth multiplier nor groups.
    if (weights.shape[0] if depthwise else groups) > 1:
        dense = depthwise_as_dense(weights.data) if depthwise else block_diagonal(weights.data, groups)
        weights = call.steps.constant(dense, weights.position)
        kind = ops.ConvTranspose if kind.is_transposed else ops.Conv
    outputs = weights.shape[3 if kind.is_depthwise else 0]
    if weights.data is None or (*weights.shape[3:], outputs) != (channels, call.shape[3]):
        raise UnsupportedFormError("its weights do not fit its input and its result")
    if kind.is_transposed:
        if dilations != (1, 1):
            raise UnsupportedFormError("it is both transposed and dilated")
        weights = dataclasses.replace(weights, data=conventions.flipped(weights.data))
        image, convolution = call.image(), kind(strides, conventions.pads(op))
    else:
        image, pads = _windowed(call, [(weights.shape[1 + axis] - 1) * dilations[axis] + 1 for axis in (0, 1)])
        convolution = kind(strides, pads, dilations=dilations)

    def convolve(activation: ops.Activation, position: int, finer: int = 0) -> Tensor:
        activated = dataclasses.replace(convolution, activation=activation)
        constants = [weights, *(call.steps.reshaped(bias, call.shape[3:]) for bias in call.arguments.get("bias", ()))]
        if finer:
            constants = [Tensor(f"{c.name}:{op.name}", c.shape, c.position + finer, c.data) for c in constants]
        if len(constants) == 1:
            return call.steps.linear(activated, image, constants[0], position + finer)
        return call.steps.add(activated, [image, *constants], position + finer)

    if op.get("nonlinear") in ("HSIGMOID", "HSWISH"):
        return _fused_hard_activation(call, convolve("none", op.get("hsigmoid_in")))
    activation = _activation(op)
    if activation == "relu6" and call.position < ops.RELU6_POSITION:
        # The DPU clips at the integer 96, whatever that stands for.
        clipped = convolve(activation, call.position, finer=ops.RELU6_POSITION - call.position)
        return call.steps.relabelled(clipped, call.position)
    return convolve(activation, call.position)


def _fused_hard_activation(call: DpuCall, image: Tensor) -> Tensor:
    gate_position = ops.HARD_SIGMOID_SHIFT + image.position - call.op.get("shift_hsigmoid")
    gate = call.steps.add(ops.HardSigmoid(), [image], gate_position)
    if call.op.get("nonlinear") == "HSWISH":
        gate = call.steps.add(ops.Mul(), [image, gate], image.position + gate_position - call.op.get("shift_hswish"))
    return call.steps.relabelled(gate, call.position)


def _pool(call: DpuCall) -> Tensor:
    kind = {"MAX": ops.MaxPool, "AVG": ops.AveragePool}.get(call.op.get("type"))
    if kind is None:
        raise UnsupportedFormError(f"it is of type {call.op.get('type')}")
    kernel = pair(call.op, "kernel")
    image, pads = _windowed(call, kernel)
    return call.add(kind(kernel, pair(call.op, "stride"), pads), image)


def _maximum(call: DpuCall) -> Tensor:
    axes = {call.image_axis(axis) for axis in call.op.get("axis")}
    image = call.image()
    _, rows, columns, _ = image.shape
    if axes - {3}:
        image = call.add(ops.MaxPool((rows if 1 in axes else 1, columns if 2 in axes else 1)), image)
    return _channel_maximum(call, image, call.position) if 3 in axes else image


def _channel_maximum(call: DpuCall, image: Tensor, position: int) -> Tensor:
    _, rows, columns, channels = image.shape
    pixels = call.steps.reshaped(image, (1, rows * columns, channels, 1))
    return call.steps.reshaped(call.steps.add(ops.MaxPool((1, channels)), [pixels], position), (1, rows, columns, 1))


def _argmax(call: DpuCall) -> Tensor:
    """Returns the first channel that holds the maximum. Not every DPU's save engine can do that, so it is computed."""
    steps, image = call.steps, call.image()
    count, position = image.shape[3], image.position
    if call.image_axis(call.op.get("axis")) != 3 or count > _LARGEST + 1:
        raise UnsupportedFormError(f"it is not over at most {_LARGEST + 1} channels")

    def affine(op: ops.Convolution, source: Tensor, weights: np.ndarray, bias: np.ndarray, result: int) -> Tensor:
        constants = [steps.constant(weights, result - source.position), steps.constant(bias, result)]
        return steps.add(op, [source, *constants], result)

    joined = steps.add(ops.Concat(), [image, _channel_maximum(call, image, position)])
    less_maximum = np.hstack([np.eye(count), np.full((count, 1), -1)])[:, None, None]
    is_maximum = affine(ops.Conv(activation="relu"), joined, less_maximum, np.ones(count), position)
    ranks = (_LARGEST - np.arange(count)).reshape(1, 1, 1, count)
    ranked = affine(ops.DepthwiseConv(), is_maximum, ranks, np.zeros(count), position)
    best = _channel_maximum(call, ranked, position)
    return affine(ops.DepthwiseConv(), best, np.full((1, 1, 1, 1), -1), np.full(1, _LARGEST), call.position)


def _elementwise(call: DpuCall) -> Tensor:
    kind = call.op.get("type", "ADD")
    activation: Any = "relu" if kind == "RELU" else _activation(call.op, ("NONE", "RELU"))
    images = sorted(call.images(), key=lambda image: image.data is not None)
    if kind not in ("ADD", "MUL", "RELU") or images[0].data is not None:
        raise UnsupportedFormError(f"it is of type {kind}, or has only constant operands")
    images = [call.steps.broadcast(image, call.shape) for image in images]
    if len(images) == 1:
        return call.add(ops.Identity(activation), *images)
    if len(images) == 2:
        return call.add(ops.Mul(activation) if kind == "MUL" else ops.Add(activation), *images)
    finest, coarsest = max(image.position for image in images), min(image.position for image in images)
    if kind != "ADD" or finest - coarsest > ops.ADD_EXTRA_BITS or images[-1].data is not None:
        raise UnsupportedFormError(f"it combines {len(images)} operands with a rounding that two at a time cannot give")
    # A convolution over the joined operands rounds only once, as the sum does.
    joined = call.steps.add(ops.Concat(), [call.steps.relabelled(image, finest) for image in images])
    weights = np.hstack([np.eye(call.shape[3], dtype=np.int8) << (finest - image.position) for image in images])
    summing = call.steps.constant(weights[:, None, None], 0)
    return call.steps.linear(ops.Conv(activation=activation), joined, summing, call.position)


def _channel_product(call: DpuCall) -> Tensor:
    if call.op.get("type", "MUL") != "MUL":
        raise UnsupportedFormError(f"it is of type {call.op.get('type')}")
    image, gate = sorted(call.images(), key=lambda tensor: (tensor.data is not None, -math.prod(tensor.shape)))
    gate_shape = (1, 1, 1, call.shape[3])
    if gate.shape[1:3] != (1, 1) or image.shape != call.shape:
        return call.add(ops.Mul(), *(call.steps.broadcast(tensor, call.shape) for tensor in (image, gate)))
    gate = call.steps.broadcast(gate, gate_shape)
    if gate.data is not None:
        return call.steps.linear(ops.DepthwiseConv(), image, gate, call.position)
    return call.add(ops.ChannelMul(), image, gate)


def _batch_product(call: DpuCall) -> Tensor:
    images = call.images()
    transposed = (call.op.get("transpose_a"), call.op.get("transpose_b"))
    if transposed != (False, True) or len(images) != 2 or any(image.data is not None for image in images):
        raise UnsupportedFormError("it is not a product of the rows of two computed tensors")
    return call.add(ops.BatchMatMul(), *images)


def _hard_swish(call: DpuCall) -> Tensor:
    image = call.image()
    return call.add(ops.Mul(), image, call.steps.add(ops.HardSigmoid(), [image], 7))


def _correlation(call: DpuCall) -> Tensor:
    """Returns the first image times each displacement of the second, on an axis before the channels."""
    reach = call.op.get("pad_size")
    rows = columns = range(-reach, reach + 1)
    if call.op.type.removesuffix("-fix") == "correlation1d_elemwise":
        rows, columns = range(1), range(0, -reach - 1, -1)
    first, second = stereo_pair(call, len(rows) * len(columns))
    products = [call.add(ops.Mul(), first, displaced(call, second, (y, x))) for y in rows for x in columns]
    return call.steps.reshaped(call.add(ops.Concat(), *products), call.op.output.shape)


READERS: dict[str, Reader] = {
    **dict.fromkeys(conventions.CONVOLUTIONS, _convolution),
    **dict.fromkeys(("correlation1d_elemwise", "correlation2d_elemwise"), _correlation),
    "pool": _pool,
    "reduction_max": _maximum,
    "argmax": _argmax,
    "eltwise": _elementwise,
    "depthwise": _channel_product,
    "hard-sigmoid": lambda call: call.add(ops.HardSigmoid()),
    "hard-swish": _hard_swish,
    "matmul": _batch_product,
}
