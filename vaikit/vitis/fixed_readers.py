"""Each fixed-point operator of a DPU subgraph as vaikit's operators, with the same bytes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vaikit import xmodel
from vaikit.ir import ops
from vaikit.ir.dpu_graph import Tensor
from vaikit.ir.ops import Pads, Pair, Shape
from vaikit.vitis import conventions
from vaikit.vitis.conventions import UnsupportedFormError, pair
from vaikit.vitis.steps import StepBuilder

_RELU6_POSITION = 4
_EXACT_ADD_BITS = 2


@dataclass(frozen=True)
class Call:
    """An operator, with the tensors of its arguments."""

    op: xmodel.Op
    arguments: dict[str, list[Tensor]]
    steps: StepBuilder

    @property
    def shape(self) -> Shape:
        return _image_shape(self.op.output.shape)

    @property
    def position(self) -> int:
        return int(self.op.output.get("fix_point"))

    @property
    def source(self) -> Tensor:
        (tensor,) = self.arguments["input"]
        if tensor.data is not None:
            raise UnsupportedFormError("its input is a constant")
        return tensor

    def image(self) -> Tensor:
        return self.steps.reshaped(self.source, _image_shape(self.source.shape))

    def images(self) -> list[Tensor]:
        return [self.steps.reshaped(tensor, _image_shape(tensor.shape)) for tensor in self.arguments["input"]]

    def image_axis(self, axis: int) -> int:
        rank = len(self.arguments["input"][0].shape)
        if axis % rank == 0:
            raise UnsupportedFormError("it works along the batch axis")
        return axis % rank + 4 - rank

    def add(self, op: ops.DpuOp, *inputs: Tensor) -> Tensor:
        return self.steps.add(op, inputs or [self.image()], self.position)


def _image_shape(shape: Shape) -> Shape:
    if len(shape) > 4:
        raise UnsupportedFormError(f"it works on {len(shape)} axes")
    return (1,) * (4 - len(shape)) + tuple(shape)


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


def _windowed(call: Call, extent: Sequence[int]) -> tuple[Tensor, Pads]:
    """The image and pads that give the declared size: AMD's pads may be negative, or larger than the last window."""
    image, declared, strides = call.image(), conventions.pads(call.op), pair(call.op, "stride")
    kept, before, after = [], [], []
    for axis in (0, 1):
        size = image.shape[1 + axis]
        stop = (call.shape[1 + axis] - 1) * strides[axis] + extent[axis] - declared[axis]
        kept.append(range(max(-declared[axis], 0), stop if stop + strides[axis] <= size else size))
        before.append(max(declared[axis], 0))
        after.append(max(stop - size, 0))
    if tuple(map(len, kept)) != image.shape[1:3]:
        image = call.steps.part(image, [*kept, range(image.shape[3])])
    return image, (before[0], before[1], after[0], after[1])


def _convolution(call: Call) -> Tensor:
    op = call.op
    kind: Any = conventions.CONVOLUTIONS[op.type.removesuffix("-fix")]
    (weights,) = call.arguments["weights"]
    strides, dilations = pair(op, "stride"), pair(op, "dilation")
    depthwise = "depthwise" in op.type
    if weights.data is None or any(bias.data is None for bias in call.arguments.get("bias", ())):
        raise UnsupportedFormError("its weights are computed")
    if weights.shape[3] != call.source.shape[3] or (depthwise and weights.shape[0] != 1):
        raise UnsupportedFormError("it has groups or a depth multiplier")
    if op.type.startswith("transposed"):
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
    if activation == "relu6" and call.position < _RELU6_POSITION:
        # The DPU clips at the integer 96, whatever that stands for.
        clipped = convolve(activation, call.position, finer=_RELU6_POSITION - call.position)
        return call.steps.relabelled(clipped, call.position)
    return convolve(activation, call.position)


def _fused_hard_activation(call: Call, image: Tensor) -> Tensor:
    gate_position = conventions.HARD_SIGMOID_SHIFT + image.position - call.op.get("shift_hsigmoid")
    gate = call.steps.add(ops.HardSigmoid(), [image], gate_position)
    if call.op.get("nonlinear") == "HSWISH":
        gate = call.steps.add(ops.Mul(), [image, gate], image.position + gate_position - call.op.get("shift_hswish"))
    return call.steps.relabelled(gate, call.position)


