"""The DPU's integer arithmetic, done exactly in floating point so that BLAS does the work.

Between steps a tensor is a float32 array of whole numbers. float32 holds every whole number up to 2**24 and scaling
by a power of two never rounds, so a sum is exact, in any order, while its terms' magnitudes add up to no more.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from vaikit.errors import DataError
from vaikit.ir import ops
from vaikit.ir.circuits import Circuit
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.reference import kernels

Kernel = Callable[[Sequence[np.ndarray]], np.ndarray]

_EXACT_LIMIT = 2**24
INT8_VALUES = np.arange(-128, 128, dtype=np.float32)


def _floor_and_clip(values: np.ndarray, low: float = -128, high: float = 127) -> np.ndarray:
    np.floor(values, out=values)
    return np.clip(values, low, high, out=values).astype(np.float32, copy=False)


def _rescale(integers: np.ndarray, shift: int, activation: str = "none") -> np.ndarray:
    """Rounds whole numbers times 2**shift, in place. In float32 they must be below 2**23."""
    if shift:
        integers *= 2.0**shift
    if shift < 0:
        integers += 0.5
    return _floor_and_clip(integers, 0 if activation == "relu" else -128)


def _rescaled_copy(integers: np.ndarray, shift: int) -> np.ndarray:
    return _rescale(integers.copy(), shift) if shift else integers


class _Convolution:
    def __init__(self, op: ops.Convolution, step: Step) -> None:
        image, weights, bias = step.inputs
        assert weights.data is not None and bias.data is not None
        self.op = op
        self.six = 6 * 2.0**step.output.position
        cut = image.position + weights.position - step.output.position + np.array(weights.extra_bits or 0)
        by_row = np.exp2(-cut).reshape(-1, 1, 1, 1)
        self.parts = [
            (part, weights.data[..., part] * by_row.astype(dtype)) for part, dtype in _exact_parts(op, weights.data)
        ]
        self.bias = bias.data * np.exp2(step.output.position - bias.position - np.array(bias.extra_bits or 0))
        # The sums are whole multiples of 2**-cut, so the finer bits of the offset cannot change the floor.
        offset = np.floor((self.bias + 0.5) * 2.0**cut)
        self.offset = (offset * 2.0**-cut).astype(np.float32)
        # Adding the offset then rounds only beyond 2**(24 - cut), where the output has long been saturated.
        self.fits_float32 = (
            [part.dtype for _, part in self.parts] == [np.float32]
            and 0 <= cut.min() <= cut.max() <= 16
            and op.activation != "leaky_relu"
            and abs(offset).max() <= _EXACT_LIMIT
        )

    def __call__(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        terms = (
            kernels.convolve(self.op, inputs[0][..., part].astype(weights.dtype, copy=False), weights)
            for part, weights in self.parts
        )
        sums = next(terms)
        if self.fits_float32:
            sums += self.offset
            high = min(127, np.floor(self.six + 0.5)) if self.op.activation == "relu6" else 127
            return _floor_and_clip(sums, -128 if self.op.activation == "none" else 0, high)
        total = sums + self.bias
        for term in terms:
            total += term
        kernels.activate(total, self.op.activation, self.six)
        total += 0.5
        return _floor_and_clip(total)


def _exact_parts(op: ops.Convolution, weights: np.ndarray) -> list[tuple[slice, type]]:
    """Returns runs of input channels, each with a type in which no int8 image can make its sums inexact."""
    axes = (0, 1, 2) if op.is_depthwise else (1, 2, 3)
    # As unsigned bytes, the magnitude of -128 is right too.
    heaviest = 128 * int(np.abs(weights).view(np.uint8).sum(axes, dtype=np.int64).max())
    channels = _EXACT_LIMIT // (128 * 128 * weights.shape[1] * weights.shape[2])
    if heaviest <= _EXACT_LIMIT or op.is_depthwise or not channels:
        return [(slice(None), np.float32 if heaviest <= _EXACT_LIMIT else np.float64)]
    return [(slice(start, start + channels), np.float32) for start in range(0, weights.shape[3], channels)]


def _add(op: ops.Add, step: Step, inputs: Sequence[np.ndarray]) -> np.ndarray:
    positions = [tensor.position for tensor in step.inputs]
    common = min(max(positions), min(positions) + ops.ADD_EXTRA_BITS)
    terms = []
    for values, position in zip(inputs, positions, strict=True):
        term = values if position == common else values * 2.0 ** (common - position)
        terms.append(np.floor(term, out=term) if position > common else term)
    return _rescale(terms[0] + terms[1], step.output.position - common, op.activation)


def _compute(step: Step, inputs: Sequence[np.ndarray]) -> np.ndarray:
    op = step.op
    shift = step.output.position - step.inputs[0].position
    match op:
        case ops.MaxPool():
            return _rescale(kernels.pool(op, inputs[0]), shift)
        case ops.AveragePool():
            multiplier, factor_shift = op.factor
            return _rescale(kernels.pool(op, inputs[0]).astype(np.float64) * multiplier, shift - factor_shift)
        case ops.Add():
            return _add(op, step, inputs)
        case ops.Mul() | ops.ChannelMul():
            return _rescale(inputs[0] * inputs[1], shift - step.inputs[1].position, op.fused_activation)
        case ops.BatchMatMul():
            # Float32 holds the sums exactly where one operand's rows are light enough.
            is_light = 128 * min(np.abs(each).sum(3).max() for each in inputs) < _EXACT_LIMIT // 2
            left, right = (each if is_light else each.astype(np.float64) for each in inputs)
            return _rescale(left @ right.mT, shift - step.inputs[1].position)
        case ops.HardSigmoid():
            lifted = np.maximum(inputs[0].astype(np.float64) + 3 * 2.0 ** step.inputs[0].position, 0)
            return _floor_and_clip(lifted * ops.HARD_SIGMOID_SLOPE * 2.0**shift + 0.5)
        case ops.Movement():
            shifts = [step.output.position - tensor.position for tensor in step.inputs]
            return kernels.move(op, [_rescaled_copy(*pair) for pair in zip(inputs, shifts, strict=True)])
    raise NotImplementedError(f"{op} has no exact arithmetic")


def prepare(step: Step) -> Callable[[Sequence[np.ndarray | None]], np.ndarray]:
    """Returns the step as a function of float32 whole numbers, with None for constants. It changes no input."""
    if isinstance(step.op, ops.Convolution):
        kernel: Kernel = _Convolution(step.op, step)
        operands = step.inputs[:1]
    else:
        kernel = partial(_compute, step)
        operands = step.inputs
    constants = [None if tensor.data is None else tensor.data.astype(np.float32) for tensor in operands]

    def run(inputs: Sequence[np.ndarray | None]) -> np.ndarray:
        pairs = zip(inputs, constants, strict=False)
        return kernel([np.asarray(given if constant is None else constant) for given, constant in pairs])

    return run


def circuit_table(circuit: Circuit, op: ops.Pointwise, source: int, output: int) -> np.ndarray:
    """Returns what a circuit between two positions makes of each int8 value, as (channel, value)."""
    shape = (1, 1, 256, len(circuit.ramps[0].bias))
    whole = Step("", op, (Tensor("", shape, source),), Tensor("", shape, output))
    return chained(circuit.expand(whole))(np.broadcast_to(INT8_VALUES[:, None], shape))[0, 0].T.copy()


def look_up(table: np.ndarray, integers: np.ndarray) -> np.ndarray:
    """Applies a table of (channel, int8 value) to an NHWC array of whole numbers."""
    return table.ravel().take(integers.astype(np.intp) + (128 + 256 * np.arange(len(table))))


def chained(steps: Sequence[Step]) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the steps of one node as a function of its only computed input."""
    executor = ReferenceExecutor(DpuGraph("", steps[0].inputs[:1], (steps[-1].output,), tuple(steps)))
    return lambda image: executor.compute([image])[0]


