"""Quantized graphs for the code generator: built by hand, or at random from every operator."""

import math
import random
from dataclasses import replace

import numpy as np

from vaikit.arch import Target
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor

STOCK = (0x200, 0x201, 0x402, 0x203, 0x404, 0x405, 0x406, 0x407)
CUSTOM = (0x101000056010407, 0x101000007010407, 0x101000017010203, 0x101000002010208, 0x101000E16010107)
TARGETS = [Target.from_fingerprint(each) for each in (*(0x101000016010000 + size for size in STOCK), *CUSTOM)]
B4096 = Target.from_fingerprint(0x101000056010407)

_MOST_VALUES = 600_000
_MOST_MACS = 150_000_000


class GraphBuilder:
    """Chooses positions that keep values spread over int8, so that a wrong byte cannot hide."""

    def __init__(self, seed=0):
        self.values = np.random.default_rng(seed)
        self.inputs, self.steps = [], []

    def input(self, *shape, position=4):
        self.inputs.append(Tensor(f"input_{len(self.inputs)}_", (1, *shape), position))
        return self.inputs[-1]

    def constant(self, shape, position):
        name = f"constant_{self.values.integers(1 << 60)}"
        return Tensor(name, tuple(shape), position, self.values.integers(-128, 128, shape, np.int8))

    def apply(self, op, *inputs, position=None):
        name = f"step_{len(self.steps)}_"
        shape = op.output_shape([tensor.shape for tensor in inputs])
        self.steps.append(
            Step(name, op, inputs, Tensor(name, shape, inputs[0].position if position is None else position))
        )
        return self.steps[-1].output

    def conv(self, image, channels, kernel, op=None, group=None):
        """With no `op`, a stride of 1 that keeps the size. With no `channels`, depthwise."""
        pads = (*((size - 1) // 2 for size in kernel), *(size // 2 for size in kernel))
        op = op or (ops.Conv if channels else ops.DepthwiseConv)(pads=pads)
        terms = math.prod(kernel) * (image.shape[3] if channels else 1)
        cut = 6 + round(math.log2(terms) / 2)
        weights = self.constant((channels or 1, *kernel, image.shape[3]), cut + 4 - image.position)
        bias = self.constant((channels or image.shape[3],), 6)
        if channels and group:
            weights, bias = (self.with_extra_bits(each, group) for each in (weights, bias))
        return self.apply(op, image, weights, bias, position=4)

    def with_extra_bits(self, tensor, group):
        """Gives each `group` output channels a position of their own."""
        count = tensor.shape[0]
        return replace(tensor, extra_bits=tuple(np.repeat(self.values.integers(0, 3, count), group)[:count].tolist()))

    def graph(self, *outputs):
        """Whatever nothing reads is an output too."""
        read = {tensor for step in self.steps for tensor in step.inputs}
        ends = [step.output for step in self.steps if step.output not in read or step.output in outputs]
        return DpuGraph(
            "graph", tuple(tensor for tensor in self.inputs if tensor in read), tuple(ends), tuple(self.steps)
        )


def random_graph(seed, target):
    return _RandomGraph(seed, target).build()


class _RandomGraph(GraphBuilder):
    def __init__(self, seed, target):
        super().__init__(seed)
        self.random, self.target = random.Random(seed), target

    def build(self):
        number = self.random.randint
        shapes = (
            (number(1, 20), number(1, 20), self.channels()),
            (number(8, 70), number(8, 70), self.channels()),
            (number(20, 90), number(60, 260), number(1, 24)),
            (number(1, 3), number(200, 2500), number(1, 40)),
            (number(50, 1500), 1, self.channels()),
            (number(1, 16), number(1, 16), number(200, 2 * self.target.channel_parallel**2 + 700)),
        )
        self.images = [self.input(*self.random.choice(shapes), position=number(3, 5))]
        makers = [self.convolution] * 5 + [self.pointwise] * 3 + [self.elementwise, self.concat, self.pool] * 2
        makers += [self.transposed, self.gate, self.rearranged, self.rearranged, self.sliced, self.padded]
        for _ in range(number(1, 12)):
            for _attempt in range(20):
                count = len(self.steps)
                self.random.choice(makers)(
                    self.images[-1] if self.random.random() < 0.7 else self.random.choice(self.images)
                )
                if self.steps[count:] and all(map(self.is_modest, self.steps[count:])):
                    self.images.append(self.steps[-1].output)
                    break
                del self.steps[count:]
        return self.graph(*(image for image in self.images[1:] if self.random.random() < 0.1))

    def is_modest(self, step):
        shape = step.output.shape
        return min(shape) > 0 and math.prod(shape) <= _MOST_VALUES and step.macs <= _MOST_MACS

    def channels(self):
        lanes, number = self.target.channel_parallel, self.random.randint
        return self.random.choice((number(1, 8), number(1, 70), lanes * number(1, 4), lanes * number(1, 20)))

    def near(self, tensor):
        return min(max(tensor.position + self.random.choice((0, 0, 0, 0, -1, 1)), 2), 6)

    def pair(self, usual, most):
        if self.random.random() < 0.75:
            return (self.random.choice(usual),) * 2
        return self.random.randint(1, most), self.random.randint(1, most)

    def pads(self, extent):
        if self.random.random() < 0.6:
            return (*((size - 1) // 2 for size in extent), *(size // 2 for size in extent))
        return tuple(self.random.randrange(min(size, 16)) for size in extent * 2)

    def fits(self, image, kernel, channels):
        groups = -(-image.shape[3] // self.target.channel_parallel)
        return not channels or (groups <= 256 and math.prod(kernel) * groups <= self.target.bank_depth)

    def activation(self, channels):
        leaky = ["leaky_relu"] if channels and self.target.conv_leaky_relu else []
        return self.random.choice(["none", "none", "relu", "relu6", *leaky])

    def convolution(self, image):
        channels = self.channels() if self.random.random() < 0.6 else None
        kernel, dilations = self.pair((3, 3, 3, 1, 2, 5, 7), 16), self.pair((1,), 3)
        kernel = tuple(
            1 if size == 1 and self.random.random() < 0.8 else k
            for k, size in zip(kernel, image.shape[1:3], strict=True)
        )
        extent = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        kind = ops.Conv if channels else ops.DepthwiseConv
        if self.fits(image, kernel, channels):
            op = kind(self.pair((1, 1, 1, 2), 8), self.pads(extent), self.activation(channels), dilations)
            self.conv(image, channels, kernel, op)

    def conv(self, image, channels, kernel, op=None):
        lanes = self.target.channel_parallel
        return super().conv(image, channels, kernel, op, self.values.choice((0, 0, 0, 0, lanes, lanes, 3 * lanes // 2)))

    def pointwise(self, image):
        if self.fits(image, (1, 1), 1):
            self.conv(image, self.channels(), (1, 1), ops.Conv(activation=self.activation(1)))

    def transposed(self, image):
        channels = self.channels() if self.random.random() < 0.6 else None
        kernel = self.pair((2, 3, 4), 6)
        pads = tuple(self.random.randrange(-(side > 1), size) for side, size in enumerate(kernel * 2))
        kind = ops.ConvTranspose if channels else ops.DepthwiseConvTranspose
        if self.fits(image, kernel, channels):
            self.conv(image, channels, kernel, kind(self.pair((2,), 4), pads, self.activation(channels)))

    def pool(self, image):
        kernel, kind = self.pair((2, 3, 5), 13), self.random.choice((ops.MaxPool, ops.AveragePool))
        op = kind(kernel, self.pair((1, 2, 2), 5), self.pads(kernel))
        if self.random.random() < 0.2 and math.prod(image.shape[1:3]) <= 4096 and max(image.shape[1:3]) <= 256:
            op = kind(image.shape[1:3])
        self.apply(op, image, position=self.near(image))

    def like(self, image, free_axis=None):
        """Another tensor of the image's shape: an earlier one, a constant, or a new input."""
        size = [axis for axis in range(4) if axis != free_axis]
        earlier = [other for other in self.images if all(other.shape[axis] == image.shape[axis] for axis in size)]
        if self.random.random() < 0.8:
            return self.random.choice(earlier)
        return self.constant(image.shape, 4) if self.random.random() < 0.5 else self.input(*image.shape[1:])

    def elementwise(self, image):
        other, activation = self.like(image), self.random.choice(("none", "relu"))
        if self.random.random() < 0.7:
            self.apply(ops.Add(activation), image, other, position=self.near(image))
        elif image.position + other.position >= 8:
            self.apply(ops.Mul(activation), image, other, position=image.position + other.position - 6)

    def concat(self, image):
        axis = self.random.choice((3, 3, 3, 1, 2))
        parts = [image, *(self.like(image, axis) for _ in range(self.random.randint(1, 3)))]
        self.random.shuffle(parts)
        self.apply(ops.Concat(axis), *parts, position=self.near(image))

    def gate(self, image):
        if max(image.shape[1:3]) <= 64:
            squeezed = self.apply(ops.MaxPool(image.shape[1:3]), image)
            mixed = self.conv(squeezed, None, (1, 1))
            self.apply(ops.ChannelMul(), image, self.apply(ops.HardSigmoid(), mixed, position=7))

    def rearranged(self, image):
        _, rows, columns, channels = image.shape
        choices = [
            ops.Identity(self.random.choice(("none", "relu"))),
            ops.Upsample(self.pair((2,), 4)),
            ops.Tile(tuple(self.random.choice((1, 1, 2, 3)) for _ in range(3))),
            ops.SwapRowsAndColumns(),
            ops.Reshape(
                self.random.choice(
                    ((rows * columns, 1, channels), (rows, channels, columns), (1, rows, columns * channels))
                )
            ),
            *(ops.DepthToSpace(block) for block in (2, 3) if channels % block**2 == 0),
            *(ops.SpaceToDepth(block) for block in (2, 3) if rows % block == columns % block == 0),
        ]
        op, position = self.random.choice(choices), self.near(image)
        self.apply(op, image, position=image.position if isinstance(op, ops.Reshape) else position)

    def sliced(self, image):
        starts = [self.random.choice((0, 0, self.random.randrange(size))) for size in image.shape[1:]]
        if self.random.random() < 0.5:
            starts[2] -= starts[2] % self.target.channel_parallel
        sizes = zip(starts, image.shape[1:], strict=True)
        ends = [self.random.choice((size, size, self.random.randint(start + 1, size))) for start, size in sizes]
        self.apply(
            ops.Slice(tuple(starts), tuple(ends), (*self.pair((1, 1, 2), 3), 1)), image, position=self.near(image)
        )

    def padded(self, image):
        mode = self.random.choice(("zero", "zero", "edge", "reflect", "symmetric"))
        most = [4 if mode in ("zero", "edge") else min(size, 4) for size in image.shape[1:3]]
        self.apply(ops.Pad(tuple(map(self.random.randrange, most * 2)), mode), image, position=self.near(image))