def _pool(call: Call) -> Tensor:
    kind = {"MAX": ops.MaxPool, "AVG": ops.AveragePool}.get(call.op.get("type"))
    if kind is None:
        raise UnsupportedFormError(f"it is of type {call.op.get('type')}")
    kernel = pair(call.op, "kernel")
    image, pads = _windowed(call, kernel)
    return call.add(kind(kernel, pair(call.op, "stride"), pads), image)


def _maximum(call: Call) -> Tensor:
    axes = {call.image_axis(axis) for axis in call.op.get("axis")}
    image = call.image()
    _, rows, columns, channels = image.shape
    if axes == {3}:
        pixels = call.steps.reshaped(image, (1, rows * columns, channels, 1))
        return call.add(ops.MaxPool((1, channels)), pixels)
    if 3 in axes:
        raise UnsupportedFormError("it reduces pixels and channels at once")
    return call.add(ops.MaxPool((rows if 1 in axes else 1, columns if 2 in axes else 1)), image)


def _elementwise(call: Call) -> Tensor:
    kind = call.op.get("type", "ADD")
    activation = "relu" if kind == "RELU" else _activation(call.op, ("NONE", "RELU"))
    images = sorted(call.images(), key=lambda image: image.data is not None)
    if kind not in ("ADD", "MUL", "RELU") or images[0].data is not None:
        raise UnsupportedFormError(f"it is of type {kind}, or has only constant operands")
    images = [call.steps.broadcast(image, call.shape) for image in images]
    if len(images) == 1:
        return call.add(ops.Identity(activation), *images)
    if len(images) == 2:
        return call.add(ops.Mul(activation) if kind == "MUL" else ops.Add(activation), *images)
    finest, coarsest = max(image.position for image in images), min(image.position for image in images)
    if kind != "ADD" or finest - coarsest > _EXACT_ADD_BITS or images[-1].data is not None:
        raise UnsupportedFormError(f"it combines {len(images)} operands with a rounding that two at a time cannot give")
    # A convolution over the joined operands rounds only once, as the sum does.
    joined = call.steps.add(ops.Concat(), [call.steps.relabelled(image, finest) for image in images])
    weights = np.hstack([np.eye(call.shape[3], dtype=np.int8) << (finest - image.position) for image in images])
    summing = call.steps.constant(weights[:, None, None], 0)
    return call.steps.linear(ops.Conv(activation=activation), joined, summing, call.position)


def _channel_product(call: Call) -> Tensor:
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


def _concat(call: Call) -> Tensor:
    axis, images = call.image_axis(call.op.get("axis")), call.images()
    if all(image is images[0] for image in images):
        rows, columns, channels = (len(images) if axis == each else 1 for each in (1, 2, 3))
        return call.add(ops.Tile((rows, columns, channels)), images[0])
    if len({image.shape[:axis] + image.shape[axis + 1 :] for image in images}) > 1:
        raise UnsupportedFormError("its inputs differ in shape")
    return call.add(ops.Concat(axis), *images)


def _reshape(call: Call) -> Tensor:
    if math.prod(call.source.shape) != math.prod(call.op.output.shape):
        raise UnsupportedFormError("it changes the number of values")
    return call.steps.rescaled(call.steps.reshaped(call.source, call.op.output.shape), call.position)


def _slice(call: Call) -> Tensor:
    ranges = conventions.slice_ranges(call.op, call.source.shape)
    if any(indices.step < 0 for indices in ranges):
        raise UnsupportedFormError("it steps backwards")
    return call.steps.part(call.image(), [range(1), range(1), *ranges][-3:], call.position)