class ReferenceExecutor:
    """The executor runs one DpuGraph many times, with its weights prepared once."""

    def __init__(self, graph: DpuGraph) -> None:
        self.graph = graph
        self._kernels = [prepare(step) for step in graph.steps]
        self._last_reader = {tensor: step for step in graph.steps for tensor in step.inputs}

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Inputs and outputs are int8, by tensor name, with any size on axis 0."""
        results = self.compute([self._input(x, inputs) for x in self.graph.inputs])
        return {y.name: array.astype(np.int8, order="C") for y, array in zip(self.graph.outputs, results, strict=True)}

    def compute(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Inputs and outputs are float32 whole numbers, in the graph's order."""
        values, kept = dict(zip(self.graph.inputs, inputs, strict=True)), set(self.graph.outputs)
        for step, kernel in zip(self.graph.steps, self._kernels, strict=True):
            values[step.output] = kernel([values.get(tensor) for tensor in step.inputs])
            for tensor in step.inputs:
                if self._last_reader[tensor] is step and tensor not in kept:
                    values.pop(tensor, None)
        return [values[tensor] for tensor in self.graph.outputs]

    def _input(self, tensor: Tensor, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        if tensor.name not in inputs:
            raise DataError(f"{self.graph.name} needs the input '{tensor.name}', but was given {sorted(inputs)}.")
        array = np.asarray(inputs[tensor.name])
        if array.dtype != np.int8 or array.shape[1:] != tensor.shape[1:]:
            raise DataError(f"The input '{tensor.name}' must be int8 {tensor.shape}, not {array.dtype} {array.shape}.")
        return array.astype(np.float32)


def execute(graph: DpuGraph, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Runs a graph once."""
    return ReferenceExecutor(graph).run(inputs)
