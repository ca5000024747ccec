"""Seeded random ONNX models of the kind that exporters write: DPU work, CPU work, shape arithmetic and control flow.

The batch is unknown, and no node mixes samples.
"""

import math

import numpy as np
import onnx
import onnx_ir as ir

from tests.graph.building import Net

_LARGEST_TENSOR = 6000


def random_model(seed: int, steps: int = 12) -> onnx.ModelProto:
    maker = _Maker(seed)
    for _ in range(steps):
        maker.step()
    return maker.finish()


class _Maker:
    def __init__(self, seed):
        self.random, self.net = np.random.default_rng(seed), Net()
        shapes = [
            (1, *self.random.integers(2, 13, self.pick([3, 3, 3, 2, 1])).tolist()) for _ in range(self.pick([1, 1, 2]))
        ]
        self.values = [self.net.input(f"x{index}", shape) for index, shape in enumerate(shapes)]
        self.unread = dict.fromkeys(self.values)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def weights(self, *shape, fan_in=1):
        return (self.random.standard_normal(shape) / math.sqrt(fan_in)).astype(np.float32)

    def op(self, op_type, *inputs, **attributes):
        arrays = (np.array(each, np.int64) if isinstance(each, list | int) else each for each in inputs)
        values = [
            self.net.constant(np.asarray(each)) if isinstance(each, np.ndarray | np.generic) else each
            for each in arrays
        ]
        return self.net.cpu(op_type, *values, **attributes)

    def step(self):
        x = self.values[-min(int(self.random.geometric(0.6)), len(self.values))]
        rank = len(x.shape)
        makers = [self.dense, self.activation, self.activation, self.arithmetic, self.join, self.join, self.cut]
        makers += [self.reshape, self.transpose, self.normalize, self.pad, self.control]
        if rank > 2:
            makers += [self.reduce, self.attention, self.split]
        if rank in (3, 4):
            makers += [self.convolve] * 5 + [self.pool, self.pool, self.resize, self.deconvolve, self.gate]
        y = self.pick(makers)(x, list(x.shape))
        if 0 < math.prod(y.shape) <= _LARGEST_TENSOR and y is not x:
            self.unread.pop(x, None)
            self.unread[y] = None
            self.values.append(y)

    def finish(self):
        outputs = [*self.unread, self.pick(self.values)][: len(self.unread) + self.between(0, 1)]
        model = self.net.model(*dict.fromkeys(each if each.producer() else self.op("Relu", each) for each in outputs))
        del model.opset_imports["vaikit"]
        proto = ir.to_proto(model)
        del proto.graph.value_info[:]
        for port in (*proto.graph.input, *proto.graph.output):
            port.type.tensor_type.shape.dim[0].dim_param = "N"
        return proto

    def window(self, shape, dilates=False):
        kernel = [self.between(1, min(size, 4)) for size in shape[2:]]
        settings = {"kernel_shape": kernel, "strides": [self.pick([1, 1, 2, 3]) for _ in kernel]}
        if self.between(0, 3) == 0 and all(map(int.__ge__, kernel, settings["strides"])):
            return settings | {"auto_pad": self.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}
        if dilates and all(2 * size <= extent for size, extent in zip(kernel, shape[2:], strict=True)):
            settings["dilations"] = [self.between(1, 2) for _ in kernel]
        return settings | {"pads": [self.between(0, size - 1) for size in kernel * 2]}

    def convolve(self, x, shape):
        window = self.window(shape, dilates=True)
        group = self.pick([1, 1, 1, *(count for count in (2, 3, shape[1]) if shape[1] % count == 0)])
        taps = (shape[1] // group, *window["kernel_shape"])
        filters = group * self.between(1, 16 if group == 1 else 2)
        bias = [self.weights(filters)][: self.between(0, 1)]
        return self.op("Conv", x, self.weights(filters, *taps, fan_in=math.prod(taps)), *bias, group=group, **window)

    def deconvolve(self, x, shape):
        kernel, strides = ([self.between(low, 3) for _ in shape[2:]] for low in (2, 1))
        weights = self.weights(shape[1], self.between(1, 6), *kernel, fan_in=shape[1] * 2)
        extra = [self.between(0, stride - 1) for stride in strides]
        pads = [self.between(0, 1) for _ in kernel] + [0] * len(kernel)
        return self.op("ConvTranspose", x, weights, strides=strides, pads=pads, output_padding=extra)

    def pool(self, x, shape):
        kind = self.pick(["MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"])
        if kind.startswith("Global"):
            return self.op(kind, x)
        window = self.window(shape)
        if kind == "AveragePool":
            window["count_include_pad"] = self.between(0, 1)
        # With ceil_mode, onnxruntime fails on a last window that would start beyond the input.
        overlaps = all(map(int.__ge__, window["kernel_shape"], window["strides"]))
        if "pads" in window and overlaps and not any(window["pads"][len(shape) - 2 :]):
            window["ceil_mode"] = self.between(0, 1)
        return self.op(kind, x, **window)

    def resize(self, x, shape):
        scales = np.float32([1, 1, *(self.pick([2, 2, 3, 1.5, 0.5] if size > 1 else [2]) for size in shape[2:])])
        mode = self.pick(["nearest", "linear"] if len(shape) == 4 else ["nearest"])
        corners = self.pick(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
        return self.op(
            "Resize", x, None, scales, mode=mode, coordinate_transformation_mode=corners, nearest_mode="floor"
        )

    def gate(self, x, shape):
        pooled = self.op("GlobalAveragePool", x)
        weights = self.weights(shape[1], *pooled.shape[1:], fan_in=shape[1])
        return self.op("Mul", x, self.op(self.pick(["Sigmoid", "HardSigmoid"]), self.op("Conv", pooled, weights)))

    def dense(self, x, shape):
        units = self.between(1, 16)
        if len(shape) == 2 and self.between(0, 1):
            weights = self.weights(units, shape[1], fan_in=shape[1])
            return self.op("Gemm", x, weights, self.weights(units), transB=1, alpha=self.pick([1.0, 0.5]))
        return self.op(
            "Add", self.op("MatMul", x, self.weights(shape[-1], units, fan_in=shape[-1])), self.weights(units)
        )

    def activation(self, x, shape):
        kind = self.pick("Relu Relu Relu Clip LeakyRelu PRelu Tanh Sigmoid HardSwish Abs Elu Swish Dropout".split())  # noqa: SIM905
        if kind == "Clip":
            return self.op(kind, x, *np.float32(self.pick([(0, 6), (-1, 1), (0, 1)])))
        if kind == "PRelu":
            return self.op(kind, x, self.weights(shape[1], *[1] * (len(shape) - 2)) / 4)
        return self.op("Mul", x, self.op("Sigmoid", x)) if kind == "Swish" else self.op(kind, x)

    def arithmetic(self, x, shape):
        sizes = [self.pick([1, size]) for size in shape[self.between(1, len(shape)) :]]
        constant = self.random.uniform(0.5, 2, sizes).astype(np.float32)
        kind = self.pick(["Add", "Sub", "Mul", "Div"])
        return self.op(kind, *([constant, x] if kind != "Div" and self.between(0, 1) else [x, constant]))

    def join(self, x, shape):
        axis = self.between(1, len(shape) - 1)
        beside = [each for each in self.values if len(each.shape) == len(shape)]
        beside = [each for each in beside if all(each.shape[at] == size for at, size in enumerate(shape) if at != axis)]
        other = self.pick(beside)
        if other.shape[axis] in (1, shape[axis]) and self.between(0, 3):
            return self.op(self.pick(["Add", "Add", "Sub", "Mul", "Max"]), x, other)
        return self.op("Concat", x, other, axis=axis - self.pick([0, len(shape)]))

    def cut(self, x, shape):
        axis = self.between(1, len(shape) - 1)
        if self.between(0, 2) == 0:
            return self.op("Gather", x, self.random.integers(-shape[axis], shape[axis], self.between(1, 5)), axis=axis)
        start, step = self.between(0, shape[axis] // 2), self.pick([1, 1, 2, -1])
        return self.op("Slice", x, [start if step > 0 else -1], [2**40 * step], [axis], [step])

    def split(self, x, shape):
        axis = self.between(1, len(shape) - 1)
        if shape[axis] % 2:
            return self.op("Gather", x, self.between(0, shape[axis] - 1), axis=axis)
        halves = [self.op("Slice", x, [start], [start + shape[axis] // 2], [axis]) for start in (0, shape[axis] // 2)]
        return self.op("Mul", halves[0], self.op("Sigmoid", halves[1]))

    def reshape(self, x, shape):
        size, sizes = math.prod(shape), []
        for _ in range(self.between(0, 3)):
            sizes.append(self.pick([part for part in range(1, size + 1) if size % part == 0]))
            size //= sizes[-1]
        if not sizes:
            return self.op("Flatten", x)
        batch = self.op("Unsqueeze", self.op("Gather", self.op("Shape", x), 0), [0])
        y = self.op(
            "Reshape",
            x,
            self.pick([[0, *sizes, -1], [-1, *sizes, size], self.op("Concat", batch, [*sizes, -1], axis=0)]),
        )
        y.shape = ir.Shape([1, *sizes, size])
        return y

    def transpose(self, x, shape):
        return self.op("Transpose", x, perm=[0, *self.random.permutation(range(1, len(shape))).tolist()])

    def normalize(self, x, shape):
        kind = self.pick(["BatchNormalization", "BatchNormalization", "LayerNormalization", "Softmax"])
        if kind == "Softmax":
            return self.op(kind, x, axis=self.between(1, len(shape) - 1))
        if kind == "LayerNormalization":
            return self.op(kind, x, self.weights(shape[-1]), self.weights(shape[-1]), epsilon=0.1)
        return self.op(kind, x, *self.weights(3, shape[1]), np.abs(self.weights(shape[1])) + 0.5)

    def pad(self, x, shape):
        pads = [self.between(0, min(size - 1, 2)) if axis % len(shape) else 0 for axis, size in enumerate(shape * 2)]
        mode = self.pick(["constant", "constant", "edge", "reflect"])
        return self.op("Pad", x, pads, np.float32(self.pick([0, 0, 1])), mode=mode)

    def reduce(self, x, shape):
        axes = sorted(self.random.choice(range(1, len(shape)), self.between(1, len(shape) - 2), replace=False).tolist())
        kind, keep = self.pick(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"]), self.between(0, 1)
        return (
            self.op(kind, x, axes, keepdims=keep) if kind == "ReduceSum" else self.op(kind, x, axes=axes, keepdims=keep)
        )

    def attention(self, x, shape):
        if shape[-2] > 64:
            return x
        query, key, value = (self.op("MatMul", x, self.weights(shape[-1], 4, fan_in=4 * shape[-1])) for _ in range(3))
        order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
        return self.op(
            "MatMul", self.op("Softmax", self.op("MatMul", query, self.op("Transpose", key, perm=order))), value
        )

    def control(self, x, shape):
        """A loop or a conditional whose body projects `x` in the same way each time."""
        weights = self.net.constant(self.weights(shape[-1], shape[-1], fan_in=shape[-1]))
        stem = f"body_{len(self.net.graph)}"

        def chain(name, *extra):
            product = ir.node("MatMul", [x, weights], outputs=[ir.Value(name=f"{stem}_{name}_product")])
            result = ir.node("Sum", [product.outputs[0], *extra], outputs=[ir.val(f"{stem}_{name}", ir.DataType.FLOAT)])
            return [product, result]

        if self.between(0, 1):
            counter, going = ir.val(f"{stem}_i", ir.DataType.INT64, ()), ir.val(f"{stem}_going", ir.DataType.BOOL, ())
            state = ir.val(f"{stem}_state", ir.DataType.FLOAT)
            nodes = chain("next", state)
            nodes.append(ir.node("Identity", [going], outputs=[ir.val(f"{stem}_still", ir.DataType.BOOL, ())]))
            body = ir.Graph([counter, going, state], [nodes[2].outputs[0], nodes[1].outputs[0]], nodes=nodes, name=stem)
            return self.op("Loop", self.between(0, 3), np.bool_(True), x, body=body)
        branches = {"then_branch": chain("then", x), "else_branch": chain("else")}
        bodies = {name: ir.Graph([], nodes[1].outputs, nodes=nodes, name=name) for name, nodes in branches.items()}
        width = self.op("Gather", self.op("Shape", x), -1)
        return self.op("If", self.op("Greater", width, 6), **bodies)
