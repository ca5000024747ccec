"""The limits that the DPU's shifters put on positions, and a solver that meets all of them at once."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from vaikit.constraints.hardware import MAX_BIAS_SHIFT, MAX_CONV_CUT, MAX_ELEMENTWISE_SHIFT
from vaikit.errors import ModelError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph

# Far beyond any real tensor, and near enough that float32 holds the square of every value.
LOWEST, HIGHEST = -48, 48
_EITHER_WAY = (-MAX_ELEMENTWISE_SHIFT, MAX_ELEMENTWISE_SHIFT)


@dataclass(frozen=True)
class Limit:
    """low <= the sum of `plus` less the sum of `minus` <= high, over positions."""

    node: str
    what: str
    plus: tuple[Hashable, ...]
    minus: tuple[Hashable, ...]
    low: int
    high: int

    def __str__(self) -> str:
        return f"{self.node}: {self.what} must be {self.low}" + (f" to {self.high}" if self.high > self.low else "")


def limits_of(node: str, op: ops.DpuOp, inputs: Sequence[Hashable], output: Hashable) -> Iterator[Limit]:
    """A convolution's sums have a position of their own, `sums_of(output)`, which keeps its limits to differences."""
    first, out = tuple(inputs[:1]), (output,)
    match op:
        case ops.Convolution():
            sums = (sums_of(output),)
            yield Limit(node, "input + weights - sums", tuple(inputs[:2]), sums, 0, 0)
            yield Limit(node, "input + weights - output", sums, out, 0, MAX_CONV_CUT)
            yield Limit(node, "input + weights - bias", sums, (inputs[2],), -1, MAX_BIAS_SHIFT)
            if op.activation == "relu6":
                yield Limit(node, "the output of a ReLU6", out, (), ops.RELU6_POSITION, HIGHEST)
        case ops.Add():
            yield Limit(node, "first input - second input", first, (inputs[1],), *_EITHER_WAY)
            for operand in inputs:
                yield Limit(node, "output - input", out, (operand,), *_EITHER_WAY)
        case ops.Mul():
            yield Limit(node, "output - both inputs", out, tuple(inputs), *_EITHER_WAY)
        case ops.ChannelMul():
            yield Limit(node, "both inputs - output", tuple(inputs), out, 0, MAX_CONV_CUT)
        case ops.MaxPool():
            yield Limit(node, "output - input", out, first, -15, 7)
        case ops.AveragePool():
            yield Limit(node, "output - input", out, first, op.factor[1] - 31, op.factor[1] + 7)
        case ops.HardSigmoid():
            yield Limit(node, "the input of a hard sigmoid", first, (), 0, 15)
            yield Limit(node, "the output of a hard sigmoid", out, (), *ops.HARD_SIGMOID_POSITIONS)
        case ops.Reshape():
            yield Limit(node, "output - input", out, first, 0, 0)
        case _:
            for operand in inputs:
                yield Limit(node, "output - input", out, (operand,), *_EITHER_WAY)


def sums_of(output: Hashable) -> Hashable:
    return ("sums", output)


def shift_violations(graph: DpuGraph) -> list[str]:
    """A sentence for each limit that the graph's positions break."""
    violations = []
    for step in graph.steps:
        positions: dict[Hashable, int] = {tensor: tensor.position for tensor in (*step.inputs, step.output)}
        positions[sums_of(step.output)] = sum(tensor.position for tensor in step.inputs[:2])
        limits = list(limits_of(step.name, step.op, step.inputs, step.output))
        if isinstance(step.op, ops.Add):
            # The hardware limits the output against the coarser input alone. The solver's form is a little stricter.
            del limits[1 + (step.inputs[1].position > step.inputs[0].position)]
        for limit in limits:
            found = sum(positions[key] for key in limit.plus) - sum(positions[key] for key in limit.minus)
            if not limit.low <= found <= limit.high:
                violations.append(f"{limit}, but is {found}.")
    return violations


class Solver:
    """Keeps, for every position, the interval that the limits and all earlier choices leave it."""

    def __init__(self, limits: Iterable[Limit], pinned: Mapping[Hashable, int]) -> None:
        self._intervals: dict[Hashable, tuple[int, int]] = defaultdict(lambda: (LOWEST, HIGHEST))
        self._intervals.update({key: (position, position) for key, position in pinned.items()})
        self._limits_on: dict[Hashable, list[Limit]] = defaultdict(list)
        limits = list(limits)
        for limit in limits:
            for key in (*limit.plus, *limit.minus):
                self._limits_on[key].append(limit)
        self._propagate(limits)

    def interval(self, key: Hashable) -> tuple[int, int]:
        return self._intervals[key]

    def cap(self, key: Hashable, wanted: int) -> None:
        """No finer than wanted, which would clip, unless the limits leave no such choice."""
        low, high = self._intervals[key]
        if wanted < high:
            self._intervals[key] = (low, max(low, wanted))
            self._propagate(self._limits_on[key])

    def fix(self, key: Hashable) -> int:
        """The finest position that is left."""
        low, high = self._intervals[key]
        if low < high:
            self._intervals[key] = (high, high)
            self._propagate(self._limits_on[key])
        return high

    def _propagate(self, limits: Iterable[Limit]) -> None:
        waiting = deque(limits)
        while waiting:
            for key in self._narrow(waiting.popleft()):
                waiting.extend(self._limits_on[key])

    def _narrow(self, limit: Limit) -> Iterator[Hashable]:
        factors: dict[Hashable, int] = defaultdict(int)
        for key, sign in (*((key, 1) for key in limit.plus), *((key, -1) for key in limit.minus)):
            factors[key] += sign
        terms = {key: sorted(factor * end for end in self._intervals[key]) for key, factor in factors.items() if factor}
        least, most = (sum(term[end] for term in terms.values()) for end in (0, 1))
        for key, (own_least, own_most) in terms.items():
            ends = (limit.low - (most - own_most), limit.high - (least - own_least))
            floor, ceiling = sorted(end / factors[key] for end in ends)
            low, high = self._intervals[key]
            narrowed = (max(low, math.ceil(floor)), min(high, math.floor(ceiling)))
            if narrowed[0] > narrowed[1]:
                raise ModelError(
                    f"The model's own quantization asks for shifts that the DPU does not have. In positions, at "
                    f"{limit}. Quantize that layer anew, or keep it off the DPU with --cpu."
                )
            if narrowed != (low, high):
                self._intervals[key] = narrowed
                yield key