def _pad(call: Call) -> Tensor:
    *batch, top, bottom, left, right, front, back = [0] * 8 + call.op.get("paddings")
    mode: Any = conventions.PAD_MODES[call.op.get("mode")]
    if any(batch) or min(top, bottom, left, right, front, back) < 0 or ((front or back) and mode != "zero"):
        raise UnsupportedFormError(f"it pads by {call.op.get('paddings')}")
    if mode == "zero" and any(call.op.get("constant_values", b"")):
        raise UnsupportedFormError("it pads with a value other than 0")
    image = call.image()
    if not (front or back):
        return call.add(ops.Pad((top, left, bottom, right), mode), image)
    if top or bottom or left or right:
        image = call.steps.add(ops.Pad((top, left, bottom, right)), [image])
    zeros = [np.zeros((*image.shape[:3], count), np.int8) for count in (front, back)]
    first, last = (Tensor(f"{call.op.name}:zeros{end}", z.shape, call.position, z) for end, z in enumerate(zeros))
    return call.add(ops.Concat(), *(part for part in (first, image, last) if part.shape[3]))


def _whole_scales(call: Call) -> Pair:
    rows, columns = pair(call.op, "scale")
    if rows % 1 or columns % 1:
        raise UnsupportedFormError(f"its scale {call.op.get('scale')} is not whole")
    return (int(rows), int(columns))


def _upsample(call: Call) -> Tensor:
    if call.op.get("mode") != "NEAREST":
        raise UnsupportedFormError(f"its mode is {call.op.get('mode')}")
    return call.add(ops.Upsample(_whole_scales(call)))


def _downsample(call: Call) -> Tensor:
    """AMD's code picks pixels, even where the mode says BILINEAR."""
    _, rows, columns, channels = call.source.shape
    return call.add(ops.Slice((0, 0, 0), (rows, columns, channels), (*_whole_scales(call), 1)))


def _tile(call: Call) -> Tensor:
    kind = ops.DepthToSpace if call.op.get("reverse") else ops.SpaceToDepth
    return call.add(kind(call.op.get("stride")))


def _pixel_shuffle(call: Call) -> Tensor:
    """PyTorch's order of channels: (channel, block row, block column)."""
    block, image = call.op.get("scale"), call.image()
    if call.op.get("upscale"):
        order = np.arange(image.shape[3]).reshape(-1, block**2).T.ravel()
        return call.add(ops.DepthToSpace(block), call.steps.picked_channels(image, order.tolist()))
    order = np.arange(image.shape[3] * block**2).reshape(block**2, -1).T.ravel()
    return call.steps.picked_channels(call.steps.add(ops.SpaceToDepth(block), [image]), order.tolist(), call.position)


def _reorg(call: Call) -> Tensor:
    """Darknet's space-to-depth, which first transposes each group of block x block rows."""
    if call.op.get("reverse"):
        raise UnsupportedFormError("it is reversed")
    block, image = call.op.get("scale"), call.image()
    _, rows, columns, channels = image.shape
    groups = call.steps.reshaped(image, (1, rows // block**2, block**2 * columns, channels))
    starts = np.arange(block**2).reshape(block, block).T.ravel() * columns
    pieces = [
        call.steps.part(groups, [range(groups.shape[1]), range(start, start + columns), range(channels)])
        for start in starts.tolist()
    ]
    shuffled = call.steps.reshaped(call.steps.add(ops.Concat(axis=2), pieces), image.shape)
    return call.add(ops.SpaceToDepth(block), shuffled)


def _transpose(call: Call) -> Tensor:
    if call.op.get("order") != [0, 2, 1, 3]:
        raise UnsupportedFormError(f"its order is {call.op.get('order')}")
    return call.add(ops.SwapRowsAndColumns())


def _hard_swish(call: Call) -> Tensor:
    image = call.image()
    return call.add(ops.Mul(), image, call.steps.add(ops.HardSigmoid(), [image], 7))


# By operator type, less its "-fix".
READERS: dict[str, Callable[[Call], Tensor]] = {
    **dict.fromkeys(conventions.CONVOLUTIONS, _convolution),
    **dict.fromkeys(("reshape", "identity", "squeeze", "flatten"), _reshape),
    "pool": _pool,
    "reduction_max": _maximum,
    "eltwise": _elementwise,
    "depthwise": _channel_product,
    "hard-sigmoid": lambda call: call.add(ops.HardSigmoid()),
    "hard-swish": _hard_swish,
    "concat": _concat,
    "strided_slice": _slice,
    "pad": _pad,
    "upsample": _upsample,
    "downsample": _downsample,
    "tile": _tile,
    "pixel-shuffle": _pixel_shuffle,
    "reorg": _reorg,
    "transpose": _transpose,
}
