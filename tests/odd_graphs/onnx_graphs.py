"""Makes seeded, small NCHW ONNX graphs with the attributes that exporters seldom write.

Each node is run on onnxruntime as soon as it is made, on one batch. That gives the expected outputs, and weeds out
invalid nodes. Where onnxruntime departs from the specification, a node is run in an explicit form that it gets right.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vaikit.ir.sessions import plain_session

SAMPLES = 8
_MOST_VALUES = 3000 * SAMPLES
_FAR = 2**62


@dataclass
class OddGraph:
    model: onnx.ModelProto
    feeds: dict
    expected: list
    options: dict
    independent: bool
    is_quantized: bool


class InvalidNode(Exception):
    """The node cannot run, or gives nothing to compare."""


def odd_graph(seed: int) -> OddGraph:
    return GraphMaker(seed).make()


def _step(array):
    return 2.0 ** math.ceil(math.log2(abs(array).max() / 127))


class GraphMaker:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.is_quantized = seed % 8 == 3
        self.opset = self.pick([13, 17, 17, 19, 21, 23])
        self.nodes, self.constants, self.arrays, self.independent = [], {}, {}, True

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def chance(self, probability):
        return self.random.random() < probability

    def axis(self, axis, rank=4):
        return axis - rank * self.between(0, 1)

    def make(self):
        shape = (self.pick([1, 2, 3, 4, 6, 8, 17]), *(self.pick([1, 2, 3, 5, 6, 7, 8, 9, 12, 19]) for _ in range(2)))
        x = self.random.standard_normal((SAMPLES, *shape)) * self.pick([1, 1, 1, 1e-3, 100])
        # One large sample shows up whatever is shared across the batch.
        x[self.between(0, SAMPLES - 1)] *= 2
        self.arrays["x"] = x.astype(np.float32)
        steps = [self.convolve] * 4 + [self.pool, self.pad, self.join] * 2 + [self.deconvolve, self.cut, self.resize]
        steps += [self.activation, self.activation, self.arithmetic, self.reduce, self.rearrange, self.normalize]
        self.images = [self.rounded("x")]
        self.attempt(self.convolve)
        for _ in range(self.between(1, 5)):
            self.attempt(self.mix if self.chance(0.04) else self.pick(steps))
        while len(self.images) == 1:
            self.attempt(self.activation)
        outputs = list(dict.fromkeys([self.images[-1], *self.images[1:][: self.chance(0.15)]]))

        sizes, options = list(shape), {}
        if self.chance(0.3):
            sizes[1:] = "height", "width"
            options = {"shape": (1, *shape)} if self.chance(0.5) else {}
        batch = self.pick(["N", "N", "N", 1, 4]) if self.independent and not options else "N"
        model = self.model(self.nodes, {"x": (batch, *sizes)}, outputs)
        return OddGraph(
            model,
            {"x": self.arrays["x"]},
            [self.arrays[name] for name in outputs],
            options,
            self.independent,
            self.is_quantized,
        )

    def attempt(self, step):
        count, independent, x = len(self.nodes), self.independent, self.images[-1]
        try:
            y = step(x, *self.arrays[x].shape[1:])
            array = self.arrays[y].astype(float)
            # A tensor that is nearly constant beside its inputs is all rounding error, in any framework.
            is_sound = np.isfinite(array).all() and 1e-25 < array.std() < 1e25 and array.std() > abs(array).max() / 50
            if array.ndim != 4 or len(array) != SAMPLES or not is_sound:
                raise InvalidNode
            self.images.append(self.rounded(y))
        except InvalidNode:
            del self.nodes[count:]
            self.independent = independent

    def rounded(self, x):
        """In a quantized graph, each layer's result is rounded as AMD's quantizers do."""
        if not self.is_quantized:
            return x
        grid = _step(self.arrays[x]), np.int8(0)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *grid), *grid)

    def on_grid(self, array):
        return array if not self.is_quantized or not array.any() else np.rint(array / _step(array)) * _step(array)

    def model(self, nodes, inputs, outputs):
        def port(name, shape):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.arrays[name].dtype), shape)

        read = dict.fromkeys(name for node in nodes for name in node.input if name in self.constants)
        graph = helper.make_graph(
            nodes,
            "odd",
            [port(*each) for each in inputs.items()],
            [port(name, None) if name in self.arrays else onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(self.constants[name], name) for name in read],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        array, name = np.asarray(operand), f"c{len(self.constants)}"
        self.constants[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def op(self, op_type, *operands, result=None, **attributes):
        """Adds a node. Its `result` is what onnxruntime gives, unless that is stated."""
        name = f"t{len(self.arrays)}"
        node = helper.make_node(op_type, list(map(self.name, operands)), [name], name, **attributes)
        if result is None:
            feeds = {each: self.arrays[each] for each in node.input if each in self.arrays}
            try:
                (result,) = plain_session(self.model([node], dict.fromkeys(feeds), [name])).run(None, feeds)
            except Exception as error:
                raise InvalidNode from error
        if not 0 < result.size <= max(_MOST_VALUES, self.arrays["x"].size):
            raise InvalidNode
        self.arrays[name] = result
        self.nodes.append(node)
        return name

    def aside(self, *operands, **attributes):
        """Returns what a node gives, without adding it."""
        result = self.arrays[self.op(*operands, **attributes)]
        self.nodes.pop()
        return result

    def level(self, x):
        return float(self.arrays[x].std(dtype=float))

    def weights(self, x, *shape):
        weights = self.random.standard_normal(shape) / math.sqrt(math.prod(shape[1:]))
        weights *= self.pick([1, 1, 1, 1 / self.level(x), 1 / self.level(x), 1e-12, 1e-5, 1e4, 1e9])
        if self.chance(0.2):
            weights[self.between(0, len(weights) - 1)] *= self.pick([0, 1e-6, 20])
        return self.on_grid(weights)

    def bias(self, x, weights, count):
        level = self.level(x) * np.abs(weights).mean()
        return self.pick(
            [None, np.zeros(count), *(self.on_grid(self.random.standard_normal(count) * level * k) for k in (1, 1e-7))]
        )

    def window(self, sizes, dilates):
        """Returns a window's attributes, and its pads as the specification defines them."""
        kernel, strides = (
            [self.pick(choices) for _ in sizes] for choices in ([1, 1, 2, 3, 3, 4, 5], [1, 1, 2, 3, 4, 9])
        )
        window = {"kernel_shape": kernel, "strides": strides}
        if dilates and self.chance(0.3):
            window["dilations"] = [self.between(1, 3) for _ in sizes]
        extents = (np.array(kernel) - 1) * window.get("dilations", 1) + 1
        mode = self.pick(["SAME_UPPER", "SAME_LOWER", "VALID", None, None])
        if mode is None:
            window["pads"] = pads = [self.between(0, size - self.chance(0.9)) for size in kernel * 2]
        else:
            totals = np.maximum((-(-np.array(sizes) // strides) - 1) * strides + extents - sizes, 0) * (mode != "VALID")
            before = (totals + (mode == "SAME_LOWER")) // 2
            window["auto_pad"], pads = mode, [*before.tolist(), *(totals - before).tolist()]
        if any(np.array(sizes) + pads[:2] + pads[2:] < extents):
            raise InvalidNode
        return window, {name: value for name, value in window.items() if name != "auto_pad"} | {"pads": pads}

    def convolve(self, x, channels, *sizes):
        window, explicit = self.window(sizes, dilates=True)
        group = self.pick([1, 1, *(count for count in (2, channels) if channels % count == 0)])
        filters = group * self.between(1, 9 if group == 1 else 2)
        weights = self.weights(x, filters, channels // group, *window["kernel_shape"])
        operands = ("Conv", x, weights, self.bias(x, weights, filters))
        return self.op(*operands, result=self.aside(*operands, group=group, **explicit), group=group, **window)

    def deconvolve(self, x, channels, *sizes):
        kernel, strides = ([self.between(1, 4) for _ in sizes] for _ in range(2))
        window = {"strides": strides, "output_padding": [self.between(0, stride - 1) for stride in strides]}
        window |= self.pick([{"pads": [self.between(0, size) for size in kernel * 2]}, {"auto_pad": "VALID"}, {}])
        if self.chance(0.3):
            window["dilations"] = [self.between(1, 2) for _ in sizes]
        elif self.chance(0.4) and all(np.array(kernel) >= strides):
            wanted = {"output_shape": (np.array(sizes) * strides).tolist()}
            window = {"strides": strides} | self.pick([wanted, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}])
        group, filters = self.pick([1, 1, channels]), self.between(1, 3)
        weights = self.weights(x, channels, filters, *kernel)
        return self.op("ConvTranspose", x, weights, self.bias(x, weights, group * filters), group=group, **window)

    def pool(self, x, channels, *sizes):
        kind = self.pick(["MaxPool", "AveragePool"])
        window, explicit = self.window(sizes, dilates=kind == "MaxPool")
        more = {"ceil_mode": self.between(0, 1)} if "pads" in window else {}
        if kind == "AveragePool":
            more["count_include_pad"] = self.between(0, 1)
        return self.op(kind, x, result=self.aside(kind, x, **explicit, **more), **window, **more)

    def pad(self, x, *shape):
        mode = self.pick(["constant", "constant", "edge", "reflect", *["wrap"] * (self.opset >= 19)])
        axes = [1, 2, 3] if self.chance(0.2) else [2, 3]
        pads = [self.pick([0, 0, 1, 2, 3, -1, -1, -2]) for _ in axes * 2]
        kept = np.array([shape[axis - 1] for axis in axes]) + np.minimum(pads, 0).reshape(2, -1).sum(0)
        # The specification does not say what is repeated of an axis that is cropped away, or too short to reflect.
        if kept.min() < 0 or (mode != "constant" and any(np.tile(kept, 2) <= np.maximum(pads, 0))):
            raise InvalidNode
        value = self.pick([None, None, 0.0, self.level(x)])
        if self.opset >= 19:
            return self.op("Pad", x, pads, value, [self.axis(axis) for axis in axes], mode=mode)
        zeros = [0] * (4 - len(axes))
        return self.op("Pad", x, [*zeros, *pads[: len(axes)], *zeros, *pads[len(axes) :]], value, mode=mode)

    def cut(self, x, *shape):
        axis = self.between(1, 3)
        size = shape[axis - 1]
        if self.chance(0.3):
            return self.op("Gather", x, self.random.integers(-size, size, self.between(1, 4)), axis=self.axis(axis))
        step = self.pick([1, 1, 2, 3, -1, -2])
        start, end = (self.pick([self.between(-size - 2, size + 2), sign * _FAR]) for sign in np.sign([-step, step]))
        return self.op("Slice", x, [start], [end], [self.axis(axis)], [step])

    def resize(self, x, *shape):
        corners = self.pick(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
        rounding = self.pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
        settings = {"mode": self.pick(["nearest", "linear"]), "coordinate_transformation_mode": corners}
        if self.chance(0.5):
            target = [[1.0, 1.0, *(self.pick([1, 2, 2, 3, 0.5, 1.5, 0.75]) for _ in range(2))]]
        else:
            sizes = [self.pick([1, size, 2 * size, self.between(1, 16)]) for size in shape[1:]]
            target = [None, self.op("Concat", self.op("Slice", self.op("Shape", x), [0], [2]), sizes, axis=0)]
        return self.op("Resize", x, None, *target, nearest_mode=rounding, **settings)

    def activation(self, x, channels, *sizes):
        level = self.level(x)
        kind = self.pick(["Relu", "Relu", "Clip", "Clip", "LeakyRelu", "PRelu", "Abs", "HardSigmoid", "Sigmoid"])
        if kind == "Clip":
            low = self.pick([None, 0.0, 0.0, -level, -1e9 * level, -np.inf])
            return self.op(kind, x, low, self.pick([None, 6.0, level, 1e9 * level, np.inf]))
        if kind == "PRelu":
            return self.op(kind, x, self.random.standard_normal((channels, 1, 1)))
        if kind in ("HardSigmoid", "Sigmoid") and not 0.3 < level < 10:
            raise InvalidNode
        settings = (
            {"alpha": self.pick([0.1, 26 / 256, 0.0, 1.0, -0.5, 2.0])} if kind in ("LeakyRelu", "HardSigmoid") else {}
        )
        return self.op(kind, x, **settings)

    def arithmetic(self, x, *shape):
        kind = self.pick(["Add", "Sub", "Mul", "Div", "Max", "Min"])
        sizes = [self.pick([1, size]) for size in shape[self.between(0, 3) :]]
        constant = self.random.uniform(0.5, 2, sizes) * self.pick([1, -1])
        constant = constant * (self.pick([1, 1e-9, 1e6]) if kind in ("Mul", "Div") else self.level(x) / 2)
        return self.op(kind, *([constant, x] if kind != "Div" and self.chance(0.5) else [x, constant]))

    def join(self, x, *shape):
        other = self.pick(self.images)
        if self.chance(0.4) and 0.1 < self.level(x) / self.level(other) < 10:
            return self.op("Concat", x, other, axis=self.axis(self.between(1, 3)))
        return self.op(self.pick(["Add", "Sub", "Mul", "Max", "Min", "Sum", "Mean"]), x, other)

    def reduction(self, kind, x, axes):
        is_input = self.opset >= 18 or kind == "ReduceSum"
        return self.op(kind, x, axes) if is_input else self.op(kind, x, axes=axes)

    def reduce(self, x, *shape):
        if self.chance(0.3):
            return self.op(self.pick(["GlobalAveragePool", "GlobalMaxPool"]), x)
        axes = [self.axis(int(axis)) for axis in self.random.permutation([1, 2, 3])[: self.between(1, 2)]]
        return self.reduction(self.pick(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"]), x, axes)

    def rearrange(self, x, channels, *sizes):
        kind = self.pick(["Transpose", "DepthToSpace", "SpaceToDepth", "Tile", "Reshape", "Fold"])
        if kind == "Transpose":
            return self.op(kind, x, perm=[0, *self.random.permutation([1, 2, 3]).tolist()])
        if kind == "Tile":
            return self.op(kind, x, [1, *(self.between(1, 2) for _ in range(3))])
        if kind == "Reshape":
            return self.op(kind, x, self.pick([[0, 0, 1, -1], [0, -1, 1, 1], [-1, channels, *sizes[::-1]]]))
        if kind == "Fold":  # The channels go into the batch, through a convolution, and back.
            planes = self.op("Reshape", x, [-1, 1, *sizes])
            planes = self.op("Conv", planes, self.weights(x, 1, 1, 3, 3), pads=[1] * 4)
            return self.op("Reshape", planes, self.op("Shape", x))
        return self.op(kind, x, blocksize=2, **({"mode": self.pick(["DCR", "CRD"])} if kind == "DepthToSpace" else {}))

    def normalize(self, x, channels, *sizes):
        if self.chance(0.3) and 0.3 < self.level(x) < 3:
            return self.op("Softmax", x, axis=self.axis(self.between(1, 3)))
        scale, shift, mean = self.random.standard_normal((3, channels))
        variance = self.random.uniform(0.5, 2, channels) * self.level(x) ** 2
        return self.op("BatchNormalization", x, scale, shift, mean * self.level(x), variance)

    def mix(self, x, *shape):
        self.independent = False
        kind = self.pick(["Floor", "Mean", "Count", "Reverse", "CumSum", "Shuffle"])
        if kind == "Floor":  # It binds only where one sample is far above the others.
            return self.op("Max", x, self.op("Sub", self.op("ReduceMax", x), 5 * self.level(x)))
        if kind == "Mean":
            return self.op("Sub", x, self.reduction("ReduceMean", x, [self.axis(0)]))
        if kind == "Count":
            return self.op("Div", x, self.op("Cast", self.op("Gather", self.op("Shape", x), 0), to=1))
        if kind == "Reverse":
            return self.op("Slice", x, [-1], [-_FAR], [self.axis(0)], [-1])
        if kind == "CumSum":
            return self.op(kind, x, self.axis(0))
        return self.op("Reshape", self.op("Transpose", x, perm=[1, 0, 2, 3]), self.op("Shape", x))
