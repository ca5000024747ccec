"""Seeded random graphs of every operator that has a DPU form, within and beyond the hardware's limits."""

import math

import numpy as np

from tests.lower.building import Net
from vaikit.ir.nodes import known_shape

MAX_ELEMENTS = 40_000


class RandomNet(Net):
    """Each `_step_*` method takes a value and gives a new one, or None where it does not apply."""

    def __init__(self, seed):
        super().__init__(seed)
        self.values = [self.input(*self._input_shape())]
        steps = [getattr(self, name) for name in dir(self) if name.startswith("_step_")]
        steps += [self._step_convolution, self._step_dense] * 3
        wanted = self.pick(range(2, 9))
        while len(self.values) <= wanted:
            source = self.values[-1] if self.chance(0.85) else self.pick(self.values)
            result = self.pick(steps)(source, known_shape(source))
            if result is not None and 0 < math.prod(known_shape(result)) <= MAX_ELEMENTS and len(result.shape):
                self.values.append(result)
        self.outputs = list(dict.fromkeys([self.values[-1], *(v for v in self.values[1:] if self.chance(0.1))]))

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, share=0.5):
        return self.random.random() < share

    def _input_shape(self):
        batch = self.pick([1, 1, 1, 2, 3])
        if self.chance(0.2):
            return (
                batch,
                *self.pick([(2, 600), (700, 3), (2, 70, 70), (3, 300, 20), (1, 9, 520), (2300,), (600, 4, 4)]),
            )
        return (batch, *(self.pick([1, 2, 3, 4, 6, 8, 9, 12]) for _ in range(self.pick([1, 2, 2, 3, 3, 3, 3, 4]))))

    def _axes(self, shape, most=2):
        return self.random.permutation(len(shape))[: self.pick(range(1, most + 1))].tolist()

    def _broadcastable(self, shape):
        sizes = [size if self.chance(0.4) else 1 for size in shape]
        return self.array(*sizes[self.pick(range(len(shape) + 1)) :])

    def _groups(self, channels):
        return self.pick([1, channels, self.pick([size for size in range(1, channels + 1) if channels % size == 0])])

    def _window(self, sizes, *, dilated):
        window = {"kernel": [], "strides": [], "dilations": [], "pads": [0] * 2 * len(sizes)}
        for axis, size in enumerate(sizes):
            large = size > 16 and self.chance()
            dilation = self.pick([1, 1, 1, 2, 3]) if dilated else 1
            kernel = self.pick([size, *self.random.integers(1, size + 1, 3).tolist()] if large else [1, 1, 2, 3, 3, 5])
            extent = (kernel - 1) * dilation + 1
            before, after = (self.pick([0, 0, extent // 2, extent - 1, extent + 1 if dilated else 0]) for _ in "ab")
            if size + before + after < extent:
                return None
            window["kernel"].append(kernel)
            window["strides"].append(self.pick([1, 2, 10, kernel, 270] if large else [1, 1, 2, 3]))
            window["dilations"].append(dilation)
            window["pads"][axis], window["pads"][axis + len(sizes)] = before, after
        return window

    def _step_convolution(self, x, shape):
        if len(shape) not in (3, 4) or (window := self._window(shape[2:], dilated=True)) is None:
            return None
        group = self._groups(shape[1])
        if shape[1] * math.prod(window["kernel"]) * (1 if group == 1 else shape[1]) > 200_000:
            return None
        # onnxruntime pads by a negative amount where a stride exceeds the kernel.
        if self.chance(0.15) and min(np.subtract(window["kernel"], window["strides"])) >= 0:
            window |= {"pads": None, "dilations": None, "auto_pad": self.pick(["SAME_UPPER", "SAME_LOWER"])}
        return self.conv(x, group * self.pick([1, 1, 2] if group > 1 else [1, 4, 6, 16]), group=group, **window)

    def _step_transposed_convolution(self, x, shape):
        if len(shape) not in (3, 4) or math.prod(shape) > 2000:
            return None
        group, sizes = self._groups(shape[1]), shape[2:]
        kernel = [self.pick([1, 2, 3, 4, 5, 19, 36][: 7 if shape[1] < 9 else 5]) for _ in sizes]
        strides = [self.pick([1, 2, 2, 3, 9]) for _ in sizes]
        attributes = {
            "dilations": [self.pick([1, 1, 2]) for _ in sizes],
            "pads": [self.pick(range((taps + 1) // 2)) for taps in kernel * 2],
            "output_padding": [self.pick([0, stride - 1]) for stride in strides],
        }
        if self.chance(0.2) and min(np.subtract(kernel, strides)) >= 0:
            attributes = {"auto_pad": self.pick(["SAME_UPPER", "SAME_LOWER"])}
        weights = self.weights(shape[1], self.pick([1, 1, 2]), *kernel)
        bias = self.array(weights.shape[1] * group)
        return self.ConvTranspose(x, weights, bias, group=group, strides=strides, **attributes)

    def _step_pool(self, x, shape):
        if len(shape) not in (3, 4) or (window := self._window(shape[2:], dilated=False)) is None:
            return None
        ceil_mode = (
            self.chance(0.3) and not any(window["pads"]) and min(np.subtract(window["kernel"], window["strides"])) >= 0
        )
        common = {"kernel_shape": window["kernel"], "strides": window["strides"], "pads": window["pads"]}
        if self.chance():
            return self.MaxPool(x, ceil_mode=int(ceil_mode), **common)
        return self.AveragePool(
            x, ceil_mode=int(ceil_mode), count_include_pad=int(not ceil_mode and self.chance()), **common
        )

    def _step_reduction(self, x, shape):
        if 2 < len(shape) < 6 and self.chance(0.3):
            return self.node(self.pick(["GlobalAveragePool", "GlobalMaxPool"]), x)
        op_type, axes = self.pick(["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"]), self._axes(shape, 3)
        if op_type == "ReduceSum":
            return self.ReduceSum(x, axes, keepdims=int(self.chance()))
        return self.node(op_type, x, axes=axes, keepdims=int(self.chance()))

    def _step_dense(self, x, shape):
        return self.dense(x, self.pick([1, 4, 6, 16]))

    def _step_product(self, x, shape):
        units, letters = self.pick([1, 3, 4]), "abcdefghijkl"[: len(shape)]
        if len(shape) == 2 and self.chance():
            flip = int(self.chance())
            weights = self.weights(units, shape[1 - flip])
            return self.Gemm(x, weights, self.array(units), transA=flip, transB=1, alpha=0.5, beta=2.0)
        if len(shape) > 1 and self.chance(0.3):
            return self.MatMul(self.weights(units, shape[-2]), x)
        if len(shape) > 2 and self.chance(0.3):
            return self.MatMul(x, self.weights(shape[-3], shape[-1], units))
        axes = self._axes(shape, 3)
        summed = [letters[axis] for axis in axes[: self.pick([1, 2])]]
        result = self.random.permutation([letter for letter in letters + "z" if letter not in summed])
        equation = f"{letters},z{''.join(letters[axis] for axis in axes)}->{''.join(result)}"
        return self.Einsum(x, self.weights(units, *(shape[axis] for axis in axes)), equation=equation)

    def _step_batch_norm(self, x, shape):
        return self.batch_norm(x) if len(shape) > 1 else None

    def _step_constant_arithmetic(self, x, shape):
        op_type, constant = self.pick(["Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu"]), self._broadcastable(shape)
        if op_type in ("Div", "PRelu"):
            return self.node(op_type, x, np.abs(constant) + 0.5 if op_type == "Div" else constant)
        return self.node(op_type, *((x, constant) if self.chance() else (constant, x)))

    def _step_join(self, x, shape):
        def fits(other):
            return all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], known_shape(other)[::-1], strict=False))

        other = self.pick([value for value in self.values if fits(value)])
        if other is x:
            other = self.ReduceMean(x, axes=self._axes(shape)) if self.chance() else self.dense(x)
        op_type = self.pick(["Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Sum", "Mean"])
        if op_type == "Mean" and known_shape(other) != shape:
            return None
        return self.node(op_type, *((x, other) if self.chance() else (other, x)))

    def _step_activation(self, x, shape):
        return self.pick(
            [
                self.Relu,
                self.Relu,
                self.Abs,
                self.Neg,
                self.HardSwish,
                self.HardSigmoid,
                lambda x: self.Pow(x, 2),
                lambda x: self.LeakyRelu(x, alpha=self.pick([0.1, 0.3, 26 / 256, 26 / 256, 1.5])),
                lambda x: self.Clip(x, *self.pick([(0, 6), (0, 6), (-1, 1), (None, 0.5), (0.25, None)])),
            ]
        )(x)

    def _step_float_function(self, x, shape):
        return self.pick([self.Tanh, self.Sigmoid, self.Softmax, lambda x: self.Mul(x, self.Sigmoid(x))])(x)

    def _step_transpose(self, x, shape):
        return self.Transpose(x, perm=self.random.permutation(len(shape)).tolist())

    def _step_channels_last(self, x, shape):
        return self.pick([self.channels_first, self.channels_last])(x) if len(shape) > 2 else None

    def _step_reshape(self, x, shape):
        kept = list(shape[: self.pick([0, 1, 1, 1, 2])])
        rest = math.prod(shape) // math.prod(kept)
        for _ in range(self.pick([0, 1, 2, 2, 3])):
            kept.append(self.pick([size for size in range(1, 13) if rest % size == 0]))
            rest //= kept[-1]
        return self.Reshape(x, [*kept, rest])

    def _step_concat(self, x, shape):
        axis = self._axes(shape)[0]
        sizes = [2 if index == axis else size for index, size in enumerate(shape)]
        alike = [value for value in self.values if known_shape(value) == shape]
        parts = [x, self.pick([*alike, self.array(*sizes), np.ones(sizes)]), self.Relu(x)][: self.pick([2, 3])]
        return self.Concat(*parts[:: self.pick([1, -1])], axis=axis - len(shape) * self.chance())

    def _step_slice(self, x, shape):
        axes = self._axes(shape)
        starts = [self.pick(range(-shape[axis], shape[axis])) for axis in axes]
        steps = [self.pick([1, 1, 2, 3, -1]) for _ in axes]
        return self.Slice(x, starts, [self.pick([-1, 10**9]) if step > 0 else -(10**9) for step in steps], axes, steps)

    def _step_gather(self, x, shape):
        axis = self._axes(shape)[0]
        indices = self.random.integers(-shape[axis], shape[axis], self.pick([(), (3,), (2, 2), (shape[axis],)]))
        return self.Gather(x, np.asarray(indices), axis=axis)

    def _step_split(self, x, shape):
        axis = self._axes(shape)[0]
        if shape[axis] < 2:
            return None
        first, second = self.Split(x, [shape[axis] // 2, shape[axis] - shape[axis] // 2], axis=axis, outputs=2)
        return self.pick([first, second, self.Concat(self.Relu(second), first, axis=axis)])

    def _step_pad(self, x, shape):
        mode, axes = self.pick(["constant", "constant", "edge", "reflect"]), self._axes(shape)
        if mode == "reflect" and 1 in shape:
            return None
        amounts = [0, 1, 2, -1] if mode == "constant" else [0, 1, 2]
        pads = [self.pick(amounts) if axis in axes and shape[axis] > 2 else 0 for axis in [*range(len(shape))] * 2]
        return self.Pad(x, pads, self.pick([None, 0, 1.5]), mode=mode)

    def _step_tile(self, x, shape):
        if self.chance():
            return self.Expand(x, [2] * self.chance(0.2) + [3 if size == 1 and self.chance() else 1 for size in shape])
        return self.Tile(x, [self.pick([1, 1, 2, 3]) for _ in shape])

    def _step_resize(self, x, shape):
        if len(shape) not in (3, 4):
            return None
        scales = [1, 1, *(self.pick([0.5, 1, 1.5, 2, 2, 3, 4, 0.25]) for _ in shape[2:])]
        if len(shape) == 4 and self.chance(0.3):
            scales = [1, *scales[2:], 1]
        sizes = [max(int(size * scale), 1) for size, scale in zip(shape, scales, strict=True)]
        mode = self.pick(["nearest", "linear"])
        if mode == "linear" and len(shape) == 3:
            return None
        return self.Resize(
            x,
            *((None, None, sizes) if self.chance() else (None, np.array(scales, float))),
            mode=mode,
            coordinate_transformation_mode=self.pick(
                ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
            ),
            nearest_mode=self.pick(["floor", "round_prefer_floor", "round_prefer_ceil"]),
        )

    def _step_depth_and_space(self, x, shape):
        if len(shape) == 4 and shape[1] % 4 == 0:
            return self.DepthToSpace(x, blocksize=2, mode=self.pick(["DCR", "CRD"]))
        return self.SpaceToDepth(x, blocksize=2) if len(shape) == 4 and shape[2] % 2 == shape[3] % 2 == 0 else None
